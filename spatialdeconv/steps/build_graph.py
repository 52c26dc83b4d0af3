"""The `build-graph` step: reads coordinates and weight rules, and writes an edge list."""

import logging
from pathlib import Path

from spatialdeconv.analysis.graph import GraphResult
from spatialdeconv.config.graph import ExpressionRule
from spatialdeconv.pipeline.context import RunContext
from spatialdeconv.pipeline.graph_inputs import build_slide_graph
from spatialdeconv.pipeline.provenance import Provenance
from spatialdeconv.pipeline.runner import prepare_step
from spatialdeconv.pipeline.step_spec import StepSpec
from spatialdeconv.storage.graph_file import build_edge_columns, validate_graph_path
from spatialdeconv.storage.locking import lock_output

logger = logging.getLogger(__name__)

GRAPH_STEP = StepSpec("build-graph", ("spots", "graphs", "seed"), writes_single_file=True)


def run_build_graph(context: RunContext, output_path: Path) -> None:
    """Write the graph of the configured slide to `output_path`, unless that file is up to date."""
    validate_graph_path(output_path)
    uses_counts = any(isinstance(rule, ExpressionRule) for rule in context.config.get_graph().weights)
    with lock_output(output_path):
        if provenance := prepare_step(GRAPH_STEP, context, output_path):
            write_graph(provenance, output_path, compute_graph(provenance, allow_any_values=not uses_counts))


def compute_graph(provenance: Provenance, allow_any_values: bool = False) -> GraphResult:
    """Build the graph without writing it. With `allow_any_values`, the slide does not have to contain counts."""
    context = provenance.context
    with provenance.record_events():
        slide = context.input_cache.read_slide(allow_any_values=allow_any_values)
        provenance.add_input("spots", slide.files, context.config.get_slide())
        return build_slide_graph(context, context.config.get_graph(), provenance)


def write_graph(provenance: Provenance, output_path: Path, result: GraphResult) -> None:
    """Write the edge list with its run record, and cache it for later steps of this process."""
    input_cache = provenance.context.input_cache
    spots = input_cache.read_slide().spots
    provenance.write_file(output_path, build_edge_columns(spots, result.graph))
    input_cache.store_graph(output_path, spots, result.graph)
    logger.info("build-graph: %s Wrote %s", result.format_summary(), output_path)

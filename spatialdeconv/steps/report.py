"""The `report` step: reads the tables of an output directory, and writes an HTML page and its figures."""

import logging
import os
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from spatialdeconv.config.schema import Config
from spatialdeconv.datatypes.containers import Graph
from spatialdeconv.errors import DataError
from spatialdeconv.pipeline.context import RunContext
from spatialdeconv.pipeline.provenance import Provenance
from spatialdeconv.pipeline.runner import run_step
from spatialdeconv.pipeline.step_spec import StepSpec
from spatialdeconv.pipeline.upstream import collect_results
from spatialdeconv.runtime.events import emit_warning, time_phase
from spatialdeconv.storage.graph_file import read_graph_record
from spatialdeconv.storage.managed_file import PAGE_NAME, get_figures_directory, validate_output_file, write_page
from spatialdeconv.storage.result_directory import STEP_NAMES, ResultSet
from spatialdeconv.storage.run_record import RUN_RECORD_NAME, find_run_record

logger = logging.getLogger(__name__)

REPORT_STEP = StepSpec("report", config_sections=("image",))


def run_report(context: RunContext, result_directory: Path, page_path: Path | None = None) -> None:
    """Write the report of `result_directory` to `page_path`, by default its report.html, unless it is up to date."""
    if not result_directory.is_dir():
        raise DataError(f"{result_directory}: not a directory. Pass the output directory of `run`.")
    if (record := find_run_record(result_directory / RUN_RECORD_NAME)) and record.step in STEP_NAMES:
        raise DataError(f"{result_directory}: is the result of one step. Pass the parent directory of {record.step}/.")
    page_path = page_path or result_directory / PAGE_NAME
    figures_directory = get_figures_directory(page_path)
    input_files = [context.config_path] if context.config_path else []
    validate_output_file(page_path, input_files, context.config.force)
    rerun_reason = None
    if record := find_run_record(figures_directory / RUN_RECORD_NAME):
        is_current = page_path.is_file() and context.checksums.compute([page_path]) == record.metadata.get("page")
        rerun_reason = None if is_current else f"{page_path} is missing or has changed"

    def write_report(provenance: Provenance) -> int:
        from spatialdeconv.pipeline.map_inputs import read_map_data, read_slide_images
        from spatialdeconv.report.page import build_page

        with time_phase("read"):
            results = collect_results(context, result_directory)
            graph, graph_metadata = _read_matching_graph(context, results)
            images, map_data = read_slide_images(context, results), None
            if images.files:
                provenance.add_input("image", images.files)
            if results.estimate is not None:
                map_data = read_map_data(context, results, provenance)
                map_data = replace(map_data, background=images.to_background(map_data.positions))
        for notice in results.notices:
            emit_warning(f"{result_directory}: {notice}")
        with time_phase("draw"):
            page = build_page(results, graph, graph_metadata, images.name, map_data)
        with time_phase("write"):
            for name, content in page.iter_figure_files():
                (provenance.staging_directory / name).write_bytes(content)
            write_page(page_path, page.render_html(figures_directory.name), input_files, context.config.force)
        provenance.metadata["page"] = context.checksums.compute([page_path])
        return page_path.stat().st_size

    sources = [result_directory / name for name in (*STEP_NAMES, "graph.parquet", "graph.tsv")]
    arguments = {"sources": [path for path in sources if path.exists()]}
    context = context.with_config(Config(force=context.config.force, image=context.config.image))  # no other setting
    if n_bytes := run_step(REPORT_STEP, context, figures_directory, write_report, arguments, rerun_reason=rerun_reason):
        logger.info("report: Wrote %s (%.1f MB), and its figures to %s", page_path, n_bytes / 1e6, figures_directory)
    else:
        with suppress(OSError):  # Make compares modification times; the page may be read-only
            os.utime(page_path)


def _read_matching_graph(context: RunContext, results: ResultSet) -> tuple[Graph | None, dict[str, Any]]:
    """Return the graph and its metadata, if smoothing used it or it was built from the slide of the fit."""
    if results.graph_path is None or results.estimate is None:
        return None, {}
    record = read_graph_record(results.graph_path)
    slides = (record and record.inputs.get("spots"), results.estimate.run_record.inputs.get("spots"))
    if results.smooth is None and len({slide and slide.checksum for slide in slides}) > 1:
        return None, {}
    graph = context.input_cache.read_graph(results.graph_path, results.estimate.spots())
    return graph, record.metadata.get("graph", {}) if record else {}

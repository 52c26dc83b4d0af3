"""The `niches` step: read one fit or a cohort with the graphs, and write the niches and the co-location of types."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd

from spatialdeconv.analysis.niches import NICHES_TABLES, NicheSample, NichesResult, compute_median_counts, find_niches
from spatialdeconv.errors import DataError, UsageError
from spatialdeconv.pipeline.cohort_design import CohortResult
from spatialdeconv.pipeline.context import RunContext
from spatialdeconv.pipeline.independent_fit import open_independent_fit, read_proportion_estimate
from spatialdeconv.pipeline.provenance import Provenance
from spatialdeconv.pipeline.runner import run_step
from spatialdeconv.pipeline.step_spec import StepSpec
from spatialdeconv.pipeline.upstream import warn_on_graph_mismatch
from spatialdeconv.readers.edge_list import read_graph
from spatialdeconv.storage.result_directory import Result
from spatialdeconv.storage.run_record import RUN_RECORD_NAME

NICHES_STEP = StepSpec("niches", ("niches", "format", "seed"), NICHES_TABLES)


def run_niches(context: RunContext, source: Path, output_directory: Path, graph: Path | None = None) -> None:
    """Find the niches of `source`, a fit or a cohort, unless `output_directory` is up to date.

    `graph` is the edge list of one fit. By default it is the graph that `run` wrote beside each fit.
    """
    source, config = source.parent if source.name == RUN_RECORD_NAME else source, context.config
    cohort = CohortResult.find(source)
    if cohort is not None and graph is not None:
        raise UsageError(f"{source}: is a cohort, whose samples have their own graphs. Remove -g.")
    if cohort is None and config.niches.unit is not None:
        raise UsageError(f"{source}: is not a cohort, which --unit requires. Remove --unit.")
    directories = cohort.directories if cohort else {"": source}
    fits = {name: open_independent_fit(context, directory) for name, directory in directories.items()}
    graphs = {name: graph or _find_adjacent_graph(fit) for name, fit in fits.items()}

    def iter_samples(provenance: Provenance) -> Iterator[NicheSample]:
        unit_labels = {}
        if cohort is not None:
            unit_labels = cohort.get_labels(cohort.detect_unit_column(config.niches.unit), "--unit")
            provenance.add_input("cohort", [cohort.combined.path("status")])
        for name, fit in fits.items():
            suffix = f".{name}" if cohort else ""
            provenance.add_result(f"fit{suffix}", fit)
            provenance.add_input(f"graph{suffix}", [graphs[name]])
            estimate = read_proportion_estimate(fit, with_shared_errors=False)
            edges = read_graph(graphs[name], estimate.spots)
            warn_on_graph_mismatch(graphs[name], edges, fit)
            units = pd.Categorical.from_codes(np.zeros(edges.n_spots, np.int8), [unit_labels[name]]) if cohort else None
            yield NicheSample(estimate, edges, name or None, units)

    def compute_result(provenance: Provenance) -> NichesResult:
        count_fits = [fit for fit in fits.values() if fit.run_record.fit_model == "counts"]
        median_counts = compute_median_counts(fit.arrow("spots", ["total_counts"])[0] for fit in count_fits)
        return find_niches(iter_samples(provenance), config.niches, median_counts, config.seed)

    arguments = {"cohort": cohort and source, "fits": [fit.folder for fit in fits.values()], "graphs": graphs}
    run_step(NICHES_STEP, context, output_directory, compute_result, arguments)


def _find_adjacent_graph(fit: Result) -> Path:
    for path in (fit.folder.parent / "graph.parquet", fit.folder.parent / "graph.tsv"):
        if path.is_file():
            return path
    raise DataError(f"{fit.folder.parent}: has no graph.parquet. Write it with `build-graph`, or pass -g for one fit.")

"""The `classify` step: read a fit and an optional graph, and write each spot's singlet or doublet call."""

from pathlib import Path

from spatialdeconv.analysis import classify
from spatialdeconv.config.inputs import SpotsSource
from spatialdeconv.pipeline import upstream
from spatialdeconv.pipeline.context import RunContext
from spatialdeconv.pipeline.count_fit import find_fit_directory, open_count_fit, read_fit_estimate
from spatialdeconv.pipeline.provenance import Provenance
from spatialdeconv.pipeline.runner import run_step
from spatialdeconv.pipeline.step_spec import StepSpec
from spatialdeconv.runtime.events import time_phase
from spatialdeconv.storage.result_directory import Result

CLASSIFY_STEP = StepSpec("classify", ("spots", "classify", "format"), classify.CLASSIFY_TABLES)


def run_classify(context: RunContext, source: Path, output_directory: Path, graph: Path | None = None) -> None:
    """Classify the spots of the fit `source`, with the edge list `graph`, unless `output_directory` is up to date."""
    source = find_fit_directory(source)

    def compute_result(provenance: Provenance) -> classify.ClassifyResult:
        with time_phase("read"):
            fit, edges = open_count_fit(source, "classify"), None
            provenance.add_result("fit", fit)
            estimate = read_fit_estimate(fit, with_errors=False)
            if graph is not None:
                provenance.add_input("graph", [graph])
                edges = context.input_cache.read_graph(graph, estimate.spots)
                upstream.warn_on_graph_mismatch(graph, edges, fit)
            fitted = upstream.read_fitted_counts(upstream.build_fit_context(context, fit), fit, provenance)
            genes = fit.table("genes", ["gene", "shared", "overdispersion"]).query("shared").drop_duplicates("gene")
            dispersion = genes.set_index("gene").loc[fitted.genes, "overdispersion"].to_numpy(float)
        variation = fit.run_record.metadata["mismatch"]["variation"]
        inputs = classify.ClassifyInputs(estimate, fitted.counts, fitted.model, dispersion, variation)
        return classify.classify_spots(inputs, edges, context.config.classify)

    run_step(CLASSIFY_STEP, context, output_directory, compute_result, {"source": source, "graph": graph})


def is_classified_by_run(context: RunContext, fit_directory: Path) -> bool:
    """Return whether `run` includes this step: as `classify.in_run` says, or else for cell-sized count data."""
    if (setting := context.config.classify.in_run) != "auto":
        return bool(setting)
    fit = Result.open(fit_directory, "fit")
    if fit.run_record.fit_model != "counts":
        return False
    metadata = dict(fit.run_record.inputs["spots"].metadata)
    metadata["segmented"] = metadata.get("segmented") or fit.source("spots", SpotsSource).segmented
    n_samples = len(fit.arrow("spots", ["sample"])[0].unique()) if "sample" in fit.columns("spots") else 1
    total_counts, margins = fit.table("spots", ["total_counts", "margin"]).to_numpy(float).T
    return classify.is_cell_sized(metadata, total_counts, margins, n_samples)

"""The `smooth` step: read a fit or another tool's proportions and a graph, and write the MAP estimate."""

from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from spatialdeconv.analysis import smooth
from spatialdeconv.analysis.results import LikelihoodInputs, ProportionEstimate
from spatialdeconv.datatypes.table_specs import (
    CLASS_ERRORS_TABLE,
    CLASS_SHARED_ERRORS_TABLE,
    SHARED_ERRORS_TABLE,
    SMOOTH_TABLES,
)
from spatialdeconv.errors import UsageError
from spatialdeconv.fit.intervals import ErrorParts
from spatialdeconv.pipeline import upstream
from spatialdeconv.pipeline.context import RunContext
from spatialdeconv.pipeline.provenance import Provenance
from spatialdeconv.pipeline.runner import run_step
from spatialdeconv.pipeline.step_spec import StepSpec
from spatialdeconv.readers.proportions import read_proportions, read_variances
from spatialdeconv.runtime.events import time_phase
from spatialdeconv.storage.graph_file import read_graph_record
from spatialdeconv.storage.result_directory import Result
from spatialdeconv.storage.run_record import RUN_RECORD_NAME

SMOOTH_STEP = StepSpec("smooth", ("spots", "references", "lambda", "smooth", "format", "seed"), SMOOTH_TABLES)


def run_smooth(
    context: RunContext, source: Path, graph: Path, output_directory: Path, variances: Path | None = None
) -> None:
    """Smooth an estimate, unless `output_directory` is up to date.

    Parameters
    ----------
    source
        The directory of a fit, or a table of proportions.
    graph
        An edge list.
    variances
        A table of variances, if `source` is a table.
    """
    config = context.config
    source_path = source.parent if source.name == RUN_RECORD_NAME else source

    def compute_result(provenance: Provenance) -> smooth.SmoothResult:
        with time_phase("read"):
            fit = likelihood_inputs = None
            if not source_path.is_dir():
                estimate = _read_table_estimate(source_path, variances, provenance)
            elif variances is not None:
                raise UsageError(f"{source}: a fit has its own standard errors. Pass --variances only with a table.")
            else:
                fit = Result.open(source_path, "fit")
                provenance.add_result("fit", fit)
                estimate = _read_fit_estimate(fit, str(source))
                likelihood_inputs = _read_likelihood_inputs(fit, estimate, graph, provenance)
            provenance.add_input("graph", [graph])
            edges = context.input_cache.read_graph(graph, estimate.spots)
            if fit is not None:
                upstream.warn_on_graph_mismatch(graph, edges, fit)
        options: dict = {"likelihood_inputs": likelihood_inputs, "seed": config.seed, "graph_name": str(graph)}
        return smooth.smooth_proportions(estimate, edges, config.smooth, config.lambda_, inplace=True, **options)

    arguments = {"source": source, "graph": graph, "variances": variances}
    run_step(SMOOTH_STEP, context, output_directory, compute_result, arguments)


def _read_table_estimate(path: Path, variances_path: Path | None, provenance: Provenance) -> ProportionEstimate:
    """Read another tool's proportions, and their variances if given."""
    estimate = ProportionEstimate(str(path), *read_proportions(path))
    provenance.add_input("proportions", [path])
    if variances_path is None:
        return estimate
    provenance.add_input("variances", [variances_path])
    variances = read_variances(variances_path, estimate.spots, estimate.types, estimate.has_estimate)
    return replace(estimate, standard_errors=smooth.convert_variances_to_errors(variances, variances_path))


def _read_fit_estimate(fit: Result, source_name: str) -> ProportionEstimate:
    """Read the estimate of a stored fit, deferring the class standard errors."""
    column_names = [name for name in ("status", *smooth.INHERITED_SPOT_COLUMNS) if name in fit.columns("spots")]
    spot_table = fit.arrow("spots", column_names).to_pandas(strings_to_categorical=True)

    def read_errors(name: str, shared_name: str) -> ErrorParts:
        shared_errors = fit.matrix(shared_name, np.float32) if fit.has(shared_name) else None
        return ErrorParts(fit.matrix(name, np.float32), shared_errors)

    errors = read_errors("standard_errors", SHARED_ERRORS_TABLE.name)
    read_class_errors = partial(read_errors, CLASS_ERRORS_TABLE.name, CLASS_SHARED_ERRORS_TABLE.name)
    return ProportionEstimate(
        *(source_name, fit.spots(), fit.types(), fit.matrix("proportions"), errors.standard_errors),
        status=spot_table.pop("status").array,
        spot_columns=dict(spot_table.items()),
        shared_errors=errors.shared_errors,
        type_metadata=upstream.read_type_metadata(fit),
        load_class_errors=read_class_errors if fit.has(CLASS_ERRORS_TABLE.name) else None,
    )


def _read_likelihood_inputs(
    fit: Result, estimate: ProportionEstimate, graph_path: Path, provenance: Provenance
) -> LikelihoodInputs | None:
    """Read the counts of a count fit if the likelihood or λ selection needs them, and warn of changed inputs."""
    context, config = provenance.context, provenance.context.config
    reference_path = config.get_reference().path if "references.*.path" in context.overrides else None
    upstream.warn_on_changed_input(context, fit, "reference", reference_path)
    needs_counts = config.smooth.likelihood != "gaussian" or config.lambda_.value == "auto"
    if fit.run_record.fit_model != "counts" or not needs_counts:
        slide_path = config.spots.path if "spots.path" in context.overrides else None
        upstream.warn_on_changed_input(context, fit, "spots", slide_path)
        return None
    fitted = upstream.read_fitted_counts(upstream.build_fit_context(context, fit), fit, provenance)
    graph_record = read_graph_record(graph_path)
    split_seed = graph_record.metadata.get("split", {}).get("seed") if graph_record else None
    depth = estimate.spot_columns["depth"].to_numpy()
    return LikelihoodInputs(fitted.counts, fitted.model, depth, fitted.gene_hashes, split_seed)

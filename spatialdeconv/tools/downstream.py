"""`classify` and `expression` on the results of the AnnData API."""

from typing import Any

import pandas as pd

from spatialdeconv.analysis import classify, expression
from spatialdeconv.analysis.anndata_fields import CALL_COLUMNS
from spatialdeconv.analysis.results import LikelihoodInputs
from spatialdeconv.config.downstream import ClassifySettings, ExpressionSettings
from spatialdeconv.datatypes.dataset import to_labels
from spatialdeconv.errors import UsageError
from spatialdeconv.fit.derived_quantities import compute_dominant_types
from spatialdeconv.tools.inputs import parse_options, read_obs_column
from spatialdeconv.tools.results import EstimateResult, SpotGraph, TableResult


def classify_spots(fit: EstimateResult, *, graph: SpotGraph | None = None, **options: Any) -> TableResult:
    """Call each cell-sized observation a singlet, a doublet, mixed or uncertain.

    Parameters
    ----------
    fit
        Output of `fit_proportions`. Of a smoothed result, the underlying fit is used.
    graph
        Output of `build_graph` or `get_graph`, so that the neighbors inform each call.
    **options
        `min_probability`.
    """
    [settings] = parse_options(options, ClassifySettings)
    likelihood, estimate = _get_likelihood_inputs(fit), fit.fit.estimate
    noise = fit.fit.model_fit.gene_columns["overdispersion"], fit.fit.metadata["mismatch"]["variation"]
    inputs = classify.ClassifyInputs(estimate, likelihood.counts, likelihood.model, *noise)
    edges = None if graph is None else graph.align_to_spots(estimate.spots)
    return TableResult(classify.classify_spots(inputs, edges, settings))


def estimate_expression(fit: EstimateResult, *, by: str | None = None, **options: Any) -> TableResult:
    """Estimate each type's expression in each group of spots, and test the differences between groups.

    Parameters
    ----------
    fit
        Output of `fit_proportions`. Of a smoothed result, the underlying fit is used.
    by
        The column of `adata.obs` with the region or condition of each observation. By default there is one group.
    **options
        `min_spots`, and `unit`: the column of `adata.obs` that identifies replicates, such as patients.
    """
    [settings] = parse_options(options, ExpressionSettings)
    inputs, genes = _get_likelihood_inputs(fit), pd.Index(fit.fit.inputs.match.names)
    groups, units = (
        None if name is None else to_labels(read_obs_column(fit.source.slide, name)) for name in (by, settings.unit)
    )
    sample = expression.build_slide_sample(fit.fit.estimate, inputs.counts, inputs.model, genes, groups, units)
    return TableResult(expression.estimate_expression([sample], settings))


def build_exported_columns(estimate: EstimateResult, calls: TableResult | None) -> dict[str, Any]:
    """Return `ambiguous` and the optional calls, under their exported names."""
    values = estimate.result.estimate
    assert values.standard_errors is not None
    columns = {"ambiguous": compute_dominant_types(values.proportions, values.standard_errors).ambiguous}
    if calls is None:
        return columns
    if not isinstance(calls.result, classify.ClassifyResult) or calls.result.estimate is not estimate.fit.estimate:
        raise UsageError("calls: were not computed from the fit of `estimate`. Pass the output of `classify_spots`.")
    return columns | {name: calls.result.calls[column] for column, name in CALL_COLUMNS.items()}


def _get_likelihood_inputs(fit: EstimateResult) -> LikelihoodInputs:
    if (inputs := fit.fit.model_fit.likelihood_inputs) is None:
        raise UsageError('fit: is a least-squares fit, but this function models counts. Refit with model="counts".')
    return inputs

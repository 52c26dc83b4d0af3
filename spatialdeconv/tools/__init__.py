"""The in-memory API: AnnData in, DataFrames out. Only `add_results` modifies its argument.

Keyword options have the names, defaults and limits of the config keys. Invalid options raise `UsageError`, and invalid
data `DataError`.
"""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import scipy.sparse as sp

from spatialdeconv.analysis import anndata_fields, residuals, smooth
from spatialdeconv.analysis import fit as fit_analysis
from spatialdeconv.analysis import graph as graph_analysis
from spatialdeconv.analysis.results import ModelInputs
from spatialdeconv.config.analysis import FitSettings, LambdaSettings, ResidualSettings, SmoothSettings
from spatialdeconv.config.graph import MAX_WEIGHT, GraphSettings
from spatialdeconv.config.inputs import GeneSettings, ReferenceSource, SpotsSource
from spatialdeconv.config.schema import Config
from spatialdeconv.datatypes.containers import Graph, Reference
from spatialdeconv.datatypes.dataset import ReadOptions
from spatialdeconv.errors import DataError, UsageError, format_suggestion
from spatialdeconv.preprocessing.anndata_adapter import convert_anndata
from spatialdeconv.preprocessing.counts import load_counts
from spatialdeconv.preprocessing.gene_matching import align_gene_weights, match_genes
from spatialdeconv.preprocessing.reference import build_reference, get_values_by_type, log_reference, validate_reference
from spatialdeconv.preprocessing.reference_edits import merge_and_drop_types
from spatialdeconv.preprocessing.signature_validation import validate_scale_against_slide
from spatialdeconv.tools.downstream import build_exported_columns
from spatialdeconv.tools.downstream import classify_spots as classify_spots
from spatialdeconv.tools.downstream import estimate_expression as estimate_expression
from spatialdeconv.tools.figures import plot_result as plot_result
from spatialdeconv.tools.groups import compare_composition as compare_composition
from spatialdeconv.tools.groups import find_niches as find_niches
from spatialdeconv.tools.inputs import AnnDataSlide, parse_options, read_obs_regions, read_rule_columns
from spatialdeconv.tools.results import EstimateResult, SpotGraph, TableResult

if TYPE_CHECKING:
    from anndata import AnnData


def summarize_reference(
    adata: AnnData,
    *,
    model: str = "counts",
    classes: Mapping[str, str] | None = None,
    rna_per_cell: Mapping[str, float] | None = None,
    **options: Any,
) -> Reference:
    """Compute the expression statistics of each cell type from labeled cells.

    Parameters
    ----------
    adata
        Cells of shape (n_cells, n_genes).
    model
        The model to be fitted. "counts" selects a matrix of raw counts; "least-squares" uses `X` as it is.
    classes, rna_per_cell
        Class and relative RNA content by type name, which enable the class and cell fraction tables.
    **options
        `label`, `donor`, `layer`, `fractional_counts`, `merge` and `drop`.
    """
    source, settings = parse_options(options, ReferenceSource) + parse_options({"model": model}, FitSettings)
    read_options = ReadOptions(settings.model == "counts", source.fractional_counts, layer=source.layer)
    reference = build_reference(convert_anndata(adata, read_options, "reference"), source, read_options)
    reference = merge_and_drop_types(reference, source.merge, source.drop)
    if classes is not None:
        reference = replace(reference, classes=tuple(get_values_by_type(pd.Series(classes), reference, "classes")))
    if rna_per_cell is not None:
        amounts = get_values_by_type(pd.Series(rna_per_cell, dtype=float), reference, "rna_per_cell")
        reference = replace(reference, rna_per_cell=amounts)
    validate_reference(reference, read_options.require_counts)
    log_reference(reference)
    return reference


def build_graph(
    adata: AnnData, *, spatial_key: str | None = None, weights: Sequence[Mapping[str, Any]] = (), **options: Any
) -> SpotGraph:
    """Build the neighbor graph of the in-tissue observations, separately within each sample.

    Parameters
    ----------
    adata
        The slide.
    spatial_key
        Key of the coordinates in `obsm`. By default they are detected as in an .h5ad file.
    weights
        Weight rules, such as `{"rule": "regions", "column": "layer"}`. Columns refer to `adata.obs`.
    **options
        `neighbors`, `k`, `radius`, `seed`, and the slide options of `fit_proportions`.
    """
    rules = [{**rule, "table": "obs"} if rule.get("rule") in ("regions", "features") else rule for rule in weights]
    source, settings, config = parse_options(options | {"weights": rules}, SpotsSource, GraphSettings, Config)
    require_counts = any(rule.rule == "expression" for rule in settings.weights)
    slide = AnnDataSlide.from_anndata(adata, source, require_counts, spatial_key).slide
    count_loader = partial(load_counts, slide, allow_fractions=source.fractional_counts)
    inputs = graph_analysis.WeightRuleInputs(read_rule_columns(slide, settings), count_loader)
    result = graph_analysis.build_graph(
        slide, settings, rule_inputs=inputs, seed=config.seed, one_slide=source.one_slide
    )
    return SpotGraph(slide.spots, result.graph, result.metadata)


def get_graph(adata: AnnData, *, key: str = "spatial_connectivities", **options: Any) -> SpotGraph:
    """Convert the weight matrix `adata.obsp[key]`, as written by `squidpy.gr.spatial_neighbors`, to a graph.

    An edge has the larger weight of its two directions. The diagonal and off-tissue observations are ignored.
    `options` are the slide options of `fit_proportions`.
    """
    if key not in adata.obsp:
        raise DataError(f"adata: has no obsp[{key!r}]. {format_suggestion(key, adata.obsp)}")
    source = AnnDataSlide.from_anndata(adata, parse_options(options, SpotsSource)[0], False, None)
    rows, slide = np.flatnonzero(source.spot_indices >= 0), source.slide
    matrix = sp.csr_array(adata.obsp[key], dtype=np.float64)[rows][:, rows]
    if len(invalid_weights := matrix.data[~((matrix.data >= 0) & (matrix.data <= MAX_WEIGHT))]):
        raise DataError(f"adata: obsp[{key!r}] has the weight {invalid_weights[0]:g}; expected 0 to {MAX_WEIGHT:g}.")
    edges = sp.triu(matrix.maximum(matrix.T), k=1, format="csr").tocoo()
    coordinates = np.full((len(rows), 2), np.nan) if slide.coordinates is None else slide.coordinates
    distance = np.linalg.norm(coordinates[edges.row] - coordinates[edges.col], axis=1)
    graph = Graph(len(rows), edges.row.astype(np.int32), edges.col.astype(np.int32), distance, edges.data)
    return SpotGraph(slide.spots, graph, {})


def fit_proportions(
    adata: AnnData,
    reference: Reference,
    *,
    spatial_key: str | None = None,
    include: Sequence[str] | None = None,
    exclude: Sequence[str] | None = None,
    gene_weights: Mapping[str, float] | pd.Series | None = None,
    **options: Any,
) -> EstimateResult:
    """Estimate the RNA proportions of each in-tissue observation independently.

    Parameters
    ----------
    adata, spatial_key
        The slide, of shape (n_obs, n_genes), and the key of its coordinates, which are optional.
    reference
        Output of `summarize_reference`.
    include, exclude
        Gene IDs or symbols to use exclusively, and to omit.
    gene_weights
        Non-negative weight by gene symbol or ID, for least squares.
    **options
        The slide options `layer`, `fractional_counts`, `sample_column` and `one_slide`; `ignore_case`; `seed`; and the
        keys of the `fit` section other than `shared_model`.
    """
    source, gene_settings, settings, config = parse_options(options, SpotsSource, GeneSettings, FitSettings, Config)
    validate_reference(reference, settings.model == "counts")
    anndata_slide = AnnDataSlide.from_anndata(adata, source, settings.model == "counts", spatial_key)
    slide = anndata_slide.slide
    match = match_genes(slide, reference, gene_settings, include=include, exclude=exclude)
    if settings.model == "counts":
        validate_scale_against_slide(slide, match.reference, match.columns)
    weights = None
    if gene_weights is not None:
        weights = align_gene_weights(pd.Series(gene_weights), match.names, match.reference.genes["id"], "gene_weights")
    inputs = ModelInputs(slide, match, partial(load_counts, slide, allow_fractions=source.fractional_counts), weights)
    result = fit_analysis.fit_proportions(inputs, settings, seed=config.seed)
    return EstimateResult(result, result, anndata_slide)


def smooth_proportions(
    fit: EstimateResult, graph: SpotGraph, *, penalty_weight: float | str = "auto", **options: Any
) -> EstimateResult:
    """Compute the MAP estimate under the graph Laplacian prior.

    Parameters
    ----------
    fit
        Output of `fit_proportions`. It is not modified.
    graph
        Output of `build_graph` or `get_graph`, with a node for every spot of `fit`.
    penalty_weight
        λ (the config key `lambda.value`), or "auto" to select it from `grid`.
    **options
        `grid`, `seed`, and the keys of the `smooth` section.
    """
    if fit.result is not fit.fit:
        raise UsageError("fit: is already smoothed. Pass the output of `fit_proportions`.")
    options = {"value": penalty_weight} | options
    settings, lambda_settings, config = parse_options(options, SmoothSettings, LambdaSettings, Config)
    estimate, inputs = fit.fit.estimate, fit.fit.model_fit.likelihood_inputs
    inputs = inputs and replace(inputs, split_seed=graph.metadata.get("split", {}).get("seed"))
    edges, seed = graph.align_to_spots(estimate.spots), config.seed
    result = smooth.smooth_proportions(estimate, edges, settings, lambda_settings, likelihood_inputs=inputs, seed=seed)
    return replace(fit, result=result)


def compute_residuals(
    estimate: EstimateResult, *, graph: SpotGraph | None = None, atlas: Reference | None = None, **options: Any
) -> TableResult:
    """Compute the residual diagnostics of an estimate.

    Parameters
    ----------
    estimate
        Output of `fit_proportions` or `smooth_proportions`.
    graph
        Enables Moran's I.
    atlas
        Output of `summarize_reference` for a broader atlas, with which residual programs are compared.
    **options
        `region_column` (a column of `adata.obs`), `programs`, `flag_rate`, `genes`, `spots` and `seed`.
    """
    settings, config = parse_options(options, ResidualSettings, Config)
    slide = estimate.source.slide
    inputs = residuals.ResidualInputs.from_fit(estimate.fit, estimate.result.estimate)
    regions = read_obs_regions(slide, settings.region_column) if settings.region_column else None
    edges = None if graph is None else graph.align_to_spots(slide.spots)
    inputs = replace(inputs, graph=edges, regions=regions, atlas=atlas)
    return TableResult(residuals.compute_residuals(inputs, settings, seed=config.seed))


def add_results(
    adata: AnnData, estimate: EstimateResult, *, calls: TableResult | None = None, force: bool = False
) -> None:
    """Add the `obs`, `obsm` and `uns` elements of `export --to h5ad` to `adata`, replacing those of an earlier result.

    Parameters
    ----------
    adata
        The AnnData that was fitted, or a subset or permutation of it if its `obs_names` are unique.
    estimate
        Output of `fit_proportions` or `smooth_proportions`.
    calls
        Output of `classify_spots` for the same fit.
    force
        Also replace elements of the same name that the user created or edited. Otherwise they raise `DataError`.
    """
    fitted_names, rows = estimate.source.obs_names, estimate.source.spot_indices
    if not adata.obs_names.equals(fitted_names):
        if fitted_names.has_duplicates or not adata.obs_names.isin(fitted_names).all():
            raise DataError("adata: `obs_names` do not identify observations of the fit. Pass the fitted AnnData.")
        rows = rows[fitted_names.get_indexer(adata.obs_names)]
    step_name = "fit" if estimate.result is estimate.fit else "smooth"
    values = replace(estimate.result.estimate, spot_columns=build_exported_columns(estimate, calls))
    fields = anndata_fields.build_anndata_fields(values, adata.obs_names, rows, step_name)

    def read_element(path: str) -> Any:
        attribute, key = path.split("/")
        return getattr(adata, attribute).get(key)

    for path in anndata_fields.find_replaced_fields(fields, read_element, "adata", force):
        attribute, key = path.split("/")
        del getattr(adata, attribute)[key]
    for path, value in fields.items():
        attribute, key = path.split("/")
        getattr(adata, attribute)[key] = value

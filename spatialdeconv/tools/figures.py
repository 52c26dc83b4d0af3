"""Figures of in-memory results."""

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any

import numpy as np
import pandas as pd
import scipy.sparse as sp

from spatialdeconv.config.figures import ImageSettings, PlotSettings
from spatialdeconv.datatypes.dataset import to_labels
from spatialdeconv.datatypes.map_data import (
    GeneCounts,
    MapData,
    TissueImage,
    build_call_labels,
    select_scores,
    to_sorted_labels,
)
from spatialdeconv.errors import DataError, UsageError
from spatialdeconv.preprocessing.images import build_background, to_rgb
from spatialdeconv.tools.inputs import parse_options, read_obs_column
from spatialdeconv.tools.results import EstimateResult, TableResult

if TYPE_CHECKING:
    from anndata import AnnData
    from matplotlib.figure import Figure


def plot_result(
    adata: AnnData,
    estimate: EstimateResult,
    *results: TableResult,
    region_column: str | None = None,
    image: np.ndarray | bool = True,
    image_scale: float | None = None,
    microns_per_unit: float | None = None,
    **options: Any,
) -> Figure:
    """Return the matplotlib figure that `plot` writes. Its `savefig` keeps text as text in PDF and SVG.

    Parameters
    ----------
    adata
        Supplies the image and the scale factors, in `uns["spatial"]`.
    estimate
        Output of `fit_proportions` or `smooth_proportions`.
    *results
        Residuals, calls or niches of `estimate`, for the kinds that show them.
    region_column
        The column of `obs` that holds the regions.
    image, image_scale
        An array of shape (height, width[, channels]) and its pixels per coordinate unit; or False for no image.
    microns_per_unit
        The unit of the coordinates, for the scale bar.
    **options
        `kind`, `types`, `genes`, `by`, `sample`, `crop`, `shared_scale`, `opacity`, `image_opacity`, `columns`,
        `width`, `height`, `dpi` and `title`, as in the command.
    """
    from spatialdeconv.report.plot_figure import draw_figure, select_sample

    (settings,) = parse_options(options, PlotSettings)
    (image_settings,) = parse_options({"microns_per_unit": microns_per_unit, "hide": image is False}, ImageSettings)
    user_image = None
    if not isinstance(image, bool) and image_scale is not None and 0 < image_scale < np.inf:
        user_image = TissueImage(to_rgb(image, "image"), image_scale)
    elif not isinstance(image, bool) or image_scale is not None:
        raise UsageError("An array as `image` and a positive `image_scale` are required together. Pass both.")
    data = select_sample(_build_map_data(estimate, results, region_column), settings.sample)
    spatial = adata.uns.get("spatial")
    entries = spatial.items() if isinstance(spatial, Mapping) else ()
    libraries = {name: entry for name, entry in entries if isinstance(entry, Mapping) and "scalefactors" in entry}
    background = build_background(libraries, data.positions, image_settings, "adata", user_image)
    return draw_figure(replace(data, background=background), settings)


def _build_map_data(estimate: EstimateResult, results: tuple[TableResult, ...], region_column: str | None) -> MapData:
    slide, final = estimate.source.slide, estimate.result.estimate
    positions = pd.DataFrame(
        {key: final.spot_columns[key] for key in ("x", "y", "sample") if key in final.spot_columns}
    )
    fit = estimate if estimate.result is estimate.fit else replace(estimate, result=estimate.fit)
    estimates = {"independent": fit} | ({} if fit is estimate else {"smoothed": estimate})
    columns, labels = dict(final.spot_columns), dict[str, pd.Categorical]()
    for result in results:
        for table in (result.tables[name] for name in ("spots", "calls") if name in result.tables):
            if not np.array_equal(table["spot"].astype("str"), final.spots):
                raise DataError("results: their spots differ from those of `estimate`. Compute them from `estimate`.")
            columns |= dict(table.items())
            labels |= build_call_labels(table, final.types) if "call" in table else {}
    if region_column is not None:
        columns["region"] = to_labels(read_obs_column(slide, region_column))
    labels |= {f"{name}s": to_sorted_labels(columns[name]) for name in ("region", "niche") if name in columns}
    scores = select_scores(columns)
    loaders = {label: partial(_get_matrix, result) for label, result in estimates.items()}
    is_count_model = estimate.fit.model_fit.likelihood_inputs is not None
    data = MapData("estimate", final.spots, final.types, positions, loaders, scores, labels, is_count_model)
    return replace(data, load_counts=partial(_get_gene_counts, fit)) if is_count_model else data


def _get_matrix(result: EstimateResult, table: str) -> np.ndarray | None:
    if table == "proportions":  # avoids computing every table
        return result.result.estimate.proportions.astype(np.float32)
    return result.tables[table].iloc[:, 1:].to_numpy(np.float32, na_value=np.nan) if table in result.tables else None


def _get_gene_counts(fit: EstimateResult) -> GeneCounts:
    inputs = fit.fit.model_fit.likelihood_inputs
    assert inputs is not None
    counts, genes = inputs.counts, pd.Index(fit.tables["profiles"]["gene"])
    matrix = sp.csr_array((counts.values, counts.genes, counts.indptr), shape=(counts.n_spots, counts.n_genes))
    return GeneCounts.from_gene_table(matrix, genes, inputs.model.profiles, fit.tables["genes"])

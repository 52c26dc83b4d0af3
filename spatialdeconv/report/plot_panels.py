"""The content of each kind of figure of `plot`, as panels of per-spot values. Nothing here uses matplotlib."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import pandas as pd

from spatialdeconv.config.figures import PlotSettings
from spatialdeconv.datatypes.map_data import GeneCounts, MapData, to_sorted_labels
from spatialdeconv.errors import DataError, UsageError, format_suggestion
from spatialdeconv.report import aggregation, palettes
from spatialdeconv.report.components import Legend
from spatialdeconv.report.raster import compute_color_limit, compute_mismatch_limits, compute_proportion_limit

_MARKER_COUNT = 3
_MAX_DEFAULT_ROWS = 6  # for the kinds that draw several panels per type
_MAX_LEGEND_ENTRIES = 100
_MISSING_LAYER_HINTS = {
    "mismatch": "Run `residuals` first.",
    "calls": "Run `classify` first.",
    "niches": "Run `niches` first.",
    "regions": "Pass them with --regions.",
    "sample": "The slide has one sample.",
}


@dataclass(frozen=True)
class ColorScale:
    """A colormap with its limits and label."""

    colormap: tuple[str, ...]
    limits: tuple[float, float]
    label: str


@dataclass(frozen=True)
class Panel:
    """One map.

    `values` has shape (n_spots,): numbers on `scale`, or else indices into `legend` with -1 for missing. For pies, it
    has shape (n_spots, len(legend)).
    """

    title: str
    values: np.ndarray
    scale: ColorScale | None = None
    legend: Legend = ()


def select_types(types: Sequence[str], settings: PlotSettings, mean_proportions: np.ndarray) -> list[int]:
    """Return the indices of `settings.types`, or else of all types in order of decreasing mean."""
    for name in settings.types:
        if name not in types:
            raise UsageError(f"The result has no cell type {name!r}. {format_suggestion(name, types)}")
    indices = [types.index(name) for name in dict.fromkeys(settings.types)]
    return indices or np.argsort(-mean_proportions, kind="stable").tolist()


def group_types(types: Sequence[str], indices: list[int], proportions: np.ndarray) -> tuple[Legend, np.ndarray]:
    """Return the legend and the columns of the types `indices`, followed by the sum of the other types, if any."""
    colors = palettes.build_category_colors(len(types))
    legend, columns = tuple((colors[index], types[index]) for index in indices), proportions[:, indices]
    if len(indices) == len(types):
        return legend, columns
    remainder = np.clip(1 - columns.sum(axis=1), 0, 1)
    return (*legend, (palettes.NEUTRAL_COLOR, "other types")), np.column_stack([columns, remainder])


def get_labels(data: MapData, key: str) -> pd.Categorical:
    """Return the labels `key` of `data`, or its samples for "sample". Raise an error that names what is missing."""
    if key == "sample" and key in data.positions:
        return to_sorted_labels(data.positions["sample"])
    if key in data.labels:
        return data.labels[key]
    if key not in _MISSING_LAYER_HINTS or key == "mismatch":
        raise UsageError(f"Cannot group by {key!r}. {format_suggestion(key, ('regions', 'niches', 'calls', 'sample'))}")
    raise DataError(f"{data.source_name}: has no {key} labels. {_MISSING_LAYER_HINTS[key]}")


def build_panels(data: MapData, settings: PlotSettings) -> tuple[list[Panel], int | None]:
    """Return the maps of `settings.kind`, and the number of panels per row if the kind determines it."""
    proportions = data.load_proportions()
    indices = select_types(data.types, settings, np.nansum(proportions, axis=0))
    row_indices = indices if settings.types else indices[:_MAX_DEFAULT_ROWS]
    match settings.kind:
        case "types":
            panels = [_build_proportion_panel(data.types[index], proportions[:, index]) for index in indices]
            return _share_scale(panels, settings.shared_scale), None
        case "smoothing":
            if len(data.estimates) < 2:
                raise DataError(f"{data.source_name}: lacks a fit and its smoothed result with λ > 0. Run `smooth`.")
            estimates = {"independent": data.load_proportions("independent"), "smoothed": proportions}
            panels = []
            for index in row_indices:
                name = data.types[index]
                pair = [_build_proportion_panel(f"{name}, {key}", rows[:, index]) for key, rows in estimates.items()]
                panels += _share_scale(pair, True)
            return _share_scale(panels, settings.shared_scale), 2 if len(panels) <= 4 else 4
        case "intervals":
            lower, upper = data.load_bounds(data.final_label, proportions)
            label = "Width of the 90% interval (points)"
            panels = [
                _build_proportion_panel(data.types[index], upper[:, index] - lower[:, index], label, is_error=True)
                for index in indices
            ]
            return _share_scale(panels, settings.shared_scale), None
        case "markers":
            return _build_marker_panels(data, settings, row_indices, proportions)
        case "pies":
            legend, columns = group_types(data.types, indices, proportions)
            return [Panel("", columns, legend=legend)], None
        case "dominant":
            labels = pd.Categorical.from_codes(aggregation.find_dominant_types(proportions), pd.Index(data.types))
            return [_build_type_label_panel("Dominant type", labels, indices)], None
        case "calls":
            calls = _build_label_panel(data, "calls")
            return [calls, _build_type_label_panel("Singlets by type", data.labels["singlets"], indices)], None
        case "mismatch":
            return _build_mismatch_panels(data), None
        case _:
            return [_build_label_panel(data, settings.kind)], None


def _build_proportion_panel(
    title: str, values: np.ndarray, label: str = "RNA proportion (%)", is_error: bool = False
) -> Panel:
    colormap = palettes.ERROR_COLORMAP if is_error else palettes.PROPORTION_COLORMAP
    return Panel(title, 100 * values, ColorScale(colormap, (0, 100 * compute_proportion_limit(values)), label))


def _share_scale(panels: list[Panel], is_shared: bool) -> list[Panel]:
    """Give all `panels` the widest of their scales, as one object, which is then drawn once if no other remains."""
    scale = max((panel.scale for panel in panels if panel.scale), key=lambda scale: scale.limits[1])
    return [replace(panel, scale=scale) for panel in panels] if is_shared else panels


def _build_label_panel(data: MapData, key: str) -> Panel:
    labels = aggregation.limit_categories(get_labels(data, key), _MAX_LEGEND_ENTRIES)
    colors = palettes.build_label_colors(key, len(labels.categories))
    return Panel(key.capitalize(), labels.codes, legend=tuple(zip(colors, labels.categories, strict=True)))


def _build_type_label_panel(title: str, labels: pd.Categorical, indices: list[int]) -> Panel:
    """Color the types `indices` that occur in `labels`, whose categories are all types. Others are gray."""
    types, occurring = list(labels.categories), set(np.unique(labels.codes).tolist()) - {-1}
    indices = [index for index in indices if index in occurring]
    legend = group_types(types, indices, np.empty((0, len(types))))[0][: len(occurring)]
    codes = np.append(np.full(len(types), len(indices)), -1)
    codes[indices] = np.arange(len(indices))
    return Panel(title, codes[labels.codes], legend=legend)


def _build_mismatch_panels(data: MapData) -> list[Panel]:
    if "mismatch" not in data.scores:
        raise DataError(f"{data.source_name}: has no mismatch scores. {_MISSING_LAYER_HINTS['mismatch']}")
    scores = data.scores["mismatch"]
    scale = ColorScale(palettes.ERROR_COLORMAP, compute_mismatch_limits(scores, data.is_count_model), "Mismatch score")
    panels = [Panel("Mismatch", scores, scale)]
    if "unexplained" in data.scores:
        panels.append(_build_proportion_panel("Unexplained RNA", data.scores["unexplained"], "% of RNA", True))
    return panels


def _build_marker_panels(
    data: MapData, settings: PlotSettings, indices: list[int], proportions: np.ndarray
) -> tuple[list[Panel], int]:
    """Return one row per type: its proportions, then the measured expression of each gene."""
    if data.load_counts is None:
        raise DataError(f"{data.source_name}: markers require the result of `fit` with the count model. Run that.")
    if settings.genes and len(settings.types) != 1:
        raise UsageError("`genes` (--gene) requires exactly one cell type (--type).")
    gene_counts = data.load_counts()
    for gene in settings.genes:
        if gene not in gene_counts.genes:
            raise UsageError(f"{gene!r} is not a gene of the fit. {format_suggestion(gene, gene_counts.genes)}")
    totals = gene_counts.counts.sum(axis=1).astype(np.float32)
    totals[totals == 0] = np.nan
    type_panels = [_build_proportion_panel(data.types[index], proportions[:, index]) for index in indices]
    panels = []
    for index, type_panel in zip(indices, _share_scale(type_panels, settings.shared_scale), strict=True):
        panels.append(type_panel)
        columns = [gene_counts.genes.get_loc(gene) for gene in settings.genes]
        columns = columns or _rank_markers(gene_counts, index, data.types[index])[:_MARKER_COUNT].tolist()
        for column, counts in zip(columns, gene_counts.counts[:, columns].toarray().T, strict=True):
            values = 1000 * counts.astype(np.float32) / totals
            scale = ColorScale(palettes.ERROR_COLORMAP, (0, compute_color_limit(values)), "Counts per 1,000")
            panels.append(Panel(gene_counts.genes[column], values, scale))
    return panels, len(panels) // len(indices)


def _rank_markers(gene_counts: GeneCounts, type_index: int, type_name: str) -> np.ndarray:
    """Sort genes: first the type's markers in the reference, then by the root-scale margin over every other type."""
    roots = np.sqrt(gene_counts.profiles)
    margins = roots[:, type_index] - np.delete(roots, type_index, axis=1).max(axis=1, initial=0)
    return np.lexsort((np.asarray(gene_counts.genes, str), -margins, gene_counts.marker_of != type_name))

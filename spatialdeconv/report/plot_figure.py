"""The matplotlib figures of `plot`. No global state of matplotlib or pyplot is changed."""

import io
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import matplotlib as mpl
import numpy as np
import pandas as pd
from matplotlib.axes import Axes
from matplotlib.figure import Figure
from matplotlib.patches import Patch

from spatialdeconv.config.figures import PlotSettings
from spatialdeconv.datatypes.map_data import MapData
from spatialdeconv.errors import UsageError, format_suggestion
from spatialdeconv.report import aggregation, plot_panels
from spatialdeconv.report.components import Legend
from spatialdeconv.report.palettes import select_text_color
from spatialdeconv.report.plot_maps import MapPainter, build_mappable
from spatialdeconv.report.templating import escape_control_characters

_MILLIMETERS_PER_INCH = 25.4
_MAX_PIXELS = 200_000_000
_MAX_BARS = 200
_CHARACTER_INCHES = 0.06  # at the font size of _STYLE
_LINE_INCHES = 0.145
_MIN_LABELED_PROPORTION = 0.06
_STYLE: dict[Any, Any] = {
    "font.size": 7,
    "axes.titlesize": 8,
    "axes.titlepad": 3,
    "axes.linewidth": 0.5,
    "xtick.major.width": 0.5,
    "xtick.major.size": 2,
    "legend.frameon": False,
    "legend.handlelength": 1,
    "legend.handletextpad": 0.5,
    "legend.columnspacing": 1.2,
    "legend.labelspacing": 0.4,
    "text.parse_math": False,  # `$` in a name is literal
    "text.usetex": False,
    "svg.fonttype": "none",  # text stays text
    "pdf.fonttype": 42,
    "svg.hashsalt": "spatialdeconv",  # deterministic element IDs
}


class PlotFigure(Figure):
    """A figure that keeps its text as text in PDF and SVG, and displays in a notebook without pyplot."""

    def savefig(self, *arguments: Any, **options: Any) -> None:
        """Save the figure, as `matplotlib.figure.Figure.savefig` does."""
        with mpl.rc_context(_STYLE):
            super().savefig(*arguments, **options)

    def _repr_png_(self) -> bytes:
        self.savefig(buffer := io.BytesIO(), format="png", dpi=120)
        return buffer.getvalue()


def draw_figure(data: MapData, settings: PlotSettings) -> Figure:
    """Draw the figure of `settings.kind`. `data` is already restricted to `settings.sample`."""
    if settings.kind == "composition":
        return _draw_slide_composition(data, settings)
    panels, n_columns = plot_panels.build_panels(data, settings)
    painter = MapPainter(data, settings, len(panels))
    if not (n_columns := settings.columns or n_columns):
        n_columns = len(panels) if len(panels) <= 3 else math.ceil(math.sqrt(len(panels) * painter.aspect_ratio))
        n_columns = math.ceil(len(panels) / math.ceil(len(panels) / n_columns))  # balances the rows
    n_columns = min(n_columns, len(panels))
    n_rows, panel_width = math.ceil(len(panels) / n_columns), settings.width / _MILLIMETERS_PER_INCH / n_columns
    painter.panel_width_pixels = max(int(panel_width * settings.dpi), 1)
    is_scale_shared = len(panels) > 1 and all(panel.scale and panel.scale is panels[0].scale for panel in panels)
    legend_rows = max(_arrange_legend(panel.legend, panel_width)[1] for panel in panels)
    key_height = 0 if is_scale_shared else legend_rows * _LINE_INCHES + 0.1 if legend_rows else 0.38
    row_height = (panel_width - 0.08) * min(painter.aspect_ratio, 2) + 0.24 + key_height
    with mpl.rc_context(_STYLE):
        figure = _create_figure(settings, n_rows * row_height + 0.5 * is_scale_shared)
        all_axes = [figure.add_subplot(n_rows, n_columns, index + 1) for index in range(len(panels))]
        for axes, panel in zip(all_axes, panels, strict=True):
            painter.draw_panel(axes, panel, has_scale_bar=axes is all_axes[0])
            if panel.scale is None:
                _draw_legend(axes, panel.legend, panel_width)
            elif not is_scale_shared:
                thickness = 0.06 / (panel_width * painter.aspect_ratio)
                bar_axes = axes.inset_axes((0.15, -1.5 * thickness, 0.7, thickness))
                bar = figure.colorbar(build_mappable(panel.scale), bar_axes, orientation="horizontal")
                bar.set_label(panel.scale.label, labelpad=1)
        if is_scale_shared and (scale := panels[0].scale):
            options: dict[str, Any] = {"location": "bottom", "shrink": 0.35, "aspect": 35, "pad": 0.01}
            figure.colorbar(build_mappable(scale), ax=all_axes, label=scale.label, **options)
    return figure


def select_sample(data: MapData, sample: str | None) -> MapData:
    """Remove the coordinates of all spots outside `sample`. Color scales remain those of the whole slide."""
    if sample is None:
        return data
    if "sample" not in data.positions:
        raise UsageError(f"{data.source_name}: contains a single sample. Remove `sample` (--sample).")
    if not (mask := (samples := data.positions["sample"].astype("str")) == sample).any():
        raise UsageError(f"{data.source_name}: has no sample {sample!r}. {format_suggestion(sample, samples.unique())}")
    positions = data.positions.drop(columns="sample").where(mask, axis=0).assign(sample=sample)
    return replace(data, positions=positions, selection=mask.to_numpy())


def draw_composition(groups: Sequence[str], types: Sequence[str], means: np.ndarray, settings: PlotSettings) -> Figure:
    """Draw one stacked bar per group, from mean proportions of shape (n_groups, n_types)."""
    legend, columns = plot_panels.group_types(types, plot_panels.select_types(types, settings, means.sum(0)), means)
    width = settings.width / _MILLIMETERS_PER_INCH
    n_legend_columns, n_legend_rows = _arrange_legend(legend, width)
    with mpl.rc_context(_STYLE):
        figure = _create_figure(settings, 0.24 * len(groups) + 0.6 + n_legend_rows * _LINE_INCHES)
        axes, rows = figure.add_subplot(), np.arange(len(groups))
        for (color, _), widths, ends in zip(legend, 100 * columns.T, 100 * columns.cumsum(axis=1).T, strict=True):
            bars = axes.barh(rows, widths, left=ends - widths, color=color, edgecolor="white", linewidth=0.4)
            labels = [f"{value:.0f}" if value >= 100 * _MIN_LABELED_PROPORTION else "" for value in widths]
            axes.bar_label(bars, labels, label_type="center", color=select_text_color(color))
        axes.set_yticks(rows, list(map(escape_control_characters, groups)))
        axes.set(xlim=(0, 100), ylim=(len(groups) - 0.5, -0.5), xlabel="Mean RNA proportion (%)")
        axes.spines[["left", "top", "right"]].set_visible(False)
        axes.tick_params(axis="y", length=0)
        figure.legend(*_build_legend_entries(legend), loc="outside lower center", ncols=n_legend_columns)
    return figure


def _draw_slide_composition(data: MapData, settings: PlotSettings) -> Figure:
    """Group by `settings.by`, or else by the first of regions, niches and samples that the slide has."""
    available = [key for key in ("regions", "niches", "sample") if key in data.labels or key in data.positions]
    labels = pd.Categorical.from_codes(np.zeros(len(data.spots), np.int8), pd.Index(["All spots"]))
    if key := settings.by or next(iter(available), None):
        labels = aggregation.limit_categories(plot_panels.get_labels(data, key), _MAX_BARS)
    mask = np.full(len(labels), True) if data.selection is None else data.selection
    if settings.crop:
        left, top, right, bottom = settings.crop
        x, y = data.positions.reindex(columns=["x", "y"]).to_numpy(float).T
        mask = mask & (x >= left) & (x <= right) & (y >= top) & (y <= bottom)
    means, counts = aggregation.compute_composition(labels[mask], data.load_proportions()[mask])
    if not counts.any():
        raise UsageError(f"{data.source_name}: no selected spot has both a label and an estimate. Check the crop.")
    groups = [f"{name} (n = {count:,})" for name, count in zip(labels.categories, counts, strict=True) if count]
    return draw_composition(groups, data.types, means[counts > 0], settings)


def _create_figure(settings: PlotSettings, default_height_inches: float) -> Figure:
    width = settings.width / _MILLIMETERS_PER_INCH
    height = default_height_inches + 0.25 * bool(settings.title)
    height = settings.height / _MILLIMETERS_PER_INCH if settings.height else height
    if (n_pixels := width * height * settings.dpi**2) > _MAX_PIXELS:
        raise UsageError(f"The figure has {n_pixels:,.0f} pixels; the limit is {_MAX_PIXELS:,}. Reduce `dpi` (--dpi).")
    # matplotlib truncates the size to whole pixels, so a rounding error would otherwise remove one.
    figure = PlotFigure((width + 1e-9, height + 1e-9), settings.dpi, layout="constrained")
    if settings.title:
        figure.suptitle(escape_control_characters(settings.title), size=10)
    return figure


def _arrange_legend(legend: Legend, width_inches: float) -> tuple[int, int]:
    """Return the number of columns and rows with which `legend` fits `width_inches`."""
    entry_width = max((len(name) for _, name in legend), default=0) * _CHARACTER_INCHES + 0.24
    n_columns = max(min(int(width_inches / entry_width), len(legend)), 1)
    return n_columns, math.ceil(len(legend) / n_columns)


def _build_legend_entries(legend: Legend) -> tuple[list[Patch], list[str]]:
    return [Patch(facecolor=color) for color, _ in legend], [escape_control_characters(name) for _, name in legend]


def _draw_legend(axes: Axes, legend: Legend, width_inches: float) -> None:
    if legend:
        options: dict[str, Any] = {"loc": "upper center", "bbox_to_anchor": (0.5, 0)}
        axes.legend(*_build_legend_entries(legend), ncols=_arrange_legend(legend, width_inches)[0], **options)

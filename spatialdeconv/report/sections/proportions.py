"""The sections on the proportions: a map per type, the dominant type, and standard errors."""

import math
import re
from dataclasses import dataclass
from functools import partial

import numpy as np
import pandas as pd

from spatialdeconv.report.components import Card, ReportSection, build_table
from spatialdeconv.report.palettes import CATEGORY_COLORS, NEUTRAL_COLOR, PROPORTION_COLORMAP, build_category_colors
from spatialdeconv.report.raster import Canvas, SpotLayout, compute_color_limit, compute_proportion_limit
from spatialdeconv.runtime.threads import map_in_order
from spatialdeconv.storage.result_directory import Result

_MAX_TOTAL_TYPE_MAP_PIXELS = 4_000_000  # keeps the page under 15 MB even if every map is incompressible
_MAX_TYPE_MAP_SIDE_PIXELS = 400
_MAX_TYPES_PER_MAP = 9
_MAX_DOMINANT_MAPS = 12


@dataclass(frozen=True)
class EstimateSummary:
    """Reductions of one result's per-spot tables, which are released afterwards to limit peak memory."""

    label: str  # "independent" or "smoothed"
    types: tuple[str, ...]
    n_spots: int
    n_estimated: int
    mean_proportions: np.ndarray  # (n_types,)
    dominant_fractions: np.ndarray  # (n_types,) fraction of spots in which each type is dominant
    dominant_errors: np.ndarray  # (n_spots,) standard error of the dominant type's proportion
    bin_proportions: np.ndarray  # (n_types, n_bins) on the type canvas; empty without coordinates
    bin_dominant_types: np.ndarray  # (n_bins,) on the main canvas, -1 without an estimate; empty without coordinates


def build_type_canvas(layout: SpotLayout, n_types: int) -> Canvas:
    """Return the largest canvas on which two maps per type fit the pixel budget of the page."""
    return Canvas(layout, min(int(np.sqrt(_MAX_TOTAL_TYPE_MAP_PIXELS / (2 * n_types))), _MAX_TYPE_MAP_SIDE_PIXELS))


def summarize_estimate(result: Result, type_canvas: Canvas | None, canvas: Canvas | None) -> EstimateSummary:
    """Read the proportions and standard errors of a fit or a smoothed result, one table at a time."""
    proportions = result.matrix("proportions", np.float32)
    has_estimate = ~np.isnan(proportions[:, 0])
    proportions[~has_estimate] = 0
    dominant_types = proportions.argmax(axis=1)
    n_spots, n_estimated = len(has_estimate), int(has_estimate.sum())
    bin_proportions = bin_dominant_types = np.empty(0)
    if type_canvas is not None and canvas is not None:
        bin_proportions = np.ascontiguousarray(type_canvas.compute_bin_means(proportions, has_estimate))
        bin_sums = canvas.membership @ proportions
        bin_dominant_types = np.where(bin_sums.any(axis=1), bin_sums.argmax(axis=1), -1)
    means = proportions.sum(axis=0, dtype=float) / max(n_estimated, 1)
    del proportions
    errors = result.matrix("standard_errors", np.float32)[np.arange(n_spots), dominant_types]
    fractions = np.bincount(dominant_types[has_estimate], minlength=len(means)) / max(n_estimated, 1)
    label = "independent" if result.run_record.step == "fit" else "smoothed"
    return EstimateSummary(
        label, result.types(), n_spots, n_estimated, means, fractions, errors, bin_proportions, bin_dominant_types
    )


def build_type_section(summaries: list[EstimateSummary], canvas: Canvas, verdicts: dict[str, str]) -> ReportSection:
    """Build one card per type, with a map per summary and the type's sweep verdict, if any."""
    final = summaries[-1]

    def build_card(type_index: int) -> Card:
        name = final.types[type_index]
        bin_values = {summary.label: summary.bin_proportions[type_index] for summary in summaries}
        limit = compute_proportion_limit(*bin_values.values())
        prefix = f"type_{type_index + 1:02d}_{re.sub(r'[^A-Za-z0-9]+', '_', name).strip('_')[:40]}"
        maps = []
        for label, values in bin_values.items():
            arguments = f"{prefix}_{label}", f"{name}, {label}", values
            maps.append(canvas.render_continuous_map(*arguments, limit, colormap=PROPORTION_COLORMAP, caption=label))
        verdict = f" · sweep: {verdicts[name]}" if name in verdicts else ""
        return Card(maps, name, [f"Mean RNA proportion {final.mean_proportions[type_index]:.1%}{verdict}"])

    sentences = [
        "RNA proportion of each type per spot, in order of decreasing mean. Each type has its own color scale, and "
        "gray spots have no estimate."
    ]
    if len(summaries) > 1:
        sentences.append("The prior itself induces smoothness, so confirm a pattern in the independent fit.")
    cards = list(map_in_order(build_card, np.argsort(-final.mean_proportions, kind="stable").tolist()))
    return ReportSection("types", "Cell types", sentences, cards)


def build_dominant_section(summaries: list[EstimateSummary], canvas: Canvas) -> ReportSection:
    """Map the dominant type per summary or, with more types than colors, in several maps of the last summary."""
    final = summaries[-1]
    order = np.argsort(-final.dominant_fractions, kind="stable")
    order = order[np.any([summary.dominant_fractions[order] > 0 for summary in summaries], axis=0)]
    section = ReportSection("dominant", "Dominant type", ["The type with the largest proportion in each spot."])

    def add_map(summary: EstimateSummary, type_indices: np.ndarray, file_stem: str, title: str) -> None:
        colors = build_category_colors(len(final.types))
        legend = tuple((colors[index], final.types[index]) for index in type_indices)
        legend += ((NEUTRAL_COLOR, "other type"),) if len(type_indices) < len(order) else ()
        codes = np.append(np.full(len(final.types), len(type_indices)), -1)
        codes[type_indices] = np.arange(len(type_indices))
        pixels = canvas.rasterize_codes(codes[summary.bin_dominant_types])
        section.cards.append(Card([canvas.render_categorical_map(file_stem, title, pixels, legend)]))

    if len(order) <= len(CATEGORY_COLORS):
        for summary in summaries:
            add_map(summary, order, f"dominant_{summary.label}", f"Dominant type, {summary.label}")
        return section
    group_size = math.ceil(len(order) / math.ceil(len(order) / _MAX_TYPES_PER_MAP))
    for start in range(0, len(order), group_size)[:_MAX_DOMINANT_MAPS]:
        group = order[start : start + group_size]
        add_map(final, group, f"dominant_{start + 1:02d}", f"Types ranked {start + 1} to {start + len(group)}")
    section.sentences.append(f"Each map shows a subset of the types of the {final.label} result, most frequent first.")
    return section


def build_uncertainty_section(summaries: list[EstimateSummary], canvas: Canvas) -> ReportSection:
    """Map the standard error of the dominant type, on one color scale for all summaries."""
    errors = {summary.label: canvas.compute_bin_means(summary.dominant_errors) for summary in summaries}
    limit = compute_color_limit(*errors.values())
    render_map = partial(canvas.render_continuous_map, max_value=limit, max_label=f"± {100 * limit:.3g} points")
    cards = [Card([render_map(f"error_{label}", f"Standard error, {label}", errors[label])]) for label in errors]
    sentences = [
        "Standard error of the dominant type's proportion, in percentage points. It does not account for types that "
        "are missing from the reference."
    ]
    if len(summaries) > 1:
        sentences.append(
            "Smoothed errors are narrower because of the prior, not because of new data. For a conservative interval, "
            "use the independent errors."
        )
    return ReportSection("uncertainty", "Uncertainty", sentences, cards)


def build_type_table_section(final: EstimateSummary) -> ReportSection:
    """Tabulate the mean proportions, for spots without coordinates."""
    frame = pd.DataFrame({"type": final.types, "mean": final.mean_proportions, "dominant": final.dominant_fractions})
    columns = {"type": ("Type", ""), "mean": ("Mean RNA proportion", ".1%"), "dominant": ("Dominant in", ".1%")}
    frame = frame.sort_values("mean", ascending=False, kind="stable")
    tables = [build_table(f"The {final.label} result", frame, columns)]
    return ReportSection("types", "Cell types", ["The spots have no coordinates, so there are no maps."], [], tables)

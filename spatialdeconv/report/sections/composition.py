"""The section on the composition of the slide, and of its samples and regions."""

import numpy as np
import pandas as pd

from spatialdeconv.datatypes.map_data import MapData, to_sorted_labels
from spatialdeconv.report.aggregation import compute_composition, limit_categories
from spatialdeconv.report.components import Card, ReportSection, StackedBars, format_count
from spatialdeconv.report.palettes import build_category_colors
from spatialdeconv.report.raster import Canvas

_MAX_GROUPS = 40


def build_composition_section(data: MapData, mean_proportions: np.ndarray, canvas: Canvas | None) -> ReportSection:
    """Draw a bar for the slide, whose mean is `mean_proportions`, and one per sample and region."""
    order = np.argsort(-mean_proportions, kind="stable")
    rows = [("All spots", format_count(len(data.spots), "spot"), mean_proportions[order].tolist())]
    groupings: list[pd.Categorical] = []
    if "sample" in data.positions and data.positions["sample"].nunique() > 1:
        groupings.append(to_sorted_labels(data.positions["sample"]).rename_categories("Sample {}".format))
    if (regions := data.labels.get("regions")) is not None:
        groupings.append(regions := limit_categories(regions, _MAX_GROUPS))
    proportions = data.load_proportions() if groupings else np.empty(0)
    for labels in (limit_categories(labels, _MAX_GROUPS) for labels in groupings):
        for name, means, n_spots in zip(labels.categories, *compute_composition(labels, proportions), strict=True):
            if n_spots:
                rows.append((name, format_count(n_spots, "spot"), means[order].tolist()))
    colors = build_category_colors(len(data.types))
    bars = StackedBars(tuple((colors[index], data.types[index]) for index in order), rows)
    title = "Composition" if regions is None else "Composition by region"
    section = ReportSection(
        "composition", title, [f"Mean RNA proportions of the {data.final_label} result."], bars=bars
    )
    if regions is None:
        section.sentences.append("Pass --regions to `residuals` to divide them by annotated region.")
    elif canvas is not None:
        section.cards.append(Card([canvas.render_label_map("regions", "Regions", regions)]))
    return section

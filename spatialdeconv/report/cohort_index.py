"""The index page of a cohort: one self-contained file that links to the report of each sample."""

from collections.abc import Mapping, Sequence
from typing import Any

import pandas as pd

from spatialdeconv.report.components import build_table
from spatialdeconv.report.palettes import build_category_colors
from spatialdeconv.report.templating import get_environment

WHOLE_SLIDE = "all"  # the `region` of the composition rows that cover an entire slide
_AGREEMENT_COLUMNS = {
    "annotation": ("Annotation", ""),
    "n_pairs": ("Pairs", ","),
    "distance_within": ("Distance, same value", ".1%"),
    "distance_between": ("Distance, other values", ".1%"),
    "nearest_agreement": ("Nearest sample agrees", ".0%"),
    "farthest_a": ("Least similar pair", ""),
    "farthest_b": ("and", ""),
    "farthest_distance": ("Their distance", ".1%"),
}


def render_cohort_index(
    samples: Sequence[Mapping[str, Any]],
    status: pd.DataFrame,
    composition: pd.DataFrame,
    agreement: pd.DataFrame,
    warnings: Mapping[str, list[str]],
    table_format: str,
) -> str:
    """Return the HTML of the index page.

    Parameters
    ----------
    samples
        Per sample: `name`, `annotations`, `error` and, unless it failed, `directories` by step and `has_report`.
    status, composition, agreement
        The combined tables. `status` has one row per entry of `samples`.
    warnings
        Messages by sample name.
    table_format
        File extension of the combined tables.
    """
    types = composition["cell_type"].unique()
    colors = dict(zip(types, build_category_colors(len(types)), strict=True))  # as in the samples' reports
    means = composition[composition["region"] == WHOLE_SLIDE].groupby("cell_type")["mean_proportion"].mean()
    order = means.sort_values(ascending=False, kind="stable").index
    bars: dict[str, dict[str, Any]] = {}
    for (region, sample), rows in composition.groupby(["region", "sample"], sort=False):
        proportions = rows.set_index("cell_type")["mean_proportion"].reindex(order, fill_value=0).tolist()
        bars.setdefault(region, {})[sample] = {"n_spots": rows["n_spots"].iloc[0], "proportions": proportions}
    template = get_environment().get_template("cohort.html")
    return template.render(
        samples=[{**row, **sample} for sample, row in zip(samples, status.to_dict("records"), strict=True)],
        annotations=list(dict.fromkeys(name for sample in samples for name in sample["annotations"])),
        whole_slide=bars.pop(WHOLE_SLIDE, {}),
        regions=bars,
        agreement=build_table("Agreement between replicates", agreement, _AGREEMENT_COLUMNS),
        legend=[(colors[name], name) for name in order],
        warnings=_group_warnings(warnings, [sample["name"] for sample in samples if not sample["error"]]),
        table_format=table_format,
    )


def _group_warnings(warnings: Mapping[str, list[str]], sample_names: list[str]) -> list[tuple[str, str]]:
    """Return each distinct message once, with its samples; those that affect the most samples come first."""
    names_by_message: dict[str, list[str]] = {}
    for name, messages in warnings.items():
        for message in dict.fromkeys(messages):
            names_by_message.setdefault(message, []).extend([name] if name in sample_names else sample_names)
    entries = sorted(names_by_message.items(), key=lambda entry: -len(entry[1]))
    return [("All samples" if {*names} == {*sample_names} else ", ".join(names), text) for text, names in entries]

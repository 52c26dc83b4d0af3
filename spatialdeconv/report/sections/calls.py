"""The section on singlet and doublet calls."""

import numpy as np
import pandas as pd

from spatialdeconv.datatypes.table_specs import CALL_NAMES
from spatialdeconv.report.components import Card, ReportSection, build_table
from spatialdeconv.report.palettes import CALL_COLORS
from spatialdeconv.report.raster import Canvas
from spatialdeconv.storage.result_directory import Result

_MAX_TYPE_ROWS = 40
_MAX_PAIR_ROWS = 10
_COUNT_COLUMNS = {"size": ("Spots", ","), "mean": ("Mean probability", ".2f")}


def build_calls_section(result: Result | None, canvas: Canvas | None) -> ReportSection | None:
    """Map the calls, and count the singlets by type and the doublets by pair."""
    if result is None:
        return None
    calls = result.table("calls", ["call", "probability", "first_type", "second_type"])
    codes = pd.Index(CALL_NAMES).get_indexer(calls["call"])
    fractions = ", ".join(f"{np.mean(codes == code):.1%} {name}" for code, name in enumerate(CALL_NAMES))
    min_probability = result.run_record.config["classify"]["min_probability"]
    sentences = [
        f"The spots are {fractions}.",
        "A type counts as present from 20% of a spot's RNA. A spot is uncertain if its best call has a probability "
        f"below {min_probability:g}, if it has no counts, or if the reference explains less than half of them.",
    ]
    section = ReportSection("calls", "Singlets and doublets", sentences)
    if canvas is not None and canvas.membership.shape[1] == len(codes):
        bin_codes = (canvas.membership @ np.eye(len(CALL_NAMES), dtype=np.float32)[codes]).argmax(axis=1)
        legend = tuple(zip(CALL_COLORS, CALL_NAMES, strict=True))
        pixels = canvas.rasterize_codes(bin_codes)
        section.cards.append(Card([canvas.render_categorical_map("calls", "Most frequent call", pixels, legend)]))
    for name, title, columns, max_rows in (
        ("singlet", "Singlets", {"first_type": ("Type", "")}, _MAX_TYPE_ROWS),
        (
            "doublet",
            "Doublets",
            {"first_type": ("Larger type", ""), "second_type": ("Smaller type", "")},
            _MAX_PAIR_ROWS,
        ),
    ):
        groups = calls[calls["call"] == name].groupby(list(columns), observed=True)["probability"]
        counts = groups.agg(["size", "mean"]).reset_index().sort_values("size", ascending=False, kind="stable")
        section.tables.append(build_table(title, counts, columns | _COUNT_COLUMNS, max_rows))
    return section

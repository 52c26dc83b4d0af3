"""Regions of spots, from a table or from a column of the slide."""

from pathlib import Path

import pandas as pd

from spatialdeconv.config.inputs import SpotsSource
from spatialdeconv.datatypes.containers import Slide
from spatialdeconv.datatypes.dataset import to_labels
from spatialdeconv.datatypes.names import find_name, resolve_name
from spatialdeconv.errors import DataError, format_name_list
from spatialdeconv.preprocessing.name_matching import merge_label_spellings
from spatialdeconv.readers.slide import read_slide

REGION_COLUMNS = ("region", "label", "layer", "niche")


def read_slide_regions(path: Path, column: str | None, slide: Slide | None = None) -> pd.Series:
    """Read a column of the slide at `path` as labels indexed by spot. `slide` is that slide, if it has been read."""
    slide = slide or read_slide(SpotsSource(path=path), require_counts=False)
    if (column := column or find_name(slide.annotations, *REGION_COLUMNS)) is None:
        columns = format_name_list(slide.annotations, 20) or "none"
        raise DataError(f"{path}: has no column `region`. Set --region-column; the columns are {columns}.")
    labels = to_labels(slide.annotations[resolve_name(slide.annotations, column, path)]())
    return pd.Series(merge_label_spellings(labels, path), slide.spots, name=column)

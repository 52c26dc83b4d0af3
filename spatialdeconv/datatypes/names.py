"""Arrow-backed name indexes, header normalization, and recognized column names."""

import re
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from spatialdeconv.errors import DataError, format_name_list, format_suggestion

# Normalized headers of key columns, in order of priority.
SPOT_KEYS: tuple[str, ...] = (
    "spot",
    "spotid",
    "spots",
    "barcode",
    "barcodes",
    "cellid",
    "cell",
    "cells",
    "cellbarcode",
    "bead",
    "bin",
)
SPOT_KEYS += ("entityid", "spotname", "cellname", "spotbarcode", "beadbarcode")
GENE_KEYS = ("gene", "genes", "geneid", "geneids", "ensemblid", "genesymbol", "genename", "symbol", "feature")
TYPE_KEYS = ("celltype", "celltypes", "type", "cluster", "label")
BARCODE_PATTERN = re.compile(r"[ACGTN]{10}|^[a-p]{8}[-.]1$|^s_\d+um_|^cellid_")
VISIUM_COLUMNS = ["barcode", "in_tissue", "array_row", "array_col", "pxl_row_in_fullres", "pxl_col_in_fullres"]
# Headers of (x, y) columns written by vendors and by Seurat, in order of priority.
COORDINATE_COLUMN_PAIRS = (
    ("pxl_col_in_fullres", "pxl_row_in_fullres"),
    ("x_centroid", "y_centroid"),
    ("x", "y"),
    ("xcoord", "ycoord"),
    ("imagecol", "imagerow"),
    ("center_x", "center_y"),
    ("centroid_x", "centroid_y"),
    ("spatial_1", "spatial_2"),
    ("spatial_x", "spatial_y"),
    ("x_um", "y_um"),
    ("pixel_x", "pixel_y"),
    ("CenterX_global_px", "CenterY_global_px"),
    ("x_global_px", "y_global_px"),
    ("global_x", "global_y"),
    ("x_slide_mm", "y_slide_mm"),
    ("x_location", "y_location"),
    ("x_position", "y_position"),
    ("x_coordinate", "y_coordinate"),
    ("x_pixel", "y_pixel"),
    ("x_pos", "y_pos"),
    ("pos_x", "pos_y"),
    ("coord_x", "coord_y"),
    ("sdimx", "sdimy"),
    ("array_col", "array_row"),
)


def normalize_header(name: str) -> str:
    """Return `name` case-folded, without whitespace and the characters `_.#-`."""
    return re.sub(r"[\s_.#-]", "", name).casefold()


def find_name(names: Iterable[str], *candidates: str) -> str | None:
    """Return the entry of `names` that matches the earliest candidate, exactly or after `normalize_header`."""
    names = list(names)
    names_by_normalized = {normalize_header(name): name for name in reversed(names)}
    for candidate in candidates:
        if (match := names_by_normalized.get(normalize_header(candidate))) is not None:
            return candidate if candidate in names else match
    return None


def resolve_name(names: Iterable[str], requested: str, source_name: object, noun: str = "column") -> str:
    """Return the result of `find_name` for `requested`, or raise `DataError` with a suggestion."""
    names = list(names)
    if (match := find_name(names, requested)) is None:
        raise DataError(f"{source_name}: has no {noun} {requested!r}. {format_suggestion(requested, names)}")
    return match


def find_coordinate_columns(names: Iterable[str]) -> tuple[str, str] | None:
    """Return the entries of `names` that match the earliest pair of COORDINATE_COLUMN_PAIRS."""
    names_by_normalized = {normalize_header(str(name)): name for name in names}
    for x_key, y_key in (map(normalize_header, pair) for pair in COORDINATE_COLUMN_PAIRS):
        if x_key in names_by_normalized and y_key in names_by_normalized:
            return names_by_normalized[x_key], names_by_normalized[y_key]
    return None


def to_arrow_strings(values: Any) -> pa.ChunkedArray:
    """Convert an array-like to an Arrow array of dtype large_string."""
    array = values if isinstance(values, pa.Array | pa.ChunkedArray) else pa.array(values, from_pandas=True)
    return pa.chunked_array([array] if isinstance(array, pa.Array) else array).cast(pa.large_string())


def to_string_index(values: Any) -> pd.Index:
    """Convert an array-like to an Arrow-backed index, which needs a third of the memory of Python strings."""
    return pd.Index(pd.arrays.ArrowStringArray(to_arrow_strings(values)))


def has_duplicates(names: pd.Index) -> bool:
    """Return whether any name occurs more than once, without creating Python strings."""
    strings = to_arrow_strings(names)
    # Most vendor files are strictly ascending, which proves uniqueness without hashing.
    is_ascending = pc.all(pc.less(strings[:-1], strings[1:]), min_count=0).as_py()
    return not is_ascending and len(pc.unique(strings)) < len(strings)


def validate_unique(names: pd.Index, source_name: object, noun: str = "spot") -> None:
    """Raise `DataError` if `names` contains duplicates."""
    if has_duplicates(names):
        duplicates = format_name_list(names[names.duplicated()].unique())
        raise DataError(f"{source_name}: lists a {noun} more than once ({duplicates}). Keep one row per {noun}.")


def escape_type_name(name: str, key: str = "spot") -> str:
    """Append `_` to a type name that matches the pattern `key` plus any underscores. The mapping is reversible."""
    return name + "_" if re.fullmatch(f"{key}_*", name) else name


def unescape_type_name(column: str, key: str = "spot") -> str:
    """Invert `escape_type_name`."""
    return column[:-1] if re.fullmatch(f"{key}_+", column) else column


def build_type_columns(names: Any, types: Sequence[str], values: np.ndarray, key: str = "spot") -> dict[str, Any]:
    """Return the columns of a wide table: `names` under `key`, then `values` of shape (n_names, n_types) by type."""
    return {key: names} | {escape_type_name(name, key): values[:, index] for index, name in enumerate(types)}

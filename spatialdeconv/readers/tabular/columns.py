"""Validation of key columns and headers, and conversion of columns to annotations."""

from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path

import numpy as np
import pandas as pd

from spatialdeconv.datatypes.containers import Annotations
from spatialdeconv.datatypes.names import SPOT_KEYS, TYPE_KEYS, VISIUM_COLUMNS, normalize_header, validate_unique
from spatialdeconv.errors import DataError, format_name_list
from spatialdeconv.readers.tabular.dialect import is_number
from spatialdeconv.readers.tabular.table import InputTable

_INFO_HEADERS = ("z", "sample", "sample_id", "library_id", "slide", "section", "batch", "donor", "region", "layer")
_QC_HEADERS = ("nUMI", "total_counts", "nCount_RNA", "nFeature_RNA", "nCount_Spatial", "nFeature_Spatial", "percent.mt")
# Normalized headers of per-spot columns that are neither genes nor cell types.
METADATA_HEADERS = {*map(normalize_header, ("", *VISIUM_COLUMNS, *SPOT_KEYS, *TYPE_KEYS, *_INFO_HEADERS, *_QC_HEADERS))}


def get_row_names(table: InputTable, key_column: int, noun: str, require_unique: bool = True) -> pd.Index:
    """Return `key_column` as an index named `noun`. Blank names and a final row of totals raise `DataError`."""
    names = table.get_keys(key_column)
    if (is_blank := np.asarray(names == "", bool)).any():
        raise DataError(f"{table.path}: data row {is_blank.argmax() + 1} has no {noun} name. Name or remove it.")
    reject_totals(table.path, names[-1])
    if require_unique:
        validate_unique(names, table.path, noun)
    return names.rename(noun)


def reject_totals(path: Path, last_name: str) -> None:
    """Raise `DataError` if the name of the last row or column denotes a total or an average."""
    if normalize_header(last_name) in ("total", "totals", "sum", "grandtotal", "average", "mean"):
        raise DataError(
            f"{path}: ends with {last_name!r}, which appears to be the mean or the sum of the others. Remove it."
        )


def validate_header(table: InputTable, indices: Sequence[int]) -> None:
    """Raise `DataError` if a column is unnamed, or the names are non-integer numbers and hence a data row."""
    names = [table.header[index] for index in indices]
    if all(map(is_number, names)) and not all(name.isdigit() for name in names):
        raise DataError(f"{table.path}: the first row is numeric ({format_name_list(names)}). Add a header row.")
    if "" in names:
        raise DataError(f"{table.path}: column {indices[names.index('')] + 1} has no header. Name or remove it.")


def build_annotations(table: InputTable, indices: Iterable[int]) -> Annotations:
    """Return the columns `indices` as lazily converted string annotations."""
    return {table.header[index]: partial(lambda index: pd.Series(table.get_text(index)), index) for index in indices}


def build_columns_error(table: InputTable, expected: str) -> DataError:
    """Build the error for a table that lacks the `expected` columns."""
    return DataError(f"{table.path}: has the columns {format_name_list(table.header, 12)}; expected {expected}.")

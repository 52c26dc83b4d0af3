"""Tables of cell-type proportions and their variances, from any deconvolution tool."""

import re
from pathlib import Path

import numpy as np
import pandas as pd

from spatialdeconv.datatypes.names import find_coordinate_columns, normalize_header
from spatialdeconv.errors import DataError, format_name_list
from spatialdeconv.preprocessing.spot_matching import align_spots
from spatialdeconv.readers.annotation_tables import read_spot_values
from spatialdeconv.readers.tabular.columns import METADATA_HEADERS
from spatialdeconv.runtime.events import emit_warning

_NEGATIVE_TOLERANCE = 1e-3  # relative to the row sum; constrained solvers leave round-off of about 1e-5
_ROW_SUM_TOLERANCE = 0.01
_MAX_PROPORTION = 1.5  # Weights from an unconstrained fit can exceed 1.
_MAX_SAMPLE_ROWS = 1000
_UNBOUNDED_HEADERS = ("x", "y", "numi", "totalcounts")
# Normalized headers of the fit statistics that Seurat, SPOTlight, RCTD, CIBERSORTx and others add to proportions.
_STATISTIC_PATTERN = re.compile(
    r"(predictionscore)?max|resss|rss|rmse|residuals?|pvalue|correlation|r2|entropy|average|mean|total|sum|"
    r"(min|max|singlet|doublet|mapping|confidence|absolute|predicted\w*)score(\(sigscore\))?|conv(all|doublet)"
)


def read_proportions(path: Path) -> tuple[pd.Index, tuple[str, ...], np.ndarray]:
    """Read a table of proportions, ignoring columns of spot metadata.

    Returns
    -------
    spots, types
        Row and column names.
    proportions
        Float64 of shape (n_spots, n_types). Rows sum to 1, or are NaN if they were empty or all zero.
    """
    table = read_spot_values(path)
    if metadata_columns := _detect_metadata_columns(table):
        emit_warning(
            f"{path}: ignored {format_name_list(metadata_columns, 8)}: spot metadata or statistics, not cell types."
        )
        table = table.drop(columns=metadata_columns)
    if table.shape[1] < 2:
        raise DataError(
            f"{path}: has fewer than 2 columns of proportions; expected one for every cell type. "
            "Labels and scores are not proportions."
        )
    spots, types = table.index, tuple(table.columns)
    values = np.array(table.to_numpy(), np.float64, order="C")
    is_missing = np.isnan(values)
    tolerances = _NEGATIVE_TOLERANCE * np.nansum(np.abs(values), axis=1, keepdims=True)
    is_invalid = (values < -tolerances) | (is_missing & ~is_missing.all(axis=1, keepdims=True))
    _reject_invalid_values(path, spots, types, values, is_invalid, "a proportion >= 0, or an entirely empty row")
    row_sums = np.maximum(values, 0, out=values).sum(axis=1)
    if not (row_sums > 0).any():
        raise DataError(f"{path}: every row is empty or zero; expected proportions for at least one spot.")
    if len(rows := np.flatnonzero((row_sums > 0) & (np.abs(row_sums - 1) > _ROW_SUM_TOLERANCE))):
        description = f"{len(rows)} rows that do not sum to one ({spots[rows[0]]!r} sums to {row_sums[rows[0]]:.4g})"
        emit_warning(f"{path}: rescaled {description}. Every numeric column is treated as a cell type.")
    values /= np.where(row_sums > 0, row_sums, np.nan)[:, None]
    return spots, types, values


def _detect_metadata_columns(table: pd.DataFrame) -> list[str]:
    """Detect columns of coordinates, statistics or flags by both name and values, since a type can have any name."""
    sample = table.dropna(how="all")[:_MAX_SAMPLE_ROWS]

    def compute_sum_error(columns: list[str]) -> float:
        """Return the largest relative deviation of the nonzero row sums from 1, or from 100."""
        row_sums = sample[columns].sum(axis=1)
        row_sums = row_sums[row_sums != 0]
        return min((row_sums / total - 1).abs().max() for total in (1, 100)) if len(row_sums) else np.inf

    all_columns = list(table.columns)
    columns = [name for name in all_columns if not _STATISTIC_PATTERN.fullmatch(normalize_header(name))]
    if compute_sum_error(all_columns) < min(_ROW_SUM_TOLERANCE, compute_sum_error(columns)):
        return []
    xy_names = find_coordinate_columns(columns) or ()
    unknown = [name for name in columns if normalize_header(name) not in METADATA_HEADERS and name not in xy_names]
    bounded = [name for name in unknown if sample[name].dropna().between(-_NEGATIVE_TOLERANCE, _MAX_PROPORTION).all()]
    subsets = [
        types for types in (columns, bounded, unknown, _find_unit_sum_columns(sample[unknown])) if len(types) > 1
    ]
    errors = np.array([compute_sum_error(types) for types in subsets])
    if errors.min(initial=np.inf) <= _ROW_SUM_TOLERANCE:
        # A later subset is used only if it is ten times closer, since rounding alone changes the error a little.
        types = subsets[np.argmax(errors <= min(10 * errors.min() + 1e-9, _ROW_SUM_TOLERANCE))]
        return [name for name in all_columns if name not in types]
    # The rows are abundances, in an unknown unit.
    named = [name for name in columns if name in xy_names or normalize_header(name) in _UNBOUNDED_HEADERS]
    types = [name for name in columns if name not in named or table[name].abs().max() <= _MAX_PROPORTION]
    summaries = _find_summary_columns(sample[types])
    return [name for name in all_columns if name not in types or name in summaries]


def _find_unit_sum_columns(sample: pd.DataFrame) -> list[str]:
    """Return the columns that contribute to a constant row sum, according to a regression of 1 on all of them."""
    sample = sample.dropna()
    sample = sample.loc[sample.any(axis=1), (sample.nunique() > 1) | ~sample.any()]
    if sample.empty or len(sample) <= sample.shape[1]:
        return []
    coefficients = np.linalg.lstsq(sample.to_numpy(), np.ones(len(sample)))[0]
    is_negligible = sample.abs().max().to_numpy() <= _ROW_SUM_TOLERANCE  # an absent type has no defined coefficient
    return list(sample.columns[is_negligible | (coefficients > coefficients[~is_negligible].max(initial=0) / 2)])


def _find_summary_columns(sample: pd.DataFrame) -> list[str]:
    """Return the columns that equal the sum or the maximum of at least three others in every row."""
    values = sample.dropna().to_numpy()
    if values.shape[1] <= 3 or len(values) <= values.shape[1]:
        return []
    is_sum = np.isclose(2 * values, values.sum(axis=1, keepdims=True), rtol=1e-3).all(axis=0)
    largest_two = np.sort(values, axis=1)[:, -2:]
    is_maximum = (values == largest_two[:, 1:]).all(axis=0) & np.array_equal(*largest_two.T)
    return list(sample.columns[is_sum | is_maximum])


def read_variances(path: Path, spots: pd.Index, types: tuple[str, ...], required_mask: np.ndarray) -> np.ndarray:
    """Read nonnegative variances of shape (n_spots, n_types). Rows outside `required_mask` (n_spots,) are NaN."""
    table = read_spot_values(path, types)
    rows = align_spots(table.index, spots, path)
    values = np.where((required_mask & (rows >= 0))[:, None], table.to_numpy()[rows], np.nan)
    _reject_invalid_values(path, spots, types, values, required_mask[:, None] & ~(values >= 0), "a variance >= 0")
    return values


def _reject_invalid_values(
    path: Path, spots: pd.Index, types: tuple[str, ...], values: np.ndarray, is_invalid: np.ndarray, expected: str
) -> None:
    if is_invalid.any():
        row, column = np.argwhere(is_invalid)[0]
        value = "missing" if np.isnan(values[row, column]) else f"{values[row, column]:g}"
        raise DataError(f"{path}: spot {spots[row]!r}, type {types[column]!r} is {value}; expected {expected}.")

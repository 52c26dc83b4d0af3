"""Matching of spot or cell names between files, tolerating the rewrites of R, Seurat and spreadsheets."""

from collections.abc import Iterator

import numpy as np
import pandas as pd
import pyarrow as pa
import pyarrow.compute as pc

from spatialdeconv.datatypes.names import to_arrow_strings
from spatialdeconv.errors import DataError, format_name_list
from spatialdeconv.runtime.events import emit_warning

_PUNCTUATION_SUBSTITUTIONS = ((r"^X(\d)", r"\1"), (r"[^\pL\pN]", "-"))
# An affix is removed only if every name on one side has it, because different affixes identify different samples.
_AFFIX_SUBSTITUTIONS = ((r"-1$", ""), (r"^(?:.*-)?([ACGTN]{12,}(?:-\d+)?)(?:-\d+)?$", r"\1"))
_EXACT_MATCH_THRESHOLD = 0.99  # fraction of either side above which no normalization is attempted


def match_names(available: pd.Index, requested: pd.Index) -> tuple[np.ndarray, bool]:
    """Match names exactly or, if that matches too few, by a one-to-one normalization.

    Returns
    -------
    rows
        Index into `available` for each name of `requested`, or -1; shape (len(requested),), int64.
    was_normalized
        Whether `rows` results from normalized names.
    """
    left, right = to_arrow_strings(available), to_arrow_strings(requested)
    if left.equals(right):
        return np.arange(len(right)), False
    rows = _find_indices(right, left)
    n_exact = int(np.count_nonzero(np.bincount(rows + 1)[1:]))
    if (rows >= 0).sum() >= _EXACT_MATCH_THRESHOLD * len(right) or n_exact >= _EXACT_MATCH_THRESHOLD * len(left):
        return rows, False
    unique_right = pa.chunked_array([pc.unique(right)])
    match_count_threshold = max(n_exact, min(len(left), len(unique_right)) / 2)
    for normalized_left, normalized_right in _iter_normalized_barcodes(left, unique_right):
        candidate_rows = _find_indices(normalized_right, normalized_left)
        if (
            (candidate_rows >= 0).sum() > match_count_threshold
            and len(pc.unique(normalized_left)) == len(left)
            and len(pc.unique(normalized_right)) == len(unique_right)
        ):
            return candidate_rows[_find_indices(right, unique_right)], True
    return rows, False


def align_spots(available: pd.Index, requested: pd.Index, source_name: object) -> np.ndarray:
    """Return the rows of `match_names`. Warn if names were normalized, and raise `DataError` if none matches."""
    rows, was_normalized = match_names(available, requested)
    if len(rows) and rows.max() < 0:
        raise DataError(
            f"{source_name}: no name matches between {format_name_list(available)} and {format_name_list(requested)}. "
            "Check that the files describe the same sample, and that no prefix or suffix was added to one of them."
        )
    if was_normalized:
        matched_names = to_arrow_strings(available).take(np.maximum(rows, 0))
        index = int(np.argmax((rows >= 0) & pc.not_equal(matched_names, to_arrow_strings(requested)).to_numpy()))
        example = f"{available[rows[index]]!r} = {requested[index]!r}"
        emit_warning(f"{source_name}: names were matched one to one after normalization, as in {example}.")
    return rows


def _find_indices(names: pa.ChunkedArray, value_set: pa.ChunkedArray) -> np.ndarray:
    """Return the index of each name in `value_set`, or -1."""
    return pc.index_in(names, value_set=value_set.combine_chunks()).fill_null(-1).to_numpy().astype(np.int64)


def _iter_normalized_barcodes(left: pa.ChunkedArray, right: pa.ChunkedArray) -> Iterator[tuple[pa.ChunkedArray, ...]]:
    """Yield both arrays under increasingly permissive normalizations."""
    for substitution in _PUNCTUATION_SUBSTITUTIONS:
        left, right = pc.replace_substring_regex(left, *substitution), pc.replace_substring_regex(right, *substitution)
    left, right = pc.utf8_upper(left), pc.utf8_upper(right)
    yield left, right
    for pattern, replacement in _AFFIX_SUBSTITUTIONS:
        if pc.all(pc.match_substring_regex(left, pattern)).as_py():
            yield pc.replace_substring_regex(left, pattern, replacement), right
        if pc.all(pc.match_substring_regex(right, pattern)).as_py():
            yield left, pc.replace_substring_regex(right, pattern, replacement)

"""Classification of expression values as counts, linear-scale, log-transformed or centered."""

from enum import StrEnum

import numpy as np
import scipy.sparse as sp

from spatialdeconv.datatypes.dataset import RawDataset, ReadOptions
from spatialdeconv.errors import DataError, NonCountDataError
from spatialdeconv.runtime.events import emit_warning

MAX_LOG_VALUE = 21  # log2 of two million
_MAX_TESTED_ROWS = 30
_MIN_TESTED_RATIOS = 8


class Scale(StrEnum):
    """Scale of a matrix. The values are the descriptions used in messages."""

    COUNTS = "counts"
    LINEAR = "non-integer values, such as normalized or corrected counts"
    LOG = "log-transformed values"
    NEGATIVE = "negative values, as in scaled or centered data"
    NOT_FINITE = "missing or infinite values"

    def is_accepted(self, options: ReadOptions) -> bool:
        """Return whether the count model accepts this scale under `options`."""
        return self is Scale.COUNTS or (self is Scale.LINEAR and options.fractional_counts)

    def format_hint(self, options: ReadOptions) -> str:
        """Return the correction to suggest when this scale is rejected."""
        if self is Scale.LINEAR:
            return f"Provide raw counts, or add {options.flag_prefix}fractional-counts if the scale is linear."
        return "The count model requires raw counts. Provide them, or set fit.model (--model) to least-squares."


def detect_scale(block: sp.csr_array) -> Scale:
    """Classify the values in some complete rows of a matrix."""
    values = block.data
    if values.dtype.kind == "f" and not np.isfinite(values).all():
        return Scale.NOT_FINITE
    if values.min(initial=0) < 0:
        return Scale.NEGATIVE
    if values.dtype.kind != "f" or (values == np.floor(values)).all():
        return Scale.COUNTS
    return Scale.LOG if values.max() < MAX_LOG_VALUE and _is_log_transformed(block) else Scale.LINEAR


def _is_log_transformed(block: sp.csr_array) -> bool:
    """Return whether the rows resemble normalized counts after, but not before, inverting log1p in base e, 2 or 10."""
    row_indices = np.flatnonzero(np.diff(block.indptr))[:_MAX_TESTED_ROWS]
    rows = [block.data[block.indptr[index] : block.indptr[index + 1]].astype(np.float64) for index in row_indices]
    rows = [row[row > 0] for row in rows if row.any()]
    if _is_normalized_counts(rows):
        return False
    return any(_is_normalized_counts([np.expm1(row * np.log(base)) for row in rows]) for base in (np.e, 2, 10))


def _is_normalized_counts(rows: list[np.ndarray]) -> bool:
    """Return whether all rows have the same total, or most rows consist of integer multiples of one step."""
    totals = np.array([row.sum() for row in rows])
    if len(rows) > 2 and np.ptp(totals) < 1e-3 * totals.mean():
        return True
    is_quantized, n_ratios = [], 0
    for row in rows:
        levels = np.unique(row)[:6]
        if len(levels) > 1:
            # The minimum count of a deeply sequenced row can exceed 1, so the step is the minimum gap between levels.
            multiples = levels / np.diff(levels, prepend=0).min()
            is_quantized.append(np.abs(multiples - np.round(multiples)).max() < 0.02 and multiples[0] < 50)
            n_ratios += len(levels) - 1
    return n_ratios >= _MIN_TESTED_RATIOS and bool(np.mean(is_quantized) > 0.5)


def validate_count_scale(dataset: RawDataset, options: ReadOptions) -> None:
    """Raise `NonCountDataError` if `options` require counts and the first block of `dataset` has another scale."""
    if options.require_counts and dataset.counts is not None and not dataset.scale_validated:
        scale = detect_scale(next(dataset.counts.iter_blocks()))
        if not scale.is_accepted(options):
            raise NonCountDataError(f"{dataset.source_name}: contains {scale}. {scale.format_hint(options)}")


def validate_linear_profiles(source_name: str, means: np.ndarray) -> None:
    """Reject log-transformed signatures of shape (n_genes, n_types), and warn if only their range suggests it."""
    if detect_scale(sp.csr_array(means.T)) is Scale.LOG:
        raise DataError(f"{source_name}: contains {Scale.LOG}. The count model requires profiles on a linear scale.")
    # On a linear scale, the maximum of 1,000 or more genes is far above their median.
    expressed = means[means > 0]
    if len(means) >= 1000 and len(expressed) and 3 < means.max() < min(MAX_LOG_VALUE, 25 * np.median(expressed)):
        emit_warning(f"{source_name}: the maximum is {means.max():.1f}, as on a log scale. Profiles must be linear.")

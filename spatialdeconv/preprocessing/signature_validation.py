"""Detection of tables that are given as signatures but do not contain linear expression per cell type."""

import re

import numpy as np
import pandas as pd

from spatialdeconv.datatypes.containers import Reference, Slide
from spatialdeconv.datatypes.dataset import InputFormat
from spatialdeconv.datatypes.names import BARCODE_PATTERN
from spatialdeconv.errors import DataError
from spatialdeconv.preprocessing.counts import get_count_source
from spatialdeconv.preprocessing.scale_detection import MAX_LOG_VALUE

_CELL_NAME_PATTERN = re.compile(r"(?i:^cell[ _.-]?\d+$)|^([SED]RR|GSM)\d{5}|[_.-][A-P]\d{1,2}($|[_.-])")
_MIN_NUMBERED_CELLS = 24
_MAX_MEDIAN_CELL_COUNT = 10  # median nonzero count; sums over a cluster are larger
_MIN_TESTED_GENES = 20
_MIXTURE_ITERATIONS = 100
# A log scale is reported if inverting it lowers the squared error by this fraction, and by this many standard errors.
_MIN_ERROR_REDUCTION = 0.2
_MIN_Z_SCORE = 3.0


def has_cell_names(names: pd.Index) -> bool:
    """Return whether every name is a barcode."""
    return all(BARCODE_PATTERN.search(name) for name in names)


def is_cell_matrix(names: pd.Index, means: np.ndarray) -> bool:
    """Return whether the columns of `means`, of shape (n_genes, len(names)), resemble single cells."""
    if len(names) < _MIN_NUMBERED_CELLS or not means.any() or (means != np.floor(means)).any():
        return False
    if len(names) > 100 and (means == 0).mean() > 0.5:
        return True
    n_stems = len({re.sub(r"\d+", "", name) for name in names})
    is_numbered = 3 * n_stems <= len(names)
    is_shallow = np.median(means[means != 0]) <= _MAX_MEDIAN_CELL_COUNT
    return is_numbered and bool(is_shallow or all(map(_CELL_NAME_PATTERN.search, names)))


def validate_signature_values(source_name: str, names: pd.Index, means: np.ndarray) -> None:
    """Reject marker indicators and numeric identifiers in `means`, of shape (n_genes, len(names))."""
    if means.any() and np.isin(means, (0, 1)).all():
        raise DataError(
            f"{source_name}: contains only 0 and 1, which indicates marker genes, not expression. "
            "Pass labeled cells or mean expression per type, and the markers as --include-genes."
        )
    integer_columns = np.flatnonzero((means == np.floor(means)).all(axis=0))
    if len(integer_columns) == 1 and len(names) > 2 and len(means) >= _MIN_TESTED_GENES:
        values = means[:, integer_columns[0]]
        if values.min() > 0 and len(np.unique(values)) == len(values):
            raise DataError(
                f"{source_name}: {names[integer_columns[0]]!r} has a distinct integer for every gene, unlike the other "
                "profiles, so it appears to be an identifier. Remove it, or name it `gene_id`."
            )


def validate_scale_against_slide(slide: Slide, reference: Reference, columns: np.ndarray) -> None:
    """Reject signatures that explain the slide's counts clearly better after inverting a log transform.

    A mean of logarithms has no exact signature of its own, and its range is also plausible for mean counts.

    Parameters
    ----------
    slide
        Only the first block of its counts is read.
    reference
        Restricted to the shared genes. Profiles that were computed from cells are not tested.
    columns
        The shared gene of each slide gene, or -1; shape (n_slide_genes,).
    """
    means = reference.means
    is_tested = means.max(axis=1) > 1  # Below 1, log(1 + x) is nearly linear.
    if reference.metadata.get("layout") != InputFormat.SIGNATURES or means.max() >= MAX_LOG_VALUE:
        return
    if is_tested.sum() < _MIN_TESTED_GENES or means.min() < 0 or not means.any(axis=0).all():
        return
    block = next(get_count_source(slide).iter_blocks())
    gene_totals = np.bincount(block.indices, block.data, len(columns))
    totals = np.bincount(columns[columns >= 0], gene_totals[columns >= 0], len(means))
    if not (np.isfinite(totals).all() and totals.min() >= 0 and totals[is_tested].any()):
        return  # Invalid counts are reported when they are loaded.
    linear_errors = _compute_mixture_errors(totals, means)[is_tested]
    for base, inverse in ((np.e, "exp(x) - 1"), (2, "2^x - 1")):
        reductions = linear_errors - _compute_mixture_errors(totals, np.expm1(means * np.log(base)))[is_tested]
        standard_error = reductions.std() / np.sqrt(len(reductions))
        if reductions.mean() > max(_MIN_ERROR_REDUCTION * linear_errors.mean(), _MIN_Z_SCORE * standard_error):
            raise DataError(
                f"{reference.source_name}: appears to be on a log scale: its maximum is {means.max():.1f}, and "
                f"{inverse} fits the slide better than x. Pass the cells, or means of counts that were not "
                "log-transformed. If the scale is linear, multiply the table by 100."
            )


def _compute_mixture_errors(totals: np.ndarray, means: np.ndarray) -> np.ndarray:
    """Fit one Poisson mixture to `totals` by EM, and return each gene's squared log ratio, shape (n_genes,)."""
    profiles = means / means.sum(axis=0)
    amounts = np.full(means.shape[1], totals.sum() / means.shape[1])
    for _ in range(_MIXTURE_ITERATIONS):
        amounts *= (totals / (profiles @ amounts + 1e-9)) @ profiles
    log_ratios = np.log((totals + 1) / (profiles @ amounts + 1))
    return (log_ratios - np.median(log_ratios[means.any(axis=1)])) ** 2

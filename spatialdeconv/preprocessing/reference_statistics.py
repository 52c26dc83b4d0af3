"""Per-type means and variances of labeled cells, computed in one pass over the counts."""

from dataclasses import replace

import numpy as np
import pandas as pd
import scipy.sparse as sp

from spatialdeconv.datatypes.containers import Reference
from spatialdeconv.datatypes.dataset import RawDataset, ReadOptions
from spatialdeconv.errors import NonCountDataError
from spatialdeconv.numerics.jit import nonallocating_kernel
from spatialdeconv.runtime.progress import report_progress

# A donor with n cells of a type has the total weight n / (n + _DONOR_HALF_SATURATION_CELLS) in that type.
_DONOR_HALF_SATURATION_CELLS = 10
_MAX_DONOR_GROUPS = 8  # per type; further donors are pooled, which bounds the memory and adds no bias


def compute_cell_weights(labels: pd.Categorical, donors: pd.Categorical | None) -> np.ndarray:
    """Return weights of shape (n_cells,): 1 without donors, else about equal in total per donor within each type."""
    if donors is None:
        return np.ones(len(labels))
    groups, _ = pd.factorize(labels.codes * np.int64(len(donors.categories) + 1) + donors.codes)
    return 1 / (np.bincount(groups)[groups] + _DONOR_HALF_SATURATION_CELLS)


def _assign_donor_groups(labels: pd.Categorical, donors: pd.Categorical) -> np.ndarray:
    """Return each cell's index into an array of shape (n_types, _MAX_DONOR_GROUPS), or -1 if it has no label."""
    ranks = pd.Series(donors.codes).groupby(labels.codes).rank(method="dense").to_numpy(np.int64)
    return np.where(labels.codes < 0, -1, labels.codes * np.int64(_MAX_DONOR_GROUPS) + ranks % _MAX_DONOR_GROUPS)


def _estimate_design_effects(group_sums: np.ndarray, reference: Reference) -> np.ndarray:
    """Divide the delete-one-donor jackknife variance of each profile by its variance for independent cells.

    `group_sums` has the weighted counts, in the shape (n_types, _MAX_DONOR_GROUPS, n_genes). Both variances are summed
    over genes in the chi-square metric. The result has the shape (n_types,), with NaN for a type with one donor.
    """
    assert reference.variances is not None and reference.n_cells is not None
    effects = np.full(len(group_sums), np.nan)
    for k, sums in enumerate(group_sums):
        genes = reference.means[:, k] > 0
        sums, means = sums[sums.any(axis=1)][:, genes], reference.means[genes, k]
        cell_variance = np.sum(reference.variances[genes, k] / means) / reference.n_cells[k]
        if len(sums) > 1 and cell_variance > 0:
            remaining = sums.sum(axis=0) - sums
            replicates = remaining / remaining.sum(axis=1, keepdims=True) * means.sum()
            effects[k] = (len(sums) - 1) * np.sum(replicates.var(axis=0) / means) / cell_variance
    return effects


def summarize_cells(
    cells: RawDataset, labels: pd.Categorical, donors: pd.Categorical | None, options: ReadOptions
) -> Reference:
    """Compute the weighted statistics of `Reference`, validating every value of a labeled cell.

    Parameters
    ----------
    cells
        Counts of shape (n_cells, n_genes).
    labels, donors
        Type and donor of each cell, shape (n_cells,). Cells with a missing label are skipped.
    options
        `require_counts` and `fractional_counts` determine the valid values.
    """
    assert cells.counts is not None
    codes, n_types = labels.codes.astype(np.int64), len(labels.categories)
    moment_sums, cell_totals, start = np.zeros((n_types, len(cells.genes), 3)), np.zeros(len(codes)), 0
    weights = compute_cell_weights(labels, donors)
    groups = None if donors is None else _assign_donor_groups(labels, donors)
    group_sums = np.zeros((0 if donors is None else n_types * _MAX_DONOR_GROUPS, len(cells.genes)))
    min_value = 0.0 if options.require_counts else -np.inf
    require_integers = options.require_counts and not options.fractional_counts
    with report_progress("Reading the reference", len(codes), "cells") as advance:
        for block in cells.counts.iter_blocks():
            rows = slice(start, start + block.shape[0])
            arrays = block.indptr.astype(np.int64), block.indices.astype(np.int32, copy=False), block.data.astype(float)
            invalid_entry = _accumulate_moments(
                arrays, codes[rows], weights[rows], min_value, require_integers, moment_sums, cell_totals[rows]
            )
            if invalid_entry >= 0:
                cell = cells.row_names[start + int(np.searchsorted(block.indptr, invalid_entry, side="right")) - 1]
                gene = cells.genes["name"].iloc[block.indices[invalid_entry]]
                raise NonCountDataError(
                    f"{cells.source_name}: cell {cell!r}, gene {gene!r} is {block.data[invalid_entry]:g}; expected a "
                    f"count. Provide raw counts, or add {options.flag_prefix}fractional-counts if the scale is linear."
                )
            if groups is not None:
                members = np.flatnonzero(groups[rows] >= 0)
                entries = weights[rows][members], (groups[rows][members], members)
                block_sums = (sp.csr_array(entries, (len(group_sums), block.shape[0])) @ block).tocoo()
                group_sums[block_sums.coords] += block_sums.data
            start = rows.stop
            advance(block.shape[0])
    is_labeled = codes >= 0
    type_weights, *size_sums = (
        np.bincount(codes[is_labeled], (weights * cell_totals**power)[is_labeled], n_types) for power in range(3)
    )
    mean_size, mean_squared_size = np.divide(size_sums, type_weights)
    mean_size = np.where(mean_size == 0, np.inf, mean_size)
    means, squares, products = (np.ascontiguousarray(moment_sums[:, :, index].T) / type_weights for index in range(3))
    fractions = means / mean_size
    variances = np.maximum(squares - 2 * fractions * products + fractions**2 * mean_squared_size, 0)
    size_cv = np.sqrt(np.maximum(mean_squared_size / mean_size**2 - 1, 0))
    n_cells = np.bincount(codes[is_labeled], minlength=n_types).astype(np.float64)
    types = tuple(labels.categories)
    reference = Reference(cells.source_name, cells.genes, types, means, variances, n_cells, size_cv, files=cells.files)
    if donors is None:
        return reference
    design_effects = _estimate_design_effects(group_sums.reshape(n_types, _MAX_DONOR_GROUPS, -1), reference)
    return replace(reference, design_effects=design_effects)


@nonallocating_kernel
def _accumulate_moments(
    csr_arrays: tuple[np.ndarray, np.ndarray, np.ndarray],
    codes: np.ndarray,
    weights: np.ndarray,
    min_value: float,
    require_integers: bool,
    moment_sums: np.ndarray,
    cell_totals: np.ndarray,
) -> int:
    """Add each cell's weighted y, y² and y × total to its type, and return the first invalid entry or -1."""
    indptr, indices, values = csr_arrays
    for row in range(len(codes)):
        if codes[row] < 0:
            continue
        total = 0.0
        for entry in range(indptr[row], indptr[row + 1]):
            value = values[np.uint64(entry)]
            if not (value >= min_value and abs(value) < np.inf) or (require_integers and value != np.floor(value)):
                return entry
            total += value
        cell_totals[row] = total
        type_sums = moment_sums[codes[row]]
        for entry in range(indptr[row], indptr[row + 1]):
            gene, value = np.uint32(indices[np.uint64(entry)]), values[np.uint64(entry)]
            type_sums[gene, 0] += weights[row] * value
            type_sums[gene, 1] += weights[row] * value * value
            type_sums[gene, 2] += weights[row] * value * total
    return -1

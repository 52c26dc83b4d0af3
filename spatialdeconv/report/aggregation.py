"""Means and modes of per-spot values over groups of spots: grid cells, pixels or labels."""

import numpy as np
import pandas as pd
import scipy.sparse as sp


def build_membership(codes: np.ndarray, n_groups: int) -> sp.csc_array:
    """Return the indicator matrix of shape (n_groups, n_spots) for `codes`, in which -1 is no group."""
    is_member = codes >= 0
    indptr = np.cumulative_sum(is_member, dtype=np.int32, include_initial=True)
    entries = np.ones(indptr[-1], np.float32), codes[is_member].astype(np.int32), indptr
    return sp.csc_array(entries, shape=(n_groups, len(codes)))


def compute_means(membership: sp.csc_array, values: np.ndarray) -> np.ndarray:
    """Average the rows of `values`, of shape (n_spots, n_columns), skipping rows whose first column is NaN.

    Returns
    -------
    Shape (n_groups, n_columns), with NaN for a group without a valid row.
    """
    if not (is_valid := ~np.isnan(values[:, 0])).all():
        membership = membership @ sp.diags_array(is_valid.astype(np.float32))
        membership.eliminate_zeros()
    counts = membership.sum(axis=1)
    return (membership @ values) / np.where(counts > 0, counts, np.nan)[:, None]


def compute_modes(membership: sp.csc_array, codes: np.ndarray) -> np.ndarray:
    """Return the most frequent non-negative entry of `codes` in each group, or -1 if there is none."""
    counts = sp.coo_array(membership @ build_membership(codes, max(int(codes.max()), 0) + 1).T)
    order = np.lexsort((-counts.col, counts.data))
    modes = np.full(membership.shape[0], -1, np.int32)
    modes[counts.row[order]] = counts.col[order]  # the last assignment has the largest count
    return modes


def find_dominant_types(proportions: np.ndarray) -> np.ndarray:
    """Return the column of the maximum of each row, or -1 for a row of NaN."""
    return np.where(np.isnan(proportions[:, 0]), -1, proportions.argmax(axis=1))


def limit_categories(labels: pd.Categorical, max_count: int) -> pd.Categorical:
    """Merge the least frequent categories into one, so that at most `max_count` remain."""
    if len(labels.categories) <= max_count:
        return labels
    counts = np.bincount(labels.codes[labels.codes >= 0], minlength=len(labels.categories))
    kept = np.sort(np.argsort(-counts, kind="stable")[: max_count - 1])
    new_codes = np.append(np.full(len(counts), len(kept)), -1)
    new_codes[kept] = np.arange(len(kept))
    names = [*labels.categories[kept], f"({len(counts) - len(kept):,} others)"]
    return pd.Categorical.from_codes(new_codes[labels.codes], names)


def compute_composition(labels: pd.Categorical, proportions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Return the mean proportions of each label, of shape (n_labels, n_types), and its count of estimated spots."""
    membership = build_membership(labels.codes, len(labels.categories)).astype(float)
    return compute_means(membership, proportions), (membership @ ~np.isnan(proportions[:, 0])).astype(int)


def group_into_grid(coordinates: np.ndarray, spacing: float, max_cells: int) -> tuple[sp.csc_array, np.ndarray, float]:
    """Group spots into at most `max_cells` occupied squares, whose side is a multiple of `spacing`.

    Parameters
    ----------
    coordinates
        Non-negative, of shape (2, n_spots). Spots with NaN belong to no cell.

    Returns
    -------
    The membership of shape (n_cells, n_spots), the cell centers of shape (2, n_cells) in row-major order, and the side.
    """
    has_coordinates = ~np.isnan(coordinates[0])
    origin = np.nanmin(coordinates, axis=1, keepdims=True) - spacing / 2  # lattice points are interior to their cells
    offsets = coordinates[:, has_coordinates] - origin
    factor = int(np.ceil(np.sqrt(offsets.shape[1] / max_cells)))
    while True:
        columns, rows = (offsets / (factor * spacing)).astype(np.int64)
        n_columns = columns.max() + 1
        cell_codes, keys = pd.factorize(rows * n_columns + columns, sort=True)
        if len(keys) <= max_cells:
            break
        factor += 1 + factor // 8
    codes = np.full(len(has_coordinates), -1)
    codes[has_coordinates] = cell_codes
    centers = origin + (np.array(np.divmod(keys, n_columns)[::-1]) + 0.5) * factor * spacing
    return build_membership(codes, len(keys)), centers, factor * spacing

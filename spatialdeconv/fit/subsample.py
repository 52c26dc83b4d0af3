"""The bounded, seeded subsample of spots on which the model is estimated."""

import numpy as np

from spatialdeconv.numerics.hashing import compute_seeded_ranks, select_seeded_sample
from spatialdeconv.numerics.sparse_counts import SparseCounts

_MAX_ENTRIES = 2_000_000  # nonzero counts
_SPOT_OVERHEAD_ENTRIES = 100  # the fixed cost of fitting a spot, in the same unit
_MAX_ENTRIES_PER_SPOT = 1500  # of a deep spot, on the training genes
_MAX_BUDGETS = 4  # in total, for a large cohort
_MIN_SAMPLE_FRACTION = 0.1  # of the budget, for each sample, within that total


def select_training_rows(counts: SparseCounts, spot_hashes: np.ndarray, seed: int, n_samples: int = 1) -> np.ndarray:
    """Select about 1,250 deep or up to 20,000 shallow spots with counts, in equal numbers from each sample.

    Spots are selected and ordered by the hashes of their names, so the result does not depend on the input order.

    Parameters
    ----------
    counts
        Shape (n_spots, n_genes). Rows are grouped by `counts.sample_indices`, if set.
    spot_hashes
        Shape (n_spots,), uint64.
    seed
        Seed of the selection.
    n_samples
        The number of samples that share the budget. It grows up to fourfold for a large cohort.
    """
    rows = np.flatnonzero(counts.spot_totals > 0)
    groups = [rows]
    if counts.sample_indices is not None and len(rows):
        rows = rows[np.argsort(counts.sample_indices[rows], kind="stable")]
        groups = np.split(rows, np.flatnonzero(np.diff(counts.sample_indices[rows])) + 1)
    budget_fraction, selected_rows = np.clip(_MIN_SAMPLE_FRACTION, 1 / n_samples, _MAX_BUDGETS / n_samples), []
    for group in groups:
        n_entries = np.sum(counts.indptr[group + 1] - counts.indptr[group])
        spot_cost = min(n_entries / max(len(group), 1), _MAX_ENTRIES_PER_SPOT) + _SPOT_OVERHEAD_ENTRIES
        size = int(_MAX_ENTRIES / spot_cost * budget_fraction) + 1
        selected_rows.append(group[select_seeded_sample(compute_seeded_ranks(spot_hashes[group], seed), size)])
    return np.concatenate(selected_rows)

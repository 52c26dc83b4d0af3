"""Subsamples of bounded size: seeded spot orders, pooled patches and top-k selection."""

import numpy as np
import pandas as pd
import scipy.sparse as sp

from spatialdeconv.datatypes.containers import Graph
from spatialdeconv.numerics.hashing import compute_seeded_ranks, hash_names
from spatialdeconv.numerics.sparse_counts import SparseCounts

_MAX_SHUFFLED_SPOTS = 200_000
_SHUFFLE_MULTIPLIER = 0xD1B54A32D192ED03  # differs from the fit's, so that the two subsamples are independent
_MAX_PATCH_HOPS = 6


def shuffle_rows(spots: pd.Index, eligible_mask: np.ndarray, seed: int) -> np.ndarray:
    """Return up to _MAX_SHUFFLED_SPOTS eligible rows, sorted by seeded name hash: any prefix is a random sample."""
    rows = np.flatnonzero(eligible_mask)
    if len(rows) > _MAX_SHUFFLED_SPOTS:
        rows = np.sort(np.random.default_rng(seed).choice(rows, _MAX_SHUFFLED_SPOTS, replace=False))
    return rows[np.argsort(compute_seeded_ranks(hash_names(spots[rows]), seed, _SHUFFLE_MULTIPLIER))]


def pool_patches(counts: SparseCounts, graph: Graph, center_rows: np.ndarray, patch_size: int) -> SparseCounts:
    """Sum the counts over disjoint patches of about `patch_size` spots, grown breadth-first from `center_rows`."""
    labels = np.full(counts.n_spots, -1, np.int32)
    labels[center_rows] = np.arange(len(center_rows))
    for _ in range(_MAX_PATCH_HOPS):
        is_labeled = labels >= 0
        if is_labeled.sum() >= 0.7 * patch_size * len(center_rows):
            break
        frontier = np.flatnonzero((is_labeled[graph.source] != is_labeled[graph.target]) & (graph.weight > 0))
        source, target = graph.source[frontier], graph.target[frontier]
        np.maximum.at(labels, np.where(is_labeled[source], target, source), np.maximum(labels[source], labels[target]))
    rows = np.flatnonzero(labels >= 0)
    membership = sp.csr_array((np.ones(len(rows), np.float32), (labels[rows], np.arange(len(rows)))))
    return SparseCounts.from_matrix(membership @ counts.select_spots(rows).to_scipy())


def find_top_k_indices(values: np.ndarray, k: int | np.integer) -> np.ndarray:
    """Return the indices of the `k` largest values in descending order, with ties in index order."""
    return np.argsort(-values, kind="stable")[:k]

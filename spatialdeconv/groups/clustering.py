"""Recurring neighborhoods: k-means on the square roots of neighborhood compositions (the Hellinger distance)."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

MAX_AUTOMATIC_NICHES = 10
_MAX_TRAINING_SPOTS = 10_000
_RESTART_COUNT = 4
_KMEANS_ITERATIONS = 20
_SILHOUETTE_TOLERANCE = 0.95  # the silhouette favors 2 clusters, so the finest clustering near the best is selected


@dataclass(frozen=True)
class NicheModel:
    """The centers of the niches, and the mean silhouette of each number of niches that was tried."""

    centers: np.ndarray  # (n_niches, n_types), on the square-root scale
    silhouettes: dict[int, float]
    is_centered: bool  # whether each sample's mean is subtracted

    def assign_niches(self, neighborhoods: np.ndarray) -> np.ndarray:
        """Return the index of the nearest center for the `neighborhoods` of one sample, shape (n_spots, n_types)."""
        return _compute_squared_distances(_compute_features(neighborhoods, self.is_centered), self.centers).argmin(
            axis=1
        )


def compute_neighborhoods(proportions: np.ndarray, adjacency: sp.csr_array, n_hops: int) -> np.ndarray:
    """Average `proportions`, shape (n_spots, n_types), `n_hops` times over each spot and its weighted neighbors."""
    self_weight = np.median(adjacency.data) if adjacency.nnz else 1.0
    weights = adjacency + self_weight * sp.eye_array(len(proportions), format="csr")
    transitions = (sp.diags_array(1 / weights.sum(axis=1)) @ weights).astype(np.float32)
    for _ in range(n_hops):
        proportions = transitions @ proportions
    return proportions


def fit_niche_model(
    neighborhoods: Sequence[np.ndarray], niche_count: int | None, is_centered: bool, seed: int
) -> NicheModel:
    """Cluster a subsample with the same quota for each array of `neighborhoods`, shape (n_spots, n_types).

    If `niche_count` is None, it is selected by the silhouette. It is capped at the number of distinct neighborhoods.
    """
    rng, quota = np.random.default_rng(seed), max(_MAX_TRAINING_SPOTS // len(neighborhoods), 1)
    features = (_compute_features(values, is_centered) for values in neighborhoods)
    subsamples = [values[rng.choice(len(values), min(len(values), quota), replace=False)] for values in features]
    points = np.concatenate(subsamples, dtype=float)
    n_distinct = len(np.unique(points.round(4), axis=0))
    counts = [niche_count] if niche_count else range(2, MAX_AUTOMATIC_NICHES + 1)
    centers = {count: _fit_centers(points, count, seed) for count in sorted({min(k, n_distinct) for k in counts})}
    silhouettes = {count: _compute_silhouette(points, values) for count, values in centers.items()}
    threshold = _SILHOUETTE_TOLERANCE * max(silhouettes.values())
    return NicheModel(
        centers[max(count for count in centers if silhouettes[count] >= threshold)], silhouettes, is_centered
    )


def _compute_features(neighborhoods: np.ndarray, is_centered: bool) -> np.ndarray:
    features = np.sqrt(neighborhoods)
    if is_centered:
        features -= features.mean(axis=0, dtype=float)
    return features


def _fit_centers(points: np.ndarray, count: int, seed: int) -> np.ndarray:
    """Return the best centers of several k-means++ runs, in order of decreasing cluster size."""
    from scipy.cluster.vq import ClusterError, kmeans2, vq

    rng = np.random.default_rng([seed, count])
    candidates = [points.mean(axis=0, keepdims=True)]
    for _ in range(_RESTART_COUNT):
        try:
            candidates.append(kmeans2(points, count, _KMEANS_ITERATIONS, minit="++", missing="raise", rng=rng)[0])
        except ClusterError:  # this start left a cluster empty
            continue
    centers = min(candidates, key=lambda values: np.square(vq(points, values)[1]).sum())
    return centers[np.argsort(-np.bincount(vq(points, centers)[0], minlength=len(centers)), kind="stable")]


def _compute_squared_distances(points: np.ndarray, centers: np.ndarray) -> np.ndarray:
    centers = centers.astype(points.dtype)
    return np.einsum("ik,ik->i", points, points)[:, None] - 2 * points @ centers.T + np.square(centers).sum(axis=1)


def _compute_silhouette(points: np.ndarray, centers: np.ndarray) -> float:
    """Return the simplified silhouette, which compares the distances to the two nearest centers."""
    if len(centers) < 2:
        return 0.0
    distances = np.sqrt(np.maximum(np.sort(_compute_squared_distances(points, centers), axis=1)[:, :2], 1e-24))
    return float(np.mean(1 - distances[:, 0] / distances[:, 1]))

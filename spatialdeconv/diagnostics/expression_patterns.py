"""Reference-free mixture components (patterns) of a slide.

The residual of one spot is dominated by sampling noise and cell-to-cell variation. A pattern pools many spots, so its
difference from the reference is systematic. Patterns ignore the reference, so profile correction cannot mask them.
"""

from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from spatialdeconv.diagnostics.mixture_projection import EPSILON, fit_mixture_weights
from spatialdeconv.diagnostics.sampling import find_top_k_indices
from spatialdeconv.fit.reference_profiles import normalize_columns
from spatialdeconv.fit.sufficient_statistics import compute_sufficient_statistics
from spatialdeconv.numerics.sparse_counts import SparseCounts

_MAX_PANEL_GENES = 2000
_MIN_SPOTS_PER_PATTERN = 10
_EXTRA_PATTERN_COUNT = 20  # in addition to one per reference type
_KMEANS_ITERATIONS = 8
_KMEANS_ENTRIES = 400_000
_EM_ITERATIONS = 4
_PRIOR_COUNTS_PER_GENE = 4  # on average; distributed like the mean expression
_SHARPENING_EXPONENT = 1.5  # concentrates each spot on its main patterns, which keeps them close to real cell states


@dataclass(frozen=True)
class ExpressionPatterns:
    """The components of a Poisson mixture fitted to a sample of spots."""

    profiles: np.ndarray  # (n_genes, n_patterns); columns sum to 1
    total_counts: np.ndarray  # (n_patterns,): the counts assigned to each pattern

    @property
    def sampling_divergence(self) -> np.ndarray:
        """Expected KL divergence of each shrunken profile due to sampling noise, shape (n_patterns,)."""
        n_genes = len(self.profiles)
        return 0.5 * n_genes * self.total_counts / (self.total_counts + _PRIOR_COUNTS_PER_GENE * n_genes) ** 2


def select_gene_panel(sample: SparseCounts) -> np.ndarray:
    """Return up to _MAX_PANEL_GENES ascending gene indices: half the most overdispersed, the rest the most abundant."""
    gene_totals = sample.compute_gene_totals()
    if sample.n_genes <= _MAX_PANEL_GENES:
        return np.flatnonzero(gene_totals > 0)
    entries = np.flatnonzero(sample.values > 1)
    values, spot_totals = sample.values[entries].astype(float), sample.spot_totals
    rows = np.searchsorted(sample.indptr, entries, side="right") - 1
    factorial_moments = np.bincount(sample.genes[entries], values * (values - 1) / spot_totals[rows], sample.n_genes)
    fractions = (gene_totals + 1) / gene_totals.sum()
    excess_chi2 = factorial_moments / fractions - fractions * (spot_totals - 1).sum()
    gene_totals[find_top_k_indices(excess_chi2, _MAX_PANEL_GENES // 2)] *= 1e12
    return np.sort(find_top_k_indices(gene_totals, min(_MAX_PANEL_GENES, int(np.count_nonzero(gene_totals)))))


def estimate_patterns(sample: SparseCounts, n_types: int, outlier_scores: np.ndarray) -> ExpressionPatterns:
    """Cluster the spots of `sample`, which are in random order, and refine the cluster profiles by EM as a mixture.

    The spots with the highest `outlier_scores`, shape (n_spots,), initialize one more pattern, because k-means misses
    rare profiles.
    """
    n_clusters = max(min(n_types + _EXTRA_PATTERN_COUNT, sample.n_spots // _MIN_SPOTS_PER_PATTERN), 1)
    prior = _PRIOR_COUNTS_PER_GENE * sample.n_genes * normalize_columns(sample.compute_gene_totals() + EPSILON)[:, None]
    outliers = sample.select_spots(find_top_k_indices(outlier_scores, max(sample.n_spots // 200, 3)))
    assigned = np.column_stack([_compute_cluster_sums(sample, n_clusters), outliers.compute_gene_totals()])
    profiles, proportions = normalize_columns(assigned + prior), None
    for _ in range(_EM_ITERATIONS):
        proportions = fit_mixture_weights(sample, profiles, initial_proportions=proportions)
        sharpened = proportions**_SHARPENING_EXPONENT + 1e-3
        pattern_counts = sharpened * (sample.spot_totals / sharpened.sum(axis=1))[:, None]
        for _ in range(2):
            assigned = compute_sufficient_statistics(sample, profiles, pattern_counts).assigned
            profiles = normalize_columns(assigned + prior)
    return ExpressionPatterns(profiles, assigned.sum(axis=0))


def _compute_cluster_sums(sample: SparseCounts, n_clusters: int) -> np.ndarray:
    """Sum the counts by cluster, shape (n_genes, n_clusters), after spherical k-means on centered square roots."""
    n_spots = max(int(np.searchsorted(sample.indptr, _KMEANS_ENTRIES)), 3 * _MIN_SPOTS_PER_PATTERN * n_clusters)
    counts = sample.to_scipy(0, min(n_spots, sample.n_spots))
    roots = sp.csr_array(counts * (1 / np.maximum(counts.sum(axis=1), 1))[:, None]).sqrt()
    mean = roots.mean(axis=0).astype(np.float32)
    norms = np.sqrt(np.maximum(1 - 2 * (roots @ mean) + mean @ mean, 1e-6))

    def build_membership(labels: np.ndarray, weights: np.ndarray) -> sp.csr_array:
        return sp.csr_array((weights.astype(np.float32), (labels, np.arange(len(labels)))), (n_clusters, len(labels)))

    centroids = roots[:n_clusters].toarray().T - mean[:, None]
    for _ in range(_KMEANS_ITERATIONS):
        centroids /= np.linalg.norm(centroids, axis=0) + 1e-9
        labels = (roots @ centroids - mean @ centroids).argmax(axis=1)
        membership = build_membership(labels, 1 / norms)
        centroids = np.ascontiguousarray((membership @ roots).toarray().T - np.outer(mean, membership.sum(axis=1)))
    return (build_membership(labels, np.ones(len(labels))) @ counts).toarray().T.astype(float)

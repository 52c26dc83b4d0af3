"""Projection of expression profiles onto the convex hull of other profiles. Profiles are columns over genes."""

import numpy as np
import scipy.sparse as sp

from spatialdeconv.fit.least_squares import fit_least_squares
from spatialdeconv.fit.maximum_likelihood import GRADIENT_TOLERANCE, fit_spots
from spatialdeconv.fit.reference_profiles import normalize_columns
from spatialdeconv.numerics.poisson_model import CountModel
from spatialdeconv.numerics.sparse_counts import SparseCounts

COARSE_TOLERANCE = 3e-3  # for fits that only feed another EM iteration
EPSILON = 1e-12
MIN_DISTINCT_DIVERGENCE = 0.1  # nats per molecule; a profile closer than this to a mixture is absorbable
_SMOOTHING_FRACTION = 0.01
_MAX_PSEUDO_COUNT = 60_000  # fits uint16; float32 counts would compile a second specialization of the solver


def smooth_profiles(profiles: np.ndarray, background_profiles: np.ndarray | None = None) -> np.ndarray:
    """Normalize `profiles` and mix in 1% of the mean background profile, which keeps every log-likelihood finite."""
    background = normalize_columns(profiles if background_profiles is None else background_profiles)
    mixed = normalize_columns(profiles) + _SMOOTHING_FRACTION * background.mean(axis=1, keepdims=True)
    return normalize_columns(mixed + _SMOOTHING_FRACTION / 10 / len(profiles))


def fit_mixture_weights(
    counts: SparseCounts,
    profiles: np.ndarray,
    gene_weights: np.ndarray | None = None,
    initial_proportions: np.ndarray | None = None,
    tolerance: float = COARSE_TOLERANCE,
) -> np.ndarray:
    """Return maximum-likelihood proportions of shape (n_spots, n_profiles), with zeros for spots without counts."""
    model = CountModel(profiles, np.ones(len(profiles)) if gene_weights is None else gene_weights)
    fit = fit_spots(counts, model, initial_proportions, tolerance)
    fit.proportions[fit.depth == 0] = 0
    return fit.proportions


def to_pseudo_counts(profiles: np.ndarray) -> SparseCounts:
    """Convert each column to the counts of a spot whose largest count is _MAX_PSEUDO_COUNT."""
    counts = np.rint(profiles * (_MAX_PSEUDO_COUNT / np.maximum(profiles.max(axis=0), EPSILON))).T
    rows, genes = np.nonzero(counts)
    indptr = np.searchsorted(rows, np.arange(len(counts) + 1))
    return SparseCounts(indptr, genes.astype(np.uint16), counts[rows, genes].astype(np.uint16), len(profiles))


def project_poisson(targets: np.ndarray, profiles: np.ndarray, gene_weights: np.ndarray | None = None) -> np.ndarray:
    """Return the count model's proportions for a pure spot of each target, shape (n_profiles, n_targets)."""
    return fit_mixture_weights(to_pseudo_counts(targets), profiles, gene_weights, tolerance=GRADIENT_TOLERANCE).T


def project_least_squares(targets: np.ndarray, profiles: np.ndarray, gene_weights: np.ndarray) -> np.ndarray:
    """Return the least-squares proportions for a pure spot of each target, shape (n_profiles, n_targets)."""
    return fit_least_squares([sp.csr_array(targets.T)], profiles, gene_weights).proportions.T


def compute_kl_divergence(targets: np.ndarray, mixtures: np.ndarray) -> np.ndarray:
    """Return the Kullback-Leibler divergence KL(target || mixture) of each column, in nats per molecule."""
    return np.maximum((targets * np.log((targets + EPSILON) / (mixtures + EPSILON))).sum(axis=0), 0)

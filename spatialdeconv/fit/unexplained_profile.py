"""A free profile for RNA that no type of the reference explains."""

import numpy as np

from spatialdeconv.fit.alternating_fit import AlternatingFit
from spatialdeconv.fit.reference_profiles import compute_specificity, normalize_columns

MIN_GENES = 300  # a smaller panel has too few genes that are not markers to identify a free profile
MIN_NOVEL_FRACTION = 0.03
_MAX_NOVEL_FRACTION_PER_GENE = 0.01  # one overdispersed gene is not a cell type
NOVEL_GENE_RATIO = 5.0
MIN_PEAK_PROPORTION = 0.1
_PEAK_QUANTILE = 0.995
MARKER_FRACTION = 0.3
_DISPERSION_EXPONENT = 0.7  # at 1, the markers of a missing type would be scaled down to the noise
_POWER_ITERATIONS = 8
_CAP_ITERATIONS = 3
_PSEUDOCOUNT = 0.1


def initialize_unexplained_profile(fit: AlternatingFit) -> np.ndarray:
    """Return the excess expression of the spots in the heavier tail of the first principal component of the residuals.

    The component is found by power iteration, without forming the dense residuals. The shape is (n_genes,).
    """
    counts, amounts = fit.counts.to_scipy(), fit.compute_amounts()
    spot_variances = fit.counts.spot_totals
    gene_variances = (fit.totals.sum(axis=1) + 1) * fit.dispersion**_DISPERSION_EXPONENT

    def sum_expected(scores: np.ndarray) -> np.ndarray:
        return (fit.profiles * fit.compute_exposure(amounts * scores[:, None])).sum(axis=1)

    loadings = np.sqrt(fit.dispersion / gene_variances)  # a start that does not depend on the order of genes
    for _ in range(_POWER_ITERATIONS):
        projections = ((fit.sample_factors * loadings[:, None]).T @ fit.profiles)[fit.sample_indices]
        scores = (counts @ loadings.astype(np.float32) - np.einsum("ik,ik->i", amounts, projections)) / spot_variances
        scores /= np.abs(scores).max() + 1e-300
        loadings = (scores.astype(np.float32) @ counts - sum_expected(scores)) / gene_variances
    scores *= np.sqrt(spot_variances)
    spot_weights = np.maximum(scores * np.sign(np.sum(scores**3)), 0) ** 2
    observed = spot_weights @ counts + 1e-9
    excess = np.maximum(observed - sum_expected(spot_weights), 1e-9)
    return normalize_columns(2 * normalize_columns(excess) + normalize_columns(observed))


def update_unexplained_profile(assigned: np.ndarray, exposure: np.ndarray, profiles: np.ndarray) -> np.ndarray:
    """Return the M-step estimate from the `assigned` counts and the `exposure`, both of shape (n_genes,)."""
    prior_counts = _PSEUDOCOUNT * len(profiles)
    return normalize_columns((assigned + prior_counts * profiles.mean(axis=1)) / (exposure + prior_counts))


def cap_marker_genes(unexplained: np.ndarray, profiles: np.ndarray, reference_profiles: np.ndarray) -> np.ndarray:
    """Limit the reference's most specific genes to their median over `profiles`, so that no type can be imitated."""
    specificity = compute_specificity(reference_profiles)
    is_marker = specificity > np.quantile(specificity, 1 - MARKER_FRACTION)
    limits = np.where(is_marker, np.median(profiles, axis=1), np.inf)
    for _ in range(_CAP_ITERATIONS):
        unexplained = normalize_columns(np.minimum(unexplained, limits))
    return unexplained


def has_own_markers(unexplained: np.ndarray, profiles: np.ndarray, min_fraction: float = MIN_NOVEL_FRACTION) -> bool:
    """Return whether `min_fraction` of `unexplained` lies above NOVEL_GENE_RATIO times every other profile.

    A profile without such genes describes a state of a known type, and would take RNA from that type.
    """
    excess = unexplained - NOVEL_GENE_RATIO * profiles.max(axis=1)
    return np.clip(excess, 0, _MAX_NOVEL_FRACTION_PER_GENE).sum() >= min_fraction


def is_cell_type(unexplained: np.ndarray, profiles: np.ndarray, fit: AlternatingFit) -> bool:
    """Return whether the last profile of `fit` has its own markers and is more than noise in at least a few spots."""
    peak_proportion = np.quantile(fit.proportions[:, -1], _PEAK_QUANTILE)
    return bool(peak_proportion >= MIN_PEAK_PROPORTION) and has_own_markers(unexplained, profiles)

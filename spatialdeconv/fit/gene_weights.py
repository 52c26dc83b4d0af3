"""Gene weights of the quasi-likelihood, and the sampling variance that they imply."""

from dataclasses import dataclass

import numpy as np

from spatialdeconv.fit.reference_mismatch import ReferenceMismatch
from spatialdeconv.fit.reference_profiles import compute_specificity

ABUNDANCE_PENALTY = 0.07  # per multiple of the average gene's count
# Overdispersion lowers a weight less than quasi-likelihood would. Residuals include the errors of the proportions,
# which are largest on markers, so a full penalty would remove the evidence against a wrong fit.
DISPERSION_SCALE = 6.0
DISPERSION_EXPONENT = 0.6


def compute_gene_weights(
    profiles: np.ndarray, abundance: np.ndarray, dispersion: np.ndarray, mismatch: ReferenceMismatch
) -> np.ndarray:
    """Return weights of shape (n_genes,) with a maximum of 1. They are all 1 if there is no mismatch.

    Parameters
    ----------
    profiles
        Shape (n_genes, n_types).
    abundance
        Each gene's count on the slide, as a multiple of the average gene's. A profile error grows in proportion to
        the count, and Poisson noise only with its root.
    dispersion
        Each gene's variance-to-mean ratio around the fit.
    mismatch
        Scales all three factors.
    """
    specificity = compute_specificity(profiles)
    weights = specificity / (specificity + mismatch.correction_weight**2 * mismatch.variation_activation)
    weights /= 1 + ABUNDANCE_PENALTY * mismatch.shrinkage_weight * abundance
    weights /= (1 + (dispersion - 1) / DISPERSION_SCALE) ** (DISPERSION_EXPONENT * mismatch.variation_activation)
    return weights / weights.max()


@dataclass(frozen=True)
class VarianceInflation:
    """Per type, for a step from the slide's mean expression toward that type. Both have the shape (n_types,)."""

    information: np.ndarray  # the curvature of the weighted log-likelihood, per molecule
    inflation: np.ndarray  # the sandwich variance over the inverse of that curvature


def compute_variance_inflation(
    profiles: np.ndarray, weights: np.ndarray, dispersion: np.ndarray, type_amounts: np.ndarray
) -> VarianceInflation:
    """Compute the information and the sandwich correction at the composition `type_amounts`, shape (n_types,)."""
    mixture = profiles @ (type_amounts / type_amounts.sum())
    squared_scores = (profiles - mixture[:, None]) ** 2 / mixture[:, None] + 1e-12
    information = weights @ squared_scores
    return VarianceInflation(information, (weights**2 * dispersion) @ squared_scores / information)

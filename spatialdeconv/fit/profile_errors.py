"""The variance of proportions that errors of the profiles cause, per pair of types. See docs/uncertainty.md."""

from dataclasses import dataclass

import numpy as np

from spatialdeconv.fit.reference_mismatch import ReferenceMismatch
from spatialdeconv.numerics.poisson_model import MIN_RATE, CountModel

# The first five were calibrated on real tissues, and the last two on simulated slides with every type in every spot.
_CORRELATED_ERROR_COEFFICIENT = 2.0
_SHIFT_VARIANCE_FRACTION = 0.01  # of the squared shift, added to the relative variance of every profile entry
_MAX_ATTENUATION = 0.8
_SATURATING_NOISE_FRACTION = 0.85  # of the squared distance between two profiles; above it, they cannot be separated
_ATTENUATION_EXPONENT = 8
_CONFOUNDING_COEFFICIENT = 0.15
_CONFOUNDING_EXPONENT = 20


@dataclass(frozen=True)
class ProfileErrors:
    """Coefficients of the variance of the RNA that moves between the types k and j, shape (n_types, n_types) each.

    That variance is exchange[k, j] p_k p_j + attenuation[k, j] p_j² + attenuation[j, k] p_k².
    """

    exchange: np.ndarray  # symmetric
    attenuation: np.ndarray  # near 0, unless the profile of k is too noisy to separate its RNA from that of j

    def compute_variances(self, proportions: np.ndarray, class_indices: np.ndarray | None = None) -> np.ndarray:
        """Sum over the pairs that involve each type, or over the pairs that cross the boundary of each class.

        `proportions` has the shape (n_spots, n_types), and `class_indices`, of shape (n_types,), numbers the class of
        each type from 0. The result has the shape (n_spots, n_types) or (n_spots, n_classes).
        """
        indices = np.arange(len(self.exchange)) if class_indices is None else class_indices
        is_separate = indices[:, None] != indices
        attenuation = self.attenuation * is_separate
        variances = proportions * (proportions @ (self.exchange * is_separate))
        variances += proportions**2 @ (attenuation.T + np.diag(attenuation.sum(axis=0)))
        return variances if class_indices is None else variances @ np.eye(indices.max() + 1)[indices]


def estimate_profile_errors(
    relative_variance: np.ndarray,
    design_effects: np.ndarray | None,
    model: CountModel,
    mismatch: ReferenceMismatch,
    sparsity: float,
) -> ProfileErrors:
    """Propagate the errors of the profiles to an equal mixture of each pair of types, by the sandwich formula.

    Parameters
    ----------
    relative_variance
        Shape (n_genes, n_types): the squared relative standard errors of the reference, for independent cells.
    design_effects
        Shape (n_types,): the factors by which differences between donors increase them. None or NaN if unknown.
    model
        The corrected profiles and the gene weights.
    mismatch
        Activates the errors that are correlated between genes, which a slide that matches its reference lacks.
    sparsity
        The fraction of the fitted proportions that are 0.
    """
    genes, n_types = np.flatnonzero(model.weights), model.n_types
    weights, profiles = model.weights[genes], np.ascontiguousarray(np.maximum(model.profiles[genes], MIN_RATE).T)
    squares = profiles**2
    sampling_variances = squares * relative_variance[genes].T
    # With d the difference and m the mean of two profiles, the score of their split has the coefficients w d / m.
    information, sampling, unit, noise_distance = np.zeros((4, n_types, n_types))
    for k in range(n_types - 1):
        others = slice(k + 1, None)
        differences, precisions = profiles[k] - profiles[others], 2 * weights / (profiles[k] + profiles[others])
        scores = differences * precisions
        information[k, others] = np.einsum("jg,jg->j", scores, differences)
        scores *= scores
        terms = (sampling, scores, sampling_variances), (unit, scores, squares)
        for out, coefficients, variances in (*terms, (noise_distance, precisions, sampling_variances)):
            out[k, others] = np.einsum("jg,g->j", coefficients, variances[k])
            out[others, k] = np.einsum("jg,jg->j", coefficients, variances[others])
    information = np.maximum(information + information.T, 1e-30)
    if design_effects is not None:
        sampling *= np.fmax(design_effects, 1)[:, None]
    sampling, unit = (sampling + sampling.T) / information**2, (unit + unit.T) / information**2

    correlated = np.sqrt(sampling + _SHIFT_VARIANCE_FRACTION * mismatch.shift**2 * unit)
    # Platform factors are identified by spots that lack a type. Without those they are confounded with composition.
    confounding = _CONFOUNDING_COEFFICIENT * mismatch.shift**2 * (1 - sparsity) ** _CONFOUNDING_EXPONENT
    exchange = sampling + _CORRELATED_ERROR_COEFFICIENT * mismatch.shrinkage_weight * correlated + confounding
    saturation = np.minimum(noise_distance / information / _SATURATING_NOISE_FRACTION, 1)
    attenuation = _MAX_ATTENUATION * saturation**_ATTENUATION_EXPONENT
    return ProfileErrors(np.minimum(exchange, 1), attenuation)

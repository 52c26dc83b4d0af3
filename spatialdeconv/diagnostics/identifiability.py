"""Identifiability of the reference profiles, independent of any spot: confusable pairs and absorbable profiles."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from spatialdeconv.diagnostics import mixture_projection as projection
from spatialdeconv.diagnostics.mixture_projection import EPSILON

CONFUSABLE_ERROR_THRESHOLD = 0.2  # at this standard error, the 95% interval of an even split is 0.1 to 0.9
TARGET_STANDARD_ERROR = 0.1
ABSORBABLE_RESIDUAL_THRESHOLD = 0.1


@dataclass(frozen=True)
class Absorption:
    """The regression of one profile on others. The first axis is: unconstrained, sum-to-one, simplex."""

    coefficients: np.ndarray  # (3, n_profiles)
    relative_residuals: np.ndarray  # (3,): norm of the residual divided by the norm of the profile
    gene_residuals: np.ndarray  # (n_genes,): standardized residuals of the simplex fit
    divergence: float  # nats per molecule; NaN for least squares
    is_absorbable: bool


@dataclass(frozen=True)
class ProfileIdentifiability:
    """Identifiability under weighted least squares. Other observation models override the metric and the projection."""

    profiles: np.ndarray  # B, shape (n_genes, n_types)
    weights: np.ndarray  # the gene weights of the fit, shape (n_genes,)

    @staticmethod
    def convert_means(means: np.ndarray, background_means: np.ndarray | None = None) -> np.ndarray:
        """Convert mean expression, shape (n_genes, n_types), to profiles on the scale of the model."""
        return means

    @staticmethod
    def restrict_profile(profile: np.ndarray, genes: np.ndarray) -> np.ndarray:
        """Return `profile` on the indices `genes`, on the scale of the model."""
        return profile[genes]

    @cached_property
    def metric(self) -> np.ndarray:
        """The diagonal of the weight matrix W, shape (n_genes,)."""
        return self.weights

    @cached_property
    def gram(self) -> np.ndarray:
        """BᵀWB, shape (n_types, n_types)."""
        return self.profiles.T @ (self.profiles * self.metric[:, None])

    def compute_condition_number(self) -> float | None:
        """Return the condition number of W^½ B on the sum-to-zero subspace, or None if it is rank deficient there."""
        if (n_types := len(self.gram)) == 1:
            return 1.0
        centering = np.eye(n_types) - 1 / n_types
        spectrum = np.linalg.eigvalsh(centering @ self.gram @ centering)[1:]
        return float(np.sqrt(spectrum[-1] / spectrum[0])) if spectrum[0] > 1e-12 * np.trace(self.gram) else None

    def compute_pair_information(self) -> np.ndarray:
        """Return the Fisher information on the split of an even mixture of two types, shape (n_types, n_types).

        It is per unit of residual variance for least squares, and per molecule for the count model.
        """
        is_used, information = self.weights > 0, np.zeros_like(self.gram)
        profiles, weights = np.ascontiguousarray(self.profiles[is_used].T), self.weights[is_used]
        for index, profile in enumerate(profiles):
            row = self._compute_split_information(profile, profiles[index:], weights)
            information[index, index:] = information[index:, index] = np.maximum(row, 0)
        return information

    def build_depth_columns(self, unit_variances: np.ndarray) -> dict[str, np.ndarray]:
        """Return the columns of the `pairs` table that exist only if the variance depends on the depth."""
        return {}

    def compute_absorption(self, target: np.ndarray, excluded_type: int | None = None) -> Absorption:
        """Regress `target`, shape (n_genes,), on all profiles except the one with the index `excluded_type`."""
        others = np.flatnonzero(np.arange(len(self.gram)) != excluded_type)
        profiles, gram = self.profiles[:, others], self.gram[np.ix_(others, others)]
        scale, ones = np.trace(gram) / len(gram) or 1.0, np.ones((len(gram), 1))
        linear_term = profiles.T @ (self.metric * target) / scale
        unconstrained = np.linalg.lstsq(gram / scale, linear_term, rcond=1e-12)[0]
        kkt_matrix = np.block([[gram / scale, ones], [ones.T, np.zeros((1, 1))]])
        sum_to_one = np.linalg.lstsq(kkt_matrix, np.append(linear_term, 1), rcond=1e-12)[0][:-1]
        coefficients = np.array([unconstrained, sum_to_one, self._project(target[:, None], profiles)[:, 0]])
        fitted = coefficients @ profiles.T
        residuals = np.sqrt((target - fitted) ** 2 @ self.metric / max(target**2 @ self.metric, EPSILON**2))
        return Absorption(coefficients, residuals, *self._evaluate_projection(target, fitted[2], residuals[2]))

    def _compute_split_information(self, profile: np.ndarray, others: np.ndarray, weights: np.ndarray) -> np.ndarray:
        """Return the information on the split between `profile` and each row of `others`."""
        return (others - profile) ** 2 @ weights

    def _project(self, targets: np.ndarray, profiles: np.ndarray) -> np.ndarray:
        """Return the simplex-constrained coefficients of `targets`."""
        return projection.project_least_squares(targets, profiles, self.weights)

    def _evaluate_projection(self, target: np.ndarray, fitted: np.ndarray, relative_residual: float) -> tuple:
        """Return the last three fields of `Absorption`."""
        is_absorbable = bool(relative_residual < ABSORBABLE_RESIDUAL_THRESHOLD)
        return (target - fitted) * np.sqrt(self.weights), np.nan, is_absorbable


class PoissonIdentifiability(ProfileIdentifiability):
    """Identifiability under the count model, whose profiles sum to 1."""

    convert_means = staticmethod(projection.smooth_profiles)  # type: ignore[assignment]

    @staticmethod
    def restrict_profile(profile: np.ndarray, genes: np.ndarray) -> np.ndarray:
        """Return `profile` on the indices `genes`, renormalized."""
        return profile[genes] / profile[genes].sum()

    @cached_property
    def metric(self) -> np.ndarray:
        """The Fisher information of one molecule at the mean profile, shape (n_genes,)."""
        return self.weights / (self.profiles.mean(axis=1) + EPSILON)

    def build_depth_columns(self, unit_variances: np.ndarray) -> dict[str, np.ndarray]:
        """Return the counts per spot at which each pair's standard error is TARGET_STANDARD_ERROR."""
        return {"counts_needed": np.ceil(unit_variances / TARGET_STANDARD_ERROR**2)}

    def _compute_split_information(self, profile: np.ndarray, others: np.ndarray, weights: np.ndarray) -> np.ndarray:
        difference, mixture = others - profile, (others + profile) / 2 + EPSILON
        # The second term accounts for the estimation of the spot's depth.
        return difference**2 / mixture @ weights - (difference @ weights) ** 2 / (mixture @ weights)

    def _project(self, targets: np.ndarray, profiles: np.ndarray) -> np.ndarray:
        return projection.project_poisson(targets, profiles, self.weights)

    def _evaluate_projection(self, target: np.ndarray, fitted: np.ndarray, relative_residual: float) -> tuple:
        divergence = float(projection.compute_kl_divergence(target, fitted))
        return np.sqrt(target) - np.sqrt(fitted), divergence, divergence < projection.MIN_DISTINCT_DIVERGENCE


def compute_damped_cosine_similarity(program: np.ndarray, candidate: np.ndarray) -> float:
    """Return the cosine of two residual vectors, damped if `candidate` has under a quarter of the norm of `program`."""
    norm = float(np.linalg.norm(program))
    return float(program @ candidate / max(norm * float(np.linalg.norm(candidate)), norm**2 / 4, EPSILON))

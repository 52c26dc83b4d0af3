"""Weighted least squares on the simplex, without normalization of the values or the profiles."""

from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np
import scipy.sparse as sp

from spatialdeconv.numerics import simplex
from spatialdeconv.numerics.jit import nonallocating_kernel
from spatialdeconv.numerics.simplex import MAX_STANDARD_ERROR, ActiveSetWorkspace
from spatialdeconv.runtime.threads import map_in_order

# Applied to the step only, so the optimum is exact and collinear profiles receive equal proportions.
_HESSIAN_RIDGE = 1e-11
_KKT_TOLERANCE = 1e-13  # relative to the largest term of the gradient
_MAX_ITERATIONS = 200
_MIN_STANDARD_ERROR = 1e-4  # for a spot with a residual of 0


@dataclass(frozen=True)
class LeastSquaresFit:
    """The least-squares fit of every spot."""

    proportions: np.ndarray  # (n_spots, n_types); NaN for a spot that is all zero or not finite
    standard_errors: np.ndarray  # (n_spots, n_types) float32
    rss: np.ndarray  # (n_spots,): weighted residual sum of squares; NaN if a value is not finite
    spot_totals: np.ndarray  # (n_spots,)
    converged: np.ndarray  # (n_spots,) bool


def fit_least_squares(blocks: Iterable[sp.csr_array], profiles: np.ndarray, weights: np.ndarray) -> LeastSquaresFit:
    """Minimize Σ_g w_g (y_g - (Bp)_g)² over p on the simplex, for every spot.

    Parameters
    ----------
    blocks
        Consecutive blocks of the values y, each of shape (n_block_spots, n_genes).
    profiles
        B, shape (n_genes, n_types), in the unit of y.
    weights
        w, shape (n_genes,).
    """
    # Because p sums to 1, the mean profile can be subtracted from both y and B, which improves the conditioning.
    n_types, mean_profile = profiles.shape[1], profiles.mean(axis=1)
    centered_profiles = profiles - mean_profile[:, None]
    weighted_profiles, weighted_mean = centered_profiles * weights[:, None], weights * mean_profile
    gram = centered_profiles.T @ weighted_profiles
    gram_scale = float(np.mean(np.diag(gram))) or 1.0
    hessian = gram / gram_scale + 1.0  # the constant has no effect on the simplex and makes the matrix invertible
    inverse_diagonal = np.diag(np.linalg.inv(hessian + _HESSIAN_RIDGE * np.eye(n_types)))
    variance_factors = np.maximum(inverse_diagonal - 1 / n_types**2, 0) / gram_scale  # per unit of residual variance
    is_unidentifiable = variance_factors * gram_scale > 1e-3 / _HESSIAN_RIDGE
    degrees_of_freedom = max(np.count_nonzero(weights) - n_types + 1, 1)

    def fit_block(y: sp.csr_array) -> tuple[np.ndarray, ...]:
        sum_of_squares = y.multiply(y) @ weights
        is_valid = np.isfinite(sum_of_squares) & (sum_of_squares > 0)
        linear_terms = np.where(is_valid[:, None], y @ weighted_profiles - mean_profile @ weighted_profiles, 0.0)
        # Start at the nearest profile, to keep the working set small. Identical profiles start with equal proportions.
        distances = np.diag(gram) - 2 * linear_terms
        is_nearest = distances <= distances.min(axis=1, keepdims=True) + 1e-9 * gram_scale
        p, converged = is_nearest / is_nearest.sum(axis=1, keepdims=True), np.zeros(len(is_valid), np.bool_)
        workspace = simplex.allocate_active_set_workspace(n_types)
        _solve_rows(hessian, linear_terms / gram_scale, np.zeros(n_types), workspace, (p, converged))
        p[~is_valid] = np.nan
        centered_squares = sum_of_squares - 2 * (y @ weighted_mean) + mean_profile @ weighted_mean
        rss = np.maximum(centered_squares + np.einsum("ik,ik->i", p, p @ gram - 2 * linear_terms), 0)
        variances = np.outer(rss / degrees_of_freedom, variance_factors)
        standard_errors = np.clip(np.sqrt(variances), _MIN_STANDARD_ERROR, MAX_STANDARD_ERROR)
        standard_errors[is_valid[:, None] & is_unidentifiable] = MAX_STANDARD_ERROR
        return p, standard_errors.astype(np.float32), rss, y.sum(axis=1), converged

    return LeastSquaresFit(*(np.concatenate(parts) for parts in zip(*map_in_order(fit_block, blocks), strict=True)))


@nonallocating_kernel
def _solve_rows(
    hessian: np.ndarray, linear_terms: np.ndarray, gradient: np.ndarray, workspace: ActiveSetWorkspace, out: tuple
) -> None:
    """Minimize pᵀHp / 2 - linear_terms[row]·p on the simplex for each row, starting from the proportions in `out`."""
    proportions, converged = out
    for row in range(len(linear_terms)):
        p, working_set = proportions[row], workspace.working_set
        for _ in range(_MAX_ITERATIONS):
            max_term = 1.0
            for k in range(len(p)):
                gradient[k] = -linear_terms[row, k]
                max_term = max(max_term, abs(gradient[k]), hessian[k, k])
                for column in range(len(p)):
                    gradient[k] += hessian[k, column] * p[column]
            if simplex.compute_kkt_violation(p, gradient, max_term) <= _KKT_TOLERANCE * max_term:
                converged[row] = True
                break
            size = simplex.select_working_set(p, gradient, working_set)
            for a in range(size):
                for b in range(size):
                    entry = hessian[working_set[a], working_set[b]] * (1 + _HESSIAN_RIDGE * (a == b))
                    workspace.tableau[a * simplex.compute_tableau_stride(size) + b] = entry
            simplex.solve_simplex_qp(p, gradient, size, workspace)
            for a in range(size):
                p[working_set[a]] = workspace.solution[a]

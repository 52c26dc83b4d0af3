"""The Gaussian data term Σ (p - estimate)² / (2 variance), for proportions without their counts."""

import numpy as np

from spatialdeconv.numerics.jit import nonallocating_kernel
from spatialdeconv.numerics.simplex import compute_kkt_violation, project_onto_simplex
from spatialdeconv.smooth.data_term import SolverState, commit_spot_update, needs_update
from spatialdeconv.smooth.laplacian_prior import sum_neighbors

MIN_VARIANCE = 1e-8
# Iterations are cheap for this term, so the tolerance is tightened until the default gives four exact decimals.
_TOLERANCE_FACTOR = 0.1


class GaussianDataTerm:
    """A `DataTerm` for arrays of shape (n_spots, n_types). A row of NaN in `estimate` is a spot without data."""

    block_size = 16384

    def __init__(self, estimate: np.ndarray, variances: np.ndarray) -> None:
        has_data = ~np.isnan(estimate[:, :1])
        self._estimate = np.ascontiguousarray(np.where(has_data, estimate, 0.0))
        self._precision = np.ascontiguousarray(1 / np.maximum(variances, MIN_VARIANCE, dtype=float))
        self._precision[~has_data[:, 0]] = 0
        self.curvature = _TOLERANCE_FACTOR * self._precision.min(axis=1)
        self.rounding_error = 1e-14 * self._precision.max(axis=1)

    def update_spots(self, state: SolverState, rows: np.ndarray, sor_factor: float) -> None:
        """Apply one over-relaxed exact minimization to each of `rows` that needs an update."""
        scratch = np.zeros((4, self._estimate.shape[1]))
        _update_spots(state, rows, sor_factor, (self._estimate, self._precision, *scratch))

    def compute_gradient(self, proportions: np.ndarray) -> np.ndarray:
        """Return the gradient, shape (n_spots, n_types)."""
        return self._precision * (proportions - self._estimate)

    def compute_hessian_diagonal(self, proportions: np.ndarray) -> np.ndarray:
        """Return the precisions, without a copy."""
        return self._precision

    def multiply_hessian(self, proportions: np.ndarray, direction: np.ndarray) -> np.ndarray:
        """Return the product of the diagonal Hessian with `direction`."""
        return self._precision * direction

    def compute_objective(self, proportions: np.ndarray) -> float:
        """Return the sum of the data term over the spots that have data."""
        return float(np.nansum(self.compute_gradient(proportions) * (proportions - self._estimate)) / 2)


@nonallocating_kernel
def _update_spots(state: SolverState, rows: np.ndarray, sor_factor: float, arrays: tuple) -> None:
    """Implement `GaussianDataTerm.update_spots`."""
    estimate, precision, p, linear_term, gradient, inverse_curvature = arrays
    for row in rows:
        if not needs_update(state, row):
            continue
        degree = sum_neighbors(state.edges, state.proportions, row, -state.penalty_weight, linear_term)
        prior_curvature = state.penalty_weight * degree
        stored_proportions, spot_estimate, spot_precision = state.proportions[row], estimate[row], precision[row]
        for k in range(len(p)):
            p[k] = stored_proportions[k]
        for is_recheck in (False, True):
            for k in range(len(p)):
                gradient[k] = linear_term[k] + prior_curvature * p[k] + spot_precision[k] * (p[k] - spot_estimate[k])
            violation = compute_kkt_violation(p, gradient, state.kkt_scale[row])
            if violation <= 0.5 * state.kkt_tolerance[row] or is_recheck:
                break
            for k in range(len(p)):
                inverse_curvature[k] = 1 / (spot_precision[k] + prior_curvature / sor_factor)
                p[k] -= inverse_curvature[k] * gradient[k]
            project_onto_simplex(p, inverse_curvature)
        commit_spot_update(state, row, p, violation)

"""The Poisson data term Σ_g w_g [d (Bp)_g - y_g log(d (Bp)_g)], with the depth d of each spot fixed."""

import numpy as np

from spatialdeconv.numerics import poisson_kernels as kernels
from spatialdeconv.numerics import simd
from spatialdeconv.numerics.jit import nonallocating_kernel
from spatialdeconv.numerics.poisson_kernels import SpotWorkspace
from spatialdeconv.numerics.poisson_model import CountModel, PoissonKernelInputs
from spatialdeconv.numerics.simd import FLOAT32_LANES, load_vector
from spatialdeconv.numerics.sparse_counts import SparseCounts
from spatialdeconv.smooth.data_term import SolverState, commit_spot_update, needs_update
from spatialdeconv.smooth.laplacian_prior import sum_neighbors

# One kernel computes all three derivatives, which shortens compilation.
_GRADIENT, _HESSIAN_DIAGONAL, _HESSIAN_PRODUCT = range(3)
_MIN_CURVATURE_PER_COUNT = 0.02  # below this, two types are indistinguishable at any practical depth


class PoissonDataTerm:
    """The `DataTerm` of the count model. `depth` has the shape (n_spots,), and is 0 for a spot without data."""

    def __init__(self, counts: SparseCounts, model: CountModel, depth: np.ndarray) -> None:
        self._inputs, self._depth = model.build_kernel_inputs(counts), np.array(depth, np.float64)
        self.block_size = self._inputs.block_size
        weighted_counts = self._depth * model.exposure.mean()
        self.curvature = weighted_counts * _compute_curvature_per_count(model)
        self.rounding_error = weighted_counts * kernels.GRADIENT_ROUNDING_ERROR

    def update_spots(self, state: SolverState, rows: np.ndarray, sor_factor: float) -> None:
        """Apply one over-relaxed Newton step to each of `rows` that needs an update."""
        p, spot = np.zeros(state.proportions.shape[1]), kernels.allocate_spot_workspace(self._inputs)
        _update_spots(state, rows, sor_factor, (self._inputs, self._depth, p, spot))

    def compute_gradient(self, proportions: np.ndarray) -> np.ndarray:
        """Return the gradient, shape (n_spots, n_types)."""
        return self._compute_derivative(_GRADIENT, proportions, proportions)

    def compute_hessian_diagonal(self, proportions: np.ndarray) -> np.ndarray:
        """Return the centered Hessian diagonal, bounded below by `curvature`."""
        diagonal = self._compute_derivative(_HESSIAN_DIAGONAL, proportions, proportions)
        return np.maximum(diagonal, self.curvature[:, None], out=diagonal)

    def multiply_hessian(self, proportions: np.ndarray, direction: np.ndarray) -> np.ndarray:
        """Return the product of each spot's Hessian with its row of `direction`."""
        return self._compute_derivative(_HESSIAN_PRODUCT, proportions, direction)

    def _compute_derivative(self, kind: int, proportions: np.ndarray, direction: np.ndarray) -> np.ndarray:
        """Compute the derivative selected by `kind` for all spots."""
        out = np.empty_like(proportions)
        kernels.run_spot_kernel(_differentiate_rows, self._inputs, kind, self._depth, proportions, direction, out)
        return out

    def compute_objective(self, proportions: np.ndarray) -> float:
        """Return the sum of the data term over the spots with a positive depth."""
        terms, has_data = np.empty((3, len(proportions))), self._depth > 0
        kernels.run_spot_kernel(_evaluate_rows, self._inputs, proportions, terms)
        (log_rates, weighted_counts, exposure), depth = terms[:, has_data], self._depth[has_data]
        return float(np.sum(depth * exposure - log_rates - weighted_counts * np.log(depth)))


def compute_likelihood_terms(counts: SparseCounts, model: CountModel, proportions: np.ndarray) -> np.ndarray:
    """Return Σ_g w y log(Bp), Σ_g w y and Σ_g w Bp for each spot, as the rows of a (3, n_spots) array."""
    terms = np.empty((3, len(proportions)))
    kernels.run_spot_kernel(_evaluate_rows, model.build_kernel_inputs(counts), proportions, terms)
    return terms


def _compute_curvature_per_count(model: CountModel) -> float:
    """Return the minimum Fisher information per weighted count along the simplex, at uniform proportions."""
    if model.n_types == 1:
        return 1.0
    gene_indices = np.flatnonzero(model.weights)
    weights, profiles = model.weights[gene_indices], model.profiles[gene_indices]
    mixture = profiles.mean(axis=1) + 1e-300
    centered_profiles = profiles - mixture[:, None]
    information = centered_profiles.T @ (centered_profiles * (weights / mixture)[:, None]) / (weights @ mixture)
    # Eigenvalue 0 belongs to the direction that is normal to the simplex.
    return float(np.clip(np.linalg.eigvalsh(information)[1], _MIN_CURVATURE_PER_COUNT, 1))


@nonallocating_kernel
def _update_spots(state: SolverState, rows: np.ndarray, sor_factor: float, args: tuple) -> None:
    """Implement `PoissonDataTerm.update_spots`."""
    inputs, depth, p, spot = args
    for row in rows:
        if not needs_update(state, row):
            continue
        n_entries, _ = kernels.load_spot(inputs, row, spot)
        degree = sum_neighbors(state.edges, state.proportions, row, -state.penalty_weight, spot.linear_term)
        stored_proportions, exposure = state.proportions[row], spot.exposure
        for k in range(len(p)):
            p[k] = stored_proportions[k]
            spot.linear_term[k] += depth[row] * exposure[k]
        curvature, tolerance = state.penalty_weight * degree, 0.5 * state.kkt_tolerance[row]
        settings = kernels.NewtonSettings(curvature, curvature / sor_factor, state.kkt_scale[row], tolerance, 1)
        commit_spot_update(state, row, p, kernels.minimize_spot_objective(spot, n_entries, p, settings))


@nonallocating_kernel
def _differentiate_rows(start: int, stop: int, inputs: PoissonKernelInputs, spot: SpotWorkspace, args: tuple) -> None:
    """Write the derivative selected by `kind` to `out[start:stop]`."""
    kind, depth, proportions, direction, out = args
    for row in range(start, stop):
        n_entries, _ = kernels.load_spot(inputs, row, spot)
        if kind == _HESSIAN_PRODUCT:
            rate_buffer = spot.inverse_rates
            kernels.compute_rates(spot, n_entries, proportions[row], rate_buffer)
            kernels.compute_rates(spot, n_entries, direction[row], spot.buffer)
            for j in range(0, n_entries, FLOAT32_LANES):
                rates, rate_changes = load_vector(rate_buffer, j), load_vector(spot.buffer, j)
                simd.store_vector(spot.buffer, j, rate_changes * load_vector(spot.counts, j) / (rates * rates))
            kernels.multiply_transposed_profiles(spot, n_entries, spot.all_types, out.shape[1])
        else:
            kernels.compute_score_vector(spot, n_entries, proportions[row])
        for k in range(out.shape[1]):
            if kind == _HESSIAN_DIAGONAL:
                out[row, k] = kernels.compute_centered_hessian_diagonal(spot, n_entries, k)
            else:
                out[row, k] = depth[row] * spot.exposure[k] - spot.sums[k] if kind == _GRADIENT else spot.sums[k]


@nonallocating_kernel
def _evaluate_rows(start: int, stop: int, inputs: PoissonKernelInputs, spot: SpotWorkspace, args: tuple) -> None:
    """Write the likelihood terms of the spots `start:stop` to the columns of `terms`."""
    proportions, terms = args
    for row in range(start, stop):
        n_entries, weighted_count = kernels.load_spot(inputs, row, spot)
        p, exposure = proportions[row], spot.exposure
        kernels.compute_rates(spot, n_entries, p, spot.buffer)
        log_rates, spot_exposure = simd.broadcast_scalar(np.float32(0)), 0.0
        for j in range(0, n_entries, FLOAT32_LANES):
            log_rates = log_rates + load_vector(spot.counts, j) * simd.compute_log(load_vector(spot.buffer, j))
        for k in range(len(p)):
            spot_exposure += p[k] * exposure[k]
        terms[0, row], terms[1, row], terms[2, row] = simd.reduce_sum(log_rates), weighted_count, spot_exposure

"""A projected Newton-CG step on all spots at once, for values of λ at which Gauss-Seidel converges slowly."""

from collections.abc import Callable
from functools import partial

import numpy as np

from spatialdeconv.numerics.jit import nonallocating_kernel
from spatialdeconv.numerics.simplex import project_onto_simplex
from spatialdeconv.runtime.threads import map_blocks
from spatialdeconv.smooth.data_term import DataTerm, SolverState
from spatialdeconv.smooth.laplacian_prior import run_row_kernel
from spatialdeconv.smooth.multigrid import MultigridLevel, MultigridPreconditioner

_MAX_CG_ITERATIONS = 30
_CG_RELATIVE_TOLERANCE = 0.15
_MAX_BACKTRACKING_ITERATIONS = 8
_BACKTRACKING_FACTOR = 0.4
_ELEMENTS_PER_BLOCK = 100_000


def take_newton_step(term: DataTerm, levels: list[MultigridLevel], state: SolverState, is_active: np.ndarray) -> float:
    """Apply one Newton step to the positive proportions. Only a Gauss-Seidel update can increase a proportion from 0.

    Parameters
    ----------
    term, levels
        The data term, and the multigrid hierarchy of the graph.
    state
        Its `proportions` are updated in place.
    is_active
        Shape (n_spots,), bool: the spots to update.

    Returns
    -------
    The maximum absolute change of a proportion, or 0 if the line search fails.
    """
    p = state.proportions
    gradient = _add_prior_term(state, p, term.compute_gradient(p))
    direction = _solve_pcg(term, levels, state, gradient, is_active)
    trial, step = np.empty_like(p), np.empty_like(p)
    for iteration in range(_MAX_BACKTRACKING_ITERATIONS):
        compute_trial = partial(_compute_trial_point, _BACKTRACKING_FACTOR**iteration)
        step_norm = max(_map_row_blocks(compute_trial, p, direction, is_active, trial, step))
        # The test uses directional derivatives, because float32 cannot resolve small differences of the objective.
        initial_slope = _compute_inner_product(gradient, step)
        trial_slope = _compute_inner_product(_add_prior_term(state, trial, term.compute_gradient(trial)), step)
        if initial_slope < 0 and trial_slope <= -0.8 * initial_slope:
            _map_row_blocks(np.copyto, p, trial)
            return step_norm
    return 0.0


def _compute_trial_point(
    step_size: float, p: np.ndarray, direction: np.ndarray, is_active: np.ndarray, trial: np.ndarray, step: np.ndarray
) -> float:
    """Write the projection of p + step_size × direction to `trial` and trial - p to `step`, and return max |step|."""
    np.add(p, step_size * direction, out=trial)
    _project_rows(trial, np.ones(p.shape[1]))
    trial[~is_active] = p[~is_active]
    return float(np.abs(np.subtract(trial, p, out=step)).max())


def _solve_pcg(
    term: DataTerm, levels: list[MultigridLevel], state: SolverState, gradient: np.ndarray, is_active: np.ndarray
) -> np.ndarray:
    """Solve the Newton system on the positive proportions by preconditioned conjugate gradients."""
    p = state.proportions
    residual, barrier = np.empty_like(p), np.empty_like(p)
    _map_row_blocks(_initialize_system, p, gradient, is_active, residual, barrier)
    multigrid = MultigridPreconditioner(levels, state.penalty_weight, term.compute_hessian_diagonal(p) + barrier, p > 0)
    solution, direction = np.zeros_like(p), multigrid.apply_cycle(residual)
    norm_squared = initial_norm_squared = _compute_inner_product(residual, direction)
    for _ in range(_MAX_CG_ITERATIONS):
        product = _add_prior_term(state, direction, term.multiply_hessian(p, direction))
        _map_row_blocks(lambda out, left, right: np.add(out, left * right, out=out), product, barrier, direction)
        curvature = _compute_inner_product(direction, product)
        if not (curvature > 0 and norm_squared > 0):
            break
        _add_scaled(solution, norm_squared / curvature, direction)
        _add_scaled(residual, -norm_squared / curvature, product)
        preconditioned_residual = multigrid.apply_cycle(residual)
        previous_norm_squared, norm_squared = norm_squared, _compute_inner_product(residual, preconditioned_residual)
        if norm_squared <= _CG_RELATIVE_TOLERANCE**2 * initial_norm_squared:
            break
        direction = _add_scaled(preconditioned_residual, norm_squared / previous_norm_squared, direction)
    return solution


def _initialize_system(
    p: np.ndarray, gradient: np.ndarray, is_active: np.ndarray, residual: np.ndarray, barrier: np.ndarray
) -> None:
    """Write the negative reduced gradient to `residual`, and the affine-scaling curvature to `barrier`."""
    np.multiply(np.einsum("ik,ik->i", p, gradient)[:, None] - gradient, is_active[:, None], out=residual)
    # A decreasing proportion receives the curvature at which its step ends at 0 instead of below it.
    np.divide(np.maximum(-residual, 0) * (p > 0), np.maximum(p, 1e-100), out=barrier)


def _map_row_blocks[R](function: Callable[..., R], *arrays: np.ndarray) -> list[R]:
    """Call `function` in parallel on corresponding row blocks of `arrays`, sized to fit the CPU cache."""
    n_rows, block_size = len(arrays[0]), max(1, _ELEMENTS_PER_BLOCK // arrays[0].shape[1])
    return map_blocks(lambda start, stop: function(*(array[start:stop] for array in arrays)), n_rows, block_size)


def _compute_inner_product(left: np.ndarray, right: np.ndarray) -> float:
    """Return the Frobenius inner product, summed in a fixed order."""
    return float(sum(_map_row_blocks(np.vdot, left, right)))


def _add_scaled(out: np.ndarray, factor: float, values: np.ndarray) -> np.ndarray:
    """Add factor × values to `out` and return it."""
    _map_row_blocks(lambda out_block, block: np.add(out_block, factor * block, out=out_block), out, values)
    return out


def _add_prior_term(state: SolverState, values: np.ndarray, out: np.ndarray) -> np.ndarray:
    """Add λ × Laplacian @ values to `out` and return it."""
    run_row_kernel(_add_laplacian_rows, len(out), state, values, out)
    return out


@nonallocating_kernel
def _add_laplacian_rows(start: int, stop: int, state: SolverState, values: np.ndarray, out: np.ndarray) -> None:
    """Implement `_add_prior_term` for the rows `start:stop`."""
    for row in range(start, stop):
        for edge in range(state.edges.indptr[row], state.edges.indptr[row + 1]):
            weight = state.penalty_weight * state.edges.weights[edge]
            row_values, neighbor_values = values[row], values[state.edges.neighbors[edge]]
            for k in range(len(row_values)):
                out[row, k] += weight * (row_values[k] - neighbor_values[k])


@nonallocating_kernel
def _project_rows(points: np.ndarray, inverse_curvature: np.ndarray) -> None:
    """Project each row of `points` onto the simplex in place."""
    for row in range(len(points)):
        project_onto_simplex(points[row], inverse_curvature)

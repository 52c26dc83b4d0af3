"""Kernels for optimization on the probability simplex: KKT violation, projection and an active-set QP solver.

`k` indexes cell types, and `a` indexes the working set, which is the subset of types that a step may change.
"""

from typing import NamedTuple

import numpy as np

from spatialdeconv.numerics import simd
from spatialdeconv.numerics.jit import inline_kernel, to_unsigned_index
from spatialdeconv.numerics.simd import FLOAT64_LANES, broadcast_scalar, load_vector, store_vector

MAX_STANDARD_ERROR = 0.5  # the upper bound for any random variable in [0, 1]
_MAX_UNFILTERED_ENTERING_TYPES = 8


class ActiveSetWorkspace(NamedTuple):
    """Scratch arrays of `solve_simplex_qp`. All are indexed by position in the working set."""

    working_set: np.ndarray  # type indices
    tableau: np.ndarray  # flat; each row holds a Hessian row, the gradient, 1, and zero padding
    solution: np.ndarray
    origin: np.ndarray  # the point at which the gradient column is evaluated
    direction: np.ndarray
    is_free: np.ndarray  # False for a variable that is fixed at 0


def allocate_active_set_workspace(n_types: int) -> ActiveSetWorkspace:
    """Allocate a workspace for up to `n_types` variables."""
    size = simd.round_up(n_types, simd.COLUMN_GROUP_SIZE)
    tableau = simd.allocate_aligned(size * simd.round_up(n_types + 2, FLOAT64_LANES), np.float64)
    vectors = np.zeros(size), np.zeros(size), np.zeros(size)
    return ActiveSetWorkspace(np.zeros(size, np.intp), tableau, *vectors, np.zeros(size, np.bool_))


@inline_kernel
def compute_tableau_stride(size: int) -> int:
    """Return the row length of the tableau for a working set of `size` types."""
    return (size + 2 + FLOAT64_LANES - 1) // FLOAT64_LANES * FLOAT64_LANES


@inline_kernel
def compute_kkt_violation(p: np.ndarray, gradient: np.ndarray, scale: float) -> float:
    """Return the KKT violation max_k |min(r_k, scale * p_k)| for the reduced gradient r = gradient - p·gradient.

    At the optimum r is 0 where p > 0, and nonnegative elsewhere.

    Parameters
    ----------
    p
        Shape (n_types,): a point on the simplex.
    gradient
        Shape (n_types,). Overwritten with r.
    scale
        Curvature that converts a proportion to the unit of the gradient. A proportion can decrease by at most p_k.
    """
    multiplier = 0.0
    for k in range(len(p)):
        multiplier += p[k] * gradient[k]
    violation = 0.0
    for k in range(len(p)):
        gradient[k] -= multiplier
        violation = max(violation, abs(min(gradient[k], scale * p[k])))
    return violation


@inline_kernel
def project_onto_simplex(point: np.ndarray, inverse_curvature: np.ndarray) -> None:
    """Project `point` onto the simplex in place, in the norm Σ x_k² / inverse_curvature_k (Michelot, 1986).

    Both arrays have the shape (n_types,), and `inverse_curvature` is positive.
    """
    threshold, previous_support_size = -np.inf, -1
    while True:
        point_sum, inverse_curvature_sum, support_size = 0.0, 0.0, 0
        for k in range(len(point)):
            in_support = point[k] > threshold * inverse_curvature[k]
            point_sum += point[k] * in_support
            inverse_curvature_sum += inverse_curvature[k] * in_support
            support_size += in_support
        if support_size == 0 or 0 <= previous_support_size <= support_size:
            break
        threshold, previous_support_size = (point_sum - 1) / inverse_curvature_sum, support_size
    for k in range(len(point)):
        point[k] = max(point[k] - threshold * inverse_curvature[k], 0.0)


@inline_kernel
def select_working_set(p: np.ndarray, reduced_gradient: np.ndarray, working_set: np.ndarray) -> int:
    """Fill `working_set` with the support of `p` and the entering types, and return its size.

    A type at 0 enters if its reduced gradient is negative. If more than _MAX_UNFILTERED_ENTERING_TYPES qualify, only
    those below a quarter of the minimum enter.
    """
    size, min_gradient, n_entering = 0, 0.0, 0
    for k in range(len(p)):
        entering_gradient = reduced_gradient[k] * (p[k] == 0)
        min_gradient = min(min_gradient, entering_gradient)
        n_entering += entering_gradient < 0
    threshold = 0.0 if n_entering <= _MAX_UNFILTERED_ENTERING_TYPES else 0.25 * min_gradient
    for k in range(len(p)):
        working_set[to_unsigned_index(size)] = k
        size += (p[k] > 0) | (reduced_gradient[k] < threshold)
    return size


@inline_kernel
def _pivot_tableau(tableau: np.ndarray, size: int, pivot: int) -> None:
    """Apply a Gauss-Jordan exchange, which frees the variable `pivot` if it is fixed, and fixes it otherwise."""
    stride = compute_tableau_stride(size)
    pivot_start = pivot * stride
    inverse = 1.0 / tableau[to_unsigned_index(pivot_start + pivot)]
    for offset in range(pivot_start, pivot_start + stride, FLOAT64_LANES):
        store_vector(tableau, offset, load_vector(tableau, offset) * broadcast_scalar(inverse))
    for row in range(size):
        if row != pivot:
            factor = tableau[to_unsigned_index(row * stride + pivot)]
            for column in range(0, stride, FLOAT64_LANES):
                update = broadcast_scalar(factor) * load_vector(tableau, pivot_start + column)
                store_vector(tableau, row * stride + column, load_vector(tableau, row * stride + column) - update)
            tableau[to_unsigned_index(row * stride + pivot)] = -factor * inverse
    tableau[to_unsigned_index(pivot_start + pivot)] = inverse


@inline_kernel
def solve_simplex_qp(p: np.ndarray, gradient: np.ndarray, size: int, workspace: ActiveSetWorkspace) -> None:
    """Minimize gradient·d + dᵀHd / 2 subject to p + d on the simplex, by a primal active-set method.

    Parameters
    ----------
    p, gradient
        Shape (n_types,).
    size
        Size of the working set.
    workspace
        On entry, holds the working set, and a positive definite H for it in `tableau`. On return, `solution[:size]`
        holds p + d for the working set.
    """
    working_set, tableau, solution, origin, _direction, is_free = workspace
    stride = compute_tableau_stride(size)
    for a in range(size):
        solution[a] = origin[a] = p[to_unsigned_index(working_set[a])]
        is_free[a] = solution[a] > 0
        tableau[to_unsigned_index(a * stride + size)] = gradient[to_unsigned_index(working_set[a])]
        tableau[to_unsigned_index(a * stride + size + 1)] = 1.0
        for padding_column in range(size + 2, stride):
            tableau[to_unsigned_index(a * stride + padding_column)] = 0.0
    released_mass, next_pivot = 0.0, 0  # `released_mass` is the sum of p over the variables that became fixed
    for _ in range(12 * size + 12):
        # The initial support and the later exchanges share one call of _pivot_tableau, to limit the inlined code.
        if next_pivot < size:
            pivot, next_pivot = next_pivot, next_pivot + 1
            if not is_free[to_unsigned_index(pivot)]:
                continue
        else:
            pivot = _take_active_set_step(size, released_mass, workspace)
            if pivot < 0:
                break
            is_free[to_unsigned_index(pivot)] = not is_free[to_unsigned_index(pivot)]
        _pivot_tableau(tableau, size, pivot)
        if not is_free[to_unsigned_index(pivot)]:
            mass = origin[to_unsigned_index(pivot)]
            for a in range(size):
                tableau[to_unsigned_index(a * stride + size)] -= tableau[to_unsigned_index(a * stride + pivot)] * mass
            released_mass += mass
            solution[to_unsigned_index(pivot)] = origin[to_unsigned_index(pivot)] = 0.0
    normalize_vector(solution[:size])


@inline_kernel
def normalize_vector(vector: np.ndarray) -> float:
    """Divide `vector` by its sum in place, and return that sum."""
    total = 0.0
    for k in range(len(vector)):
        total += vector[k]
    for k in range(len(vector)):
        vector[k] /= total
    return total


@inline_kernel
def _take_active_set_step(size: int, released_mass: float, workspace: ActiveSetWorkspace) -> int:
    """Step toward the minimum on the current face, and return the variable to fix or free, or -1 at the optimum."""
    _, tableau, solution, origin, direction, is_free = workspace
    stride, gradient_sum, constraint_sum = compute_tableau_stride(size), released_mass, 0.0
    for a in range(size):
        gradient_sum += tableau[to_unsigned_index(a * stride + size)] * is_free[a]
        constraint_sum += tableau[to_unsigned_index(a * stride + size + 1)] * is_free[a]
    multiplier = -gradient_sum / constraint_sum
    step_size, blocking_index, min_gradient, entering_index = 1.0, -1, 0.0, -1
    for a in range(size):
        gradient_term = tableau[to_unsigned_index(a * stride + size)]
        constraint_term = multiplier * tableau[to_unsigned_index(a * stride + size + 1)]
        direction[a] = (origin[a] - gradient_term - constraint_term - solution[a]) * is_free[a]
        if solution[a] + step_size * direction[a] < 0:
            step_size, blocking_index = -solution[a] / direction[a], a
        # The relative margin prevents cycling caused by rounding errors.
        reduced_gradient = (gradient_term + constraint_term + 1e-12 * abs(gradient_term)) * (not is_free[a])
        if reduced_gradient < min_gradient:
            min_gradient, entering_index = reduced_gradient, a
    for a in range(size):
        solution[a] = max(solution[a] + step_size * direction[a], 0.0)
    return blocking_index if blocking_index >= 0 else entering_index

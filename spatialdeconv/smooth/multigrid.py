"""An aggregation multigrid preconditioner for A = diagonal + λ × Laplacian, on a face of the product of simplices.

A Gauss-Seidel iteration propagates a correction by one edge. Coarse levels, whose nodes are aggregates of spots,
propagate it across the slide.
"""

from typing import NamedTuple

import numpy as np
import scipy.sparse as sp

from spatialdeconv.numerics.jit import nonallocating_kernel
from spatialdeconv.smooth.laplacian_prior import AdjacencyArrays, run_row_kernel, sum_neighbors

_JACOBI_DAMPING = 0.8
_COARSE_WEIGHT_FACTOR = 0.5  # piecewise constant interpolation overestimates the roughness of a smooth function
_STRONG_EDGE_THRESHOLD = 0.25  # relative to the node's maximum edge weight


class MultigridLevel(NamedTuple):
    """The graph of one level, and its aggregation to the next coarser level."""

    edges: AdjacencyArrays
    aggregates: np.ndarray  # (n_nodes,): the coarse node of each node, or -1 for a node without edges
    restriction: sp.csr_array  # (n_aggregates, n_nodes): sums over each aggregate


class _LevelMatrix(NamedTuple):
    """The matrix A on one level, as a kernel argument. Curvatures have the shape (n_nodes, n_types)."""

    edges: AdjacencyArrays
    aggregates: np.ndarray
    penalty_weight: float
    data_curvature: np.ndarray
    inverse_curvature: np.ndarray  # the inverse diagonal of A; 0 for a variable that is fixed


def build_multigrid_levels(adjacency: sp.csr_array) -> list[MultigridLevel]:
    """Coarsen a symmetric adjacency matrix until no edges remain, and return the levels from fine to coarse."""
    levels = []
    while True:
        edges, aggregates = AdjacencyArrays.from_scipy(adjacency), np.full(adjacency.shape[0], -1)
        shape = _aggregate_nodes(edges, aggregates), len(aggregates)
        nodes = np.flatnonzero(aggregates >= 0)
        restriction = sp.csr_array((np.ones(len(nodes)), (aggregates[nodes], nodes)), shape=shape)
        levels.append(MultigridLevel(edges, aggregates, restriction))
        if len(nodes) == 0:
            return levels
        adjacency = sp.csr_array(restriction @ adjacency @ restriction.T) * _COARSE_WEIGHT_FACTOR
        adjacency = sp.csr_array(sp.triu(adjacency, 1) + sp.tril(adjacency, -1))


class MultigridPreconditioner:
    """One symmetric V-cycle.

    Parameters
    ----------
    levels, penalty_weight
        The result of `build_multigrid_levels`, and λ.
    diagonal
        Shape (n_nodes, n_types): the diagonal of the data term's Hessian.
    is_free
        Shape (n_nodes, n_types), bool. Corrections are 0 where it is False, and sum to 0 in each row.
    """

    def __init__(
        self, levels: list[MultigridLevel], penalty_weight: float, diagonal: np.ndarray, is_free: np.ndarray
    ) -> None:
        edges, aggregates, self._restriction = levels[0]
        inverse_curvature, self._remainder, coarse_terms = (np.empty_like(diagonal) for _ in range(3))
        self._matrix = _LevelMatrix(edges, aggregates, penalty_weight, diagonal, inverse_curvature)
        run_row_kernel(_compute_diagonals, len(diagonal), self._matrix, is_free, coarse_terms)
        coarse_arrays = self._restriction @ coarse_terms, self._restriction @ inverse_curvature > 0
        self._coarser = MultigridPreconditioner(levels[1:], penalty_weight, *coarse_arrays) if levels[1:] else None

    def apply_cycle(self, residual: np.ndarray) -> np.ndarray:
        """Return an approximate solution x of A x = `residual`, shape (n_nodes, n_types)."""
        solution, remainder, n_nodes = np.zeros(residual.shape), self._remainder, len(residual)
        run_row_kernel(_apply_damped_jacobi, n_nodes, self._matrix, residual, solution)
        if self._coarser is not None:
            run_row_kernel(_compute_residual, n_nodes, self._matrix, residual, solution, remainder)
            correction = self._coarser.apply_cycle(self._restriction @ remainder)
            run_row_kernel(_prolong_correction, n_nodes, self._matrix, correction, solution)
        run_row_kernel(_compute_residual, n_nodes, self._matrix, residual, solution, remainder)
        run_row_kernel(_apply_damped_jacobi, n_nodes, self._matrix, remainder, solution)
        return solution


@nonallocating_kernel
def _aggregate_nodes(edges: AdjacencyArrays, aggregates: np.ndarray) -> int:
    """Assign nodes to aggregates in two greedy passes, and return the number of aggregates."""
    # In the first pass, a node whose strong neighbors are all unassigned forms an aggregate with them.
    # In the second, every other node joins the aggregate of its strongest assigned neighbor.
    n_aggregates = 0
    for is_first_pass in (True, False):
        for node in range(len(aggregates)):
            start, stop = edges.indptr[node], edges.indptr[node + 1]
            if aggregates[node] >= 0 or start == stop:
                continue
            max_weight, max_assigned_weight, nearest_aggregate = 0.0, 0.0, -1
            for edge in range(start, stop):
                weight, aggregate = edges.weights[edge], aggregates[edges.neighbors[edge]]
                max_weight = max(max_weight, weight)
                if aggregate >= 0 and weight > max_assigned_weight:
                    max_assigned_weight, nearest_aggregate = weight, aggregate
            if not is_first_pass:
                aggregates[node] = nearest_aggregate
            elif max_assigned_weight <= _STRONG_EDGE_THRESHOLD * max_weight:
                aggregates[node] = n_aggregates
                for edge in range(start, stop):
                    if edges.weights[edge] > _STRONG_EDGE_THRESHOLD * max_weight:
                        aggregates[edges.neighbors[edge]] = n_aggregates
                n_aggregates += 1
    return n_aggregates


@nonallocating_kernel
def _compute_diagonals(start: int, stop: int, matrix: _LevelMatrix, is_free: np.ndarray, out: np.ndarray) -> None:
    """Fill `matrix.inverse_curvature`, and write each node's contribution to the coarse diagonal to `out`."""
    edges, _, penalty_weight, data_curvature, inverse_curvature = matrix
    for row in range(start, stop):
        degree = sum_neighbors(edges, is_free, row, 1.0, out[row])
        for k in range(out.shape[1]):
            inverse_curvature[row, k] = is_free[row, k] / (data_curvature[row, k] + penalty_weight * degree + 1e-100)
            # An edge to a fixed variable is a Dirichlet condition, so its weight moves to the diagonal.
            out[row, k] = is_free[row, k] * (data_curvature[row, k] + penalty_weight * (degree - out[row, k]))


@nonallocating_kernel
def _apply_damped_jacobi(start: int, stop: int, matrix: _LevelMatrix, residual: np.ndarray, x: np.ndarray) -> None:
    """Add a damped Jacobi step to `x` that preserves the sum of each row."""
    inverse_curvature = matrix.inverse_curvature
    for row in range(start, stop):
        step_sum, inverse_sum = 0.0, 0.0
        for k in range(x.shape[1]):
            step_sum += inverse_curvature[row, k] * residual[row, k]
            inverse_sum += inverse_curvature[row, k]
        for k in range(x.shape[1]):
            x[row, k] += _JACOBI_DAMPING * inverse_curvature[row, k] * (residual[row, k] - step_sum / inverse_sum)


@nonallocating_kernel
def _compute_residual(
    start: int, stop: int, matrix: _LevelMatrix, right_side: np.ndarray, x: np.ndarray, out: np.ndarray
) -> None:
    """Set out = right_side - A x on the free variables, minus the Lagrange multiplier of each row."""
    edges, _, penalty_weight, data_curvature, inverse_curvature = matrix
    for row in range(start, stop):
        prior_curvature = penalty_weight * sum_neighbors(edges, x, row, penalty_weight, out[row])
        step_sum, inverse_sum = 0.0, 0.0
        for k in range(x.shape[1]):
            out[row, k] += right_side[row, k] - (data_curvature[row, k] + prior_curvature) * x[row, k]
            step_sum += inverse_curvature[row, k] * out[row, k]
            inverse_sum += inverse_curvature[row, k]
        for k in range(x.shape[1]):
            out[row, k] = (out[row, k] - step_sum / inverse_sum) * (inverse_curvature[row, k] > 0)


@nonallocating_kernel
def _prolong_correction(start: int, stop: int, matrix: _LevelMatrix, correction: np.ndarray, x: np.ndarray) -> None:
    """Add the coarse `correction` to `x` by the transpose of the projected restriction, for a symmetric cycle."""
    aggregates, inverse_curvature = matrix.aggregates, matrix.inverse_curvature
    for row in range(start, stop):
        if aggregates[row] >= 0:
            step, step_sum, inverse_sum = correction[aggregates[row]], 0.0, 0.0
            for k in range(x.shape[1]):
                step_sum += step[k] * (inverse_curvature[row, k] > 0)
                inverse_sum += inverse_curvature[row, k]
            for k in range(x.shape[1]):
                multiplier_term = inverse_curvature[row, k] * (step_sum / inverse_sum)
                x[row, k] += step[k] * (inverse_curvature[row, k] > 0) - multiplier_term

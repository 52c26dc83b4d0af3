"""The interface between the solver and a likelihood, and the convergence tracking that all likelihoods share."""

from typing import NamedTuple, Protocol

import numpy as np

from spatialdeconv.numerics.jit import inline_kernel, to_unsigned_index
from spatialdeconv.smooth.laplacian_prior import AdjacencyArrays


class SolverState(NamedTuple):
    """The current iterate. The arrays after `proportions` have the shape (n_spots,)."""

    edges: AdjacencyArrays
    penalty_weight: float  # λ
    proportions: np.ndarray  # (n_spots, n_types)
    kkt_scale: np.ndarray  # the curvature that converts a gradient to a change of proportion
    kkt_tolerance: np.ndarray  # the maximum KKT violation of a converged spot
    violation_bound: np.ndarray  # an upper bound on the KKT violation
    last_update_norm: np.ndarray  # the maximum absolute change of a proportion in the spot's last update


class DataTerm(Protocol):
    """A negative log-likelihood that is a sum over spots. All matrices have the shape (n_spots, n_types)."""

    curvature: np.ndarray  # (n_spots,): approximate minimum curvature on the simplex; 0 for a spot without data
    rounding_error: np.ndarray  # (n_spots,): absolute floating-point error of the gradient
    block_size: int  # spots per thread pool task

    def update_spots(self, state: SolverState, rows: np.ndarray, sor_factor: float) -> None:
        """Apply one over-relaxed step to each of `rows` that `needs_update`, with its neighbors fixed."""

    def compute_gradient(self, proportions: np.ndarray) -> np.ndarray:
        """Return the gradient as a new array."""

    def compute_hessian_diagonal(self, proportions: np.ndarray) -> np.ndarray:
        """Return an approximation of the Hessian's diagonal, for preconditioning."""

    def multiply_hessian(self, proportions: np.ndarray, direction: np.ndarray) -> np.ndarray:
        """Return the Hessian-vector product as a new array."""

    def compute_objective(self, proportions: np.ndarray) -> float:
        """Return the sum of the data term over the spots that have data."""


@inline_kernel
def needs_update(state: SolverState, row: int) -> bool:
    """Add the neighbors' last updates to the spot's violation bound, and return whether it exceeds the tolerance."""
    edges, neighbor_change = state.edges, 0.0
    for edge in range(edges.indptr[row], edges.indptr[row + 1]):
        neighbor = to_unsigned_index(edges.neighbors[to_unsigned_index(edge)])
        neighbor_change += edges.weights[to_unsigned_index(edge)] * state.last_update_norm[neighbor]
    # The factor 2 accounts for the change of the Lagrange multiplier.
    state.violation_bound[row] += 2 * state.penalty_weight * neighbor_change
    state.last_update_norm[row] = 0.0
    return state.violation_bound[row] > state.kkt_tolerance[row]


@inline_kernel
def commit_spot_update(state: SolverState, row: int, p: np.ndarray, violation: float) -> None:
    """Store the proportions `p` of the spot `row`, with their KKT violation and the norm of the update."""
    stored_proportions, update_norm = state.proportions[row], 0.0
    for k in range(len(p)):
        update_norm = max(update_norm, abs(p[k] - stored_proportions[k]))
        stored_proportions[k] = p[k]
    state.last_update_norm[row], state.violation_bound[row] = update_norm, violation

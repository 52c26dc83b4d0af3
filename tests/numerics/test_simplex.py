import numba
import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from spatialdeconv.numerics import simplex
from support.reference_solvers import seeded_examples

type_counts = st.shared(st.integers(1, 40), key="n_types")
points = arrays(float, type_counts, elements=st.floats(-100, 100))
positive_weights = arrays(float, type_counts, elements=st.floats(0.01, 100))


@numba.njit
def compute_projection(point, inverse_curvature):
    simplex.project_onto_simplex(point, inverse_curvature)
    return point


@numba.njit
def compute_violation(p, gradient, scale):
    return simplex.compute_kkt_violation(p, gradient, scale)


@numba.njit
def solve_qp(p, gradient, hessian, workspace):
    for a in range(len(p)):
        workspace.working_set[a] = a
        for b in range(len(p)):
            workspace.tableau[a * simplex.compute_tableau_stride(len(p)) + b] = hessian[a, b]
    simplex.solve_simplex_qp(p, gradient, len(p), workspace)
    return workspace.solution[: len(p)]


def assert_kkt_conditions(p, gradient, tolerance):
    """Check that `p` is on the simplex and that the gradient is minimal, and thus constant, on its support."""
    assert p.min() >= 0
    assert abs(p.sum() - 1) < 1e-9
    assert gradient[p > 0].max() - gradient.min() <= tolerance


@seeded_examples
@given(points, positive_weights)
def test_projection_satisfies_kkt_conditions(point, inverse_curvature):
    p = compute_projection(point.copy(), inverse_curvature)
    assert_kkt_conditions(p, (p - point) / inverse_curvature, 1e-8)


@seeded_examples
@given(points)
def test_euclidean_projection_matches_sorting_algorithm(point):
    threshold = np.max((np.cumsum(np.sort(point)[::-1]) - 1) / np.arange(1, len(point) + 1))
    p = compute_projection(point.copy(), np.ones(len(point)))
    np.testing.assert_allclose(p, np.maximum(point - threshold, 0), atol=1e-10)


@seeded_examples
@given(points, positive_weights)
def test_projection_is_idempotent(point, inverse_curvature):
    p = compute_projection(point.copy(), inverse_curvature)
    np.testing.assert_allclose(compute_projection(p.copy(), inverse_curvature), p, atol=1e-9)


@seeded_examples
@given(points, points, st.floats(0.1, 100))
def test_kkt_violation_matches_formula(point, gradient, scale):
    p = compute_projection(point.copy(), np.ones(len(point)))
    expected = np.abs(np.minimum(gradient - p @ gradient, scale * p)).max()
    assert abs(compute_violation(p, gradient.copy(), scale) - expected) < 1e-10


@seeded_examples
@given(points, points, st.integers(0, 2**32))
def test_qp_solution_satisfies_kkt_conditions(point, gradient, seed):
    factor = np.random.default_rng(seed).normal(0, 5, (len(point), len(point)))
    hessian = factor @ factor.T + 0.1 * np.eye(len(point))
    initial_point = compute_projection(point / 100, np.ones(len(point)))
    p = solve_qp(initial_point, gradient, hessian, simplex.allocate_active_set_workspace(len(point)))
    assert_kkt_conditions(p, gradient + hessian @ (p - initial_point), 1e-7)

"""Both data terms and the smoother against dense reference implementations."""

from collections import defaultdict
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from spatialdeconv.datatypes.containers import Graph
from spatialdeconv.fit.maximum_likelihood import fit_spots
from spatialdeconv.numerics import poisson_kernels, sparse_counts
from spatialdeconv.numerics.poisson_model import CountModel
from spatialdeconv.numerics.sparse_counts import SparseCounts
from spatialdeconv.runtime.threads import limit_threads, map_blocks
from spatialdeconv.smooth import laplacian_prior, newton, relaxation_schedule, solver
from spatialdeconv.smooth.gaussian_term import GaussianDataTerm
from spatialdeconv.smooth.laplacian_prior import LaplacianPrior
from spatialdeconv.smooth.poisson_term import PoissonDataTerm
from spatialdeconv.smooth.posterior_errors import compute_posterior_errors
from support import reference_solvers as dense
from support.reference_solvers import sample_poisson_problem, sample_ring_graph, sample_sparse_proportions

PENALTY_WEIGHTS = [0.1, 10, 1e3, 1e5]


def solve_map(data_term, graph, penalty_weight, initial_proportions):
    p = initial_proportions.copy()
    assert solver.Smoother(data_term, LaplacianPrior(graph), 1e-4, 2000).solve(penalty_weight, p).converged
    assert np.nanmin(p) >= 0
    assert np.nanmax(np.abs(p.sum(axis=1) - 1)) < 1e-9
    return p


def fit_and_smooth(problem, graph, penalty_weight):
    """Return the independent fit and the smoothed proportions of a (counts, profiles, weights) problem."""
    counts, model = SparseCounts.from_matrix(problem[0]), CountModel(*problem[1:])
    fit = fit_spots(counts, model)
    return fit, solve_map(PoissonDataTerm(counts, model, fit.depth), graph, penalty_weight, fit.proportions)


def solve_reference_map(compute_derivatives, graph, penalty_weight, n_types):
    compute_derivatives = dense.add_prior_derivatives(compute_derivatives, graph, penalty_weight)
    return dense.minimize_with_log_barrier(compute_derivatives, graph.n_spots, n_types)


@pytest.mark.parametrize("penalty_weight", PENALTY_WEIGHTS)
@pytest.mark.parametrize("seed", range(3))
def test_gaussian_smoother_matches_barrier_method(seed, penalty_weight):
    rng = np.random.default_rng(seed)
    graph, estimate = sample_ring_graph(rng, 24), sample_sparse_proportions(rng, 24, 4)
    variances = 10 ** rng.uniform(-5, 0, estimate.shape)
    p = solve_map(GaussianDataTerm(estimate, variances), graph, penalty_weight, estimate)
    expected = solve_reference_map(dense.build_gaussian_derivatives(estimate, variances), graph, penalty_weight, 4)
    np.testing.assert_allclose(p, expected, atol=1e-4)


def test_constrained_map_differs_from_renormalized_unconstrained_solution():
    rng = np.random.default_rng(0)
    graph, estimate = sample_ring_graph(rng, 24), sample_sparse_proportions(rng, 24, 4)
    variances, prior_hessian = 10 ** rng.uniform(-4, 0, estimate.shape), 10 * dense.build_laplacian(graph)
    columns = [
        np.linalg.solve(np.diag(1 / variances[:, k]) + prior_hessian, (estimate / variances)[:, k]) for k in range(4)
    ]
    unconstrained = np.column_stack(columns)
    p = solve_map(GaussianDataTerm(estimate, variances), graph, 10, estimate)
    assert np.abs(p - unconstrained / unconstrained.sum(axis=1, keepdims=True)).max() > 0.02


@pytest.mark.parametrize("penalty_weight", PENALTY_WEIGHTS)
@pytest.mark.parametrize("seed", range(3))
def test_poisson_smoother_matches_barrier_method(seed, penalty_weight):
    rng = np.random.default_rng(seed)
    graph, problem = sample_ring_graph(rng, 24), sample_poisson_problem(rng, 24, 5)
    problem[0][3] = 0  # a spot without counts
    fit, p = fit_and_smooth(problem, graph, penalty_weight)
    assert (p == 0).any()
    expected = solve_reference_map(dense.build_poisson_derivatives(*problem, fit.depth), graph, penalty_weight, 5)
    np.testing.assert_allclose(p, expected, atol=3e-4)


@pytest.mark.parametrize("penalty_weight", [30, 100, 300, 1000])
def test_sor_converges_without_newton_steps_when_types_are_similar(monkeypatch, penalty_weight):
    """The largest slides defer Newton steps to save memory, so SOR must converge without them."""
    monkeypatch.setattr(relaxation_schedule, "_NEWTON_SWITCH_THRESHOLDS", {np.inf: (1, np.inf)})
    rng = np.random.default_rng(3)
    profiles = np.repeat(rng.dirichlet(np.full(60, 0.3), 2).T + 1e-4, 6, axis=1) * rng.lognormal(0, 0.3, (60, 12))
    profiles /= profiles.sum(axis=0)
    problem = rng.poisson(100 * rng.dirichlet(np.ones(12), 24) @ profiles.T), profiles, np.ones(60)
    graph = sample_ring_graph(rng, 24)
    fit, p = fit_and_smooth(problem, graph, penalty_weight)
    expected = solve_reference_map(dense.build_poisson_derivatives(*problem, fit.depth), graph, penalty_weight, 12)
    np.testing.assert_allclose(p, expected, atol=1e-3)


@pytest.mark.parametrize("penalty_weight", [1e9, 1e12])
def test_large_lambda_converges_to_pooled_estimate_per_component(penalty_weight):
    counts, profiles, weights = sample_poisson_problem(np.random.default_rng(1), 60, 5)
    source = np.delete(np.arange(59, dtype=np.int32), 29)
    graph = Graph(60, source, source + 1, np.ones(58), np.ones(58))
    fit, poisson_map = fit_and_smooth((counts, profiles, weights), graph, penalty_weight)
    gaussian_map = solve_map(
        GaussianDataTerm(fit.proportions, np.ones((60, 5))), graph, penalty_weight, fit.proportions
    )
    for rows in (slice(0, 30), slice(30, 60)):
        pooled = dense.build_poisson_derivatives(
            counts[rows].sum(axis=0)[None], profiles, weights, fit.depth[rows].sum()[None]
        )
        assert np.abs(poisson_map[rows] - dense.minimize_with_log_barrier(pooled, 1, 5)).max() < 3e-4
        assert np.abs(gaussian_map[rows] - fit.proportions[rows].mean(axis=0)).max() < 1e-4


@dense.seeded_examples
@given(
    seed=st.integers(0, 2**32),
    penalty_weight=st.sampled_from(PENALTY_WEIGHTS),
    spots=st.permutations(range(16)),
    genes=st.permutations(range(60)),
    types=st.permutations(range(5)),
)
def test_smoother_is_invariant_to_spot_gene_and_type_order(seed, penalty_weight, spots, genes, types):
    rng = np.random.default_rng(seed)
    graph, (counts, profiles, weights) = sample_ring_graph(rng, 16), sample_poisson_problem(rng, 16, 5)
    _, expected = fit_and_smooth((counts, profiles, weights), graph, penalty_weight)
    new_rows = np.argsort(spots).astype(np.int32)
    permuted_graph = replace(graph, source=new_rows[graph.source], target=new_rows[graph.target])
    permuted_problem = counts[spots][:, genes], profiles[genes][:, types], weights[genes]
    _, p = fit_and_smooth(permuted_problem, permuted_graph, penalty_weight)
    np.testing.assert_allclose(p, expected[spots][:, types], atol=3e-4)


@pytest.mark.parametrize("likelihood", ["counts", "gaussian"])
def test_newton_and_multigrid_are_invariant_to_thread_count(monkeypatch, likelihood):
    monkeypatch.setattr(sparse_counts, "_ENTRIES_PER_BLOCK", 1)
    monkeypatch.setattr(GaussianDataTerm, "block_size", 32)
    monkeypatch.setattr(laplacian_prior, "ROWS_PER_BLOCK", 32)
    monkeypatch.setattr(newton, "_ELEMENTS_PER_BLOCK", 200)
    block_counts = defaultdict(list)
    modules = solver, newton, laplacian_prior, poisson_kernels  # multigrid runs through laplacian_prior
    for module in modules:

        def record_block_count(*arguments, module=module):
            results = map_blocks(*arguments)
            block_counts[module].append(len(results))
            return results

        monkeypatch.setattr(module, "map_blocks", record_block_count)
    rng = np.random.default_rng(0)
    graph, problem = sample_ring_graph(rng, 600), sample_poisson_problem(rng, 600, 5)
    solutions = []
    for thread_count in (1, 3):
        with limit_threads(thread_count):
            fit, p = fit_and_smooth(problem, graph, 1e5 if likelihood == "counts" else 0)
            if likelihood == "gaussian":
                p = solve_map(GaussianDataTerm(fit.proportions, np.full(p.shape, 0.01)), graph, 1e5, p)
        solutions.append(p)
    assert all(max(block_counts[module], default=0) > 3 for module in modules)
    np.testing.assert_array_equal(*solutions)


def test_poisson_term_matches_dense_objective_and_derivatives():
    rng = np.random.default_rng(2)
    counts, profiles, weights = sample_poisson_problem(rng, 10, 9)
    depth, p, direction = counts.sum(axis=1) * 1.1, rng.dirichlet(np.ones(9), 10), rng.normal(size=(10, 9))
    term = PoissonDataTerm(SparseCounts.from_matrix(counts), CountModel(profiles, weights), depth)
    means = depth[:, None] * p @ profiles.T
    gradient, hessian = dense.build_poisson_derivatives(counts, profiles, weights, depth)(p)
    assert term.compute_objective(p) == pytest.approx(np.sum(weights * (means - counts * np.log(means))), rel=1e-5)
    np.testing.assert_allclose(term.compute_gradient(p), gradient, atol=2e-3)
    np.testing.assert_allclose(term.multiply_hessian(p, direction).ravel(), hessian @ direction.ravel(), atol=0.02)


def test_component_without_data_remains_nan():
    estimate = np.array([[0.2, 0.8], [np.nan] * 2, [0.6, 0.4], [np.nan] * 2, [np.nan] * 2])
    graph = Graph(5, np.int32([0, 1, 3]), np.int32([1, 2, 4]), np.ones(3), np.ones(3))
    p = solve_map(GaussianDataTerm(estimate, np.ones((5, 2))), graph, 1, estimate)
    np.testing.assert_allclose(p[:, 0], [0.3, 0.4, 0.5, np.nan, np.nan], atol=1e-4)


@pytest.mark.parametrize("penalty_weight", [1, 30, 300])
def test_posterior_errors_approximate_exact_unconstrained_errors(penalty_weight):
    rng = np.random.default_rng(0)
    graph, errors = sample_ring_graph(rng, 40), rng.uniform(0.05, 0.2, (40, 1)).astype(np.float32)
    precision = np.diag(errors[:, 0] ** -2.0) + penalty_weight * dense.build_laplacian(graph)
    posterior_errors = compute_posterior_errors(errors, LaplacianPrior(graph), penalty_weight)
    assert (posterior_errors < errors).all()
    np.testing.assert_allclose(posterior_errors[:, 0], np.sqrt(np.diag(np.linalg.inv(precision))), rtol=0.15)

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import minimize

from spatialdeconv.fit.maximum_likelihood import fit_spots
from spatialdeconv.numerics.poisson_model import CountModel
from spatialdeconv.numerics.sparse_counts import SparseCounts
from support.reference_solvers import sample_poisson_problem, seeded_examples


def fit_dense_counts(counts, profiles, weights):
    return fit_spots(SparseCounts.from_matrix(counts), CountModel(profiles, weights))


@pytest.mark.parametrize("n_types", [2, 5, 8, 9, 23])
def test_poisson_fit_matches_slsqp(n_types):
    counts, profiles, weights = sample_poisson_problem(np.random.default_rng(n_types), 8, n_types, 40 + 8 * n_types)
    fit = fit_dense_counts(counts, profiles, weights)
    assert fit.converged.all()
    assert (fit.proportions == 0).any()
    for y, p, depth in zip(counts, fit.proportions, fit.depth, strict=True):

        def compute_objective(abundances, y=y):
            rates, frequencies = profiles @ abundances + 1e-300, y / y.sum()
            return weights @ (rates - frequencies * np.log(rates)), (weights * (1 - frequencies / rates)) @ profiles

        options = {"ftol": 1e-15, "maxiter": 500}
        initial_point, bounds = np.full(n_types, 1 / n_types), [(1e-12, None)] * n_types
        expected = minimize(
            compute_objective, initial_point, jac=True, bounds=bounds, method="SLSQP", options=options
        ).x
        np.testing.assert_allclose(p, expected / expected.sum(), atol=2e-4)
        assert depth == pytest.approx(expected.sum() * y.sum(), rel=1e-3)


@pytest.mark.parametrize("seed", range(12))
def test_poisson_fit_satisfies_kkt_conditions_on_degenerate_inputs(seed):
    """Covers zeros and duplicates in the profiles, more types than molecules, and large and fractional counts."""
    rng = np.random.default_rng(seed)
    n_genes, n_types = rng.integers(2, 80), rng.integers(2, 60)
    profiles = rng.random((n_genes, n_types)) ** 6 * (rng.random((n_genes, n_types)) < 0.6)
    profiles[rng.integers(n_genes, size=n_types), np.arange(n_types)] += 0.1
    profiles[:, 0] = profiles[:, -1]
    profiles /= profiles.sum(axis=0)
    rates = rng.dirichlet(np.full(n_types, 0.2), 200) @ profiles.T * 10 ** rng.uniform(0, 7, (200, 1))
    counts = rng.poisson(rates) * (0.37 if seed % 2 else 1)
    fit = fit_dense_counts(counts, profiles, np.ones(n_genes))
    has_counts = counts.sum(axis=1) > 0
    assert fit.converged.all()
    assert np.isnan(fit.proportions[~has_counts]).all()
    p, frequencies = fit.proportions[has_counts], counts[has_counts] / counts[has_counts].sum(axis=1, keepdims=True)
    gradient = 1 - (frequencies / (p @ profiles.T + 1e-12)) @ profiles
    assert np.abs(np.minimum(gradient, p)).max() < 2e-5


@seeded_examples
@given(st.integers(0, 2**32), st.integers(2, 35), st.integers(20, 100))
def test_weighted_poisson_fit_satisfies_kkt_conditions(seed, n_types, n_genes):
    counts, profiles, weights = sample_poisson_problem(np.random.default_rng(seed), 10, n_types, n_genes)
    fit = fit_dense_counts(counts, profiles, weights)
    expected_counts = fit.depth[:, None] * fit.proportions @ profiles.T
    gradient = 1 - (weights * counts / expected_counts) @ profiles / (weights @ profiles)
    assert np.abs(np.minimum(gradient, fit.proportions)).max() < 2e-5


@seeded_examples
@given(st.integers(0, 2**32), st.permutations(range(12)), st.permutations(range(80)), st.permutations(range(9)))
def test_poisson_fit_is_invariant_to_spot_gene_and_type_order(seed, spots, genes, types):
    counts, profiles, weights = sample_poisson_problem(np.random.default_rng(seed), 12, 9, 80)
    expected = fit_dense_counts(counts, profiles, weights).proportions[spots]
    np.testing.assert_array_equal(fit_dense_counts(counts[spots], profiles, weights).proportions, expected)
    permuted = fit_dense_counts(counts[spots][:, genes], profiles[genes][:, types], weights[genes])
    np.testing.assert_allclose(permuted.proportions, expected[:, types], atol=1e-4)

import numpy as np
import pytest
import scipy.sparse as sp
from hypothesis import given
from hypothesis import strategies as st
from scipy.optimize import nnls

from spatialdeconv.fit.least_squares import fit_least_squares
from support.reference_solvers import sample_sparse_proportions, seeded_examples


@pytest.mark.parametrize(("n_genes", "n_types"), [(30, 6), (50, 20), (3, 9)])
@pytest.mark.parametrize("is_collinear", [False, True])
def test_least_squares_matches_nnls(n_genes, n_types, is_collinear):
    rng = np.random.default_rng(n_genes)
    profiles, weights = rng.lognormal(2, 2, (n_genes, n_types)), rng.uniform(0.1, 5, n_genes)
    if is_collinear:
        profiles[:, 1], profiles[:, 2] = profiles[:, 0], (profiles[:, 3] + profiles[:, 4]) / 2
    values = sample_sparse_proportions(rng, 30, n_types) @ profiles.T + rng.normal(0, 5, (30, n_genes))
    fit = fit_least_squares([sp.csr_array(values[:7]), sp.csr_array(values[7:])], profiles, weights)
    assert fit.converged.all()
    assert (fit.standard_errors > 0).all()
    for y, p, rss in zip(values, fit.proportions, fit.rss, strict=True):
        # The point of a convex hull that is nearest to the origin is a rescaled NNLS solution (Lawson and Hanson).
        system = np.vstack([np.sqrt(weights)[:, None] * (profiles - y[:, None]), np.ones(n_types)])
        expected = nnls(system, np.eye(n_genes + 1)[-1], maxiter=10000)[0]
        expected /= expected.sum()
        np.testing.assert_allclose(profiles @ p, profiles @ expected, atol=1e-4)
        assert rss == pytest.approx(weights @ (y - profiles @ expected) ** 2, rel=1e-6, abs=1e-5)
        if not is_collinear and n_genes > n_types:
            np.testing.assert_allclose(p, expected, atol=1e-6)
    if is_collinear:
        np.testing.assert_allclose(fit.proportions[:, 0], fit.proportions[:, 1], atol=1e-3)
        assert (fit.standard_errors[:, :2] == 0.5).all()


@seeded_examples
@given(st.integers(0, 2**32), st.permutations(range(8)), st.permutations(range(30)), st.permutations(range(9)))
def test_least_squares_is_invariant_to_spot_gene_and_type_order(seed, spots, genes, types):
    rng = np.random.default_rng(seed)
    profiles, weights, values = rng.lognormal(0, 1, (30, 9)), rng.uniform(0.1, 5, 30), rng.lognormal(0, 1, (8, 30))
    expected = fit_least_squares([sp.csr_array(values)], profiles, weights).proportions[spots][:, types]
    permuted = fit_least_squares([sp.csr_array(values[spots][:, genes])], profiles[genes][:, types], weights[genes])
    np.testing.assert_allclose(permuted.proportions, expected, atol=1e-9)

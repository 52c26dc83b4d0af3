from dataclasses import replace

import numpy as np
from scipy.optimize import nnls

from spatialdeconv.runtime.threads import map_blocks
from spatialdeconv.smooth import neighborhood_mean
from spatialdeconv.smooth.laplacian_prior import LaplacianPrior
from spatialdeconv.smooth.neighborhood_mean import estimate_neighborhood_mean
from support.lattice import COLUMNS, N_SPOTS, SIDE_LENGTH, build_gradient_truth, build_lattice_graph


def normalize_rows(values):
    return values / values.sum(axis=1, keepdims=True)


def test_neighborhood_mean_matches_dense_regression(monkeypatch):
    monkeypatch.setattr(neighborhood_mean, "map_blocks", lambda task, n_rows, _: map_blocks(task, n_rows, 100))
    rng, graph = np.random.default_rng(0), build_lattice_graph()
    prior = LaplacianPrior(replace(graph, weight=rng.uniform(0.2, 2, len(graph.weight))))
    proportions = normalize_rows(rng.gamma(20 * build_gradient_truth() + 0.1))
    has_data = np.arange(N_SPOTS) % 50 != 7
    proportions[~has_data] = np.nan
    values, transition = np.nan_to_num(proportions), normalize_rows(prior.adjacency.toarray())
    two_steps = transition @ transition * (1 - np.eye(N_SPOTS))
    operators = transition, two_steps, np.ones_like(transition)
    predictors = np.stack([normalize_rows(operator @ values) for operator in operators], axis=-1)
    coefficients = nnls(predictors[has_data].reshape(-1, 3), values[has_data].ravel())[0]
    coefficients[2] = max(coefficients[2], 0.03)
    actual = estimate_neighborhood_mean(proportions, prior)
    np.testing.assert_allclose(actual.coefficients, coefficients / coefficients.sum(), atol=2e-3)
    np.testing.assert_allclose(actual.proportions, normalize_rows(predictors @ coefficients), atol=1e-3)


def test_component_mean_dominates_when_spots_are_independent():
    proportions = np.random.default_rng(0).dirichlet(np.ones(6), N_SPOTS)
    assert estimate_neighborhood_mean(proportions, LaplacianPrior(build_lattice_graph())).coefficients[2] > 0.85


def test_neighborhood_mean_ignores_edges_of_zero_weight():
    graph, is_left = build_lattice_graph(), COLUMNS < SIDE_LENGTH // 2
    graph = replace(graph, weight=(is_left[graph.source] == is_left[graph.target]).astype(float))
    proportions = np.eye(2)[is_left.astype(int)]
    actual = estimate_neighborhood_mean(proportions, LaplacianPrior(graph)).proportions
    np.testing.assert_allclose(actual, proportions, atol=0.01)

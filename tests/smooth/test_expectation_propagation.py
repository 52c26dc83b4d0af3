import itertools

import numpy as np
import pytest
from scipy.integrate import quad

from spatialdeconv.numerics.jit import kernel
from spatialdeconv.smooth.expectation_propagation import (
    allocate_ep_workspace,
    compute_tilted_moments,
    run_expectation_propagation,
)


@kernel
def call_tilted_moments(mean, variance, presence, slab_mean):
    return compute_tilted_moments(mean, variance, presence, slab_mean)


@kernel
def call_expectation_propagation(workspace, size):
    run_expectation_propagation(workspace, size)


def solve_with_ep(matrix, linear_term, presence, slab_mean):
    size = len(matrix)
    workspace = allocate_ep_workspace(size + 2)
    workspace.matrix[:size, :size], workspace.linear_term[:size] = matrix, linear_term
    workspace.prior_presence[:size], workspace.slab_mean[:size] = presence, slab_mean
    call_expectation_propagation(workspace, size)
    return workspace.posterior_mean[:size], workspace.posterior_presence[:size]


def solve_with_quadrature(matrix, linear_term, presence, slab_mean):
    """Sum the posterior over a product grid whose first node on each axis is the spike."""
    step = 0.02
    nodes = np.concatenate([[0], np.arange(step / 2, 1.4, step)])
    masses = presence[:, None] * np.exp(-nodes / slab_mean[:, None]) * step / slab_mean[:, None]
    masses[:, 0] = 1 - presence
    indices = np.indices([len(nodes)] * len(matrix)).reshape(len(matrix), -1)
    points = nodes[indices]
    log_density = linear_term @ points - np.sum(points * (matrix @ points), axis=0) / 2
    weights = np.exp(log_density - log_density.max()) * np.take_along_axis(masses, indices, axis=1).prod(axis=0)
    return points @ weights / weights.sum(), (points > 0) @ weights / weights.sum()


@pytest.mark.parametrize(("z_score", "slab_mean"), list(itertools.product([-30, -6, -2, 0, 3, 12], [0.02, 0.5])))
def test_tilted_moments_match_quadrature(z_score, slab_mean):
    deviation, presence = 0.05, 0.3

    def integrate_slab(power):
        # The density relative to the Gaussian's at 0, in units of `deviation`.
        rate = deviation / slab_mean
        return quad(lambda x: x**power * rate * np.exp(x * (z_score - rate - x / 2)), 0, 25, points=[0.1, 1, 10])[0]

    mass, first, second = (presence * integrate_slab(power) for power in range(3))
    total = mass + 1 - presence
    expected = mass / total, deviation * first / total, deviation**2 * (second / total - (first / total) ** 2)
    actual = call_tilted_moments(z_score * deviation, deviation**2, presence, slab_mean)
    np.testing.assert_allclose(actual, expected, rtol=2e-3)


def test_posterior_matches_quadrature_on_three_correlated_coordinates():
    rng, mean_errors, presence_errors = np.random.default_rng(0), [], []
    for _ in range(20):
        scores = rng.normal(size=(60, 3)) + rng.normal(size=(60, 1))
        matrix = scores.T @ scores + 400
        center = rng.dirichlet(np.full(3, 0.4)) + rng.multivariate_normal(np.zeros(3), np.linalg.inv(matrix))
        problem = matrix, matrix @ center, rng.uniform(0.1, 0.95, 3), rng.uniform(0.1, 0.6, 3)
        errors = np.abs(np.subtract(solve_with_ep(*problem), solve_with_quadrature(*problem)))
        mean_errors.append(errors[0])
        presence_errors.append(errors[1])
    assert np.mean(mean_errors) < 0.005
    assert np.max(mean_errors) < 0.04
    assert np.mean(presence_errors) < 0.02

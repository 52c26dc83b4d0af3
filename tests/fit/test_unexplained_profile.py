"""The free profile takes the RNA of a missing type, and the kernels apply it as an offset."""

from dataclasses import replace

import numpy as np
from scipy.optimize import minimize

from spatialdeconv.fit.maximum_likelihood import MAX_UNEXPLAINED_FRACTION, fit_spots, fit_spots_and_unexplained
from spatialdeconv.numerics.poisson_model import CountModel
from spatialdeconv.numerics.sparse_counts import SparseCounts
from support.simulation import (
    deconvolve_matrix,
    normalize_columns,
    simulate_counts,
    simulate_profiles,
    simulate_proportions,
)


def simulate_slide_with_missing_type(max_fraction):
    rng = np.random.default_rng(0)
    profiles = simulate_profiles(rng, 800)
    missing_profile = normalize_columns(np.median(profiles, axis=1) * np.where(rng.random(800) < 0.05, 30, 1))
    slide_profiles = np.column_stack([profiles, missing_profile]) * rng.lognormal(0, 0.4, (800, 1))
    fractions = max_fraction * rng.random(600) * (rng.random(600) < 0.3)
    truth = np.column_stack([simulate_proportions(rng) * (1 - fractions[:, None]), fractions])
    return simulate_counts(rng, truth, normalize_columns(slide_profiles), 3000, 0.1), profiles, fractions


def test_unexplained_fraction_follows_missing_type():
    counts, profiles, fractions = simulate_slide_with_missing_type(0.6)
    ratios = deconvolve_matrix(counts, profiles).counts.unexplained_ratios
    assert np.corrcoef(ratios / (1 + ratios), fractions)[0, 1] > 0.95


def test_complete_reference_gets_no_unexplained_profile():
    counts, profiles, _ = simulate_slide_with_missing_type(0)
    assert deconvolve_matrix(counts, profiles).estimated_model.model.unexplained_profile is None


def test_fit_with_covariates_matches_generic_optimizer():
    rng = np.random.default_rng(1)
    profiles, weights = normalize_columns(rng.gamma(0.5, size=(60, 5))), rng.uniform(0.2, 1, 60)
    factors, sample_indices = rng.lognormal(0, 0.5, (60, 2)), np.array([0, 1, 1, 0], np.int32)
    truth = np.vstack([rng.dirichlet(np.full(5, 3), 3), np.eye(5)[-1]])
    matrix = rng.poisson(2000 * truth @ profiles.T * factors.T[sample_indices])
    model = CountModel(profiles[:, :4], weights, profiles[:, 4], factors)
    counts = replace(SparseCounts.from_matrix(matrix), sample_indices=sample_indices)
    fit, counts = fit_spots_and_unexplained(counts, model)

    def compute_objective(amounts, row):
        rates = 2000 * factors[:, sample_indices[row]] * (profiles @ amounts)
        return weights @ (rates - matrix[row] * np.log(rates))

    for row in range(3):
        amounts = minimize(compute_objective, truth[row], (row,), bounds=[(1e-9, None)] * 5, tol=1e-14).x
        np.testing.assert_allclose(fit.proportions[row], normalize_columns(amounts[:4]), atol=1e-3)
        np.testing.assert_allclose(counts.unexplained_ratios[row], amounts[4] / amounts[:4].sum(), atol=2e-3)
    np.testing.assert_allclose(counts.unexplained_ratios[3], MAX_UNEXPLAINED_FRACTION / (1 - MAX_UNEXPLAINED_FRACTION))
    conditional_fit = fit_spots(counts, model)
    np.testing.assert_allclose(conditional_fit.proportions, fit.proportions, atol=1e-4)
    np.testing.assert_allclose(conditional_fit.depth, fit.depth, rtol=1e-4)

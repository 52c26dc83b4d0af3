"""Model estimation: corrections reduce the error for a mismatched reference, and preserve it for an exact one."""

import numpy as np
import pytest

from spatialdeconv.errors import DataError
from spatialdeconv.fit import model_estimation, subsample
from spatialdeconv.fit.sufficient_statistics import compute_sufficient_statistics
from spatialdeconv.numerics.sparse_counts import SparseCounts
from support.simulation import (
    N_TYPES,
    compute_rmse,
    deconvolve_matrix,
    fit_without_correction,
    normalize_columns,
    simulate_counts,
    simulate_profiles,
    simulate_proportions,
)

FIRST_TYPE = np.eye(N_TYPES)[0]
TISSUES = {
    "deep spots of many cells": lambda rng: (simulate_proportions(rng, concentration=5), 30_000),
    "a type in every spot": lambda rng: (0.7 * simulate_proportions(rng) + 0.3 * FIRST_TYPE, 1500),
    "90% one type": lambda rng: (0.1 * simulate_proportions(rng) + 0.9 * FIRST_TYPE, 1500),
    "30 spots": lambda rng: (simulate_proportions(rng, 30), 1500),
    "shallow bins": lambda rng: (simulate_proportions(rng, 2000), 50),
}


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.fixture
def profiles(rng):
    return simulate_profiles(rng)


def apply_platform_effect(rng, profiles, log_standard_deviation=0.7):
    factors = rng.lognormal(0, log_standard_deviation, len(profiles))
    return normalize_columns(profiles * factors[:, None]), factors


def apply_cell_state_shift(rng, profiles):
    shifted_profiles = normalize_columns(
        apply_platform_effect(rng, profiles)[0] * rng.lognormal(0, 0.6, profiles.shape)
    )
    return 0.95 * shifted_profiles + 0.05 * shifted_profiles.mean(axis=1, keepdims=True)  # with ambient RNA


@pytest.mark.parametrize("variation", [0, 0.2])
@pytest.mark.parametrize("tissue", TISSUES)
def test_correction_preserves_rmse_when_reference_is_exact(rng, profiles, tissue, variation):
    truth, depth = TISSUES[tissue](rng)
    counts = simulate_counts(rng, truth, profiles, depth, variation)
    assert compute_rmse(deconvolve_matrix(counts, profiles).proportions, truth) < 1.03 * compute_rmse(
        fit_without_correction(counts, profiles), truth
    )


def test_unselected_genes_have_weight_only_when_reference_is_exact(rng, profiles, monkeypatch):
    monkeypatch.setattr(model_estimation, "MAX_REFERENCE_GENES", 90)
    monkeypatch.setattr(model_estimation, "MAX_SLIDE_GENES", 10)
    truth = simulate_proportions(rng)
    assert deconvolve_matrix(simulate_counts(rng, truth, profiles), profiles).estimated_model.model.weights.min() > 0.95
    shifted = deconvolve_matrix(
        simulate_counts(rng, truth, apply_platform_effect(rng, profiles)[0]), profiles
    ).estimated_model.model
    assert np.count_nonzero(shifted.weights) == 100
    np.testing.assert_allclose(shifted.profiles.sum(axis=0), 1)


@pytest.mark.parametrize(
    ("transform_profiles", "max_proportion"), [(lambda rng, profiles: profiles, 0.01), (apply_cell_state_shift, 0.015)]
)
def test_absent_type_has_proportion_near_zero(rng, profiles, transform_profiles, max_proportion):
    truth = normalize_columns(((simulate_proportions(rng) + 1e-9) * (1 - FIRST_TYPE)).T).T
    counts = simulate_counts(rng, truth, transform_profiles(rng, profiles), 3000)
    assert deconvolve_matrix(counts, profiles).proportions[:, 0].mean() < max_proportion


def test_platform_factors_are_recovered(rng, profiles):
    truth, (slide_profiles, factors) = simulate_proportions(rng), apply_platform_effect(rng, profiles)
    counts = simulate_counts(rng, truth, slide_profiles)
    result = deconvolve_matrix(counts, profiles)
    assert result.estimated_model.mismatch.shift == pytest.approx(0.7, abs=0.15)
    assert np.log(result.estimated_model.platform_factors / factors)[counts.sum(axis=0) > 200].std() < 0.12
    assert compute_rmse(result.proportions, truth) < 1.1 * compute_rmse(
        fit_without_correction(counts, slide_profiles), truth
    )


def test_corrections_reduce_rmse(rng, profiles):
    truth = simulate_proportions(rng)
    counts = simulate_counts(rng, truth, apply_cell_state_shift(rng, profiles), variation=0.1)
    neither = deconvolve_matrix(counts, profiles, platform_factors=False, learn_profiles=False)
    platform, both = deconvolve_matrix(counts, profiles, learn_profiles=False), deconvolve_matrix(counts, profiles)
    errors = [compute_rmse(result.proportions, truth) for result in (both, platform, neither)]
    assert errors[0] < errors[1] < errors[2]


def test_disabled_corrections_preserve_profiles(rng, profiles):
    counts = simulate_counts(rng, simulate_proportions(rng), apply_cell_state_shift(rng, profiles), variation=0.1)
    neither = deconvolve_matrix(counts, profiles, platform_factors=False, learn_profiles=False)
    platform = deconvolve_matrix(counts, profiles, learn_profiles=False)
    np.testing.assert_allclose(neither.estimated_model.model.profiles, profiles, atol=1e-5)
    scaled = normalize_columns(profiles * platform.estimated_model.platform_factors[:, None])
    np.testing.assert_allclose(platform.estimated_model.model.profiles, scaled, atol=1e-5)
    assert (deconvolve_matrix(counts, profiles, platform_factors=False).estimated_model.platform_factors == 1).all()


def test_rare_type_does_not_absorb_cell_state_of_common_type(rng, profiles):
    slide_profiles, _ = apply_platform_effect(rng, profiles)
    state = normalize_columns(slide_profiles[:, 0] * rng.lognormal(0, 0.5, len(slide_profiles)))
    truth = rng.dirichlet([1.5, 0.01, 0.2, 0.2, 0.2, 0.2], 1000)
    state_proportion = truth[:, 0] * rng.beta(0.5, 0.5, len(truth))
    truth_with_state = np.column_stack([truth - np.outer(state_proportion, FIRST_TYPE), state_proportion])
    counts = simulate_counts(rng, truth_with_state, np.column_stack([slide_profiles, state]), variation=0.05)
    assert deconvolve_matrix(counts, profiles).proportions[:, 1].mean() < truth[:, 1].mean() + 0.02


def test_subsample_is_bounded_and_invariant_to_spot_order(rng, profiles, monkeypatch):
    monkeypatch.setattr(subsample, "_MAX_ENTRIES", 80_000)
    counts, order = (
        simulate_counts(rng, simulate_proportions(rng), apply_cell_state_shift(rng, profiles)),
        rng.permutation(600),
    )
    original, shuffled = (
        deconvolve_matrix(counts, profiles),
        deconvolve_matrix(counts[order], profiles, spot_names=order),
    )
    np.testing.assert_array_equal(shuffled.proportions, original.proportions[order])
    spot_hashes = np.arange(600, dtype=np.uint64)
    assert 150 < len(subsample.select_training_rows(original.counts, spot_hashes, seed=0)) < 300


@pytest.mark.parametrize(
    ("counts", "means"),
    [
        ([[6, 5]], [[8, 2], [2, 8]]),  # one spot
        ([[1, 0], [0, 0]], [[8, 2], [2, 8]]),  # one molecule
        ([[6, 5], [3, 9]], [[8], [2]]),  # one type
        ([[6], [3]], [[8, 2]]),  # one gene
        ([[6, 5, 1], [3, 9, 0]], [[8, 8, 1], [2, 2, 5], [1, 1, 1]]),  # identical types
        ([[6, 5], [3, 9]], [[8, 2, 5, 1], [2, 8, 5, 0]]),  # more types than genes
        ([[6, 5, 400], [3, 9, 0]], [[8, 2], [2, 8], [0, 0]]),  # a gene that no type expresses
        ([[60_000_000, 5], [3, 9]], [[8e-9, 2e12], [2e-9, 8e12]]),  # extreme scales
    ],
)
def test_degenerate_inputs_yield_valid_proportions_and_errors(counts, means):
    result = deconvolve_matrix(np.array(counts), np.array(means, float))
    has_counts = np.sum(counts, axis=1) > 0
    np.testing.assert_allclose(result.proportions[has_counts].sum(axis=1), 1)
    assert result.fit.converged.all()
    assert ((result.compute_errors() > 0) == has_counts[:, None]).all()


def test_error_names_type_without_shared_genes():
    with pytest.raises(DataError, match="'1' expresses none of the genes shared"):
        deconvolve_matrix(np.array([[6, 5]]), np.array([[8.0, 0], [2, 0]]))


def test_sufficient_statistics_match_dense_computation(rng):
    profiles, molecules = normalize_columns(rng.random((30, 19))), rng.gamma(0.5, 10, (300, 19))
    expected = molecules @ profiles.T
    counts = rng.poisson(expected)
    sums = compute_sufficient_statistics(SparseCounts.from_matrix(counts), profiles, molecules)
    np.testing.assert_allclose(sums.assigned, profiles * ((counts / expected).T @ molecules), rtol=1e-5)
    np.testing.assert_allclose(sums.expected_squares, (expected**2).sum(axis=0))
    np.testing.assert_allclose(sums.residual_squares, ((counts - expected) ** 2).sum(axis=0), rtol=1e-4)

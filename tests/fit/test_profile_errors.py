from dataclasses import replace

import numpy as np
import pytest

from spatialdeconv.config.analysis import FitSettings
from spatialdeconv.fit.model_estimation import estimate_shared_model
from spatialdeconv.fit.profile_errors import ProfileErrors, estimate_profile_errors
from spatialdeconv.fit.reference_mismatch import ReferenceMismatch
from spatialdeconv.numerics.poisson_model import CountModel
from spatialdeconv.numerics.sparse_counts import SparseCounts
from support.simulation import (
    N_TYPES,
    build_signature_reference,
    fit_without_correction,
    normalize_columns,
    simulate_counts,
    simulate_profiles,
    simulate_proportions,
)


@pytest.fixture
def rng():
    return np.random.default_rng(2)


def test_variance_matches_refits_with_resampled_profiles(rng):
    profiles, truth = simulate_profiles(rng)[:, :2], np.array([[0.5, 0.5]])
    relative_variance = 2e-3 * rng.uniform(0.5, 1.5, profiles.shape) * [1, 3]
    counts = np.round(1e7 * truth @ profiles.T)
    # The formula treats genes as independent, so the resampled profiles are not normalized again.
    resampled = profiles * (1 + np.sqrt(relative_variance) * rng.normal(size=(300, *profiles.shape)))
    refits = [fit_without_correction(counts, other)[0, 0] for other in resampled]
    model = CountModel(profiles, np.ones(len(profiles)))
    errors = estimate_profile_errors(relative_variance, None, model, ReferenceMismatch(), 0.5)
    np.testing.assert_allclose(np.sqrt(errors.compute_variances(truth)), np.std(refits), rtol=0.15)


def test_class_variance_sums_pairs_that_cross_class_boundary(rng):
    exchange, attenuation = rng.random((2, N_TYPES, N_TYPES))
    errors, p = ProfileErrors(exchange + exchange.T, attenuation), simulate_proportions(rng, 1, 2)[0]
    pair_variances = errors.exchange * np.outer(p, p) + attenuation * p**2 + (attenuation * p**2).T
    classes = np.array([0, 1, 0, 2, 1, 0])
    expected = [pair_variances[classes == c][:, classes != c].sum() for c in range(3)]
    np.testing.assert_allclose(errors.compute_variances(p[None], classes)[0], expected)


def test_error_grows_with_fewer_cells_differing_donors_and_similar_types(rng):
    profiles = simulate_profiles(rng)
    observed = normalize_columns(profiles * rng.lognormal(0, 0.5, profiles.shape))
    counts = SparseCounts.from_matrix(simulate_counts(rng, simulate_proportions(rng, 300), observed, variation=0.2))

    def compute_error(other_type=1, n_cells=200.0, design_effect=1.0):
        statistics = {"n_cells": np.full(N_TYPES, n_cells), "design_effects": np.full(N_TYPES, design_effect)}
        reference = replace(build_signature_reference(300 * profiles), **statistics)
        errors = estimate_shared_model(counts, reference, FitSettings()).profile_errors
        return np.sqrt(errors.compute_variances(np.eye(N_TYPES)[[0, other_type]].mean(axis=0, keepdims=True))[0, 0])

    baseline = compute_error()
    assert compute_error(n_cells=5.0) > 1.3 * baseline
    assert compute_error(design_effect=20.0) > 1.2 * baseline
    assert compute_error(other_type=4) < baseline


def test_noisy_profile_has_error_only_beside_similar_type(rng):
    profiles = simulate_profiles(rng)
    profiles[:, 1] = normalize_columns(profiles[:, 0] * rng.lognormal(0, 0.3, len(profiles)))
    relative_variance = np.zeros_like(profiles)
    relative_variance[:, 1] = 0.3**2
    model = CountModel(profiles, np.ones(len(profiles)))
    errors = estimate_profile_errors(relative_variance, None, model, ReferenceMismatch(), 0.5)
    beside_similar, beside_distinct = np.sqrt(errors.compute_variances(np.eye(N_TYPES)[[0, 4]])[:, 1])
    assert beside_similar > 0.3
    assert beside_distinct < 0.02

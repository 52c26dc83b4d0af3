import numpy as np
import pytest

from spatialdeconv.fit.derived_quantities import compute_class_sums
from spatialdeconv.fit.standard_errors import compute_standard_errors, detect_present_types
from support.simulation import (
    compute_coverage,
    deconvolve_matrix,
    normalize_columns,
    simulate_counts,
    simulate_profiles,
    simulate_proportions,
)

CLASS_INDICES = np.array([0, 0, 1, 1, 2, 2])


@pytest.fixture
def rng():
    return np.random.default_rng(1)


@pytest.mark.parametrize(
    ("depth", "concentration", "variation"),
    [(60, 0.1, 0), (300, 0.3, 0), (3000, 0.3, 0), (30_000, 5, 0), (1500, 0.3, 0.1)],
)
def test_intervals_have_nominal_coverage_when_model_is_correct(rng, depth, concentration, variation):
    profiles, truth = simulate_profiles(rng), simulate_proportions(rng, 1000, concentration)
    result = deconvolve_matrix(simulate_counts(rng, truth, profiles, depth, variation), profiles)
    assert 0.85 < compute_coverage(result.proportions, result.compute_errors(), truth) < 0.95
    sums, true_sums = compute_class_sums(result.proportions, CLASS_INDICES), compute_class_sums(truth, CLASS_INDICES)
    assert 0.85 < compute_coverage(sums, result.compute_errors(CLASS_INDICES), true_sums) < 0.95


def test_intervals_retain_coverage_when_reference_is_mismatched(rng):
    profiles, truth = simulate_profiles(rng), simulate_proportions(rng)
    result = deconvolve_matrix(
        simulate_counts(rng, truth, normalize_columns(profiles * rng.lognormal(0, 0.7, profiles.shape)), 20_000),
        profiles,
    )
    assert compute_coverage(result.proportions, result.compute_errors(), truth) > 0.8


def test_errors_match_inverse_hessian(rng):
    profiles = simulate_profiles(rng)
    counts = simulate_counts(rng, simulate_proportions(rng, 50, 20), profiles, 20_000)
    result = deconvolve_matrix(counts, profiles)
    model, p = result.estimated_model.model, result.proportions[0]
    hessian = model.profiles.T * (model.weights * counts[0] / (model.profiles @ p) ** 2) @ model.profiles
    jacobian = np.eye(len(p)) - p[:, None]
    variances = np.diag(jacobian @ np.linalg.inv(hessian) @ jacobian.T) * result.estimated_model.inflation
    np.testing.assert_allclose(result.compute_errors()[0], np.sqrt(variances), rtol=0.01)


def test_collinear_types_have_large_errors_and_small_class_error(rng):
    profiles = simulate_profiles(rng)
    profiles[:, 1] = normalize_columns(profiles[:, 0] * rng.lognormal(0, 0.02, len(profiles)))
    result = deconvolve_matrix(
        simulate_counts(rng, simulate_proportions(rng, concentration=3), profiles, 5000), profiles
    )
    assert np.median(result.compute_errors()[:, :2], axis=0).min() > 0.1
    assert np.median(result.compute_errors(CLASS_INDICES)[:, 0]) < 0.03


@pytest.mark.parametrize(("depth", "detection_range"), [(100, (0, 0.3)), (20_000, (0.95, 1))])
def test_detection_of_three_percent_depends_on_depth(rng, depth, detection_range):
    profiles, truth = simulate_profiles(rng), simulate_proportions(rng, 1000, 2)
    truth[:, 0] = 0
    truth = normalize_columns(truth.T).T
    truth[:500] = 0.97 * truth[:500] + 0.03 * np.eye(6)[0]
    result = deconvolve_matrix(simulate_counts(rng, truth, profiles, depth), profiles)
    errors = compute_standard_errors(result.counts, result.estimated_model, result.fit)
    present = detect_present_types(result.proportions, errors)[:, 0]
    assert detection_range[0] <= present[:500].mean() <= detection_range[1]
    assert present[500:].mean() < 0.07

import numpy as np

from spatialdeconv.fit.intervals import add_shared_errors, compute_bounds, remove_shared_errors


def test_bounds_contain_estimate_inside_unit_interval():
    rng = np.random.default_rng(0)
    proportions = np.vstack([rng.dirichlet(np.full(3, 0.2), 10_000), np.eye(3)])
    errors = (0.5 * 10 ** rng.uniform(-12, 0, proportions.shape)).astype(np.float32)
    lower, upper = compute_bounds(proportions, errors)
    assert ((lower >= 0) & (lower <= proportions) & (proportions <= upper) & (upper <= 1)).all()


def test_bounds_match_normal_interval_and_keep_missing_values():
    lower, upper = compute_bounds(np.array([[0.3, 0.7], [np.nan, np.nan]]), np.array([[0.1, 0.2], [np.nan, np.nan]]))
    np.testing.assert_allclose(lower, [[0.1355, 0.371], [np.nan, np.nan]], rtol=1e-6)
    np.testing.assert_allclose(upper, [[0.4645, 1], [np.nan, np.nan]], rtol=1e-6)


def test_shared_errors_add_in_quadrature_and_fill_with_type_mean():
    noise = np.array([[0.04], [0.12], [0.03], [np.nan]])
    errors = add_shared_errors(noise.copy(), np.array([[0.03], [0.05], [np.nan], [np.nan]]))
    np.testing.assert_allclose(errors.standard_errors[:, 0], [0.05, 0.13, 0.05, np.nan])
    np.testing.assert_allclose(remove_shared_errors(*errors), noise)

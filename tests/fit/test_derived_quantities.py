import numpy as np

from spatialdeconv.fit.derived_quantities import compute_dominant_types


def test_dominant_type_is_ambiguous_when_margin_is_within_errors():
    proportions = np.array([[0.2, 0.7, 0.1], [0.45, 0.15, 0.4], [np.nan] * 3])
    dominant_types = compute_dominant_types(proportions, np.full((3, 3), 0.05))
    assert dominant_types.type_index.tolist() == [1, 0, -1]
    assert dominant_types.ambiguous.tolist() == [False, True, True]
    np.testing.assert_allclose(dominant_types.margin, [0.5, 0.05, np.nan])

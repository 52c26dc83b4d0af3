from dataclasses import replace

import numpy as np
import pandas as pd
import pytest

from spatialdeconv.analysis.results import ProportionEstimate
from spatialdeconv.analysis.smooth import smooth_proportions
from spatialdeconv.config.analysis import LambdaSettings, SmoothSettings
from spatialdeconv.datatypes.containers import Graph
from spatialdeconv.errors import DataError

SINGLE_EDGE = Graph(2, np.array([0], np.int32), np.array([1], np.int32), np.ones(1), np.ones(1))


def smooth_two_spots(estimate, inplace=False):
    settings = SmoothSettings(), LambdaSettings(value=1)
    return smooth_proportions(estimate, SINGLE_EDGE, *settings, likelihood_inputs=None, seed=0, inplace=inplace)


@pytest.fixture
def estimate():
    return ProportionEstimate("table", pd.Index(["a", "b"]), ("A", "B"), np.eye(2))


def test_smoothing_preserves_input_by_default(estimate):
    result = smooth_two_spots(estimate)
    np.testing.assert_allclose(result.estimate.proportions[:, 0], [2 / 3, 1 / 3], atol=1e-3)
    np.testing.assert_array_equal(estimate.proportions, np.eye(2))


def test_inplace_smoothing_reuses_input_array(estimate):
    assert smooth_two_spots(estimate, inplace=True).estimate.proportions is estimate.proportions


def test_graph_is_rejected_when_edge_connects_samples(estimate):
    with pytest.raises(DataError, match="different samples"):
        smooth_two_spots(replace(estimate, spot_columns={"sample": pd.Categorical(["s1", "s2"])}))

"""Components and coloring of random graphs with cut edges."""

import numpy as np
import pytest

from spatialdeconv.datatypes.containers import Graph
from spatialdeconv.graph.statistics import label_components
from spatialdeconv.smooth.laplacian_prior import LaplacianPrior


@pytest.fixture(params=range(5))
def graph(request):
    rng = np.random.default_rng(request.param)
    source, target = np.int32(np.nonzero(np.triu(rng.random((80, 80)) < 0.01 * (1 + request.param), 1)))
    return Graph(80, source, target, np.ones(len(source)), 1.0 * (rng.random(len(source)) < 0.9))


def test_component_labels_match_transitive_closure(graph):
    is_reachable = np.linalg.matrix_power(graph.to_adjacency_matrix().toarray() + np.eye(80), 80) > 0
    expected = np.unique(is_reachable.argmax(axis=1), return_inverse=True)[1]
    np.testing.assert_array_equal(label_components(graph), expected)


def test_adjacent_spots_have_different_colors(graph):
    colors = LaplacianPrior(graph).colors
    assert (colors[graph.source] != colors[graph.target])[graph.weight > 0].all()

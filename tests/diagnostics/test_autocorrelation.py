"""Moran's I on a weighted path graph whose last spot has no value."""

import numpy as np
import pytest

from spatialdeconv.datatypes.containers import Graph
from spatialdeconv.diagnostics.autocorrelation import compute_morans_i


def simulate_random_walk(rng):
    source = np.arange(59, dtype=np.int32)
    graph, values = Graph(60, source, source + 1, np.ones(59), rng.random(59)), rng.normal(size=60).cumsum()
    values[-1] = np.nan
    return graph, values


def test_morans_i_matches_definition_on_spots_with_values():
    graph, values = simulate_random_walk(np.random.default_rng(0))
    weights, centered = graph.to_adjacency_matrix().toarray()[:-1, :-1], values[:-1] - values[:-1].mean()
    morans_i, z_score = compute_morans_i(values, graph)
    assert morans_i == pytest.approx(59 / weights.sum() * centered @ weights @ centered / (centered @ centered))
    assert z_score > 4


def test_z_score_has_unit_variance_under_permutation():
    rng = np.random.default_rng(0)
    graph, values = simulate_random_walk(rng)
    z_scores = [compute_morans_i(np.append(rng.permutation(values[:-1]), np.nan), graph)[1] for _ in range(500)]
    assert np.std(z_scores) == pytest.approx(1, abs=0.15)

"""Neighbor search, compared with brute force."""

import numpy as np
import pytest
from scipy.spatial.distance import cdist

from spatialdeconv.config.graph import GraphSettings
from spatialdeconv.graph.neighbors import find_neighbors
from spatialdeconv.graph.section_overlap import SectionOverlapError
from support.point_patterns import rotate_points


def build_grid(n_rows, n_columns):
    return np.column_stack(np.divmod(np.arange(n_rows * n_columns), n_columns)).astype(float)


def find_edges(points, samples=None, **settings):
    graph, _ = find_neighbors(points, samples, GraphSettings(**settings))
    edges = list(zip(graph.source.tolist(), graph.target.tolist(), strict=True))
    assert len(set(edges)) == len(edges)
    assert (graph.source < graph.target).all()
    return set(edges)


def find_pairs_by_brute_force(points, radius):
    return set(map(tuple, np.argwhere(np.triu(cdist(points, points) <= radius, 1)).tolist()))


@pytest.mark.parametrize("method", ["auto", "grid"])
@pytest.mark.parametrize(("angle", "scale"), [(0, 1), (0.3, 273.5), (np.pi / 4, 0.008)])
@pytest.mark.parametrize("aspect_ratio", [1, 1.6])
def test_grid_edges_are_invariant_to_transform_jitter_and_missing_spots(method, angle, scale, aspect_ratio):
    rng = np.random.default_rng(0)
    grid = build_grid(20, 25)[rng.random(500) < 0.85]
    points = rotate_points(grid * [1, aspect_ratio] + rng.normal(0, 0.015, grid.shape), angle) * scale + 1000
    assert find_edges(points, neighbors=method) == find_pairs_by_brute_force(grid, 1.01)


@pytest.mark.parametrize("method", ["auto", "hex"])
def test_visium_pixels_and_array_indices_give_identical_edges(method):
    indices = np.array([(column, row) for row in range(78) for column in range(row % 2, 128, 2)], float)
    expected = find_edges(np.round(rotate_points(indices * [50, 86.6], 0.01) * 1.37 + 1000), neighbors=method)
    assert len(expected) == 14_693
    assert find_edges(indices, neighbors=method) == expected
    assert find_edges(indices[:, ::-1], neighbors=method) == expected


@pytest.mark.parametrize("method", ["auto", "grid", "delaunay"])
@pytest.mark.parametrize("n_spots", [2, 3, 30])
def test_collinear_spots_form_path_graph(method, n_spots):
    assert find_edges(build_grid(1, n_spots), neighbors=method) == {(spot, spot + 1) for spot in range(n_spots - 1)}


@pytest.mark.parametrize("method", ["auto", "delaunay", "radius"])
def test_edges_do_not_cross_tissue_gaps_at_any_scale(method):
    rng = np.random.default_rng(1)
    points = np.vstack([rng.random((300, 2)), rng.random((300, 2)) + np.array([1.5, 0]), [[5, 5], [9, 9]]])
    edges = find_edges(points, neighbors=method)
    assert all(source // 300 == target // 300 and target < 600 for source, target in edges)
    assert 2.3 * 600 < len(edges) < 4 * 600
    assert find_edges(points * 4096, neighbors=method) == edges


def test_knn_edges_match_brute_force():
    points = np.random.default_rng(2).random((200, 2))
    neighbors = np.argsort(cdist(points, points), axis=1)[:, 1:4].tolist()
    expected = {tuple(sorted((spot, neighbor))) for spot in range(200) for neighbor in neighbors[spot]}
    assert find_edges(points, neighbors="knn", k=3) == expected


def test_radius_edges_match_brute_force():
    points = np.random.default_rng(2).random((200, 2))
    assert find_edges(points, neighbors="radius", radius=0.1) == find_pairs_by_brute_force(points, 0.1)


def test_duplicate_coordinates_are_rejected_without_samples():
    with pytest.raises(SectionOverlapError, match="100% of the spots have duplicate coordinates"):
        find_edges(np.repeat(build_grid(4, 4), 2, axis=0))


def test_edges_exclude_other_samples_and_missing_coordinates():
    points, samples = np.repeat(build_grid(4, 4), 2, axis=0), np.tile([0, 1], 16)
    points[5] = np.nan
    edges = find_edges(points, samples)
    assert len(edges) == 2 * 24 - 3
    assert all(samples[source] == samples[target] and 5 not in (source, target) for source, target in edges)

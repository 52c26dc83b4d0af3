"""Coordinates of lattices and irregular cells, of shape (n_spots, 2), for tests of the graph."""

import numpy as np
from scipy.spatial import KDTree


def build_lattice(kind, side_length=24):
    rows, columns = np.divmod(np.arange(side_length**2), side_length)
    axes = {
        "square": (columns, rows),
        "rectangular": (2.5 * columns, rows),
        "hex": (columns + rows % 2 / 2, 0.866 * rows),
    }
    return np.column_stack(axes[kind]).astype(float)


def rotate_points(points, angle):
    return points @ np.array([[np.cos(angle), np.sin(angle)], [-np.sin(angle), np.cos(angle)]])


def simulate_cells(seed, n_candidates=2000):
    """Return a hard-core point process with a minimum distance of 0.5."""
    points = np.random.default_rng(seed).random((n_candidates, 2)) * np.sqrt(n_candidates)
    return np.delete(points, KDTree(points).query_pairs(0.5, output_type="ndarray")[:, 1], axis=0)

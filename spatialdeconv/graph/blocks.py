"""Partition of spots into compact spatial blocks."""

import numpy as np


def split_into_blocks(coordinates: np.ndarray, rows: np.ndarray, n_blocks: int) -> list[np.ndarray]:
    """Split `rows` into compact blocks of equal size by recursive bisection of `coordinates`, shape (n_spots, 2)."""
    if n_blocks <= 1 or len(rows) <= 1:
        return [rows]
    points = coordinates[rows]
    axis, n_left = int(points.var(axis=0).argmax()), n_blocks // 2
    order, cut = np.lexsort((points[:, 1 - axis], points[:, axis])), max(len(rows) * n_left // n_blocks, 1)
    left, right = np.sort(rows[order[:cut]]), np.sort(rows[order[cut:]])
    return split_into_blocks(coordinates, left, n_left) + split_into_blocks(coordinates, right, n_blocks - n_left)

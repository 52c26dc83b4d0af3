"""Pooling of low-depth spots."""

import numpy as np

from spatialdeconv.datatypes.containers import Graph
from spatialdeconv.diagnostics.sampling import pool_patches
from spatialdeconv.numerics.sparse_counts import SparseCounts


def test_patches_are_disjoint_and_do_not_cross_cut_edges():
    source = np.arange(11, dtype=np.int32)
    graph = Graph(12, source, source + 1, np.ones(11), (source != 8).astype(float))
    patches = pool_patches(SparseCounts.from_matrix(np.eye(12)), graph, np.array([7, 2]), patch_size=6)
    members = [np.flatnonzero(patch).tolist() for patch in patches.to_scipy().toarray()]
    assert members == [[5, 6, 7, 8], [0, 1, 2, 3, 4]]

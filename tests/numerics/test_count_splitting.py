from dataclasses import replace

import numpy as np
import pytest

from spatialdeconv.numerics.count_splitting import HELD_OUT_FRACTION, CountSplitter
from spatialdeconv.numerics.sparse_counts import SparseCounts


def build_random_splitter(rng, shape):
    return CountSplitter(*(rng.integers(2**63, size=size).astype(np.uint64) for size in shape), seed=0)


def compute_held_out_counts(splitter, matrix):
    return splitter.split(SparseCounts.from_matrix(matrix))[1].to_scipy().toarray()


@pytest.mark.parametrize("count", [1, 20, 5000])
def test_held_out_counts_have_binomial_moments(count):
    counts = SparseCounts.from_matrix(np.full((100, 200), count))
    training, held_out = build_random_splitter(np.random.default_rng(0), (100, 200)).split(counts)
    assert (training.values + held_out.values == count).all()
    assert held_out.values.mean() == pytest.approx(count * HELD_OUT_FRACTION, rel=0.04)
    assert held_out.values.var() == pytest.approx(count * HELD_OUT_FRACTION * (1 - HELD_OUT_FRACTION), rel=0.05)


def test_split_is_invariant_to_order_and_subsetting():
    rng = np.random.default_rng(1)
    matrix, rows, columns = rng.poisson(3, (30, 40)), rng.permutation(30)[:20], rng.permutation(40)[:25]
    splitter = build_random_splitter(rng, matrix.shape)
    subset_splitter = replace(splitter.select_spots(rows), gene_hashes=splitter.gene_hashes[columns])
    expected = compute_held_out_counts(splitter, matrix)[rows][:, columns]
    np.testing.assert_array_equal(compute_held_out_counts(subset_splitter, matrix[rows][:, columns]), expected)


def test_split_depends_on_seed():
    rng = np.random.default_rng(1)
    matrix, splitter = rng.poisson(3, (30, 40)), build_random_splitter(rng, (30, 40))
    reseeded = compute_held_out_counts(replace(splitter, seed=1), matrix)
    assert (reseeded != compute_held_out_counts(splitter, matrix)).mean() > 0.3

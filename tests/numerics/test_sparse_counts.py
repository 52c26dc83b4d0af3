import numpy as np
import pytest
import scipy.sparse as sp

from spatialdeconv.numerics.sparse_counts import SparseCounts


@pytest.mark.parametrize("last_value", [5, 70_000, 2.5])
def test_from_matrix_sorts_and_sums_duplicate_entries(last_value):
    rng = np.random.default_rng(0)
    data = np.append(rng.integers(0, 4, 2999), last_value)
    matrix = sp.csr_array((data, rng.integers(0, 9000, 3000), np.arange(0, 3001, 300)), shape=(10, 9000))
    expected = matrix.toarray()
    counts = SparseCounts.from_matrix(matrix)
    assert counts.values.dtype == (np.uint16 if last_value == 5 else np.float32)
    assert counts.values.min() > 0
    assert counts.to_scipy().has_canonical_format
    np.testing.assert_array_equal(counts.to_scipy().toarray(), expected)
    np.testing.assert_array_equal(counts.select_spots(np.array([7, 2])).spot_totals, expected[[7, 2]].sum(axis=1))


@pytest.mark.parametrize("scale", [1, 0.5])
@pytest.mark.parametrize("n_selected", [0, 1, 12, 30])
def test_select_genes_matches_dense_indexing(scale, n_selected):
    rng = np.random.default_rng(n_selected)
    dense = scale * rng.poisson(0.2, (40, 30))
    gene_indices = np.sort(rng.choice(30, n_selected, replace=False))
    selected = SparseCounts.from_matrix(dense).select_genes(gene_indices)
    np.testing.assert_array_equal(selected.to_scipy().toarray(), dense[:, gene_indices])
    np.testing.assert_array_equal(selected.compute_gene_totals(), dense[:, gene_indices].sum(axis=0))


def test_slice_spots_returns_view_of_rows():
    dense = np.random.default_rng(0).poisson(1, (10, 7))
    counts = SparseCounts.from_matrix(dense)
    assert np.shares_memory(counts.slice_spots(3, 8).values, counts.values)
    np.testing.assert_array_equal(counts.slice_spots(3, 8).to_scipy().toarray(), dense[3:8])


def test_matmul_matches_dense_product():
    rng = np.random.default_rng(0)
    dense, matrix = rng.poisson(1, (9000, 7)), rng.random((7, 3))
    np.testing.assert_allclose(SparseCounts.from_matrix(dense) @ matrix, dense @ matrix, rtol=1e-5)

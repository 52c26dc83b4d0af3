"""Loading and validation of a slide's counts."""

import numpy as np
import pytest
import scipy.sparse as sp

from spatialdeconv.datatypes.containers import Slide
from spatialdeconv.datatypes.count_source import InMemoryCountSource
from spatialdeconv.datatypes.dataset import build_gene_table
from spatialdeconv.datatypes.names import to_string_index
from spatialdeconv.errors import NonCountDataError
from spatialdeconv.preprocessing.counts import load_counts, project_to_shared_genes

COLUMNS = np.array([1, -1, 0, 1])


def build_slide_with_last_value(value):
    matrix = np.random.default_rng(0).poisson(2, (50, 4)).astype(float)
    matrix[:10] = 0  # the first blocks underestimate the final size, which forces the buffers to grow
    matrix[-1, -1] = value
    spots = to_string_index([f"s{index}" for index in range(50)])
    return Slide("slide", spots, build_gene_table(list("abcd")), InMemoryCountSource(sp.csr_array(matrix))), matrix


@pytest.fixture(autouse=True)
def small_blocks(monkeypatch):
    monkeypatch.setattr("spatialdeconv.datatypes.count_source.BLOCK_ENTRIES", 10)


@pytest.mark.parametrize(("value", "dtype"), [(3, np.uint16), (70_000, np.float32), (2.5, np.float32)])
def test_loaded_counts_match_dense_projection(value, dtype):
    slide, matrix = build_slide_with_last_value(value)
    expected = np.column_stack([matrix[:, 2], matrix[:, 0] + matrix[:, 3]])
    counts = load_counts(slide, COLUMNS, allow_fractions=True)
    assert counts.values.dtype == dtype
    assert counts.unfiltered_total == matrix.sum()
    np.testing.assert_array_equal(counts.to_scipy().toarray(), expected)
    np.testing.assert_array_equal(project_to_shared_genes(sp.csr_array(matrix), COLUMNS).toarray(), expected)


@pytest.mark.parametrize(
    ("value", "message"),
    [
        (-1, "-1; expected a finite"),
        (np.nan, "nan; expected a finite"),
        (np.inf, "inf;"),
        (2.5, "2.5; expected an int"),
    ],
)
def test_invalid_value_error_includes_spot_and_gene(value, message):
    with pytest.raises(NonCountDataError, match=f"spot 's49', gene 'd' is {message}"):
        load_counts(build_slide_with_last_value(value)[0], COLUMNS)

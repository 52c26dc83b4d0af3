"""Each vector operation against NumPy."""

import numba
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays

from spatialdeconv.numerics import simd
from spatialdeconv.numerics.simd import COLUMN_GROUP_SIZE, FLOAT32_LANES, FLOAT64_LANES, load_vector, store_vector
from support.reference_solvers import seeded_examples

LANES_BY_DTYPE = {np.float32: FLOAT32_LANES, np.float64: FLOAT64_LANES}
finite_floats = st.floats(-1024, 1024, width=32, allow_subnormal=False)
both_dtypes = pytest.mark.parametrize("dtype", LANES_BY_DTYPE)


@numba.njit
def copy_vector(source, source_offset, out, out_offset):
    store_vector(out, out_offset, load_vector(source, source_offset))


@numba.njit
def apply_elementwise_operations(left_values, right_values, out):
    left, right = load_vector(left_values, 0), load_vector(right_values, 0)
    store_vector(out[0], 0, left + right)
    store_vector(out[1], 0, left - right)
    store_vector(out[2], 0, left * right)
    store_vector(out[3], 0, left / right)
    store_vector(out[4], 0, simd.compute_minimum(left, right))
    store_vector(out[5], 0, simd.broadcast_scalar(left_values[0]))


@numba.njit
def apply_reductions(values):
    return simd.reduce_sum(load_vector(values, 0)), simd.reduce_min(load_vector(values, 0))


@numba.njit
def apply_log(values, out):
    store_vector(out, 0, simd.compute_log(load_vector(values, 0)))


@numba.njit
def apply_store_sums(rows, out, offset):
    low = load_vector(rows[0], 0), load_vector(rows[1], 0), load_vector(rows[2], 0), load_vector(rows[3], 0)
    high = load_vector(rows[4], 0), load_vector(rows[5], 0), load_vector(rows[6], 0), load_vector(rows[7], 0)
    simd.store_sums(out, offset, low + high)


@numba.njit
def apply_transpose_rows(table, row_offsets, column, out, offset):
    simd.transpose_rows(table, row_offsets, column, out, offset)


@both_dtypes
@seeded_examples
@given(st.integers(0, 24), st.integers(0, 24))
def test_load_and_store_copy_one_vector_at_any_offset(dtype, source_offset, out_offset):
    source, lanes = np.arange(1, 41, dtype=dtype), LANES_BY_DTYPE[dtype]
    out, expected = np.zeros((2, 40), dtype)
    expected[out_offset : out_offset + lanes] = source[source_offset : source_offset + lanes]
    copy_vector(source, source_offset, out, out_offset)
    np.testing.assert_array_equal(out, expected)


@both_dtypes
@seeded_examples
@given(arrays(np.float32, (2, FLOAT32_LANES), elements=finite_floats, fill=st.nothing()))
def test_elementwise_operations_match_numpy(dtype, operands):
    left, right = operands[:, : LANES_BY_DTYPE[dtype]].astype(dtype)
    out = np.empty((6, len(left)), dtype)
    apply_elementwise_operations(left, right, out)
    with np.errstate(all="ignore"):
        expected = [left + right, left - right, left * right, left / right, np.minimum(left, right)]
    np.testing.assert_array_equal(out, [*expected, np.full_like(left, left[0])])


@both_dtypes
@seeded_examples
@given(arrays(np.float32, FLOAT32_LANES, elements=finite_floats, fill=st.nothing()))
def test_reductions_match_numpy(dtype, values):
    values = values[: LANES_BY_DTYPE[dtype]].astype(dtype)
    total, minimum = apply_reductions(values)
    assert abs(total - values.sum(dtype=np.longdouble)) <= 4 * np.finfo(dtype).eps * np.abs(values).sum()
    assert minimum == values.min()


@seeded_examples
@given(
    arrays(np.float32, FLOAT32_LANES, elements=st.floats(2.0**-126, 2.0**127, width=32) | st.floats(0.5, 2, width=32))
)
def test_log_matches_numpy_to_float32_precision(values):
    out = np.empty_like(values)
    apply_log(values, out)
    np.testing.assert_allclose(out, np.log(values, dtype=float), rtol=4e-7)


@seeded_examples
@given(st.integers(0, 2**32), st.integers(0, 8))
def test_store_sums_matches_row_sums(seed, offset):
    rows = np.random.default_rng(seed).integers(-1000, 1000, (COLUMN_GROUP_SIZE, FLOAT32_LANES)).astype(np.float32)
    out = np.zeros(16, np.float32)
    apply_store_sums(rows, out, offset)
    np.testing.assert_array_equal(out, np.pad(rows.sum(axis=1), (offset, 8 - offset)))


@seeded_examples
@given(
    arrays(np.intp, FLOAT32_LANES, elements=st.integers(0, 19), fill=st.nothing()),
    st.integers(0, 16),
    st.integers(0, 5),
)
def test_transpose_rows_matches_indexing(rows, column, offset):
    table = np.arange(1, 20 * 24 + 1, dtype=np.float32).reshape(20, 24)
    out = np.zeros(COLUMN_GROUP_SIZE * FLOAT32_LANES + 5, np.float32)
    apply_transpose_rows(table.ravel(), 24 * rows, column, out, offset)
    expected = table[rows, column : column + COLUMN_GROUP_SIZE].T.ravel()
    np.testing.assert_array_equal(out, np.pad(expected, (offset, 5 - offset)))


@seeded_examples
@given(st.integers(1, 20), st.integers(1, 40))
def test_pad_rows_returns_aligned_zero_padded_rows(n_rows, n_columns):
    matrix, row_length = np.ones((n_rows, n_columns)), simd.round_up(n_columns, FLOAT32_LANES)
    padded = simd.pad_rows(matrix, row_length)
    assert padded.ctypes.data % 64 == 0
    np.testing.assert_array_equal(padded.reshape(n_rows, -1), np.pad(matrix, ((0, 0), (0, -n_columns % FLOAT32_LANES))))

"""A 512-bit vector type for numba, for loops that are too short for LLVM's auto-vectorizer.

A spot has tens to hundreds of entries. LLVM lowers these vectors to the instruction set of the host. Offsets count
elements from the start of a C-contiguous array, and callers pad their buffers to whole vectors. Accesses are checked
only with NUMBA_BOUNDSCHECK=1. Vectors support `+`, `-`, `*` and `/`, lane by lane.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, models, overload, register_model

FLOAT32_LANES = 16
FLOAT64_LANES = 8
COLUMN_GROUP_SIZE = 8  # columns per call of `transpose_rows` and `store_sums`

_VECTOR_BYTES = 64
_SQRT_HALF_BITS = 0x3F3504F3  # float32
_MANTISSA_BITS = 23  # float32


class VectorType(types.Type):
    """The numba type of a vector of float32 or float64 lanes."""

    def __init__(self, dtype: Any) -> None:
        self.dtype = dtype
        self.lanes = 8 * _VECTOR_BYTES // dtype.bitwidth
        super().__init__(f"Vector({dtype})")


@register_model(VectorType)
class _VectorModel(models.PrimitiveModel):
    """Represents a `VectorType` as an LLVM vector."""

    def __init__(self, manager: Any, vector: VectorType) -> None:
        super().__init__(manager, vector, ir.VectorType(manager.lookup(vector.dtype).get_value_type(), vector.lanes))


def _build_pointer(context: Any, builder: Any, array_type: Any, array: Any, offset: Any, lanes: int) -> Any:
    """Emit a vector pointer to `array.flat[offset : offset + lanes]`."""
    fields = context.make_array(array_type)(context, builder, array)
    if numba.config.BOUNDSCHECK:
        for index in (offset, builder.add(offset, offset.type(lanes - 1))):
            cgutils.do_boundscheck(context, builder, index, fields.nitems)
    vector_type = ir.VectorType(context.get_value_type(array_type.dtype), lanes)
    return builder.bitcast(builder.gep(fields.data, [offset]), vector_type.as_pointer())


def _shuffle_lanes(builder: Any, left: Any, right: Any, lanes: range | list[int]) -> Any:
    """Emit a vector of the given lanes of the concatenation of `left` and `right`."""
    return builder.shuffle_vector(left, right, ir.VectorType(ir.IntType(32), len(lanes))(list(lanes)))


def _deinterleave_lanes(builder: Any, left: Any, right: Any) -> list[Any]:
    """Emit the even lanes and the odd lanes of the concatenation of `left` and `right`."""
    return [_shuffle_lanes(builder, left, right, range(start, 2 * left.type.count, 2)) for start in (0, 1)]


@intrinsic
def load_vector(typing_context: Any, array: Any, offset: Any) -> Any:
    """Load one vector from `array.flat[offset:]`."""
    vector = VectorType(array.dtype)

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_build_pointer(context, builder, array, arguments[0], arguments[1], vector.lanes), align=4)

    return vector(array, types.intp), generate_code


@intrinsic
def store_vector(typing_context: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Store `vector` at `array.flat[offset:]`."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        pointer = _build_pointer(context, builder, array, arguments[0], arguments[1], vector.lanes)
        builder.store(arguments[2], pointer, align=4)

    return types.none(array, types.intp, VectorType(array.dtype)), generate_code


@intrinsic
def broadcast_scalar(typing_context: Any, value: Any) -> Any:
    """Return a vector with `value`, a float32 or a float64, in every lane."""
    vector = VectorType(value)

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        undefined = ir.Constant(context.get_value_type(vector), ir.Undefined)
        first_lane = builder.insert_element(undefined, arguments[0], ir.IntType(32)(0))
        return _shuffle_lanes(builder, first_lane, undefined, [0] * vector.lanes)

    return vector(value), generate_code


def _build_minimum(builder: Any, left: Any, right: Any) -> Any:
    """Emit the lane-wise minimum."""
    return builder.select(builder.fcmp_ordered("<", left, right), left, right)


def _define_elementwise(build_operation: Callable[[Any, Any, Any], Any]) -> Any:
    """Define an intrinsic that combines two vectors lane by lane."""

    @intrinsic
    def apply_operation(typing_context: Any, left: Any, right: Any) -> Any:
        return left(left, left), lambda context, builder, signature, arguments: build_operation(builder, *arguments)

    return apply_operation


def _define_reduction(build_operation: Callable[[Any, Any, Any], Any]) -> Any:
    """Define an intrinsic that reduces a vector to a scalar by repeatedly combining its halves."""

    @intrinsic
    def reduce_lanes(typing_context: Any, vector: Any) -> Any:
        def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            value = arguments[0]
            while (half := value.type.count // 2) >= 1:
                low, high = (_shuffle_lanes(builder, value, value, range(start, start + half)) for start in (0, half))
                value = build_operation(builder, low, high)
            return builder.extract_element(value, ir.IntType(32)(0))

        return vector.dtype(vector), generate_code

    return reduce_lanes


compute_minimum = _define_elementwise(_build_minimum)
reduce_min = _define_reduction(_build_minimum)
reduce_sum = _define_reduction(ir.IRBuilder.fadd)


def _overload_operator(python_operator: Any, instruction: str) -> None:
    """Implement a binary operator on vectors by an LLVM instruction that may be fused into a multiply-add."""
    apply = _define_elementwise(lambda builder, *operands: getattr(builder, instruction)(*operands, flags=["contract"]))

    @overload(python_operator)
    def get_implementation(left, right):  # type: ignore[no-untyped-def]  # numba requires the lambda's annotations
        if isinstance(left, VectorType) and left == right:
            return lambda left, right: apply(left, right)


for _operator_name, _instruction in {"add": "fadd", "sub": "fsub", "mul": "fmul", "truediv": "fdiv"}.items():
    _overload_operator(getattr(operator, _operator_name), _instruction)


@intrinsic
def compute_log(typing_context: Any, vector: Any) -> Any:
    """Return the natural logarithm of positive, normal float32 lanes, to float32 precision.

    LLVM's own logarithm is evaluated lane by lane. Here x = m × 2^e with m in [√½, √2), and log m = 2 atanh(s) with
    s = (m - 1) / (m + 1), for which five terms of the series suffice.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        floats, integers = arguments[0].type, ir.VectorType(ir.IntType(32), FLOAT32_LANES)
        bits, shift = builder.bitcast(arguments[0], integers), integers(_MANTISSA_BITS)
        exponent = builder.ashr(builder.sub(bits, integers(_SQRT_HALF_BITS)), shift)
        mantissa = builder.bitcast(builder.sub(bits, builder.shl(exponent, shift)), floats)
        s = builder.fdiv(builder.fsub(mantissa, floats(1.0)), builder.fadd(mantissa, floats(1.0)))
        series = floats(2 / 9)
        for power in (7, 5, 3, 1):
            series = builder.fadd(builder.fmul(series, builder.fmul(s, s)), floats(2 / power))
        exponent_term = builder.fmul(builder.sitofp(exponent, floats), floats(math.log(2)))
        return builder.fadd(exponent_term, builder.fmul(series, s))

    return vector(VectorType(types.float32)), generate_code


@intrinsic
def store_sums(typing_context: Any, array: Any, offset: Any, vectors: Any) -> Any:
    """Store the sums of a tuple of COLUMN_GROUP_SIZE float32 vectors, at a third of the cost of separate reductions."""

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        sums = cgutils.unpack_tuple(builder, arguments[2])
        while len(sums) > 1:
            sums = [builder.fadd(*_deinterleave_lanes(builder, *sums[i : i + 2])) for i in range(0, len(sums), 2)]
        totals = builder.fadd(*_deinterleave_lanes(builder, sums[0], sums[0]))
        pointer = _build_pointer(context, builder, array, arguments[0], arguments[1], COLUMN_GROUP_SIZE)
        builder.store(_shuffle_lanes(builder, totals, sums[0], range(COLUMN_GROUP_SIZE)), pointer, align=4)

    return types.none(array, types.intp, vectors), generate_code


@intrinsic
def transpose_rows(typing_context: Any, table: Any, row_offsets: Any, column: Any, out: Any, offset: Any) -> Any:
    """Gather COLUMN_GROUP_SIZE columns from FLOAT32_LANES rows of a flat float32 table, as one vector per column.

    That is, `out[offset + c * FLOAT32_LANES + lane] = table[row_offsets[lane] + column + c]`.
    """

    def generate_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        table_value, row_offsets_value, column_value, out_value, offset_value = arguments
        row_offset_data = context.make_array(row_offsets)(context, builder, row_offsets_value).data
        rows = []
        for lane in range(FLOAT32_LANES):
            start = builder.add(builder.load(builder.gep(row_offset_data, [column_value.type(lane)])), column_value)
            pointer = _build_pointer(context, builder, table, table_value, start, COLUMN_GROUP_SIZE)
            rows.append(builder.load(pointer, align=4))
        vectors = [_shuffle_lanes(builder, rows[i], rows[i + 1], range(FLOAT32_LANES)) for i in range(0, len(rows), 2)]
        for _ in range(3):  # each pass moves one bit of the column index from the lane index to the vector index
            pairs = [_deinterleave_lanes(builder, *vectors[i : i + 2]) for i in range(0, len(vectors), 2)]
            vectors = [even for even, _ in pairs] + [odd for _, odd in pairs]
        for index, vector in enumerate(vectors):
            start = builder.add(offset_value, offset_value.type(index * FLOAT32_LANES))
            builder.store(vector, _build_pointer(context, builder, out, out_value, start, FLOAT32_LANES), align=4)

    return types.none(table, types.intp[::1], types.intp, out, types.intp), generate_code


def round_up(size: int, multiple: int) -> int:
    """Return the smallest multiple of `multiple` that is at least `size`."""
    return -(-size // multiple) * multiple


def allocate_aligned(size: int, dtype: type) -> np.ndarray:
    """Return `size` zeros that start on a cache line, so that no vector spans two lines."""
    buffer: np.ndarray = np.zeros(size + FLOAT32_LANES, dtype)
    offset = -buffer.ctypes.data % _VECTOR_BYTES // buffer.itemsize
    return buffer[offset : offset + size]


def pad_rows(matrix: np.ndarray, row_length: int) -> np.ndarray:
    """Return `matrix` as a flat, aligned float32 array in which each row is zero-padded to `row_length`."""
    flat = allocate_aligned(len(matrix) * row_length, np.float32)
    flat.reshape(-1, row_length)[:, : matrix.shape[1]] = matrix
    return flat

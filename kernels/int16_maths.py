"""The two steps of kernels/int16.py that Numba cannot say: rounding a vector, and multiplying pairs of int16.

They are plain LLVM, in the pattern that becomes one instruction, VPDPWSSD, or else VPMADDWD and an addition.
"""

from typing import Any

from llvmlite import ir
from numba import types
from numba.core import cgutils

from slidewise.kernels.vector_maths import LANES
from slidewise.kernels.vectors import intrinsic

ROWS = 6
REGISTER_LANES = LANES // 2
REGISTERS = 4 if LANES == 32 else 2  # for one row's sums. All rows' take 24 of AVX-512's 32, or 12 of AVX2's 16
COLUMNS = REGISTERS * REGISTER_LANES

_ROUNDER = 1.5 * 2**23  # adding this leaves the nearest whole number in a float32's lowest bits
_INT16 = ir.IntType(16)
_INT32 = ir.IntType(32)
_SUMS = ir.VectorType(_INT32, REGISTER_LANES)
_PAIRS = ir.VectorType(_INT16, 2 * REGISTER_LANES)


def _pointer(context: Any, builder: ir.IRBuilder, array_type: Any, array: Any, at: Any, to: ir.Type) -> Any:
    """The address of an array's flat position `at`, as that of a `to`."""
    data = context.make_array(array_type)(context, builder, array).data
    return builder.bitcast(builder.gep(data, [at]), to.as_pointer())


@intrinsic
def store_rounded(typing: Any, array: Any, at: Any, values: Any) -> Any:
    """Round a vector of floats, and write it at flat position `at` of an int16 array. Nothing checks the bounds."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        floats = arguments[2]
        bits = builder.bitcast(builder.fadd(floats, floats.type([_ROUNDER] * LANES)), ir.VectorType(_INT32, LANES))
        place = _pointer(context, builder, array, arguments[0], arguments[1], _PAIRS)
        builder.store(builder.trunc(bits, _PAIRS), place, align=2)

    return types.void(array, types.intp, values), emit


def _pair_products(builder: ir.IRBuilder, left: Any, right: Any) -> Any:
    """left[0::2] * right[0::2] + left[1::2] * right[1::2], in int32."""
    wide = ir.VectorType(_INT32, 2 * REGISTER_LANES)
    products = builder.mul(builder.sext(left, wide), builder.sext(right, wide))
    halves = [builder.shuffle_vector(products, products, _SUMS(list(range(first, LANES, 2)))) for first in (0, 1)]
    return builder.add(*halves)


def _broadcast_pair(builder: ir.IRBuilder, pair: Any) -> Any:
    first_lane = builder.insert_element(_SUMS(None), pair, _INT32(0))
    return builder.bitcast(builder.shuffle_vector(first_lane, first_lane, _SUMS(None)), _PAIRS)


@intrinsic
def multiply_panel(typing: Any, left: Any, left_at: Any, right: Any, right_at: Any, pairs: Any, out: Any) -> Any:
    """(ROWS, 2 * pairs) int16, times a panel of (pairs, COLUMNS, 2) int16 -> `out`, (ROWS, COLUMNS) float32.

    The factors start at the flat positions `left_at` and `right_at`. The sums are made in int32, and must fit it.
    """

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> None:
        rows = _pointer(context, builder, left, arguments[0], arguments[1], _INT32)
        panel = _pointer(context, builder, right, arguments[2], arguments[3], _PAIRS)
        count = arguments[4]
        number = count.type
        sums = [cgutils.alloca_once_value(builder, _SUMS(None)) for _ in range(ROWS * REGISTERS)]

        with cgutils.for_range(builder, count) as loop:
            first = builder.gep(panel, [builder.mul(loop.index, number(REGISTERS))])
            weights = [builder.load(builder.gep(first, [number(at)]), align=2) for at in range(REGISTERS)]
            for row in range(ROWS):
                at = builder.add(builder.mul(count, number(row)), loop.index)
                pair = _broadcast_pair(builder, builder.load(builder.gep(rows, [at]), align=2))
                for total, weight in zip(sums[row * REGISTERS :], weights, strict=False):
                    builder.store(builder.add(builder.load(total), _pair_products(builder, pair, weight)), total)

        floats = ir.VectorType(ir.FloatType(), REGISTER_LANES)
        results = _pointer(context, builder, out, arguments[5], number(0), floats)
        for at, total in enumerate(sums):
            builder.store(builder.sitofp(builder.load(total), floats), builder.gep(results, [number(at)]), align=4)

    return types.void(left, types.intp, right, types.intp, types.intp, out), emit

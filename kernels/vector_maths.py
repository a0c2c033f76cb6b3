"""Arithmetic for Numba kernels on vectors that are two of the processor's registers wide.

Such a vector has `+`, `-`, `*` and `/` with another vector, and the functions below.
Numba's cache notices a change to a kernel's own file alone. After changing a function that kernels in other files
call, delete the `__pycache__` folder beside them.
"""

import math
import operator
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import config, float32, njit
from numba.core.codegen import get_host_cpu_features
from numba.extending import overload

from slidewise.kernels import vectors
from slidewise.kernels.vectors import intrinsic

# Numba caches a kernel for each set of these features, so a cached kernel always has the width that is chosen here.
_STATED_FEATURES = config.CPU_FEATURES  # type: ignore[attr-defined]
FEATURES = get_host_cpu_features() if _STATED_FEATURES is None else _STATED_FEATURES
LANES = 32 if "+avx512f" in FEATURES else 16
LOG2_E = float32(math.log2(math.e))
Vector = Any

_CACHE_LINE_BYTES = 64
_vector = vectors.Vector(LANES)
_FLOATS = _vector.llvm
_INTEGERS = ir.VectorType(ir.IntType(32), LANES)
_MANTISSA_BITS = 23
# Adding this rounds to a whole number, and leaves that number, with float32's exponent bias, in the lowest bits.
_ROUNDER = float32(1.5 * 2**_MANTISSA_BITS + 127)
_LARGEST_EXPONENT = float32(60)
_TAYLOR = tuple(np.array([math.log(2) ** power / math.factorial(power) for power in range(6, -1, -1)], np.float32))


@njit(forceinline=True)
def load(array: np.ndarray, at: int) -> Vector:
    """The vector at flat position `at` of a contiguous float32 array. Nothing checks that it lies inside."""
    return vectors.load(array, at * vectors.FLOAT_BYTES, LANES)


@njit(forceinline=True)
def store(array: np.ndarray, at: int, values: Vector) -> None:
    """Write `values` where `load` would read them."""
    vectors.store(array, at * vectors.FLOAT_BYTES, values)


@intrinsic
def broadcast(typing: Any, number: Any) -> Any:
    """`number` in every lane."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        one_lane = builder.insert_element(_FLOATS(None), arguments[0], ir.IntType(32)(0))
        return builder.shuffle_vector(one_lane, one_lane, _INTEGERS(None))

    return _vector(float32), emit


def _lane_by_lane(operation: Callable[..., Any]) -> Any:
    """A function of two vectors, from `operation(builder, left, right)`."""

    @intrinsic
    def apply(typing: Any, left: Any, right: Any) -> Any:
        return _vector(_vector, _vector), lambda context, builder, signature, arguments: operation(builder, *arguments)

    return apply


def _define_operator(python_operators: list[Callable], instruction: str) -> None:
    apply = _lane_by_lane(lambda builder, left, right: getattr(builder, instruction)(left, right, flags=["contract"]))

    def implementation(left: Any, right: Any) -> Any:
        return apply(left, right)

    def for_vectors(left: Any, right: Any) -> Any:
        return implementation if left == right == _vector else None

    for python_operator in python_operators:
        overload(python_operator)(for_vectors)


_define_operator([operator.add, operator.iadd], "fadd")
_define_operator([operator.sub], "fsub")
_define_operator([operator.mul], "fmul")
_define_operator([operator.truediv], "fdiv")


def _larger(builder: ir.IRBuilder, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered(">", right, left), right, left)


def _smaller(builder: ir.IRBuilder, left: Any, right: Any) -> Any:
    return builder.select(builder.fcmp_ordered("<", right, left), right, left)


def _across_lanes(operation: Callable[..., Any]) -> Any:
    """A function that combines all the lanes of a vector by `operation`, and gives the result in each."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        values = arguments[0]
        for bit in reversed(range(LANES.bit_length() - 1)):
            partners = _INTEGERS([lane ^ (1 << bit) for lane in range(LANES)])
            values = operation(builder, values, builder.shuffle_vector(values, values, partners))
        return values

    @intrinsic
    def apply(typing: Any, values: Any) -> Any:
        return _vector(_vector), emit

    return apply


maximum = _lane_by_lane(_larger)  # these two give their first argument if either is NaN
minimum = _lane_by_lane(_smaller)
highest = _across_lanes(_larger)
total = _across_lanes(ir.IRBuilder.fadd)


@intrinsic
def first_lane(typing: Any, values: Any) -> Any:
    """The first number of a vector."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        return builder.extract_element(arguments[0], ir.IntType(32)(0))

    return float32(_vector), emit


@intrinsic
def _lowest_bits_as_exponent(typing: Any, values: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, arguments: Any) -> Any:
        bits = builder.bitcast(arguments[0], _INTEGERS)
        return builder.bitcast(builder.shl(bits, _INTEGERS([_MANTISSA_BITS] * LANES)), _FLOATS)

    return _vector(_vector), emit


@njit
def zeros(rows: int, columns: int) -> np.ndarray:
    """A float32 matrix that starts on a cache line, so that loading a register need not read two."""
    memory = np.zeros(rows * columns + LANES, np.float32)
    start = -np.intp(memory.ctypes.data) % _CACHE_LINE_BYTES // memory.itemsize
    return memory[start : start + rows * columns].reshape(rows, columns)


@njit(forceinline=True)
def polynomial(coefficients: tuple, x: Vector) -> Vector:
    """The highest power's coefficient comes first."""
    result = broadcast(coefficients[0])
    for coefficient in coefficients[1:]:
        result = result * x + broadcast(coefficient)
    return result


@njit(forceinline=True)
def exp2(x: Vector) -> Vector:
    """2 ** x, to three parts in ten million. `x` is held within ±60, since denormal numbers are slow. NaN stays."""
    x = minimum(maximum(x, broadcast(-_LARGEST_EXPONENT)), broadcast(_LARGEST_EXPONENT))
    rounded = x + broadcast(_ROUNDER)
    fraction = x - (rounded - broadcast(_ROUNDER))
    return polynomial(_TAYLOR, fraction) * _lowest_bits_as_exponent(rounded)

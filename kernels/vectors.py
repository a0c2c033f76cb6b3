"""Vectors of float32 for Numba's kernels, which stay in the processor's registers from one turn of a loop to the next.

Numba's own vectoriser cannot do that for a block of sums. LLVM splits a vector into the registers that the processor
has, so these work on any. Offsets are in bytes, like an array's strides, and nothing checks them.
"""

from typing import Any

from llvmlite import ir
from numba import extending, types
from numba.core import cgutils
from numba.extending import models, register_model

FLOAT_BYTES = 4
intrinsic: Any = extending.intrinsic  # its annotations count the first argument, which callers do not pass


class Vector(types.Type):
    """Numba's type for so many float32 values."""

    def __init__(self, lanes: int) -> None:
        super().__init__(f"Vector({lanes})")
        self.llvm = ir.VectorType(ir.FloatType(), lanes)


@register_model(Vector)
class VectorModel(models.PrimitiveModel):
    """Tells Numba that a `Vector` is LLVM's vector."""

    def __init__(self, manager: Any, vector: Vector) -> None:
        super().__init__(manager, vector, vector.llvm)


def _pointer(context: Any, builder: Any, signature: Any, arguments: Any, pointee: Any) -> Any:
    """Into the array that is the first argument, at the offset that is the second."""
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    start = builder.bitcast(array.data, cgutils.voidptr_t)
    return builder.bitcast(builder.gep(start, [arguments[1]]), pointee.as_pointer())


@intrinsic(prefer_literal=True)
def zeros(_: Any, lanes: Any) -> Any:
    """A vector of zeros. `lanes` must be a constant."""
    vector = Vector(lanes.literal_value)
    return vector(lanes), lambda *_: ir.Constant(vector.llvm, None)


@intrinsic(prefer_literal=True)
def load(_: Any, array: Any, offset: Any, lanes: Any) -> Any:
    """The vector at `offset` in `array`. `lanes` must be a constant."""
    vector = Vector(lanes.literal_value)

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_pointer(context, builder, signature, arguments, vector.llvm), align=FLOAT_BYTES)

    return vector(array, types.intp, lanes), generate


@intrinsic
def store(_: Any, array: Any, offset: Any, vector: Any) -> Any:
    """Write `vector` at `offset` in `array`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _pointer(context, builder, signature, arguments, vector.llvm), align=FLOAT_BYTES)

    return types.void(array, types.intp, vector), generate


@intrinsic
def multiply_add(_: Any, factor: Any, vector: Any, total: Any) -> Any:
    """factor * vector + total, for a single number `factor`."""

    def generate(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        lanes = ir.Constant(ir.VectorType(ir.IntType(32), vector.llvm.count), None)
        first = builder.insert_element(ir.Constant(vector.llvm, None), arguments[0], ir.IntType(32)(0))
        product = builder.fmul(builder.shuffle_vector(first, first, lanes), arguments[1], flags=["contract"])
        return builder.fadd(product, arguments[2], flags=["contract"])

    return vector(types.float32, vector, total), generate

"""Softmax or log-softmax of each row of a matrix. CUDA equivalent: `kernels/softmax.cu`."""

from collections.abc import Callable

from ....jit.simd import (
    FloatAccessor,
    Vector,
    emit_loop,
    emit_vector_loop,
    load_struct,
    simd_function,
)
from ....plan.opcodes import Op
from ....plan.structs import SOFTMAX
from ....plan.views import Storage
from .functions import exp
from .reduction import emit_row_reduction


def _emit_softmax(x: Vector, y: Vector, length: Vector, lanes: int, is_logarithmic: bool) -> None:
    maximum = emit_row_reduction(
        Op.MAXIMUM, length, lanes, lambda offset, accessor: accessor.load(x + offset)
    )

    def exponentiate(offset: Vector, accessor: FloatAccessor) -> Vector:
        shifted = accessor.load(x + offset) - maximum
        exponential = exp(shifted)
        accessor.store(y + offset, shifted if is_logarithmic else exponential)
        return exponential

    total = emit_row_reduction(Op.ADD, length, lanes, exponentiate)
    normalizer = total.call_intrinsic("log") if is_logarithmic else total.coerce(1) / total
    for offset, accessor in emit_vector_loop(length, lanes):
        values = accessor.load(y + offset)
        accessor.store(y + offset, values - normalizer if is_logarithmic else values * normalizer)


def compute_softmax(lanes: int, is_logarithmic: bool) -> Callable[..., int]:
    """A task is one row."""

    @simd_function
    def compute_rows(arguments: Vector, start: Vector, stop: Vector) -> None:
        p = load_struct(arguments, SOFTMAX)
        with emit_loop(start, stop) as row:
            offset = row * p.length * Storage.FLOAT32.itemsize
            _emit_softmax(p.x + offset, p.y + offset, p.length, lanes, is_logarithmic)

    def kernel(arguments: int, start: int, stop: int, unused: int) -> int:
        return int(compute_rows(arguments, start, stop))

    return kernel

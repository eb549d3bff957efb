"""Layer or RMS normalization of each row. CUDA equivalent: `kernels/normalization.cu`."""

from collections.abc import Callable
from typing import Any

from ....jit.simd import (
    F32,
    FloatAccessor,
    Vector,
    emit_loop,
    emit_vector_loop,
    load_struct,
    simd_function,
)
from ....plan.opcodes import Op
from ....plan.structs import NORMALIZATION
from ....plan.views import Storage
from .reduction import emit_row_reduction


def _emit_normalization(p: Any, x: Vector, y: Vector, lanes: int) -> None:
    count = p.length.to_float(F32).broadcast(lanes)
    summed_length = p.length * p.subtracts_mean  # For RMS normalization, the mean is 0.
    total = emit_row_reduction(
        Op.ADD, summed_length, lanes, lambda offset, accessor: accessor.load(x + offset)
    )
    mean = total / count

    def get_squared_deviations(offset: Vector, accessor: FloatAccessor) -> Vector:
        centered: Vector = accessor.load(x + offset) - mean
        return centered.fma(centered, 0)

    variance = emit_row_reduction(Op.ADD, p.length, lanes, get_squared_deviations) / count
    factor = mean.coerce(1) / (variance + p.epsilon.broadcast(lanes)).call_intrinsic("sqrt")
    for offset, accessor in emit_vector_loop(p.length, lanes):
        normalized = (accessor.load(x + offset) - mean) * factor
        scale, bias = accessor.load(p.scale + offset), accessor.load(p.bias + offset)
        accessor.store(y + offset, normalized.fma(scale, bias))


def normalize_rows(lanes: int) -> Callable[..., int]:
    """A task is one row."""

    @simd_function
    def normalize(arguments: Vector, start: Vector, stop: Vector) -> None:
        p = load_struct(arguments, NORMALIZATION)
        with emit_loop(start, stop) as row:
            offset = row * p.length * Storage.FLOAT32.itemsize
            _emit_normalization(p, p.x + offset, p.y + offset, lanes)

    def kernel(arguments: int, start: int, stop: int, unused: int) -> int:
        return int(normalize(arguments, start, stop))

    return kernel

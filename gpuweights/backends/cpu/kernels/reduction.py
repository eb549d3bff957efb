"""Reduces the middle axis of a contiguous tensor. CUDA equivalent: `kernels/reduction.cu`."""

import math
from collections.abc import Callable

from ....jit.intrinsics import make_struct_cast
from ....jit.simd import (
    F32,
    F64,
    U64,
    FloatAccessor,
    Variable,
    Vector,
    emit_if,
    emit_loop,
    emit_vector_loop,
    load,
    load_struct,
    simd_function,
    splat,
    store,
)
from ....plan.opcodes import Op
from ....plan.structs import REDUCTION
from ....plan.views import Storage
from .functions import BINARY_FUNCTIONS
from .integers import INTEGER_FUNCTIONS

_as_reduction = make_struct_cast(REDUCTION)
_IDENTITY_ELEMENTS = {Op.ADD: 0, Op.MUL: 1, Op.MAXIMUM: -math.inf, Op.MINIMUM: math.inf}
_FLOAT_BYTES, _INTEGER_BYTES = Storage.FLOAT32.itemsize, Storage.INT64.itemsize


class _Accumulator:
    """Sums are accumulated as float64, since a long one would otherwise lose its later terms."""

    def __init__(self, opcode: Op, reference: Vector, lanes: int) -> None:
        self._combine = BINARY_FUNCTIONS[opcode]
        self._type = F64 if opcode == Op.ADD else F32
        identity = splat(reference, _IDENTITY_ELEMENTS[opcode], lanes)
        self._total = Variable(identity.to_float(self._type))

    def add_terms(self, values: Vector) -> None:
        self._total.value = self._combine(self._total.value, values.to_float(self._type))

    def get_result(self, *, reduces_lanes: bool) -> Vector:
        total = self._total.value
        return (total.reduce_lanes(self._combine) if reduces_lanes else total).to_float(F32)


def emit_row_reduction(
    opcode: Op, length: Vector, lanes: int, get_terms: Callable[[Vector, FloatAccessor], Vector]
) -> Vector:
    """Return, in every lane, the reduction of `get_terms(byte offset, accessor)` over a row."""
    accumulator = _Accumulator(opcode, length, lanes)
    for offset, accessor in emit_vector_loop(length, lanes):
        terms = get_terms(offset, accessor)
        accumulator.add_terms(accessor.fill_inactive_lanes(terms, _IDENTITY_ELEMENTS[opcode]))
    return accumulator.get_result(reduces_lanes=True)


def _create_kernel(lanes: int, itemsize: int, reduce: Callable[..., int]) -> Callable[..., int]:
    """Return a kernel that calls `reduce(arguments, x, y, result_count)` for each task."""

    def kernel(arguments: int, start: int, stop: int, unused: int) -> int:
        p = _as_reduction(arguments)
        vector_count = (p.inner + lanes - 1) // lanes
        for task in range(start, stop):
            outer, column = task // vector_count, task % vector_count * lanes
            x = p.x + itemsize * (outer * p.length * p.inner + column)
            y = p.y + itemsize * (outer * p.inner + column)
            reduce(arguments, x, y, min(lanes, p.inner - column))
        return 0

    return kernel


def reduce_floats(lanes: int, opcode: int) -> Callable[..., int]:
    """A task is up to one vector of results along `inner`."""
    op = Op(opcode)

    @simd_function
    def reduce(arguments: Vector, x: Vector, y: Vector, count: Vector) -> None:
        p = load_struct(arguments, REDUCTION)
        scale = p.scale.broadcast(lanes)
        with emit_if(p.inner.equals(1)):
            total = emit_row_reduction(
                op, p.length, lanes, lambda offset, accessor: accessor.load(x + offset)
            )
            FloatAccessor(lanes, p.inner).store(y, total * scale)
        with emit_if(p.inner > 1):
            for offset, accessor in emit_vector_loop(count, lanes):
                accumulator = _Accumulator(op, x, lanes)
                with emit_loop(p.length) as row:
                    accumulator.add_terms(accessor.load(x + row * p.inner * _FLOAT_BYTES + offset))
                accessor.store(y + offset, accumulator.get_result(reduces_lanes=False) * scale)

    return _create_kernel(lanes, _FLOAT_BYTES, reduce)


def reduce_integers(lanes: int, opcode: int) -> Callable[..., int]:
    """The same for int64 and uint64. `length` must not be 0."""
    combine = INTEGER_FUNCTIONS[Op(opcode)]

    @simd_function
    def reduce(arguments: Vector, x: Vector, y: Vector, count: Vector) -> None:
        p = load_struct(arguments, REDUCTION)
        sign_bit = (p.is_unsigned ^ 1) << (U64.width - 1)

        def reduce_columns(offset: Vector, width: int) -> None:
            signs = sign_bit.broadcast(width) if width else sign_bit
            total = Variable(load(x + offset, U64, width))
            with emit_loop(count.coerce(1), p.length) as row:
                terms = load(x + row * p.inner * _INTEGER_BYTES + offset, U64, width)
                total.value = combine(total.value, terms, signs)
            store(y + offset, total.value)

        with emit_if(count.equals(lanes)):
            reduce_columns(count.coerce(0), lanes)
        with emit_if(count < lanes), emit_loop(count) as column:
            reduce_columns(column * _INTEGER_BYTES, 0)

    return _create_kernel(lanes, _INTEGER_BYTES, reduce)

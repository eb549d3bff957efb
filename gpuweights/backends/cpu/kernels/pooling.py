"""Pooling and depthwise convolution. The CUDA equivalent is `kernels/pooling.cu`."""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any

from ....jit.intrinsics import jit_function, make_struct_cast
from ....jit.simd import (
    F32,
    Variable,
    Vector,
    emit_loop,
    emit_vector_loop,
    load_struct,
    simd_function,
    splat,
)
from ....plan.opcodes import Op, PoolingMode
from ....plan.structs import POOLING
from .functions import BINARY_FUNCTIONS

_as_pooling = make_struct_cast(POOLING)
# A segment's pixels are read once per vector of channels, so they must stay in the L1 cache.
_SEGMENT_ELEMENTS = 1024
_MIN_SEGMENT_PIXELS = 4


@jit_function
def _get_valid_taps(origin: int, tap_count: int, dilation: int, size: int) -> tuple[int, int]:
    """Return the range of taps that are inside the image, for a window that starts at `origin`."""
    if dilation == 1:
        start, stop = -origin, size - origin
    else:
        start, stop = -(origin // dilation), -((origin - size) // dilation)
    start = min(max(start, 0), tap_count)
    return start, max(min(stop, tap_count), start)


def _make_segment_function(lanes: int, mode: int, window_size: int) -> Any:
    """Return a function that pools adjacent pixels whose windows have the same valid taps.

    Unless `window_size` is 0, all taps of a square window are valid, and their loops are unrolled.
    """

    @simd_function
    def pool_segment(
        arguments: Vector, x: Vector, y: Vector, pixel_count: Vector, *valid_taps: Vector
    ) -> None:
        pool = load_struct(arguments, POOLING)
        top, bottom, left, right = valid_taps
        low, high = pool.low.broadcast(lanes), pool.high.broadcast(lanes)
        tap_count = ((bottom - top) * (right - left)).to_float(F32).broadcast(lanes)

        def iter_taps() -> Iterator[Any]:
            if window_size:
                yield from itertools.product(range(window_size), repeat=2)
            else:
                with emit_loop(top, bottom) as i, emit_loop(left, right) as j:
                    yield i, j

        for offset, accessor in emit_vector_loop(pool.channels, lanes):
            initial = splat(x, -math.inf if mode == PoolingMode.MAX_POOL else 0, lanes)
            if mode == PoolingMode.DEPTHWISE:
                initial = accessor.load(pool.bias + offset)
            with emit_loop(pixel_count) as pixel:
                origin = x + pixel * pool.stride_w * pool.x_column * 4 + offset
                accumulator = Variable(initial)
                for i, j in iter_taps():
                    x_offset = (
                        pool.dilation_h * pool.x_row * i + pool.dilation_w * pool.x_column * j
                    )
                    value = accessor.load(origin + x_offset * 4)
                    if mode == PoolingMode.DEPTHWISE:
                        tap_address = pool.filters + (pool.kernel_w * i + j) * pool.channels * 4
                        weights = accessor.load(tap_address + offset)
                        accumulator.value = value.fma(weights, accumulator.value)
                    else:
                        opcode = Op.MAXIMUM if mode == PoolingMode.MAX_POOL else Op.ADD
                        accumulator.value = BINARY_FUNCTIONS[opcode](accumulator.value, value)
                result = accumulator.value
                if mode == PoolingMode.AVERAGE_POOL:
                    result /= tap_count
                y_offset = pixel * pool.channels * 4 + offset
                accessor.store(y + y_offset, result.maximum(low).minimum(high))

    return pool_segment


def pool_rows(lanes: int, mode: int, window_size: int) -> Callable[..., int]:
    """Return the kernel for a POOLING. A task is one output row.

    `window_size` is the height and width of a square window to unroll, or 0 for any window.
    """
    pool_interior = _make_segment_function(lanes, mode, window_size)
    pool_general = _make_segment_function(lanes, mode, 0)

    def kernel(arguments: int, start: int, stop: int, unused: int) -> int:
        pool = _as_pooling(arguments)
        # The windows of the output columns before `interior_stop` end inside the image.
        window_width = (pool.kernel_w - 1) * pool.dilation_w + 1
        interior_stop = (pool.in_w + pool.pad_left - window_width) // pool.stride_w + 1
        interior_stop = min(interior_stop, pool.out_w)
        max_pixel_count = max(_MIN_SEGMENT_PIXELS, _SEGMENT_ELEMENTS // pool.channels)
        for task in range(start, stop):
            image, row = divmod(task, pool.out_h)
            input_row = row * pool.stride_h - pool.pad_top
            top, bottom = _get_valid_taps(input_row, pool.kernel_h, pool.dilation_h, pool.in_h)
            x_row = pool.x + 4 * (image * pool.x_image + input_row * pool.x_row)
            column = 0
            while column < pool.out_w:
                input_column = column * pool.stride_w - pool.pad_left
                left, right = _get_valid_taps(
                    input_column, pool.kernel_w, pool.dilation_w, pool.in_w
                )
                is_interior = right - left == pool.kernel_w
                pixel_count = min(max_pixel_count, interior_stop - column) if is_interior else 1
                x = x_row + 4 * input_column * pool.x_column
                y = pool.y + 4 * (task * pool.out_w + column) * pool.channels
                if window_size and is_interior and bottom - top == window_size:
                    pool_interior(arguments, x, y, pixel_count, top, bottom, left, right)
                else:
                    pool_general(arguments, x, y, pixel_count, top, bottom, left, right)
                column += pixel_count
        return 0

    return kernel

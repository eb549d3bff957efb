"""Undilated 3x3 depthwise convolution. `pooling` has the general case."""

from collections.abc import Callable

from ....jit.intrinsics import make_stack_allocator
from ....jit.simd import (
    Variable,
    Vector,
    emit_loop,
    emit_vector_loop,
    load_struct,
    prefetch,
    simd_function,
    splat,
    store,
)
from ....plan.structs import POOLING

_allocate_zero_vector = make_stack_allocator(64)


def convolve_3x3(lanes: int, stride: int) -> Callable[..., int]:
    """Return the kernel for a POOLING whose `stride_w` is 1 or 2. A task is one output row.

    A vector of channels moves along the row with its filters in registers. Each input is loaded
    once, and is added to every window that contains it.
    """

    @simd_function
    def convolve_row(arguments: Vector, task: Vector, zeros: Vector) -> None:
        conv = load_struct(arguments, POOLING)
        store(zeros, splat(task, 0, lanes))
        image = task / conv.out_h
        top = (task - image * conv.out_h) * conv.stride_h - conv.pad_top
        rows = [conv.x + (image * conv.x_image + (top + i) * conv.x_row) * 4 for i in range(3)]
        # A padding row has a width of 0. The comparisons are unsigned, so they reject negatives.
        widths = [(top + i < conv.in_h).select(conv.in_w, 0) for i in range(3)]
        row_bytes = conv.out_w * conv.channels * 4
        y = conv.y + task * row_bytes
        low, high = conv.low.broadcast(lanes), conv.high.broadcast(lanes)
        # The hardware prefetcher does not follow these strides, so the next rows are prefetched.
        next_x, next_y = Variable(rows[2] + conv.x_row * 4), Variable(y + row_bytes)
        for offset, accessor in emit_vector_loop(conv.channels, lanes):
            bias = accessor.load(conv.bias + offset)
            weights = [
                accessor.load(conv.filters + conv.channels * (4 * tap) + offset) for tap in range(9)
            ]

            def accumulate_column(column: Vector, *windows: tuple[Vector, int]) -> list[Vector]:
                """Add an input column to each `(partial sum, filter column)` of `windows`."""
                x_offset = column * conv.x_column * 4 + offset
                totals = [total for total, _ in windows]
                for i, (row, width) in enumerate(zip(rows, widths, strict=True)):
                    value = accessor.load((column < width).select(row + x_offset, zeros))
                    totals = [
                        value.fma(weights[3 * i + j], total)
                        for total, (_, j) in zip(totals, windows, strict=True)
                    ]
                return totals

            left = task.coerce(0) - conv.pad_left
            partial_sums = accumulate_column(left, (bias, 0))
            if stride == 1:
                partial_sums = accumulate_column(left + 1, (partial_sums[0], 1), (bias, 0))
            accumulators = [Variable(total) for total in partial_sums]
            with emit_loop(conv.out_w) as pixel:
                column = left + pixel * stride
                if stride == 1:
                    windows = [(accumulators[0].value, 2), (accumulators[1].value, 1)]
                else:
                    windows = [(accumulate_column(column + 1, (accumulators[0].value, 1))[0], 2)]
                result, *partial_sums = accumulate_column(column + 2, *windows, (bias, 0))
                for accumulator, total in zip(accumulators, partial_sums, strict=True):
                    accumulator.value = total
                y_offset = pixel * conv.channels * 4 + offset
                accessor.store(y + y_offset, result.maximum(low).minimum(high))
                for address in [next_y, *[next_x] * stride**2]:
                    prefetch(address.value)
                    address.value += 4 * lanes

    def kernel(arguments: int, start: int, stop: int, unused: int) -> int:
        zeros = _allocate_zero_vector()
        for task in range(start, stop):
            convolve_row(arguments, task, zeros)
        return 0

    return kernel

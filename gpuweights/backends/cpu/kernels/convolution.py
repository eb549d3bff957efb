"""Direct convolution, as an implicit GEMM. The CUDA equivalent is `kernels/gemm/simt.cu`."""

import math
from collections.abc import Callable
from typing import Any

from ....jit.intrinsics import (
    as_int64_pointer,
    call_kernel,
    jit_function,
    make_stack_allocator,
    make_struct_cast,
)
from ....jit.simd import Vector, emit_loop, make_lane_indices, simd_function, store
from ....plan.structs import CONVOLUTION
from ..structs import DIRECT_CONVOLUTION, GEMM, GEMM_TILE_ROWS, ROW_TABLE_OVERRUN

_as_tasks = make_struct_cast(DIRECT_CONVOLUTION)
as_convolution = make_struct_cast(CONVOLUTION)
as_gemm = make_struct_cast(GEMM)
allocate_gemm = make_stack_allocator(GEMM.itemsize)
_CACHE_LINE_BYTES = 64


@jit_function
def compute_prefetch_stride(panel_width: int, row_count: int) -> int:
    """Return the stride at which prefetching the next filters ends with the GEMM's last tile."""
    tile_count = (row_count + GEMM_TILE_ROWS - 1) // GEMM_TILE_ROWS
    return min((4 * panel_width + tile_count - 1) // tile_count, _CACHE_LINE_BYTES)


@simd_function
def _store_address_range(table: Vector, count: Vector, start: Vector, stride: Vector) -> None:
    """Store `start + index * stride` for `count` indices, and up to `ROW_TABLE_OVERRUN` more."""
    offsets = make_lane_indices(stride, ROW_TABLE_OVERRUN) * stride.broadcast(ROW_TABLE_OVERRUN)
    with emit_loop(count.coerce(0), count, ROW_TABLE_OVERRUN) as index:
        store(table + index * 8, offsets + (start + index * stride).broadcast(ROW_TABLE_OVERRUN))


@jit_function
def fill_row_table(
    conv: Any, x: int, zeros: int, first_pixel: int, pixel_count: int, table: int
) -> None:
    """Write the input address of each tap of `pixel_count` output pixels, as [tap][pixel]."""
    row_index, first_column = divmod(first_pixel, conv.out_w)
    first_image, first_row = divmod(row_index, conv.out_h)
    stride = 4 * conv.stride_w * conv.x_column
    for tap_row in range(conv.kernel_h):
        for tap_column in range(conv.kernel_w):
            column_offset = tap_column * conv.dilation_w - conv.pad_left
            # The output columns for which this tap is inside the image.
            valid_start = -(column_offset // conv.stride_w)
            valid_stop = -((column_offset - conv.in_w) // conv.stride_w)
            image, row, column = first_image, first_row, first_column
            remaining = pixel_count
            while remaining:
                count = min(remaining, conv.out_w - column)
                input_row = row * conv.stride_h + tap_row * conv.dilation_h - conv.pad_top
                offset = image * conv.x_image + input_row * conv.x_row
                offset += column_offset * conv.x_column
                _store_address_range(table, count, x + 4 * offset + column * stride, stride)
                is_row_valid = 0 <= input_row < conv.in_h
                for index in range(min(valid_start - column, count) if is_row_valid else count):
                    as_int64_pointer(table)[index] = zeros
                for index in range(max(valid_stop - column, 0), count):
                    as_int64_pointer(table)[index] = zeros
                table += 8 * count
                remaining -= count
                row, column = row + 1, 0
                if row == conv.out_h:
                    image, row = image + 1, 0


def convolve_direct() -> Callable[..., int]:
    """Return the kernel for a DIRECT_CONVOLUTION. A task is one block of pixels by one panel.

    The reduction is divided into passes whose filters fit in the cache.
    """

    def kernel(arguments: int, start: int, stop: int, row_table: int) -> int:
        tasks = _as_tasks(arguments)
        conv = as_convolution(tasks.convolution)
        gemm_address = allocate_gemm()
        gemm = as_gemm(gemm_address)
        panel_width, block_size = tasks.panel_width, tasks.block_size
        block_count = (conv.pixels + block_size - 1) // block_size
        tap_count = conv.kernel_h * conv.kernel_w
        panel_bytes = 4 * tap_count * conv.channels * panel_width
        gemm.y_pixel = conv.y_pixel
        for task in range(start, stop):
            block_index, panel = divmod(task, conv.panels)
            group, pixel = block_index // block_count, block_index % block_count * block_size
            gemm.row_count = min(block_size, conv.pixels - pixel)
            if task == start or panel == 0:
                x = conv.x + 4 * group * conv.x_group
                fill_row_table(conv, x, tasks.zeros, pixel, gemm.row_count, row_table)
            y_offset = 4 * (group * conv.y_group + pixel * conv.y_pixel + panel * panel_width)
            panel_index = group * conv.panels + panel
            gemm.y = conv.y + y_offset
            gemm.output_count = conv.out_channels - panel * panel_width
            gemm.addend = conv.residual + y_offset if conv.residual else 0
            gemm.bias = conv.bias + 4 * panel_index * panel_width if conv.bias else tasks.zeros
            gemm.filters = conv.filters + panel_index * panel_bytes
            gemm.prefetch_stride = compute_prefetch_stride(panel_width, gemm.row_count)
            panel_end = gemm.filters + panel_bytes
            tap = channel = 0
            while gemm.filters < panel_end:
                gemm.row_table = row_table + 8 * tap * gemm.row_count
                gemm.row_offset = 4 * channel
                gemm.tap_count = min(tasks.taps_per_pass, tap_count - tap)
                gemm.channel_count = min(tasks.channels_per_pass, conv.channels - channel)
                next_filters = gemm.filters + 4 * gemm.tap_count * gemm.channel_count * panel_width
                gemm.prefetch_address = next_filters
                gemm.low = conv.low if next_filters == panel_end else -math.inf
                gemm.high = conv.high if next_filters == panel_end else math.inf
                call_kernel(tasks.gemm_kernel, gemm_address, 0, 0, 0)
                # Later passes add to the partial sums in `y`.
                gemm.filters = next_filters
                gemm.bias = tasks.zeros
                gemm.addend = gemm.y
                channel += gemm.channel_count
                if channel == conv.channels:
                    tap, channel = tap + gemm.tap_count, 0
        return 0

    return kernel

"""Winograd's 3x3 convolution: a tile of 4x4 outputs takes 36 products per channel instead of 144.

Inputs and filters are evaluated at a few points, multiplied there by one GEMM per point, and
interpolated. `winograd_transforms` has the transforms, and explains the accuracy checks.
"""

import math
from collections.abc import Callable
from typing import Any, cast

from ....jit.intrinsics import (
    as_float32_pointer,
    as_int64_pointer,
    call_kernel,
    jit_function,
    make_stack_allocator,
    make_struct_cast,
)
from ..structs import (
    ROW_TABLE_OVERRUN,
    WINOGRAD,
    WINOGRAD_INPUT_TRANSFORM,
    WINOGRAD_MATRIX_PADDING,
    WINOGRAD_OUTPUT_TRANSFORM,
    WINOGRAD_REFERENCE_COUNT,
    WINOGRAD_TILE_STATUS,
)
from .convolution import (
    allocate_gemm,
    as_convolution,
    as_gemm,
    compute_prefetch_stride,
    fill_row_table,
)

_MAX_TILE_SIZE = 4
_TAP_COUNT = 9
_STATUS_BYTES = WINOGRAD_TILE_STATUS.itemsize
_PATCH_NORM_OFFSET = cast("Any", WINOGRAD_TILE_STATUS.fields)["patch_norm"][1]

_as_tasks = make_struct_cast(WINOGRAD)
_as_status = make_struct_cast(WINOGRAD_TILE_STATUS)
_as_input_transform = make_struct_cast(WINOGRAD_INPUT_TRANSFORM)
_as_output_transform = make_struct_cast(WINOGRAD_OUTPUT_TRANSFORM)
_allocate_input_transform = make_stack_allocator(WINOGRAD_INPUT_TRANSFORM.itemsize)
_allocate_output_transform = make_stack_allocator(WINOGRAD_OUTPUT_TRANSFORM.itemsize)
_allocate_pixel_table = make_stack_allocator(8 * (_MAX_TILE_SIZE + 2) ** 2)
_allocate_reference_table = make_stack_allocator(8 * WINOGRAD_REFERENCE_COUNT)
_allocate_row_table = make_stack_allocator(8 * (_TAP_COUNT * _MAX_TILE_SIZE + ROW_TABLE_OVERRUN))


@jit_function
def _get_tile_origin(tasks: Any, tile: int) -> tuple[int, int, int]:
    """Return the image, row and column of the first output of `tile`."""
    row_index, tile_column = divmod(tile, tasks.tiles_w)
    image, tile_row = divmod(row_index, tasks.tiles_h)
    return image, tile_row * tasks.tile_size, tile_column * tasks.tile_size


@jit_function
def _get_point_stride(tasks: Any, column_count: int) -> int:
    """Return the bytes from one point's matrix to the next."""
    return int(4 * tasks.block_size * column_count + WINOGRAD_MATRIX_PADDING)


@jit_function
def _get_status_address(tasks: Any, conv: Any, block: int, row: int) -> int:
    matrices_bytes = tasks.point_count * _get_point_stride(tasks, conv.channels)
    return int(block + matrices_bytes + row * _STATUS_BYTES)


@jit_function
def _is_zero_patch(pixels: int, pixel_count: int, channel_count: int) -> bool:
    for index in range(pixel_count):
        pixel = as_float32_pointer(as_int64_pointer(pixels)[index])
        nonzero_count = 0
        for channel in range(channel_count):  # Counting, unlike an early exit, vectorizes.
            nonzero_count += 1 if pixel[channel] != 0 else 0
        if nonzero_count:
            return False
    return True


@jit_function
def _transform_input_tile(tasks: Any, conv: Any, tile: int, block: int, row: int) -> None:
    """Transform the patch of `tile` into `row` of the block at address `block`, with its status."""
    pixels, reference_pixels = _allocate_pixel_table(), _allocate_reference_table()
    patch_size = tasks.tile_size + 2
    image, top, left = _get_tile_origin(tasks, tile)
    top, left = top - conv.pad_top, left - conv.pad_left
    x = conv.x + 4 * image * conv.x_image
    for i in range(patch_size):
        for j in range(patch_size):
            input_row, input_column = top + i, left + j
            address = x + 4 * (input_row * conv.x_row + input_column * conv.x_column)
            is_inside = 0 <= input_row < conv.in_h and 0 <= input_column < conv.in_w
            as_int64_pointer(pixels)[i * patch_size + j] = address if is_inside else tasks.zeros
    # The reference pixels are 3 apart. One in the padding moves to the nearest pixel of the image,
    # which is in the same receptive fields.
    for i in range(2):
        input_row = min(max(top + tasks.tile_size // 2 - 1 + 3 * i, 0), conv.in_h - 1)
        for j in range(2):
            input_column = min(max(left + tasks.tile_size // 2 - 1 + 3 * j, 0), conv.in_w - 1)
            address = x + 4 * (input_row * conv.x_row + input_column * conv.x_column)
            as_int64_pointer(reference_pixels)[2 * i + j] = address

    status_address = _get_status_address(tasks, conv, block, row)
    transform_address = _allocate_input_transform()
    transform = _as_input_transform(transform_address)
    transform.pixels = pixels
    transform.reference_pixels = reference_pixels
    transform.channel_weights = tasks.channel_weights
    transform.channel_count = conv.channels
    transform.destination = block + 4 * row * conv.channels
    transform.point_stride = _get_point_stride(tasks, conv.channels)
    transform.patch_norm = status_address + _PATCH_NORM_OFFSET
    status = _as_status(status_address)
    status.has_outlier = call_kernel(tasks.input_kernel, transform_address, 0, 0, 0)
    if status.has_outlier and _is_zero_patch(pixels, tasks.point_count, conv.channels):
        status.has_outlier = 0
        status.patch_norm = 0


@jit_function
def _multiply_block(
    tasks: Any, conv: Any, block: int, row_table: int, row_count: int, panel: int, products: int
) -> None:
    """Multiply each point's matrix in `block` by its transformed filters of `panel`."""
    gemm_address = allocate_gemm()
    gemm = as_gemm(gemm_address)
    gemm.row_table = row_table
    gemm.tap_count = 1
    gemm.channel_count = conv.channels
    gemm.row_count = row_count
    gemm.bias = tasks.zeros
    gemm.addend = 0
    gemm.y_pixel = gemm.output_count = tasks.panel_width
    gemm.low, gemm.high = -math.inf, math.inf
    gemm.prefetch_stride = compute_prefetch_stride(tasks.panel_width, row_count)
    filter_stride = 4 * conv.channels * tasks.panel_width
    for point in range(tasks.point_count):
        gemm.row_offset = block + point * _get_point_stride(tasks, conv.channels)
        gemm.y = products + point * _get_point_stride(tasks, tasks.panel_width)
        gemm.filters = tasks.filters + (panel * tasks.point_count + point) * filter_stride
        gemm.prefetch_address = gemm.filters + filter_stride
        call_kernel(tasks.gemm_kernel, gemm_address, 0, 0, 0)


@jit_function
def _convolve_tile_directly(tasks: Any, conv: Any, tile: Any) -> None:
    """Compute the WINOGRAD_OUTPUT_TRANSFORM `tile` from the untransformed inputs and filters."""
    gemm_address = allocate_gemm()
    gemm = as_gemm(gemm_address)
    gemm.row_table = _allocate_row_table()
    gemm.row_offset = 0
    gemm.tap_count = _TAP_COUNT
    gemm.channel_count = conv.channels
    gemm.row_count = min(tasks.tile_size, conv.out_w - tile.left)
    gemm.filters = gemm.prefetch_address = tile.filters
    gemm.prefetch_stride = 0
    gemm.bias = tile.bias
    gemm.y_pixel = conv.y_pixel
    gemm.output_count = tile.output_count
    gemm.low, gemm.high = conv.low, conv.high
    for row in range(min(tasks.tile_size, conv.out_h - tile.top)):
        pixel = (tile.image * conv.out_h + tile.top + row) * conv.out_w + tile.left
        fill_row_table(conv, conv.x, tasks.zeros, pixel, gemm.row_count, gemm.row_table)
        offset = 4 * row * conv.out_w * conv.y_pixel
        gemm.y = tile.y + offset
        gemm.addend = tile.residual + offset if tile.residual else 0
        call_kernel(tasks.gemm_kernel, gemm_address, 0, 0, 0)


@jit_function
def _store_output_tiles(
    tasks: Any, conv: Any, block: int, first_tile: int, row_count: int, panel: int, products: int
) -> None:
    """Compute the outputs of `panel` for each tile of `block`, from `products` or directly."""
    tile_address = _allocate_output_transform()
    tile = _as_output_transform(tile_address)
    first_output = panel * tasks.panel_width
    tile.convolution = tasks.convolution
    tile.zeros = tasks.zeros
    tile.panel_width = tasks.panel_width
    tile.point_stride = _get_point_stride(tasks, tasks.panel_width)
    tile.output_count = min(tasks.panel_width, conv.out_channels - first_output)
    tile.filters = conv.filters + 4 * first_output * _TAP_COUNT * conv.channels
    tile.filter_scales = tasks.filter_scales + 4 * first_output
    tile.bias = conv.bias + 4 * first_output if conv.bias else tasks.zeros
    for row in range(row_count):
        image, top, left = _get_tile_origin(tasks, first_tile + row)
        tile.image, tile.top, tile.left = image, top, left
        pixel = (image * conv.out_h + top) * conv.out_w + left
        offset = 4 * (pixel * conv.y_pixel + first_output)
        tile.y = conv.y + offset
        tile.residual = conv.residual + offset if conv.residual else 0
        status = _as_status(_get_status_address(tasks, conv, block, row))
        if status.has_outlier:
            _convolve_tile_directly(tasks, conv, tile)
            continue
        row_mask = (1 << min(tasks.tile_size, conv.out_w - left)) - 1
        pixel_mask = 0
        for _ in range(min(tasks.tile_size, conv.out_h - top)):
            pixel_mask = pixel_mask << tasks.tile_size | row_mask
        tile.pixel_mask = pixel_mask
        tile.products = products + 4 * row * tasks.panel_width
        tile.patch_norm = status.patch_norm
        call_kernel(tasks.output_kernel, tile_address, 0, 0, 0)


def transform_shared_inputs() -> Callable[..., int]:
    """Return the kernel that fills `shared_inputs` of a WINOGRAD. A task is one tile."""

    def kernel(arguments: int, start: int, stop: int, unused: int) -> int:
        tasks = _as_tasks(arguments)
        conv = as_convolution(tasks.convolution)
        for tile in range(start, stop):
            block_index, row = divmod(tile, tasks.block_size)
            block = tasks.shared_inputs + block_index * tasks.block_bytes
            _transform_input_tile(tasks, conv, tile, block, row)
        return 0

    return kernel


def convolve_tiles() -> Callable[..., int]:
    """Return the kernel for a WINOGRAD. A task is one block of tiles by one panel.

    Its scratch memory holds the products, the block unless that is shared, and the row table.
    """

    def kernel(arguments: int, start: int, stop: int, scratch: int) -> int:
        tasks = _as_tasks(arguments)
        conv = as_convolution(tasks.convolution)
        products = scratch
        block = products + tasks.point_count * _get_point_stride(tasks, tasks.panel_width)
        row_table = block if tasks.is_input_shared else block + tasks.block_bytes
        for row in range(tasks.block_size):
            as_int64_pointer(row_table)[row] = 4 * row * conv.channels
        for task in range(start, stop):
            block_index, panel = divmod(task, conv.panels)
            first_tile = block_index * tasks.block_size
            row_count = min(tasks.block_size, tasks.tile_count - first_tile)
            if tasks.is_input_shared:
                block = tasks.shared_inputs + block_index * tasks.block_bytes
            elif task == start or panel == 0:
                for row in range(row_count):
                    _transform_input_tile(tasks, conv, first_tile + row, block, row)
            _multiply_block(tasks, conv, block, row_table, row_count, panel, products)
            _store_output_tiles(tasks, conv, block, first_tile, row_count, panel, products)
        return 0

    return kernel

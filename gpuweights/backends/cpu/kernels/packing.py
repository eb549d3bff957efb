"""Packs contiguous OIHW filters into panels, at memory bandwidth.

Each output's weights are a row, ordered by channel and then tap. In a panel they are a column,
ordered by tap and then channel. `elementwise` can make that copy too, but only nine elements at a
time.
"""

from collections.abc import Callable

from ....jit.intrinsics import as_int64_pointer, make_stack_allocator, make_struct_cast
from ....jit.simd import (
    F32,
    U64,
    FloatAccessor,
    Vector,
    emit_if,
    load,
    prefetch,
    simd_function,
    store,
    transpose,
)
from ..structs import PACKING, PACKING_CHUNK_SIZE

_as_packing = make_struct_cast(PACKING)
_allocate_offset_table = make_stack_allocator(8 * PACKING_CHUNK_SIZE)


def pack_panels(lanes: int) -> Callable[..., int]:
    """Return the kernel for a PACKING. A task is one chunk of the GEMM depth of one full panel."""

    @simd_function
    def transpose_block(
        x: Vector, row_bytes: Vector, count: Vector, y_offsets: Vector, y: Vector, scale: Vector
    ) -> None:
        """Transpose and scale up to `lanes` of `count` weights of each of `lanes` outputs."""
        row_addresses = [x + row_bytes * row for row in range(lanes)]
        for address in row_addresses:
            prefetch(address + 4 * PACKING_CHUNK_SIZE)
        factors = load(scale, F32, lanes)
        rows = [FloatAccessor(lanes, count).load(address) for address in row_addresses]
        for index, column in enumerate(transpose(rows)):
            with emit_if(count > index):
                store(y + load(y_offsets + 8 * index, U64), column * factors)

    def kernel(arguments: int, start: int, stop: int, unused: int) -> int:
        packing, y_offsets = _as_packing(arguments), _allocate_offset_table()
        panel_width, depth = packing.panel_width, packing.taps * packing.channels
        chunk_count = (depth + PACKING_CHUNK_SIZE - 1) // PACKING_CHUNK_SIZE
        for task in range(start, stop):
            panel, chunk_start = task // chunk_count, task % chunk_count * PACKING_CHUNK_SIZE
            count = min(PACKING_CHUNK_SIZE, depth - chunk_start)
            channel, tap = divmod(chunk_start, packing.taps)
            for index in range(count):
                y_row = tap * packing.channels + channel
                as_int64_pointer(y_offsets)[index] = 4 * y_row * panel_width
                channel, tap = (channel + 1, 0) if tap + 1 == packing.taps else (channel, tap + 1)
            for column in range(0, panel_width, lanes):
                output = panel * panel_width + column
                x = packing.x + 4 * (output * depth + chunk_start)
                y = packing.y + 4 * (panel * depth * panel_width + column)
                scale = packing.scale + 4 * output
                for index in range(0, count, lanes):
                    offsets = y_offsets + 8 * index
                    transpose_block(x + 4 * index, 4 * depth, count - index, offsets, y, scale)
        return 0

    return kernel

"""The register-tiled GEMM microkernel that every convolution calls.

A tile's accumulators stay in registers for the entire reduction, so each iteration loads a few
filter vectors and broadcasts one input per row. Rows are addressed through a table (an indirect
GEMM), so that padding is a row of zeros and a window is a few contiguous ranges of channels.
"""

from collections.abc import Callable
from typing import Any

from ....jit.simd import (
    F32,
    U64,
    FloatAccessor,
    Variable,
    Vector,
    emit_if,
    emit_loop,
    load,
    load_struct,
    prefetch,
    simd_function,
)
from ..structs import GEMM, GEMM_TILE_ROWS


def _emit_tile(
    gemm: Any,
    first_row: Vector,
    row_count: int,
    prefetch_address: Variable,
    lanes: int,
    vector_count: int,
) -> None:
    column_offsets = [4 * lanes * index for index in range(vector_count)]
    biases = [load(gemm.bias + offset, F32, lanes) for offset in column_offsets]
    accumulators = [[Variable(bias) for bias in biases] for _ in range(row_count)]
    filter_address = Variable(gemm.filters)
    with emit_loop(gemm.tap_count) as tap:
        table = gemm.row_table + (tap * gemm.row_count + first_row) * 8
        row_addresses = [load(table + 8 * row, U64) + gemm.row_offset for row in range(row_count)]
        with emit_loop(first_row.coerce(0), gemm.channel_count * 4, 4) as channel_offset:
            filters = [load(filter_address.value + offset, F32, lanes) for offset in column_offsets]
            filter_address.value += 4 * lanes * vector_count
            prefetch(prefetch_address.value)
            prefetch_address.value += gemm.prefetch_stride
            for row_address, row_accumulators in zip(row_addresses, accumulators, strict=True):
                value = load(row_address + channel_offset, F32).broadcast(lanes)
                for weights, accumulator in zip(filters, row_accumulators, strict=True):
                    accumulator.value = value.fma(weights, accumulator.value)
    low, high = gemm.low.broadcast(lanes), gemm.high.broadcast(lanes)

    def emit_epilogue(accessors: list[FloatAccessor]) -> None:
        outputs = [
            ((first_row + row) * gemm.y_pixel * 4 + offset, accumulator, accessor)
            for row in range(row_count)
            for offset, accumulator, accessor in zip(
                column_offsets, accumulators[row], accessors, strict=True
            )
        ]
        with emit_if(gemm.addend > 0):
            for offset, accumulator, accessor in outputs:
                accumulator.value += accessor.load(gemm.addend + offset)
        for offset, accumulator, accessor in outputs:
            accessor.store(gemm.y + offset, accumulator.value.maximum(low).minimum(high))

    output_count = gemm.output_count
    with emit_if(output_count >= lanes * vector_count):
        emit_epilogue([FloatAccessor(lanes)] * vector_count)
    with emit_if(output_count < lanes * vector_count):
        counts = [output_count - output_count.minimum(offset // 4) for offset in column_offsets]
        emit_epilogue([FloatAccessor(lanes, count) for count in counts])


def multiply_panel(lanes: int, vector_count: int) -> Callable[..., int]:
    """Return the kernel `(gemm, 0, 0, 0)`, for a GEMM whose panel is `vector_count` vectors."""

    @simd_function
    def multiply_rows(arguments: Vector) -> None:
        gemm = load_struct(arguments, GEMM)
        prefetch_address = Variable(gemm.prefetch_address)
        remainder = gemm.row_count - gemm.row_count / GEMM_TILE_ROWS * GEMM_TILE_ROWS
        with emit_loop(remainder.coerce(0), gemm.row_count - remainder, GEMM_TILE_ROWS) as row:
            _emit_tile(gemm, row, GEMM_TILE_ROWS, prefetch_address, lanes, vector_count)
        for row_count in range(1, GEMM_TILE_ROWS):
            with emit_if(remainder.equals(row_count)):
                row = gemm.row_count - row_count
                _emit_tile(gemm, row, row_count, prefetch_address, lanes, vector_count)

    def kernel(arguments: int, unused_1: int, unused_2: int, unused_3: int) -> int:
        return int(multiply_rows(arguments))

    return kernel

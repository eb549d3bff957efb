"""Interprets a list of instructions over tiles. CUDA equivalent: `kernels/elementwise.cu`.

One kernel serves every program, so a new model costs no compile. A tile is some rows and columns of
the last two axes. Instructions are dispatched once per tile, and each one is a vector loop.
"""

from collections.abc import Callable
from typing import Any

from ....jit.intrinsics import (
    as_float32_pointer,
    call_kernel,
    jit_function,
    make_stack_allocator,
    make_struct_cast,
)
from ....jit.simd import F32, Vector, emit_vector_loop, load, simd_function, store, transpose
from ....plan.structs import ELEMENTWISE, MAX_AXES
from ....plan.views import Storage
from ..structs import ELEMENTWISE_TASKS, ELEMENTWISE_TILE_SIZE
from .conversion import TILE_LAYOUT
from .instructions import INSTRUCTION_CALL

_FLOAT32, _FLOAT_BYTES = Storage.FLOAT32.value, Storage.FLOAT32.itemsize
_TILE_BYTES = ELEMENTWISE_TILE_SIZE * Storage.INT64.itemsize
_ROW, _COLUMN = MAX_AXES - 2, MAX_AXES - 1
_TRANSPOSE_SIZE = 8
_SCALARS_OFFSET = ELEMENTWISE.fields["scalars"][1]  # type: ignore[index]
_SCALAR_BYTES = ELEMENTWISE["scalars"].base.itemsize

_as_tasks, _as_program = make_struct_cast(ELEMENTWISE_TASKS), make_struct_cast(ELEMENTWISE)
_as_layout, _as_call = make_struct_cast(TILE_LAYOUT), make_struct_cast(INSTRUCTION_CALL)
_allocate_tile = make_stack_allocator(_TILE_BYTES)
_allocate_layout = make_stack_allocator(TILE_LAYOUT.itemsize)
_allocate_call = make_stack_allocator(INSTRUCTION_CALL.itemsize)


@simd_function
def _transpose_block(y: Vector, y_row: Vector, x: Vector, x_column: Vector) -> None:
    offsets = [_FLOAT_BYTES * index for index in range(_TRANSPOSE_SIZE)]
    columns = [load(x + x_column * offset, F32, _TRANSPOSE_SIZE) for offset in offsets]
    for offset, row in zip(offsets, transpose(columns), strict=True):
        store(y + y_row * offset, row)


@jit_function
def _locate_tile(tasks: Any, layout: Any, tensor: int, outer: int, row: int, column: int) -> int:
    """Set the type and strides of `layout` to those of `tensor`, and return the tile's address."""
    program, base = _as_program(tasks.program), tensor * MAX_AXES
    layout.type = program.types[tensor]
    layout.row_stride = program.strides[base + _ROW]
    layout.column_stride = program.strides[base + _COLUMN]
    offset = row * layout.row_stride + column * layout.column_stride
    axis = _ROW
    while outer:
        axis -= 1
        offset += outer % program.shape[axis] * program.strides[base + axis]
        outer //= program.shape[axis]
    address: int = program.addresses[tensor] + offset * tasks.itemsizes[tensor]
    return address


def interpret(lanes: int) -> Callable[..., int]:
    """A task is one tile of an ELEMENTWISE_TASKS."""

    @simd_function
    def copy_row(y: Vector, x: Vector, count: Vector) -> None:
        for offset, accessor in emit_vector_loop(count, lanes):
            accessor.store(y + offset, accessor.load(x + offset))

    @simd_function
    def fill_row(y: Vector, x: Vector, count: Vector) -> None:
        value = load(x, F32).broadcast(lanes)
        for offset, accessor in emit_vector_loop(count, lanes):
            accessor.store(y + offset, value)

    @jit_function
    def copy_floats(
        y: int, y_row: int, y_column: int, x: int, x_row: int, x_column: int, layout: Any
    ) -> None:
        rows, columns = layout.rows, layout.columns
        if y_column == 1 and 0 <= x_column <= 1:
            for row in range(rows):
                target, source = y + _FLOAT_BYTES * row * y_row, x + _FLOAT_BYTES * row * x_row
                if x_column:
                    copy_row(target, source, columns)
                else:
                    fill_row(target, source, columns)
        elif y_column == x_row == 1 and min(rows, columns) >= _TRANSPOSE_SIZE:
            # In each direction, the last block overlaps the one before it.
            for left in range(0, columns, _TRANSPOSE_SIZE):
                column = min(left, columns - _TRANSPOSE_SIZE)
                for top in range(0, rows, _TRANSPOSE_SIZE):
                    row = min(top, rows - _TRANSPOSE_SIZE)
                    target = y + _FLOAT_BYTES * (row * y_row + column)
                    source = x + _FLOAT_BYTES * (row + column * x_column)
                    _transpose_block(target, y_row, source, x_column)
        else:
            for row in range(rows):
                targets = as_float32_pointer(y + _FLOAT_BYTES * row * y_row)
                sources = as_float32_pointer(x + _FLOAT_BYTES * row * x_row)
                for column in range(columns):
                    targets[column * y_column] = sources[column * x_column]

    @jit_function
    def is_usable_in_place(layout: Any) -> bool:
        """Return whether the tile is a contiguous sequence of whole float32 vectors."""
        is_contiguous = layout.column_stride == 1 and (
            layout.rows == 1 or layout.row_stride == layout.columns
        )
        is_usable: bool = (
            layout.type == _FLOAT32 and is_contiguous and layout.rows * layout.columns % lanes == 0
        )
        return is_usable

    @jit_function
    def load_tile(tasks: Any, x: int, layout_address: int, scratch: int) -> int:
        """Return the address of the tile in the compute type: `x` itself, or else `scratch`."""
        layout = _as_layout(layout_address)
        if is_usable_in_place(layout):
            return x
        if layout.type != _FLOAT32:
            call_kernel(tasks.load_kernel, x, scratch, layout_address, 0)
            return scratch
        copy_floats(scratch, layout.columns, 1, x, layout.row_stride, layout.column_stride, layout)
        # The rest of the last vector could otherwise hold denormals, which are slow.
        count = layout.rows * layout.columns
        fill_row(scratch + _FLOAT_BYTES * count, scratch, -count % lanes)
        return scratch

    def kernel(arguments: int, start: int, stop: int, unused: int) -> int:
        tasks = _as_tasks(arguments)
        program = _as_program(tasks.program)
        accumulator, operand, condition = _allocate_tile(), _allocate_tile(), _allocate_tile()
        layout_address, call_address = _allocate_layout(), _allocate_call()
        layout, call = _as_layout(layout_address), _as_call(call_address)
        call.is_unsigned = program.is_unsigned
        height, width = program.shape[_ROW], program.shape[_COLUMN]
        tiles_h = (height + tasks.tile_rows - 1) // tasks.tile_rows
        tiles_w = (width + tasks.tile_columns - 1) // tasks.tile_columns
        is_float_copy = (
            program.instruction_count == 0 and program.types[0] == program.types[1] == _FLOAT32
        )
        for task in range(start, stop):
            tile_row, column = task // tiles_w, task % tiles_w * tasks.tile_columns
            outer, row = tile_row // tiles_h, tile_row % tiles_h * tasks.tile_rows
            layout.rows = min(tasks.tile_rows, height - row)
            layout.columns = min(tasks.tile_columns, width - column)
            y = _locate_tile(tasks, layout, 0, outer, row, column)
            y_row, y_column = layout.row_stride, layout.column_stride
            last_target = y if is_usable_in_place(layout) else accumulator
            x = _locate_tile(tasks, layout, 1, outer, row, column)
            x_row, x_column = layout.row_stride, layout.column_stride
            if not is_float_copy:
                x, x_row, x_column = (
                    load_tile(tasks, x, layout_address, accumulator),
                    layout.columns,
                    1,
                )
            for index in range(program.instruction_count):
                call.opcode, call.is_scalar = program.opcodes[index], program.operands[index] == 0
                call.operand = tasks.program + _SCALARS_OFFSET + _SCALAR_BYTES * index
                tensor = program.operands[index]
                if tensor:
                    address = _locate_tile(tasks, layout, tensor, outer, row, column)
                    call.operand = load_tile(tasks, address, layout_address, operand)
                tensor = program.conditions[index]
                if tensor:
                    address = _locate_tile(tasks, layout, tensor, outer, row, column)
                    call.condition = load_tile(tasks, address, layout_address, condition)
                # Only the last instruction may write `y`, which can be one of the operands.
                target = last_target if index == program.instruction_count - 1 else accumulator
                count = layout.rows * layout.columns
                call_kernel(tasks.instruction_kernels[index], x, target, count, call_address)
                x = target
            if program.types[0] != _FLOAT32:
                layout.type = program.types[0]
                layout.row_stride, layout.column_stride = y_row, y_column
                call_kernel(tasks.store_kernel, y, x, layout_address, 0)
            elif x != y:
                copy_floats(y, y_row, y_column, x, x_row, x_column, layout)
        return 0

    return kernel

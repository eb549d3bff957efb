"""Converts between storage and compute types. CUDA equivalent: `kernels/common/conversion.cuh`.

A compute type is F32 or U64, and an integer tensor's elements are unsigned lanes of its width.
"""

from collections.abc import Callable, Iterator, Sequence

from llvmlite import ir

from ....core.dtypes import FLOAT_LAYOUTS
from ....core.structs import define_struct
from ....jit.simd import (
    F32,
    U8,
    U32,
    U64,
    Variable,
    Vector,
    emit_call,
    emit_if,
    emit_loop,
    get_uint_type,
    load,
    load_struct,
    simd_function,
    store,
)
from ....plan.views import Storage
from ....transfer.kernels.cast import convert_float_bits

# The part of a tensor that corresponds to a contiguous tile. Strides count elements.
TILE_LAYOUT = define_struct("type rows columns row_stride column_stride")
INTEGER_STORAGES = tuple(storage for storage in Storage if not storage.is_floating)
_FLOAT32_LAYOUT = FLOAT_LAYOUTS["float32"]


def get_compute_type(is_integer: bool) -> tuple[ir.Type, int]:
    """Return the lane type of the interpreter's values, and its size in bytes."""
    return (U64, Storage.INT64.itemsize) if is_integer else (F32, Storage.FLOAT32.itemsize)


def emit_type_switch(code: Vector, storages: Sequence[Storage]) -> Iterator[Storage]:
    """Yield each of `storages`, so that a `for` body is emitted as the branch for that `code`."""
    for storage in storages:
        with emit_if(code.equals(storage.value)):
            yield storage


def _convert_from_storage(bits: Vector, storage: Storage, is_integer: bool) -> Vector:
    builder = bits.builder
    if storage.is_floating:
        return convert_float_bits(bits, FLOAT_LAYOUTS[storage.name.lower()], _FLOAT32_LAYOUT)[
            0
        ].bitcast(F32)
    if storage is Storage.BOOL:
        bits = bits.minimum(1)
    if is_integer:
        extend = builder.sext if storage.is_signed_integer else builder.zext
        return bits.wrap(extend(bits.value, ir.VectorType(U64, bits.lanes)))
    to_float = builder.sitofp if storage.is_signed_integer else builder.uitofp
    return bits.wrap(to_float(bits.value, ir.VectorType(F32, bits.lanes)))


def _convert_to_storage(values: Vector, storage: Storage) -> Vector:
    if storage.is_floating:
        return convert_float_bits(
            values.bitcast(U32), _FLOAT32_LAYOUT, FLOAT_LAYOUTS[storage.name.lower()]
        )[0]
    if storage is Storage.BOOL:
        return (~values.equals(0)).to_integer_width(U8)
    if values.is_float:
        integers = _truncate_saturating(values, "fptosi")
        if storage is Storage.UINT64:
            integers = (values > 0).select(_truncate_saturating(values, "fptoui"), integers)
        values = integers
    return values.to_integer_width(get_uint_type(8 * storage.itemsize))


def _truncate_saturating(values: Vector, instruction: str) -> Vector:
    name = f"llvm.{instruction}.sat.v{values.lanes}i64.v{values.lanes}f32"
    result_type = ir.VectorType(U64, values.lanes)
    return values.wrap(emit_call(values.builder, name, result_type, [values.value]))


def cast_values(values: Vector, storage: Storage) -> Vector:
    """Return `values` as they would be after a store to `storage` and a load."""
    return _convert_from_storage(_convert_to_storage(values, storage), storage, not values.is_float)


def _load_converted(address: Vector, storage: Storage, lanes: int, is_integer: bool) -> Vector:
    bits = load(address, get_uint_type(8 * storage.itemsize), lanes)
    return _convert_from_storage(bits, storage, is_integer)


@simd_function
def load_integer(address: Vector, type_code: Vector, index: Vector) -> Vector:
    """Return element `index` of an integer array, extended to 64 bits."""
    result = Variable(index.coerce(0))
    for storage in emit_type_switch(type_code, INTEGER_STORAGES):
        value = _load_converted(address + index * storage.itemsize, storage, 1, is_integer=True)
        result.value = value.extract_lane(0)
    return result.value


def convert_tile(lanes: int, is_integer: bool, is_store: bool) -> Callable[..., int]:
    """`(tensor, tile, layout, unused)` loads a tile from an integer or bool tensor, or stores it.

    `layout` is the address of a TILE_LAYOUT.
    """
    compute_type, compute_itemsize = get_compute_type(is_integer)

    @simd_function
    def convert_rows(tensor: Vector, tile: Vector, layout_address: Vector) -> None:
        layout = load_struct(layout_address, TILE_LAYOUT)
        stride, columns = layout.column_stride, layout.columns
        # Vectors cover a row of adjacent elements, or of one element that a load broadcasts.
        vector_columns = (stride <= 1).select(columns & -lanes, 0)
        for storage in emit_type_switch(layout.type, INTEGER_STORAGES):
            with emit_loop(layout.rows) as row:
                tensor_row = tensor + row * layout.row_stride * storage.itemsize
                tile_row = tile + row * columns * compute_itemsize

                def convert_columns(start: Vector, stop: Vector, width: int, step: int) -> None:
                    with emit_loop(start, stop, step) as column:
                        stored = tensor_row + column * stride * storage.itemsize
                        computed = tile_row + column * compute_itemsize
                        if is_store:
                            values = load(computed, compute_type, width)
                            store(stored, _convert_to_storage(values, storage))
                        else:
                            values = _load_converted(stored, storage, width, is_integer)
                            store(computed, values if width == step else values.shuffle([0] * step))

                with emit_if(stride.equals(1)):
                    convert_columns(row.coerce(0), vector_columns, lanes, lanes)
                if not is_store:
                    with emit_if(stride.equals(0)):
                        convert_columns(row.coerce(0), vector_columns, 1, lanes)
                convert_columns(vector_columns, columns, 1, 1)

    def kernel(tensor: int, tile: int, layout: int, unused: int) -> int:
        return int(convert_rows(tensor, tile, layout))

    return kernel

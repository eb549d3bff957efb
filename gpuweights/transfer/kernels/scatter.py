"""Permutes column-major elements to C order. CUDA equivalent: `kernels/decode/scatter.cu`."""

from collections.abc import Callable

from ...jit.intrinsics import as_int64_pointer, make_stack_allocator, make_struct_cast
from ...jit.simd import Vector, emit_loop, get_uint_type, load, simd_function, store
from ..records import MAX_SCATTER_AXES
from ..structs import PERMUTATION

_as_permutation = make_struct_cast(PERMUTATION)
_allocate_coordinates = make_stack_allocator(8 * MAX_SCATTER_AXES)


def scatter(itemsize: int) -> Callable[..., int]:
    """Build the kernel that stores a tensor's `length` elements, from index `first` onwards.

    Its `arguments` points to two addresses: that of a PERMUTATION, and that of the tensor.

    The elements at `source` form one row per index of the outermost axis. They are copied a column
    at a time, which makes the writes of a transposition consecutive and needs no division.
    """

    @simd_function
    def copy_strided(
        source: Vector, source_stride: Vector, target: Vector, target_stride: Vector, count: Vector
    ) -> None:
        with emit_loop(count) as index:
            element = load(source + index * source_stride, get_uint_type(8 * itemsize))
            store(target + index * target_stride, element)

    def kernel(arguments: int, source: int, first: int, length: int) -> int:
        permutation = _as_permutation(as_int64_pointer(arguments)[0])
        tensor = as_int64_pointer(arguments)[1]
        coordinates = as_int64_pointer(_allocate_coordinates())
        outer_axis = permutation.axes - 1
        column_count = 1
        offset = 0
        quotient = first
        for axis in range(outer_axis):
            quotient, coordinates[axis] = divmod(quotient, permutation.sizes[axis])
            column_count *= permutation.sizes[axis]
            offset += coordinates[axis] * permutation.strides[axis]
        offset += quotient * permutation.strides[outer_axis]
        row_count, remainder = divmod(length, column_count)
        for column in range(min(column_count, length)):
            copy_strided(
                source + column * itemsize,
                column_count * itemsize,
                tensor + offset * itemsize,
                permutation.strides[outer_axis] * itemsize,
                row_count + 1 if column < remainder else row_count,
            )
            for axis in range(outer_axis + 1):
                offset += permutation.strides[axis]
                coordinates[axis] += 1
                if axis == outer_axis or coordinates[axis] < permutation.sizes[axis]:
                    break
                offset -= permutation.sizes[axis] * permutation.strides[axis]
                coordinates[axis] = 0
        return 0

    return kernel

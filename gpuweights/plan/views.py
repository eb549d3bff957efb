"""Typed buffers, and strided views of them."""

import enum
import math
from collections.abc import Sequence
from functools import lru_cache
from typing import NamedTuple

import numpy as np

from ..core.array_types import HostArray
from ..core.dtypes import FLOAT32, DType
from ..core.tensor_info import Shape


class Storage(enum.Enum):
    """The type of the elements in a device's memory. The value is the code that kernels receive."""

    FLOAT16 = 0
    BFLOAT16 = 1
    FLOAT32 = 2
    FLOAT64 = 3
    """Only for a caller's array on a GPU, which is converted before the plan runs."""
    INT8 = 4
    INT16 = 5
    INT32 = 6
    INT64 = 7
    UINT8 = 8
    UINT16 = 9
    UINT32 = 10
    UINT64 = 11
    BOOL = 12
    TFLOAT32 = 13
    """Float32, rounded to the 10 fraction bits that tensor cores read."""

    def __init__(self, _: int) -> None:
        bits = "".join(filter(str.isdigit, self.name)) or "8"
        self.itemsize = int(bits) // 8
        self.is_floating = "FLOAT" in self.name
        self.is_signed_integer = self.name.startswith("INT")


_INTEGER_STORAGES = {
    (np.dtype(storage.name.lower()).kind, storage.itemsize): storage
    for storage in Storage
    if not storage.is_floating
}


def get_storage(dtype: DType) -> Storage:
    """Return the default storage of `dtype`: itself for integers and bool, otherwise float32."""
    return _INTEGER_STORAGES.get((dtype.kind, dtype.itemsize), Storage.FLOAT32)


def get_storage_dtype(dtype: DType) -> DType:
    """Return `get_storage(dtype)` as a NumPy dtype in native byte order."""
    return dtype.newbyteorder("=") if dtype.kind in "biu" else FLOAT32


class Buffer:
    """`size` elements in a plan's arena, which are allocated from their first use to their last."""

    def __init__(self, size: int, storage: Storage) -> None:
        self.size = size
        self.storage = storage

    @property
    def nbytes(self) -> int:
        return self.size * self.storage.itemsize


class DeviceConstant:
    """Elements on the device, which are valid for the lifetime of `owner`."""

    def __init__(self, address: int, owner: object, storage: Storage) -> None:
        self.address = address
        self.owner = owner
        self.storage = storage


class HostConstant:
    """A flat array whose values are known during planning, and its device copy once it has one."""

    def __init__(self, array: HostArray) -> None:
        self.array = array
        self.uploaded: DeviceConstant | None = None


type Memory = Buffer | DeviceConstant | HostConstant


@lru_cache(1024)  # The layers of a network repeat their shapes.
def get_contiguous_strides(shape: Shape) -> Shape:
    """Return the strides of `shape` in C order, in elements."""
    strides, stride = [], 1
    for size in reversed(shape):
        strides.append(stride)
        stride *= size
    return tuple(reversed(strides))


@lru_cache(1024)
def _get_reshaped_strides(shape: Shape, strides: Shape, new_shape: Shape) -> Shape | None:
    # NumPy computes the strides without accessing the memory.
    proxy = np.lib.stride_tricks.as_strided(np.empty(1, np.uint8), shape, strides)
    try:
        return proxy.reshape(new_shape, copy=False).strides
    except ValueError:
        return None


class View(NamedTuple):
    """A tensor within `buffer`. Its strides and offset count elements."""

    buffer: Memory
    shape: Shape
    strides: Shape
    offset: int
    dtype: DType
    """The logical type. A floating one is independent of the floating `storage` that holds it."""

    @classmethod
    def contiguous(cls, buffer: Memory, shape: Shape, dtype: DType) -> "View":
        """Return a view of the start of `buffer`, in C order."""
        return cls(buffer, shape, get_contiguous_strides(shape), 0, dtype)

    @classmethod
    def from_array(cls, values: object) -> "View":
        """Return a contiguous host constant."""
        array = np.asarray(values)
        return cls.contiguous(HostConstant(array.ravel()), array.shape, array.dtype)

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def rank(self) -> int:
        return len(self.shape)

    @property
    def storage(self) -> Storage:
        """The type of the elements on the device; for a host constant, once it is uploaded."""
        buffer = self.buffer
        return get_storage(self.dtype) if isinstance(buffer, HostConstant) else buffer.storage

    @property
    def is_host_constant(self) -> bool:
        return isinstance(self.buffer, HostConstant)

    @property
    def is_contiguous(self) -> bool:
        return self.has_strides(get_contiguous_strides(self.shape))

    @property
    def memory_order(self) -> list[int]:
        """The axes by descending stride, or in logical order if one of them is broadcast."""
        axes = list(zip(self.shape, self.strides, strict=True))
        if any(size > 1 and not stride for size, stride in axes):
            return list(range(self.rank))
        keys = [(-abs(stride), size == 1) for size, stride in axes]
        return sorted(range(self.rank), key=keys.__getitem__)

    def has_strides(self, strides: Shape) -> bool:
        """Return whether the view has `strides`, ignoring axes of size 1."""
        axes = zip(self.shape, self.strides, strides, strict=True)
        return all(size == 1 or actual == expected for size, actual, expected in axes)

    def is_aligned(self, width: int) -> bool:
        """Return whether the last axis is whole vectors of `width`, at multiples of `width`."""
        *outer, (length, stride) = zip(self.shape, self.strides, strict=True)
        offsets = self.offset, length, *(stride for size, stride in outer if size > 1)
        return width == 1 or (stride == 1 and not any(offset % width for offset in offsets))

    def to_numpy(self) -> HostArray:
        """Return the values of a host constant, without copying them.

        Raises:
            NotImplementedError: the view is not a host constant.
        """
        if not isinstance(self.buffer, HostConstant):
            raise NotImplementedError("an argument that is computed from the network's input")
        array = self.buffer.array
        strides = [stride * array.itemsize for stride in self.strides]
        start = self.offset * array.itemsize if self.size else 0
        return np.ndarray(self.shape, array.dtype, array.view(np.uint8), start, strides)

    def as_strided(self, shape: Shape, strides: Shape) -> "View":
        return View(self.buffer, shape, strides, self.offset, self.dtype)

    def transpose(self, order: Sequence[int]) -> "View":
        """Return the axes in `order`. An axis that is left out is taken at index 0."""
        return self.as_strided(
            tuple([self.shape[axis] for axis in order]),
            tuple([self.strides[axis] for axis in order]),
        )

    def broadcast_to(self, shape: Shape) -> "View":
        """Return the view broadcast to `shape`, which the caller has checked is compatible."""
        if shape == self.shape:
            return self
        axes = zip(self.shape, self.strides, strict=True)
        strides = tuple([0 if size == 1 else stride for size, stride in axes])
        return self.as_strided(shape, (0,) * (len(shape) - self.rank) + strides)

    def slice_axis(self, axis: int, start: int, size: int, step: int = 1) -> "View":
        """Return `size` indices of `axis`, from `start` and `step` apart."""
        shape, strides = list(self.shape), list(self.strides)
        offset = self.offset + start * strides[axis] if size else self.offset
        shape[axis] = size
        if size > 1:
            strides[axis] *= step
        return View(self.buffer, tuple(shape), tuple(strides), offset, self.dtype)

    def try_reshape(self, shape: Shape) -> "View | None":
        """Return the same elements in a `shape` of equal size, or None if that requires a copy."""
        if not self.size or self.is_contiguous:
            return self.as_strided(shape, get_contiguous_strides(shape))
        strides = _get_reshaped_strides(self.shape, self.strides, shape)
        return None if strides is None else self.as_strided(shape, strides)


def merge_axes(views: Sequence[View]) -> list[list[int]]:
    """Merge the axes that are adjacent in memory in all `views`, which have one shape.

    Returns:
        For each merged axis, in the memory order of the first view: its size, then each view's
        stride. Axes of size 1 are omitted.
    """
    first = views[0]
    axes: list[list[int]] = []
    for axis in first.memory_order:
        size, strides = first.shape[axis], [view.strides[axis] for view in views]
        if size == 1:
            continue
        if axes and axes[-1][1:] == [stride * size for stride in strides]:
            axes[-1] = [axes[-1][0] * size, *strides]
        else:
            axes.append([size, *strides])
    return axes


def covers_buffer(view: View) -> bool:
    """Return whether `view`, if none of its elements overlap, is all of an arena buffer."""
    return isinstance(view.buffer, Buffer) and view.size == view.buffer.size and not view.offset

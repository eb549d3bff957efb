"""Assigns tensors to allocations."""

import itertools
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Sequence
from typing import Protocol

from ..core.array_types import Array
from ..core.dtypes import DType
from ..core.host_memory import HostSlab

SLAB_BYTES = 32 << 20
"""Tensors share allocations up to this size, which bounds the memory that one array retains."""


class Slab(Protocol):
    """One allocation on a device."""

    address: int

    def create_array(self, offset: int, shape: tuple[int, ...], dtype: DType) -> Array:
        """Return an array that keeps the allocation alive."""


def compute_offsets(sizes: Iterable[int], alignment: int, start: int) -> list[int]:
    """Return distinct, aligned offsets for consecutive tensors of `sizes` bytes, then their end."""
    bias, mask = alignment - 1, -alignment
    padded = [(size + bias) & mask or alignment for size in sizes]
    return list(itertools.accumulate(padded, initial=start))


class SlabLayout:
    """One linear range of offsets, divided into consecutive slabs.

    Offsets are assigned before any memory exists, so all of a load is planned at once and each slab
    is allocated while the previous ones are filled. The last slab grows until it is allocated.
    """

    def __init__(self, allocate: Callable[[int], Slab], alignment: int) -> None:
        self._allocate = allocate
        self._alignment = alignment
        self._slabs: list[tuple[Slab, int, int]] = []
        self._end = 0
        self.starts: list[int] = []
        """The offset of each slab."""

    def reserve(self, sizes: Iterable[int]) -> list[int]:
        """Append tensors of `sizes` bytes, and return their offsets."""
        offsets, starts = compute_offsets(sizes, self._alignment, self._end), self.starts
        index = 0
        while index < len(offsets) - 1:
            if len(self._slabs) == len(starts) or offsets[index + 1] > starts[-1] + SLAB_BYTES:
                starts.append(offsets[index])
            index = max(bisect_right(offsets, starts[-1] + SLAB_BYTES) - 1, index + 1)
        self._end = offsets.pop()
        return offsets

    def get_slab(self, offset: int) -> tuple[Slab, int, int]:
        """Return the slab that contains `offset`, allocated, with its start and end offsets."""
        index = bisect_right(self.starts, offset) - 1
        while (count := len(self._slabs)) <= index:
            start = self.starts[count]
            end = self._end if count + 1 == len(self.starts) else self.starts[count + 1]
            self._slabs.append((self._allocate(end - start), start, end))
        return self._slabs[index]

    def create_arrays(
        self, offsets: Sequence[int], shapes: Sequence[tuple[int, ...]], dtypes: Sequence[DType]
    ) -> list[Array]:
        """Return an array at each of the ascending `offsets`."""
        arrays: list[Array] = []
        while (first := len(arrays)) < len(offsets):
            slab, start, end = self.get_slab(offsets[first])
            rows = slice(first, bisect_left(offsets, end))
            if isinstance(slab, HostSlab):
                arrays += slab.create_arrays(offsets[rows], shapes[rows], dtypes[rows], start)
            else:
                relative = [offset - start for offset in offsets[rows]]
                arrays += map(slab.create_array, relative, shapes[rows], dtypes[rows])
        return arrays

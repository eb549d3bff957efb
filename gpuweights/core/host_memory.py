"""Aligned host allocations, in huge pages if they are large."""

import ctypes
import mmap
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import repeat
from operator import add

import numpy as np

from ..errors import LimitError
from .array_types import HostArray
from .dtypes import DType

ALIGNMENT = 64
_HUGE_PAGE_BYTES = 2 << 20
_MADV_HUGEPAGE = 14
_MADV_POPULATE_WRITE = 23


@cache
def get_libc() -> ctypes.CDLL:
    """Return a handle to the symbols of the process, which include the C library's."""
    return ctypes.CDLL(None)


def _madvise(address: int, nbytes: int, advice: int) -> None:
    """Errors are ignored, because the advice affects only speed."""
    get_libc().madvise(ctypes.c_void_p(address), ctypes.c_size_t(nbytes), advice)


def get_address(array: HostArray | memoryview) -> int:
    """Return the address of a writable, contiguous, nonempty `array`, faster than `ctypes.data`."""
    return ctypes.addressof(ctypes.c_char.from_buffer(array))


def request_huge_pages(address: int, nbytes: int) -> None:
    """Request huge pages for every page that overlaps the `nbytes` at `address`."""
    padding = address % mmap.PAGESIZE
    _madvise(address - padding, nbytes + padding, _MADV_HUGEPAGE)


def make_memory_error(nbytes: int) -> LimitError:
    """Return the error for a failed allocation of `nbytes`."""
    return LimitError(f"there is not enough memory for {nbytes:,} more bytes")


class HostSlab:
    """Uninitialized, aligned memory that is freed with its last array.

    Faulting in ordinary pages takes longer than decoding into them, so a large slab is aligned to
    a huge page and requests as many as it fills. One system call faults in the remainder.

    Raises:
        LimitError: the allocation fails.
    """

    def __init__(self, nbytes: int) -> None:
        huge_bytes = nbytes - nbytes % _HUGE_PAGE_BYTES
        alignment = _HUGE_PAGE_BYTES if huge_bytes else ALIGNMENT
        try:
            if huge_bytes:
                mapping = mmap.mmap(-1, nbytes + alignment, mmap.MAP_PRIVATE)
                self._buffer = np.frombuffer(mapping, np.uint8)
            else:
                self._buffer = np.empty(nbytes + alignment, np.uint8)
        except (MemoryError, OSError) as error:
            raise make_memory_error(nbytes) from error
        base = get_address(self._buffer)
        self._padding = -base % alignment
        self.address: int = base + self._padding
        if huge_bytes:
            _madvise(self.address, huge_bytes, _MADV_HUGEPAGE)
            _madvise(self.address + huge_bytes, nbytes - huge_bytes, _MADV_POPULATE_WRITE)

    def create_array(self, offset: int, shape: tuple[int, ...], dtype: DType) -> HostArray:
        """Return an array at byte `offset` that keeps the allocation alive."""
        return np.ndarray(shape, dtype, self._buffer, self._padding + offset)

    def create_arrays(
        self,
        offsets: Iterable[int],
        shapes: Iterable[tuple[int, ...]],
        dtypes: Iterable[DType],
        origin: int,
    ) -> Iterator[HostArray]:
        """Call `create_array` for each offset minus `origin`, without a Python frame per array."""
        offsets = map(add, offsets, repeat(self._padding - origin))
        return map(np.ndarray, shapes, dtypes, repeat(self._buffer), offsets)

"""Executes a segment table with the host kernels."""

import mmap
from collections.abc import Callable
from functools import cache
from typing import NoReturn

import numpy as np

from ..core.array_types import HostArray
from ..core.dtypes import DType
from ..core.host_memory import ALIGNMENT, HostSlab, make_memory_error
from ..core.messages import make_overflow_error, quote
from ..errors import FormatError
from ..jit.loader import get_kernel
from .execution import Chunk
from .records import DecodeError, Encoding
from .structs import (
    COALESCED_READ_BYTES,
    ERROR_CODE_COUNT,
    INVALID_TEXT,
    OVERFLOW,
    SCATTER_BLOCK_BYTES,
)

# A coalesced read, a block as it is read, and that block decoded or cast. A span of tokens is
# smaller than a block.
_SCRATCH_BYTES = COALESCED_READ_BYTES + 2 * SCATTER_BLOCK_BYTES + 4096
# Unmapping memory interrupts every other thread, so scratch buffers are kept for the next load.
_idle_scratch: list[tuple[int, HostArray]] = []


class ScratchBuffer:
    """A context manager that yields the address of scratch memory for one thread's kernels."""

    def __enter__(self) -> int:
        try:
            self._entry = _idle_scratch.pop()
        except IndexError:
            try:
                memory = np.frombuffer(mmap.mmap(-1, _SCRATCH_BYTES, mmap.MAP_PRIVATE), np.uint8)
            except OSError as error:
                raise make_memory_error(_SCRATCH_BYTES) from error
            self._entry = memory.ctypes.data, memory
        return self._entry[0]

    def __exit__(self, *error: object) -> None:
        _idle_scratch.append(self._entry)


@cache
def select_decode_kernels(
    encoding: Encoding, stored: DType, target: DType, is_column_major: bool
) -> tuple[int, int, int]:
    """Return the `decoder`, `caster` and `scatterer` of a SEGMENT. See `KernelSelector`."""
    decoder = caster = scatterer = 0
    if encoding is Encoding.HEX_FIXED:
        decoder = get_kernel("hex.decode_fixed").address
    elif encoding is Encoding.HEX_TOKENS:
        decoder = get_kernel("hex.decode_tokens", stored.itemsize).address
    if target != stored:
        caster = get_kernel("cast.cast", stored.name, target.name).address
    if is_column_major:
        scatterer = get_kernel("scatter.scatter", target.itemsize).address
    return decoder, caster, scatterer


def decode_chunk(chunk: Chunk, base: int, scratch: int, segments: HostArray | None = None) -> None:
    """Read, decode and cast the segments of `chunk`.

    Args:
        chunk: the work.
        base: the address that each segment's `target` is added to.
        scratch: the address of this thread's `ScratchBuffer`.
        segments: modified copies of the chunk's rows, to execute instead of them.

    Raises:
        DecodeError: text does not match its encoding, or a checksum is wrong.
        CastError: a finite value overflows the target dtype.
        FormatError: the file has changed.
        OSError: a read fails.
    """
    table = chunk.table_address if segments is None else segments.ctypes.data
    if status := get_kernel("segments.decode_segments").call(table, chunk.row_count, scratch, base):
        _raise_segment_error(chunk, *divmod(status, ERROR_CODE_COUNT))
    if checksums := chunk.plan.checksums:
        checksums.verify_segments(chunk.segments, base)


def _raise_segment_error(chunk: Chunk, row: int, error_code: int) -> NoReturn:
    origin, position, nbytes = chunk.segments[["origin", "position", "nbytes"]][row].item()
    request, span = chunk.plan.get_origin(origin)
    source = span.source
    source.check_unchanged()
    if error_code == INVALID_TEXT:
        raise DecodeError(request.record, span)
    if error_code == OVERFLOW:
        raise make_overflow_error(source.name, request.name, request.dtype)
    source.read(position - source.base, nbytes)  # Repeating the read in Python raises its OSError.
    raise FormatError(f"{source.name}: reading tensor {quote(request.name)} failed")


class HostExecutor:
    """The `Executor` that decodes each chunk directly into its NumPy arrays."""

    alignment = ALIGNMENT
    # Large enough to amortize the Python overhead, and to give each thread its own huge pages.
    max_chunk_bytes = 8 << 20
    splits_by_source = False
    select_kernels = staticmethod(select_decode_kernels)

    def __init__(self, *, is_text: bool) -> None:
        self.min_chunk_bytes = 1 << 20 if is_text else 2 << 20

    def allocate(self, nbytes: int) -> HostSlab:
        return HostSlab(nbytes)

    def open_worker(self) -> "_HostWorker":
        return _HostWorker()


class _HostWorker:
    """One thread's context. A class, because `contextmanager` is slow for a small file."""

    def __enter__(self) -> Callable[[Chunk], int]:
        self._buffer = ScratchBuffer()
        self._scratch = self._buffer.__enter__()
        return self._run_chunk

    def _run_chunk(self, chunk: Chunk) -> int:
        decode_chunk(chunk, chunk.address - chunk.offset, self._scratch)
        return chunk.source_bytes

    def __exit__(self, *error: object) -> None:
        self._buffer.__exit__()

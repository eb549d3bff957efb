"""Reads, decodes and casts a table of segments without returning to Python.

Text is read in blocks that stay in the core's cache until they are decoded, so main memory is
accessed only twice: once by the read, and once to store the result.
"""

from collections.abc import Callable
from typing import Any

from ...jit.intrinsics import (
    as_int64_pointer,
    as_uint8_pointer,
    call_kernel,
    jit_function,
    make_stack_allocator,
    make_struct_cast,
    memcpy,
    pread,
)
from ..records import HEX_STRIDE, Encoding
from ..structs import (
    BLOCK_ELEMENTS,
    COALESCED_READ_BYTES,
    ERROR_CODE_COUNT,
    INVALID_TEXT,
    OVERFLOW,
    PERMUTATION,
    READ_FAILED,
    SCATTER_BLOCK_BYTES,
    SEGMENT,
    TEXT_PADDING,
)

_ROW_BYTES = SEGMENT.itemsize
# A system call takes as long as copying a few kilobytes.
_MAX_COALESCED_SEGMENT_BYTES = 4096
_MAX_GAP_BYTES = 512
_RAW = int(Encoding.RAW)
_HEX_TOKENS = int(Encoding.HEX_TOKENS)
_SPACE = ord(" ")

_as_segment = make_struct_cast(SEGMENT)
_as_permutation = make_struct_cast(PERMUTATION)
_allocate_scatter_arguments = make_stack_allocator(16)


@jit_function
def read_bytes(fd: int, position: int, nbytes: int, target: int) -> bool:
    """Copy from a file, or from memory if `fd` is negative. Return False if the read fails."""
    if fd < 0:
        memcpy(target, position, nbytes)
        return True
    while nbytes:
        count = pread(fd, target, nbytes, position)
        if count <= 0:
            return False
        position += count
        target += count
        nbytes -= count
    return True


@jit_function
def _decode_segment(segment: Any, fd: int, position: int, scratch: int, base: int) -> int:
    """Decode `segment` from `position` of `fd` or of memory. Return 0 or an error code."""
    destination = base + segment.target
    is_raw = segment.encoding == _RAW
    is_tokens = segment.encoding == _HEX_TOKENS
    if is_raw and not (segment.caster or segment.scatterer):
        return 0 if read_bytes(fd, position, segment.nbytes, destination) else READ_FAILED
    stride = segment.itemsize if is_raw else HEX_STRIDE
    block_length = segment.length if is_tokens else BLOCK_ELEMENTS
    scatter_arguments = _allocate_scatter_arguments()
    if segment.scatterer:
        tensor_address = destination - segment.first * segment.target_itemsize
        as_int64_pointer(scatter_arguments)[0] = segment.permutation
        as_int64_pointer(scatter_arguments)[1] = tensor_address
        permutation = _as_permutation(segment.permutation)
        if permutation.strides[permutation.axes - 1] == 1:
            block_length = SCATTER_BLOCK_BYTES // max(segment.itemsize, segment.target_itemsize)
    intermediate = scratch + SCATTER_BLOCK_BYTES + TEXT_PADDING
    start = 0
    while start < segment.length:
        length = min(block_length, segment.length - start)
        nbytes = segment.nbytes if is_tokens else length * stride
        data = position + start * stride
        if fd >= 0 or is_tokens:
            if not read_bytes(fd, data, nbytes, scratch):
                return READ_FAILED
            data = scratch
            for index in range(TEXT_PADDING):
                as_uint8_pointer(scratch + nbytes)[index] = _SPACE
        target = destination + start * segment.target_itemsize
        if not is_raw:
            output = intermediate if segment.caster else target
            if call_kernel(segment.decoder, data, nbytes, output, length):
                return INVALID_TEXT
            data = output
        if segment.caster:
            output = intermediate if segment.scatterer else target
            if call_kernel(segment.caster, data, length, output, 0):
                return OVERFLOW
            data = output
        if segment.scatterer:
            call_kernel(segment.scatterer, scatter_arguments, data, segment.first + start, length)
        start += length
    return 0


@jit_function
def _find_coalesced_read(table: int, row: int, row_count: int) -> tuple[int, int]:
    """Return the row after the run of small, adjacent segments from `row`, and the run's size."""
    first = _as_segment(table + row * _ROW_BYTES)
    end = first.position
    while first.fd >= 0 and row < row_count:
        segment = _as_segment(table + row * _ROW_BYTES)
        if (
            segment.fd != first.fd
            or segment.nbytes > _MAX_COALESCED_SEGMENT_BYTES
            or not 0 <= segment.position - end <= _MAX_GAP_BYTES
            or segment.position + segment.nbytes - first.position > COALESCED_READ_BYTES
        ):
            break
        end = segment.position + segment.nbytes
        row += 1
    return row, end - first.position


def decode_segments() -> Callable[..., int]:
    """Build the kernel that writes each SEGMENT of `table` at `base` plus its `target`.

    It returns 0, or the first failed row times `ERROR_CODE_COUNT` plus its error code.
    """

    def kernel(table: int, row_count: int, scratch: int, base: int) -> int:
        buffer = scratch
        scratch += COALESCED_READ_BYTES
        buffered_stop = buffer_position = 0
        for row in range(row_count):
            segment = _as_segment(table + row * _ROW_BYTES)
            fd, position = segment.fd, segment.position
            if row >= buffered_stop:
                stop, nbytes = _find_coalesced_read(table, row, row_count)
                # If this read fails, the segments' separate reads identify the one to report.
                if stop > row + 1 and read_bytes(fd, position, nbytes, buffer):
                    buffered_stop, buffer_position = stop, position
            if row < buffered_stop:
                fd, position = -1, buffer + position - buffer_position
            error_code: int = _decode_segment(segment, fd, position, scratch, base)
            if error_code:
                return row * ERROR_CODE_COUNT + error_code
        return 0

    return kernel

"""Inflates one zlib stream (RFC 1950 and 1951) on several threads, by speculation.

A deflate block depends only on the 32 KiB window of output before it. Weights contain so few
repeats that the errors from a wrong window soon stop propagating. So each worker finds a block
boundary in its chunk of the stream, and inflates from there with a window of zeros. When the
sequential decoder reaches that boundary, it inflates an overlap as well. Once the two windows
are equal, all later output is equal too, and the worker's output and decoder are adopted.
"""

import contextlib
import itertools
from collections import deque
from collections.abc import Generator, Iterator
from functools import cache, partial
from typing import Any, NamedTuple

import numpy as np

from ...core.array_types import HostArray
from ...core.threads import map_in_order
from ...io.compression import import_zlib
from ...io.source import Source

_RAW_DEFLATE_WBITS = -15
_WINDOW_BYTES = 32 << 10
_ZERO_WINDOW = bytes(_WINDOW_BYTES)
_CHUNK_BYTES = 4 << 20
_OVERLAP_BYTES = 192 << 10
_OVERLAP_STEP_BYTES = 32 << 10  # The windows are compared after each of these.
_SEARCH_BYTES = 32 << 10
_FIRST_READ_BYTES = 64 << 10
_PROBE_BYTES = 2048  # A false block boundary nearly always fails within this much input.
_MIN_BLOCK_HEADER_BYTES = 8  # A dynamic block's header is longer, so these bytes give no output.
_CODE_LENGTHS_END = 10  # The code length alphabet's lengths end within this many bytes of a block.
_MAX_OUTPUT_BYTES = 1 << 20
# The input of one call. Its output stays in the core's cache for the checksum, and is small enough
# for malloc to reuse the memory of earlier output, where a whole chunk's would need new pages.
_STEP_BYTES = 896 << 10
_MAX_THREADS = 8
_MAX_CANDIDATES = 4000
_MAX_CONSECUTIVE_MISSES = 3

_NON_FINAL_DYNAMIC_BLOCK = 0b100  # BFINAL = 0 and BTYPE = 2, least significant bit first.
_COMPLETE_KRAFT_SUM = 128
_DEFLATE_METHOD = 8
_PRESET_DICTIONARY_FLAG = 0x20
_ADLER_MODULUS = 65521


class InflateError(Exception):
    """The zlib stream is corrupt. The message does not name the file."""


class _Step(NamedTuple):
    """The output of a speculative decoder for one range of its input."""

    end: int
    """The file offset at which the range ends."""
    output: bytes
    checksum: int
    """The Adler-32 of `output`."""


class _SpeculativeChunk(NamedTuple):
    start: int
    """The file offset of the presumed block boundary."""
    steps: deque[_Step]
    decoder: Any


@cache
def _get_kraft_sums() -> HostArray:
    """Return the Kraft sum, in 128ths, of each combination of four 3-bit code lengths."""
    lengths = np.arange(1 << 12)[:, None] >> np.arange(0, 12, 3) & 7
    terms = np.where(lengths > 0, _COMPLETE_KRAFT_SUM >> lengths, 0)
    return np.asarray(terms.sum(axis=1), np.int16)


def _find_block_candidates(data: bytes) -> list[int]:
    """Return the offsets in `data` where a non-final dynamic block could start.

    Only byte-aligned blocks are found, which is one in eight. A candidate's code length alphabet
    must form a complete Huffman code.
    """
    octets = np.frombuffer(data, np.uint8)
    offsets = np.flatnonzero(octets[:-_CODE_LENGTHS_END] & 7 == _NON_FINAL_DYNAMIC_BLOCK)
    # Bits 16 to 79 of each header: the top bit of HCLEN, then up to 19 code lengths of 3 bits.
    words = np.ndarray((len(data) - 9,), "<i8", data, offset=2, strides=(1,))[offsets]
    length_counts = 4 + (octets[offsets + 1] >> 5) + 8 * (words & 1)
    lengths = words >> 1 & (1 << 3 * length_counts) - 1
    table = _get_kraft_sums()
    kraft_sums = sum(table.take(lengths >> shift & 0xFFF) for shift in range(0, 60, 12))
    return list(map(int, offsets[kraft_sums == _COMPLETE_KRAFT_SUM]))


def _inflate_speculatively(source: Source, chunk_offset: int) -> _SpeculativeChunk | None:
    """Inflate a chunk from its first plausible block boundary. Return None if that fails."""
    zlib = import_zlib()
    data = memoryview(source.read(chunk_offset, _CHUNK_BYTES))
    candidates = (
        base + offset
        for base in range(0, _CHUNK_BYTES // 2, _SEARCH_BYTES)
        for offset in _find_block_candidates(
            data[base : base + _SEARCH_BYTES + _CODE_LENGTHS_END].tobytes()
        )
    )
    for start in itertools.islice(candidates, _MAX_CANDIDATES):
        decoder = zlib.decompressobj(_RAW_DEFLATE_WBITS, _ZERO_WINDOW)
        overlap_end = start + _OVERLAP_BYTES
        with contextlib.suppress(zlib.error):
            position = start + _PROBE_BYTES
            output = decoder.decompress(data[start:position], 4 * _OVERLAP_BYTES)
            if decoder.eof or decoder.unconsumed_tail:
                continue
            steps = deque([_Step(chunk_offset + position, output, zlib.adler32(output))])
            output_bytes = len(output)
            for end in (
                *range(start + _OVERLAP_STEP_BYTES, overlap_end, _OVERLAP_STEP_BYTES),
                *range(overlap_end, _CHUNK_BYTES, _STEP_BYTES),
                _CHUNK_BYTES,
            ):
                # Data that compresses by 2:1 has too many repeats for the window to converge.
                max_bytes = 2 * (_OVERLAP_BYTES if end <= overlap_end else _CHUNK_BYTES)
                if output_bytes >= max_bytes:
                    return None
                output = decoder.decompress(data[position:end], max_bytes - output_bytes)
                position, output_bytes = end, output_bytes + len(output)
                if decoder.eof and end <= overlap_end:
                    break
                if decoder.eof or output_bytes == max_bytes:
                    return None
                steps.append(_Step(chunk_offset + end, output, zlib.adler32(output)))
            else:
                return _SpeculativeChunk(chunk_offset + start, steps, decoder)
    return None


def _slide_window(window: bytes, output: bytes) -> bytes:
    return (window + output[-_WINDOW_BYTES:])[-_WINDOW_BYTES:]


def _combine_checksums(first: int, second: int, second_bytes: int) -> int:
    """Return the Adler-32 of the concatenation of two byte strings, from the Adler-32 of each."""
    first_sum = (first & 0xFFFF) - 1
    low = (first_sum + (second & 0xFFFF)) % _ADLER_MODULUS
    high = ((first >> 16) + (second >> 16) + second_bytes * first_sum) % _ADLER_MODULUS
    return high << 16 | low


def _is_zlib_header(header: bytes) -> bool:
    return (
        len(header) == 2
        and header[0] & 0x0F == _DEFLATE_METHOD
        and not header[1] & _PRESET_DICTIONARY_FLAG
        and int.from_bytes(header) % 31 == 0
    )


def try_inflate_stream(stream: bytes, max_bytes: int) -> bytes | None:
    """Return the content of the zlib `stream`, or None if it is corrupt or exceeds `max_bytes`."""
    if not _is_zlib_header(stream[:2]):
        return None
    zlib = import_zlib()
    decoder = zlib.decompressobj(_RAW_DEFLATE_WBITS)
    try:
        data: bytes = decoder.decompress(memoryview(stream)[2:], max_bytes + 1)
    except zlib.error:
        return None
    is_complete = decoder.eof and len(data) <= max_bytes
    return data if is_complete and decoder.unused_data == zlib.adler32(data).to_bytes(4) else None


class Inflater:
    """Inflates the zlib stream between the offsets `start` and `end` of `source`.

    Attributes:
        position: The offset up to which the input has been consumed.
    """

    def __init__(self, source: Source, start: int, end: int, thread_count: int) -> None:
        self._source = source
        self._end = end
        self._thread_count = min(thread_count, _MAX_THREADS)
        self._decoder: Any = import_zlib().decompressobj(_RAW_DEFLATE_WBITS)
        self._checksum = 1
        self.position = start

    def iter_blocks(self) -> Generator[bytes, None, None]:
        """Yield the output in order, and verify its checksum after the last block.

        Raises:
            InflateError: The stream is corrupt or incomplete.
        """
        zlib = import_zlib()
        header = self._source.read(self.position, 2)
        if not _is_zlib_header(header):
            raise InflateError(f"it starts with 0x{header.hex()}, expected a zlib header")
        self.position += len(header)
        try:
            yield from self._iter_unverified_blocks()
        except zlib.error as error:
            raise InflateError(f"invalid deflate data before byte {self.position}") from error
        if not self._decoder.eof:
            raise InflateError(f"the zlib stream is incomplete at its end, byte {self._end}")
        trailer = (self._decoder.unused_data + self._source.read(self.position, 4))[:4]
        if trailer != (checksum := self._checksum).to_bytes(4):
            raise InflateError(f"its checksum is 0x{checksum:08x}, expected 0x{trailer.hex()}")

    def _iter_unverified_blocks(self) -> Generator[bytes, None, None]:
        # No thread starts for a consumer that reads only the variable's header.
        yield from self._inflate_until(min(self.position + _FIRST_READ_BYTES, self._end))
        thread_count = self._thread_count
        offsets = range(self.position + _CHUNK_BYTES // 4, self._end - _CHUNK_BYTES, _CHUNK_BYTES)
        if thread_count > 1 and offsets:
            inflate_chunk = partial(_inflate_speculatively, self._source)
            chunks = map_in_order(inflate_chunk, offsets, thread_count, thread_count)
            miss_count = 0
            with contextlib.closing(chunks):
                for chunk in chunks:
                    is_adopted = chunk is not None and (yield from self._synchronize_chunk(chunk))
                    miss_count = 0 if is_adopted else miss_count + 1
                    if miss_count == _MAX_CONSECUTIVE_MISSES:
                        break
        yield from self._inflate_until(self._end)

    def _synchronize_chunk(self, chunk: _SpeculativeChunk) -> Generator[bytes, None, bool]:
        """Inflate the overlap of `chunk` until it matches. If it does, adopt it and return True."""
        yield from self._inflate_until(chunk.start + _MIN_BLOCK_HEADER_BYTES)
        steps, window, speculative_window, length_difference = chunk.steps, b"", b"", 0
        while length_difference or len(window) < _WINDOW_BYTES or window != speculative_window:
            step = steps.popleft()
            if step.end > chunk.start + _OVERLAP_BYTES:
                return False
            speculative_window = _slide_window(speculative_window, step.output)
            length_difference -= len(step.output)
            for block in self._inflate_until(step.end):
                window = _slide_window(window, block)
                length_difference += len(block)
                yield block
            if self._decoder.eof:
                return False
        self._decoder = chunk.decoder
        while steps:  # Each output is freed as soon as it is consumed.
            self.position, output, checksum = steps.popleft()
            self._checksum = _combine_checksums(self._checksum, checksum, len(output))
            yield output
        return True

    def _inflate_until(self, end: int) -> Iterator[bytes]:
        while self.position < end and not self._decoder.eof:
            nbytes = min(_MAX_OUTPUT_BYTES // 2, end - self.position)
            data = self._source.read(self.position, nbytes)
            self.position += len(data)
            while not self._decoder.eof:
                block = self._decoder.decompress(data, _MAX_OUTPUT_BYTES)
                self._checksum = import_zlib().adler32(block, self._checksum)
                yield block
                data = self._decoder.unconsumed_tail
                if not data and len(block) < _MAX_OUTPUT_BYTES:
                    break

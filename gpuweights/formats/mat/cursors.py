"""Cursors over the bytes of one MAT v5 variable, either uncompressed or inflated on demand."""

from collections.abc import Iterator

import numpy as np

from ...core.array_types import HostArray
from ...core.dtypes import DType
from ...errors import FormatError
from ...io.cursor import Cursor
from ...io.source import Source
from .values import LimitTracker

TAG_BYTES = 8
"""The size of an element's type and length, and also the alignment of elements."""
_BLOCK_BYTES = 1 << 20
_WINDOW_BYTES = 2 << 10


class FileCursor(Cursor):
    """Reads an uncompressed variable. `position` is a file offset, and can move backward."""

    source: Source

    def seek(self, position: int) -> None:
        self.position = position

    def iter_blocks(self, start: int, element_count: int, dtype: DType) -> Iterator[HostArray]:
        """Yield the `element_count` elements at the position `start`, in flat blocks."""
        end = start + element_count * dtype.itemsize
        for offset in range(start, end, _BLOCK_BYTES):
            yield np.frombuffer(self.source.read(offset, min(_BLOCK_BYTES, end - offset)), dtype)


class InflatingCursor:
    """Reads the compressed variable between the file offsets `start` and `end`.

    `position` is an offset in the inflated data, and moves only forward.
    """

    def __init__(
        self, source: Source, start: int, end: int, tracker: LimitTracker, thread_count: int
    ) -> None:
        from .inflate import Inflater

        self._inflater = Inflater(source, start + TAG_BYTES, end, thread_count)
        self._blocks = self._inflater.iter_blocks()
        self._error_prefix = f"{source.name}: the compressed variable at byte {start} is corrupt"
        self._tracker = tracker
        self._block = memoryview(b"")
        self.position = 0

    @property
    def file_position(self) -> int:
        return self._inflater.position

    def get_window(self, position: int, min_bytes: int) -> tuple[bytes, int]:
        """Advance to `position`, and return it with the next bytes that are already inflated.

        There can be fewer than `min_bytes`: inflating ahead could raise an error too early.
        """
        self.seek(position)
        return self._block[: max(min_bytes, _WINDOW_BYTES)].tobytes(), position

    def _inflate_next_block(self) -> bool:
        """Replace the current block. Return False at the end of the stream."""
        from .inflate import InflateError

        try:
            block = next(filter(None, self._blocks), b"")
        except InflateError as error:
            raise FormatError(f"{self._error_prefix}: {error}") from None
        self._tracker.add_usage("stream_bytes", len(block))
        self._block = memoryview(block)
        return bool(block)

    def _read_partial(self, max_bytes: int, itemsize: int = 1) -> memoryview:
        """Return 1 to `max_bytes` bytes: a multiple of `itemsize`, if the block has that many."""
        if not (self._block or self._inflate_next_block()):
            raise FormatError(
                f"{self._error_prefix}: it ends before its content does: it inflates to "
                f"{self.position:,} bytes, expected at least {self.position + max_bytes:,}"
            )
        nbytes = min(max_bytes, len(self._block))
        if nbytes > itemsize:
            nbytes -= nbytes % itemsize
        data, self._block = self._block[:nbytes], self._block[nbytes:]
        self.position += nbytes
        return data

    def seek(self, position: int) -> None:
        if position < self.position:
            raise RuntimeError(
                f"cannot seek back from {self.position} to {position} in a compressed variable"
            )
        while self.position < position:
            self._read_partial(position - self.position)

    def read(self, count: int) -> bytes:
        parts, end = [], self.position + count
        while self.position < end:
            parts.append(self._read_partial(end - self.position))
        return b"".join(parts)

    def iter_blocks(self, start: int, element_count: int, dtype: DType) -> Iterator[HostArray]:
        """Yield the `element_count` elements at the position `start`, in flat blocks."""
        self.seek(start)
        itemsize = dtype.itemsize
        end = start + element_count * itemsize
        while self.position < end:
            data: bytes | memoryview = self._read_partial(end - self.position, itemsize)
            if len(data) < itemsize:  # The element straddles two blocks.
                data = bytes(data) + self.read(itemsize - len(data))
            yield np.frombuffer(data, dtype)

    def verify_checksum(self, end: int) -> None:
        """Inflate the remainder of the stream. Only padding may follow the position `end`."""
        self.seek(end)
        trailing_bytes = len(self._block)
        while trailing_bytes < TAG_BYTES and self._inflate_next_block():
            trailing_bytes += len(self._block)
        if trailing_bytes >= TAG_BYTES:
            raise FormatError(
                f"{self._error_prefix}: it inflates to more than the {end:,} bytes that it declares"
            )

    def close(self) -> None:
        """Stop the inflater's threads."""
        self._blocks.close()


type VariableCursor = FileCursor | InflatingCursor

"""Buffered sequential reads, for parsers of headers and other small fields."""

from .source import Source
from .stream import Stream

_MIN_READ_AHEAD_BYTES = 2 << 10
_MAX_READ_AHEAD_BYTES = 64 << 10


class Cursor:
    """A position in a `Source` or a `Stream`, with a read-ahead window.

    The window doubles while the reads are sequential, and shrinks after a long seek, so a parser
    that skips large tensors reads little more than their headers.

    Attributes:
        source: the input.
        position: the offset of the next byte. Assign it to seek in a `Source`.
    """

    def __init__(self, source: Source | Stream, position: int = 0) -> None:
        self.source = source
        self.position = position
        self._window = source.prefix
        self._window_offset = 0
        if isinstance(source, Stream):
            if position < source.position:
                raise ValueError(f"{source.name} is at byte {source.position}, past {position}")
            source.read(position - source.position)

    def get_window(self, offset: int, min_bytes: int) -> tuple[bytes, int]:
        """Return a buffer that contains `min_bytes` at `offset`, or extends to the source's end.

        A loop can keep the result in local variables, and call again only when it leaves the
        buffer. `position` does not change.

        Returns:
            The buffer, and the offset of its first byte in the source.

        Raises:
            TypeError: the source is a `Stream`.
        """
        source, window, start = self.source, self._window, self._window_offset
        if isinstance(source, Stream):
            raise TypeError(f"{source.name} is a stream, which has no random access")
        end = start + len(window)
        if offset < start or (offset + min_bytes > end and end < source.size):
            read_ahead = _MIN_READ_AHEAD_BYTES
            if start <= offset <= end + _MIN_READ_AHEAD_BYTES:
                read_ahead = min(2 * len(window), _MAX_READ_AHEAD_BYTES)
            self._window = source.read(offset, max(read_ahead, min_bytes))
            self._window_offset = offset
        return self._window, self._window_offset

    def peek(self, count: int) -> bytes:
        """Return the next `count` bytes, or fewer at the end, without advancing."""
        if isinstance(self.source, Stream):
            return self.source.peek(count)
        window, window_offset = self.get_window(self.position, count)
        index = self.position - window_offset
        return window[index : index + count]

    def read(self, count: int) -> bytes:
        """Return the next `count` bytes, or fewer at the end, and advance past them."""
        index = self.position - self._window_offset
        if isinstance(self.source, Stream):
            data = self.source.read(count)
        elif 0 <= index <= len(self._window) - count:
            data = self._window[index : index + count]
        else:
            data = self.peek(count)
        self.position += len(data)
        return data

    def skip(self, count: int) -> None:
        """Advance by `count` bytes, without checking that the source has them."""
        if isinstance(self.source, Stream):
            self.source.read(count)
        self.position += count

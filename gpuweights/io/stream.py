"""Sequential input: pipes, file objects and gzip, and spooling them to a temporary file."""

import contextlib
import io
import os
from collections.abc import Iterator
from functools import cached_property
from typing import Any

from ..core.limits import Limits
from ..errors import FormatError
from .source import PREFIX_BYTES, FileSource, Source

_SPOOL_BLOCK_BYTES = 1 << 20


class Stream:
    """The bytes of `file`, which can be read only once and in order.

    Attributes:
        name: the input's name in error messages, already escaped.
        path: the path that the caller passed, or None for a buffer or a file object.
        position: the number of bytes consumed.
    """

    path: str | None = None

    def __init__(self, name: str, file: Any, limits: Limits, size: int | None = None) -> None:
        self.name = name
        self.position = 0
        self._size = size
        self._file = file
        self._limits = limits
        self._peeked = b""

    @cached_property
    def prefix(self) -> bytes:
        """The first `PREFIX_BYTES` bytes. The first access must precede the first `read`."""
        return self.peek(PREFIX_BYTES)

    def peek(self, count: int) -> bytes:
        """Return the next `count` bytes, or fewer at the end, without consuming them."""
        parts = [self._peeked] if self._peeked else []
        missing_count = count - len(self._peeked)
        while missing_count > 0 and (part := self._read_file(missing_count)):
            parts.append(part)
            missing_count -= len(part)
        self._peeked = b"".join(parts)
        return self._peeked[:count]

    def read(self, count: int) -> bytes:
        """Consume and return the next `count` bytes, or fewer at the end.

        Raises:
            LimitError: the total exceeds `Limits.stream_bytes`.
        """
        data = self.peek(count)
        self._peeked = self._peeked[len(data) :]
        self.position += len(data)
        self._limits.check_usage("stream_bytes", self.position, f"{self.name}: bytes read")
        return data

    def get_progress(self) -> tuple[int, int]:
        """Return the consumed bytes and the total bytes. For a pipe, the two are equal."""
        return self.position, self._size or self.position

    def _read_file(self, count: int) -> bytes:
        data = self._file.read(count)
        if data is None:
            raise BlockingIOError(f"{self.name} is non-blocking and has no data ready")
        if isinstance(data, str):
            raise TypeError(f"{self.name} is open in text mode; open it with 'rb'")
        return bytes(data)


class GzipStream(Stream):
    """The decompressed content of `compressed`. The checksum is verified when the end is read."""

    def __init__(self, compressed: Stream, limits: Limits) -> None:
        import zlib

        from .compression import import_gzip, import_zlib

        gzip = import_gzip()
        file = gzip.GzipFile(fileobj=_StreamFile(compressed), mode="rb")
        super().__init__(compressed.name, file, limits)
        self._compressed = compressed
        self._gzip_errors: tuple[type[Exception], ...] = (
            EOFError,
            gzip.BadGzipFile,
            import_zlib().error,
            zlib.error,
        )

    def get_progress(self) -> tuple[int, int]:
        return self._compressed.get_progress()

    def _read_file(self, count: int) -> bytes:
        try:
            return super()._read_file(count)
        except self._gzip_errors as error:
            raise FormatError(
                f"{self.name}: the gzip data is truncated or corrupt: {error}"
            ) from error


class _StreamFile(io.RawIOBase):
    """Adapts a `Stream` to the interface of a binary file."""

    def __init__(self, stream: Stream) -> None:
        self._stream = stream

    def readinto(self, buffer: Any) -> int:
        data = self._stream.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


@contextlib.contextmanager
def spool_to_file(source: Source | Stream) -> Iterator[Source]:
    """Yield `source` with random access. A stream is copied to an unnamed temporary file."""
    if isinstance(source, Source):
        yield source
        return
    import tempfile

    with tempfile.TemporaryFile() as file:
        while block := source.read(_SPOOL_BLOCK_BYTES):
            file.write(block)
        file.flush()
        spooled = FileSource(source.name, file.fileno(), os.fstat(file.fileno()))
        spooled.path = source.path
        yield spooled

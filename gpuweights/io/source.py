"""Random-access input: a regular file, or a buffer in memory."""

import io
import mmap
import os
from functools import cached_property
from typing import Any

import numpy as np

from ..errors import FormatError

PREFIX_BYTES = 1 << 16
"""The size of an input's `prefix`, from which its format and dialect are detected."""
_SAMPLE_BYTES = 4096


class Source:
    """Bytes that can be read at any offset.

    Attributes:
        name: the input's name in error messages, already escaped.
        path: the path that the caller passed, or None for a buffer or a file object.
        size: the offset at which the bytes end.
        fd: the descriptor that native code reads, or -1 if the bytes are in memory.
        base: the file offset or the address that corresponds to offset 0.
    """

    name: str
    path: str | None = None
    size: int
    fd: int
    base: int

    @cached_property
    def prefix(self) -> bytes:
        """The first `PREFIX_BYTES` bytes, or all of a shorter input."""
        return self.read(0, PREFIX_BYTES)

    def read(self, offset: int, count: int) -> bytes:
        """Return `count` bytes at `offset`, or fewer at the end of the input.

        Raises:
            FormatError: the file is shorter than when it was opened.
        """
        raise NotImplementedError

    def read_into(self, offset: int, buffer: memoryview) -> int:
        """Fill `buffer` with the bytes at `offset`, and return their count. See `read`."""
        data = self.read(offset, len(buffer))
        buffer[: len(data)] = data
        return len(data)

    def get_view(self, offset: int, count: int) -> memoryview:
        """Return a read-only view of `count` bytes at `offset`, valid while it is referenced."""
        raise NotImplementedError

    def check_unchanged(self) -> None:
        """Raise `FormatError` if the file has been written to since it was opened."""


class MemorySource(Source):
    """A `buffer` that holds the bytes of an input from offset `origin` onwards."""

    def __init__(self, name: str, buffer: Any, origin: int = 0) -> None:
        self._view = memoryview(buffer).cast("B")
        self._origin = origin
        self.name = name
        self.size = origin + len(self._view)
        self.fd = -1
        self.base = np.frombuffer(self._view, np.uint8).ctypes.data - origin

    def read(self, offset: int, count: int) -> bytes:
        start = offset - self._origin
        return self._view[start : start + count].tobytes()

    def get_view(self, offset: int, count: int) -> memoryview:
        return self._view[offset - self._origin :][:count].toreadonly()

    def release(self) -> None:
        """Release the buffer, so that its owner can close or resize it."""
        self._view.release()


class FileSource(Source):
    """The regular file `fd`, whose `os.fstat` is `status`, from offset `start` onwards.

    The file is read and not mapped, so truncating it causes an error and not SIGBUS.
    """

    def __init__(self, name: str, fd: int, status: os.stat_result, start: int = 0) -> None:
        self.name = name
        self.fd = fd
        self.base = start
        self.size = max(0, status.st_size - start)
        self._status = status
        self._attributes = self._get_attributes(status)
        self.prefix = self.read(0, PREFIX_BYTES)
        self._suffix = self._read_suffix()

    def _get_attributes(self, status: os.stat_result) -> tuple[object, ...]:
        """Return what can change ctime without a write: the link count, mode, owner and path."""
        try:
            path = os.readlink(f"/proc/self/fd/{self.fd}")
        except OSError:
            path = None
        return status.st_nlink, status.st_mode, status.st_uid, status.st_gid, path

    def _read_suffix(self) -> bytes:
        return os.pread(self.fd, _SAMPLE_BYTES, max(0, self._status.st_size - _SAMPLE_BYTES))

    def read(self, offset: int, count: int) -> bytes:
        count = min(count, self.size - offset)
        if count <= 0:
            return b""
        data = os.pread(self.fd, count, self.base + offset)
        if len(data) < count:
            raise self._make_changed_error()
        return data

    def read_into(self, offset: int, buffer: memoryview) -> int:
        buffer = buffer[: max(0, self.size - offset)]
        if os.preadv(self.fd, [buffer], self.base + offset) < len(buffer):
            raise self._make_changed_error()
        return len(buffer)

    @cached_property
    def _mapping(self) -> memoryview:
        return memoryview(mmap.mmap(self.fd, 0, access=mmap.ACCESS_READ))

    def get_view(self, offset: int, count: int) -> memoryview:
        self.check_unchanged()
        return self._mapping[self.base + offset :][:count]

    def check_unchanged(self) -> None:
        """Compare the size, mtime and ctime. A writer can restore mtime (`cp -p`), but not ctime.

        Renaming, unlinking, linking and chmod change ctime too, and leave the data valid. A new
        ctime is accepted if one of them accounts for it and both ends of the file are the same.
        """
        previous, status = self._status, os.fstat(self.fd)
        if status.st_size != previous.st_size or status.st_mtime_ns != previous.st_mtime_ns:
            raise self._make_changed_error()
        if status.st_ctime_ns == previous.st_ctime_ns:
            return
        attributes = self._get_attributes(status)
        if (
            attributes == self._attributes
            or self.read(0, _SAMPLE_BYTES) != self.prefix[:_SAMPLE_BYTES]
            or self._read_suffix() != self._suffix
        ):
            raise self._make_changed_error()
        # One statement with no call, so that a concurrent fork sees both updates or neither.
        self._status, self._attributes = status, attributes

    def _make_changed_error(self) -> FormatError:
        return FormatError(f"{self.name}: the file changed while it was being read")


class SourceFile(io.RawIOBase):
    """Adapts a `Source` to the interface of a seekable binary file."""

    def __init__(self, source: Source) -> None:
        self._source = source
        self._position = 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        position = offset + (0, self._position, self._source.size)[whence]
        self._position = max(position, 0)  # As BytesIO does.
        return self._position

    def read(self, size: int = -1) -> bytes:
        data = self._source.read(self._position, self._source.size if size < 0 else size)
        self._position += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        count = self._source.read_into(self._position, memoryview(buffer))
        self._position += count
        return count

"""Writes files: atomic replacement of a path, and complete writes to any file object."""

import contextlib
import errno
import io
import os
import stat
import sys
from collections.abc import Iterable, Iterator
from typing import IO, Any

import numpy as np

from ..core.array_types import HostArray
from ..core.host_memory import get_address, request_huge_pages

_DESCRIPTOR_DIRECTORY = "/proc/self/fd"
_MAX_SYMLINK_DEPTH = 40  # The Linux kernel's limit.
_MIN_HUGE_BUFFER_BYTES = 4 << 20


class OutputStream(io.RawIOBase):
    """Wraps a caller's file object, which may write partially or retain the buffer it receives."""

    def __init__(self, file: Any) -> None:
        self._file = file
        self._advised_bytes = 0
        # The built-in file types never retain a buffer, so they need no copy.
        self._is_builtin = isinstance(file, io.IOBase) and type(file).__module__ == "_io"

    def writable(self) -> bool:
        return True

    def write(self, data: Any) -> int:
        """Write all of the contiguous buffer `data`, and return its size in bytes.

        Raises:
            BlockingIOError: the file accepts no bytes.
        """
        view = memoryview(data).cast("B")
        offset = 0
        while offset < len(view):
            count = self._file.write(view[offset:] if self._is_builtin else view[offset:].tobytes())
            if count == 0 or (count is None and isinstance(self._file, io.RawIOBase)):
                raise BlockingIOError(f"the output accepted {offset} of {len(view)} bytes")
            offset = len(view) if count is None else offset + count
        if type(self._file) is io.BytesIO:
            self._request_huge_pages()
        return offset

    def _request_huge_pages(self) -> None:
        """A growing `BytesIO` spends most of its time on page faults. This is only a hint."""
        capacity = sys.getsizeof(self._file) - sys.getsizeof(io.BytesIO())
        if capacity > max(self._advised_bytes, _MIN_HUGE_BUFFER_BYTES):
            self._advised_bytes = capacity
            with self._file.getbuffer() as buffer:
                request_huge_pages(get_address(buffer), capacity)

    def write_arrays(self, arrays: Iterable[HostArray]) -> None:
        """Write the bytes of each of the flat, contiguous `arrays`."""
        for array in arrays:
            self.write(array.view(np.uint8))


def find_descriptor(path: str | os.PathLike[str]) -> int | None:
    """Return the open descriptor that `path` names, such as 1 for `/dev/stdout`, or None."""
    link = os.fsdecode(path)
    for _ in range(_MAX_SYMLINK_DEPTH):
        if not os.path.islink(link):
            break
        directory, name = os.path.split(link)
        if os.path.realpath(directory) == os.path.realpath(_DESCRIPTOR_DIRECTORY):
            return int(name)
        link = os.path.join(directory, os.readlink(link))
    return None


@contextlib.contextmanager
def open_atomic(path: str | os.PathLike[str]) -> Iterator[IO[bytes]]:
    """Open a temporary file that replaces `path` if the `with` block ends without an error.

    As with the built-in `open`, a symbolic link is followed and an existing file's permissions are
    kept. A pipe or device is written directly. A path such as `/dev/stdout` is written through its
    descriptor, even if that refers to a regular file.

    Raises:
        OSError: `path` is not writable, or the temporary file cannot be created.
    """
    if (descriptor := find_descriptor(path)) is not None:
        with open(os.dup(descriptor), "wb") as stream:
            yield stream
        return
    try:
        old_status = os.stat(path)
    except FileNotFoundError:
        old_status = None
    if old_status and not stat.S_ISREG(old_status.st_mode):
        with open(path, "wb") as stream:
            yield stream
        return
    if old_status and not os.access(path, os.W_OK):
        raise PermissionError(errno.EACCES, os.strerror(errno.EACCES), os.fspath(path))
    final_path = os.path.realpath(path)
    directory = os.path.dirname(final_path)
    temporary_path = os.path.join(directory, f".gpuweights-{os.urandom(8).hex()}.partial")
    try:
        unnamed_file = _open_unnamed(directory)
        file = unnamed_file or open(temporary_path, "xb")  # noqa: SIM115
    except OSError as error:
        raise OSError(error.errno, error.strerror, final_path) from None
    try:
        with file:
            if old_status:
                os.fchmod(file.fileno(), stat.S_IMODE(old_status.st_mode))
                with contextlib.suppress(OSError):  # Only root may change the owner.
                    os.fchown(file.fileno(), old_status.st_uid, old_status.st_gid)
            yield file
            file.flush()
            if old_status:  # A power failure must not replace a complete file with an empty one.
                os.fsync(file.fileno())
            if unnamed_file:
                _link_descriptor(file.fileno(), temporary_path)
        os.replace(temporary_path, final_path)
    except BaseException:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(temporary_path)
        raise


def _open_unnamed(directory: str) -> IO[bytes] | None:
    """Open a file in `directory` that the kernel deletes if the process dies before linking it.

    Returns None if the file system lacks O_TMPFILE, or if /proc is not mounted.
    """
    if not os.path.isdir(_DESCRIPTOR_DIRECTORY):
        return None
    try:
        return open(os.open(directory, os.O_TMPFILE | os.O_WRONLY, 0o666), "wb")
    except OSError:
        return None


def _link_descriptor(descriptor: int, path: str) -> None:
    """Give the unnamed file `descriptor` the name `path`."""
    # With a directory descriptor, every Python version calls linkat, which follows the /proc link.
    directory = os.open(_DESCRIPTOR_DIRECTORY, os.O_PATH)
    try:
        os.link(str(descriptor), path, src_dir_fd=directory)
    finally:
        os.close(directory)

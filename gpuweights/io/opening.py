"""Opens a caller's path, buffer or file object as a `Source` or a `Stream`."""

import io
import os
import stat
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import IO, Any

from ..core.limits import Limits
from ..core.messages import escape_unprintable
from .source import FileSource, MemorySource, Source, SourceFile
from .stream import GzipStream, Stream

_GZIP_MAGIC = b"\x1f\x8b"

type _Cleanups = list[Callable[[], object]]


def get_source_name(source: Any) -> str:
    """Return the escaped name of a path, buffer or file object, for error messages."""
    if isinstance(source, str | os.PathLike):
        name = os.fsdecode(source)
    else:
        name = getattr(source, "name", "")
    if name and isinstance(name, str):
        return escape_unprintable(name)
    return "<file object>" if hasattr(source, "read") else "<buffer>"


class OpenResource[Resource]:
    """A context manager that yields `resource`, and then runs the `cleanups` in reverse order.

    It costs a fraction of a generator or an `ExitStack`, which matters for a small file.
    """

    def __init__(self, resource: Resource, cleanups: _Cleanups) -> None:
        self.resource = resource
        self.cleanups = cleanups

    def __enter__(self) -> Resource:
        return self.resource

    def __exit__(self, *error: object) -> None:
        _run_cleanups(self.cleanups)


def _run_cleanups(cleanups: _Cleanups) -> None:
    try:
        while cleanups:
            cleanups.pop()()
    finally:
        if cleanups:  # One of them raised.
            _run_cleanups(cleanups)


def open_source(source: Any, limits: Limits) -> OpenResource[Source | Stream]:
    """Open an input, and decompress it if it starts with the gzip magic number.

    Args:
        source: a path, a buffer, or a binary file object, which is read from its position.
        limits: bounds the bytes that are read from a stream.

    Returns:
        A context manager for a `Source` if the input is an uncompressed buffer or regular file, and
        otherwise for a `Stream`.

    Raises:
        TypeError: `source` has another type, or is open in text mode.
        OSError: the path cannot be opened.
    """
    cleanups: _Cleanups = []
    try:
        path = None
        if isinstance(source, (str, os.PathLike)):
            path = os.fsdecode(source)
            opened = _open_path(path, limits, cleanups)
        else:
            opened = _open_object(source, limits, cleanups)
        if opened.prefix.startswith(_GZIP_MAGIC):
            if isinstance(opened, Source):
                opened = Stream(opened.name, SourceFile(opened), limits, opened.size)
            opened = GzipStream(opened, limits)
        opened.path = path
        return OpenResource(opened, cleanups)
    except BaseException:
        _run_cleanups(cleanups)
        raise


def read_prefix(source: Source | Stream, count: int) -> bytes:
    """Return the first `count` bytes of `source`. A stream must be unread, and stays so."""
    if count <= len(source.prefix):
        return source.prefix[:count]
    return source.peek(count) if isinstance(source, Stream) else source.read(0, count)


def _open_path(path: str, limits: Limits, cleanups: _Cleanups) -> Source | Stream:
    try:
        file = io.FileIO(path)
    except OSError as error:
        error.filename = str(Path(path).absolute())
        raise
    cleanups.append(file.close)
    name, fd = escape_unprintable(path), file.fileno()
    status = os.fstat(fd)
    if stat.S_ISREG(status.st_mode):
        return FileSource(name, fd, status)
    return Stream(name, io.BufferedReader(file), limits)


def _open_object(source: Any, limits: Limits, cleanups: _Cleanups) -> Source | Stream:
    name = get_source_name(source)
    if isinstance(source, io.TextIOBase):
        raise TypeError(f"{name} is open in text mode; open it with 'rb'")
    if type(source) is io.BytesIO:
        start = source.tell()
        source.seek(0, os.SEEK_END)
        source = memoryview(source.getvalue())[start:]
    try:
        view = memoryview(source)
    except TypeError:
        if not hasattr(source, "read"):
            raise TypeError(
                f"source must be a path, a buffer or a binary file, not {type(source).__name__}"
            ) from None
        return _open_file_object(name, source, limits, cleanups)
    cleanups.append(view.release)
    memory = MemorySource(name, view if view.c_contiguous and view.nbytes else view.tobytes())
    cleanups.append(memory.release)
    return memory


def _open_file_object(
    name: str, file: IO[bytes], limits: Limits, cleanups: _Cleanups
) -> Source | Stream:
    # Having a fileno() is not enough: that of gzip.open() refers to the compressed bytes.
    is_os_file = type(getattr(file, "raw", file)) is io.FileIO and file.readable()
    if not (is_os_file and stat.S_ISREG(os.fstat(file.fileno()).st_mode)):
        return Stream(name, file, limits)
    start = file.tell()
    file.flush()
    file.seek(0, os.SEEK_END)
    fd = os.dup(file.fileno())
    cleanups.append(partial(os.close, fd))
    return FileSource(name, fd, os.fstat(fd), start)

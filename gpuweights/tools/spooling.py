"""Copies a pipe to a temporary file, for a command that reads its input more than once."""

import contextlib
import io
import os
import stat
import tempfile
from collections.abc import Iterator
from typing import IO, Any

from ..core.limits import Limits
from ..io.opening import get_source_name

_CHUNK_BYTES = 1 << 20


def is_stream(source: Any) -> bool:
    """Return whether `source` is a file object, or a path that cannot be read a second time."""
    if not isinstance(source, str | os.PathLike):
        return hasattr(source, "read")
    mode = os.stat(source).st_mode
    return not (stat.S_ISREG(mode) or stat.S_ISDIR(mode))


@contextlib.contextmanager
def open_seekable(source: Any, limits: Limits) -> Iterator[IO[bytes]]:
    """Open a path or a binary file object as a seekable file of the same name.

    Raises:
        LimitError: a stream is longer than `limits.stream_bytes`.
    """
    with contextlib.ExitStack() as stack:
        file = source if hasattr(source, "read") else stack.enter_context(open(source, "rb"))
        if not is_stream(source):
            yield file
            return
        source_name = get_source_name(source)
        temporary = stack.enter_context(tempfile.TemporaryFile(buffering=0))
        temporary.name = source_name  # Error messages show this name.
        copy = stack.enter_context(io.BufferedRandom(temporary))
        while chunk := file.read(_CHUNK_BYTES):
            limits.check_usage(
                "stream_bytes", copy.tell() + len(chunk), f"{source_name}: bytes read"
            )
            copy.write(chunk)
        copy.seek(0)
        yield copy

"""Opens the data files that a model refers to, and confines them to the model's directory."""

import os
import stat
from pathlib import Path, PureWindowsPath
from typing import IO

from ..core.messages import quote
from ..errors import FormatError


def open_external_file(
    model_path: str | os.PathLike[str], source_name: str, location: str
) -> IO[bytes]:
    """Open a model's data file for reading.

    A symbolic link must resolve to a path under the model's directory, or under the directory that
    `model_path` itself resolves into: a Hugging Face cache stores each file as a link to a blob.

    Args:
        model_path: the path of the model file.
        source_name: the model's name in error messages.
        location: the data file's path relative to the model's directory, with either separator.

    Returns:
        The open file.

    Raises:
        FormatError: `location` is outside those directories, or is not a regular file.
        OSError: the file cannot be opened.
    """
    relative = PureWindowsPath(location)
    path = Path(os.fsdecode(model_path)).absolute()
    roots = Path(os.path.realpath(path.parent)), Path(os.path.realpath(path)).parent
    resolved = None
    if "\0" not in location and not relative.anchor and ".." not in relative.parts:
        resolved = Path(os.path.realpath(path.parent.joinpath(*relative.parts)))
    context = f"{source_name}: its data file {quote(location)}"
    if resolved is None or not any(resolved.is_relative_to(root) for root in roots):
        raise FormatError(f"{context} is outside the model's directory")
    # Without O_NONBLOCK, opening a named pipe would block indefinitely.
    descriptor = os.open(resolved, os.O_RDONLY | os.O_NONBLOCK | os.O_NOFOLLOW)
    if not stat.S_ISREG(os.fstat(descriptor).st_mode):
        os.close(descriptor)
        raise FormatError(f"{context} is not a regular file")
    return open(descriptor, "rb")

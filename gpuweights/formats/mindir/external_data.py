"""Opens the data files of a MindIR model with separated weights, and validates them.

A data file has no magic number, tensor count or checksum. Only its 64-byte header can be checked,
and that it ends at the padding of its last tensor.
"""

import contextlib
import errno
from collections.abc import Mapping
from pathlib import PureWindowsPath
from typing import IO, Any

from ...core.arithmetic import round_up
from ...core.limits import Limits
from ...core.messages import escape_unprintable, format_list, quote
from ...errors import FormatError, MismatchError
from ...io.external_data import open_external_file
from ...io.opening import open_source
from ...io.source import Source
from ...io.stream import spool_to_file

DATA_HEADER = b"\1" + bytes(63)
"""The first byte is 1 for little-endian data."""
_TENSOR_ALIGNMENT = 64
_NOT_FOUND_ERRNOS = (errno.ENOENT, errno.ENOTDIR, errno.ELOOP, errno.ENAMETOOLONG)


def open_data_files(
    stack: contextlib.ExitStack,
    model: Source,
    data_ends: Mapping[str, int],
    external_data: Any,
    limits: Limits,
) -> dict[str, Source]:
    """Open the data file for each location that a model refers to.

    Args:
        stack: Closes the files.
        model: The graph file.
        data_ends: For each location, the offset at which its last tensor ends.
        external_data: The caller's `weights=`: a source, a mapping from locations to sources, or
            None to resolve the locations relative to the path of `model`.
        limits: Applies to data that is read from a stream.

    Returns:
        A source for each location.

    Raises:
        MismatchError: `external_data` lacks a location, or a data file has the wrong size.
        FormatError: A data file is missing, or has the wrong header.
    """
    if external_data is not None and not isinstance(external_data, Mapping):
        if len(data_ends) > 1:
            raise MismatchError(
                f"{model.name}: its weights are in {len(data_ends)} data files "
                f"({_format_locations(data_ends)}), but weights= is a single source; pass a "
                "mapping from each location to its data"
            )
        external_data = dict.fromkeys(data_ends, external_data)
    sources = {}
    for location, end in data_ends.items():
        if external_data is not None:
            data = _lookup_data(external_data, model.name, location)
        elif model.path is not None:
            data = stack.enter_context(_open_data_file(model.path, model.name, location))
        else:
            raise MismatchError(
                f"{model.name}: its weights are separate, in {_format_locations(data_ends)}; "
                "pass them as weights="
            )
        source = stack.enter_context(spool_to_file(stack.enter_context(open_source(data, limits))))
        source.name = f"{model.name}: data {quote(location)}"
        _validate_data_file(source, round_up(end, _TENSOR_ALIGNMENT))
        sources[location] = source
    return sources


def _format_locations(data_ends: Mapping[str, int]) -> str:
    return format_list([quote(location) for location in data_ends])


def _open_data_file(model_path: str, source_name: str, location: str) -> IO[bytes]:
    try:
        return open_external_file(model_path, source_name, location)
    except OSError as error:
        if error.errno not in _NOT_FOUND_ERRNOS:
            raise
        raise FormatError(
            f"{source_name}: its data file {quote(location)} was not found in the model's "
            f"directory ({escape_unprintable(error.strerror or '')}); the data directory must "
            "keep the name that it was exported with"
        ) from None


def _lookup_data(external_data: Mapping[Any, Any], source_name: str, location: str) -> Any:
    path = PureWindowsPath(location)
    for key in (location, path.as_posix(), path.name):
        if key in external_data:
            return external_data[key]
    raise MismatchError(f"{source_name}: weights= has no entry for {quote(location)}")


def _validate_data_file(source: Source, expected_size: int) -> None:
    header = source.read(0, len(DATA_HEADER))
    if len(header) == len(DATA_HEADER) and header != DATA_HEADER:
        raise FormatError(
            f"{source.name} does not start with the header of little-endian MindIR data; "
            "it is another kind of file, has no header, or is encrypted"
        )
    if source.size != expected_size:
        cause = "truncated or another model's" if source.size < expected_size else "another model's"
        raise MismatchError(
            f"{source.name} has {source.size:,} bytes where the graph needs {expected_size:,}, "
            f"so it is {cause}"
        )

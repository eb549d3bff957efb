"""Detects an output that is the same file as an input, under any name or link."""

import os
import stat
from collections.abc import Iterable, Mapping
from pathlib import Path, PureWindowsPath
from typing import Any

from ..io.opening import get_source_name


def stat_file(file: Any) -> os.stat_result | None:
    """Return the status of a path or file object; None for a buffer or a missing file."""
    try:
        return os.stat(file if isinstance(file, str | os.PathLike) else file.fileno())
    except (AttributeError, OSError, ValueError):
        return None


def is_same_file(first: Any, second: Any) -> bool:
    """Return whether two paths or file objects refer to the same stored data.

    A pipe, socket or terminal stores nothing, so it can be both an input and an output.
    """
    first_status, second_status = stat_file(first), stat_file(second)
    if first_status is None or second_status is None:
        return False
    stores_data = stat.S_ISREG(first_status.st_mode) or stat.S_ISBLK(first_status.st_mode)
    return stores_data and os.path.samestat(first_status, second_status)


def list_external_data(source: Any, external_data: Any, metadata: Mapping[str, Any]) -> list[Any]:
    """List the data files of the model `source`: `external_data`, and those in `metadata`."""
    files = list(external_data.values()) if isinstance(external_data, Mapping) else [external_data]
    locations = metadata.get("data_files")
    if isinstance(source, str | os.PathLike) and isinstance(locations, list):
        directory = Path(os.fsdecode(source)).parent
        files += [directory.joinpath(*PureWindowsPath(location).parts) for location in locations]
    return files


def reject_overwrite(output: Any, input_files: Iterable[Any]) -> None:
    """Raise `ValueError` if writing `output` would overwrite one of `input_files`."""
    for input_file in input_files:
        if is_same_file(output, input_file):
            raise ValueError(
                f"the output {get_source_name(output)} is the same file as the input "
                f"{get_source_name(input_file)}; write to another path"
            )

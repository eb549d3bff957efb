"""The table of formats, from which a file's format is detected and its reader or writer created."""

import contextlib
import importlib
import re
from collections.abc import Callable
from functools import cache
from typing import TYPE_CHECKING, Any, NamedTuple

from ..io.opening import OpenResource, open_source
from ..io.stream import Stream, spool_to_file
from .base import Reader, ReaderOptions, Writer

if TYPE_CHECKING:
    from ..io.output import OutputStream

_WTS_HEADER = re.compile(rb"\d+\r?\n[^\0]")
# The high half of a safetensors header's 64-bit length. Text has no zero bytes.
_ZERO_WORD = bytes(4)


class FormatSpec(NamedTuple):
    """One format. Its classes are named as "module:Class" in this package, and imported on use."""

    name: str
    matches_prefix: Callable[[bytes], bool]
    """Returns whether a file that starts with these bytes has the format."""
    reader: str
    writer: str | None = None
    supports_metadata: bool = False
    """The writer stores a mapping from string to string."""
    supports_external_data: bool = False
    """The reader accepts `ReaderOptions.external_data`."""

    def create_writer(self, output: "OutputStream") -> Writer:
        """Return the format's writer for `output`.

        Raises:
            ValueError: the format is read-only.
        """
        if self.writer is None:
            raise ValueError(f"the format {self.name} cannot be written")
        writer: Writer = _import_class(self.writer)(output)
        return writer


def _is_wts(prefix: bytes) -> bool:
    """Match only a tensor count with no whitespace around it. `detect_format` handles the rest."""
    return prefix[4:8] != _ZERO_WORD and _WTS_HEADER.match(prefix) is not None


def _is_safetensors(prefix: bytes) -> bool:
    return prefix[4:8] == _ZERO_WORD and (
        prefix[8:9] == b"{" or prefix[8:].lstrip().startswith(b"{")
    )


def _is_npz(prefix: bytes) -> bool:
    """Match a zip archive that is empty, or whose first member is an array."""
    if prefix.startswith(b"PK\3\4"):
        name_length = int.from_bytes(prefix[26:28], "little")
        return prefix[30 : 30 + name_length].endswith(b".npy")
    return prefix.startswith(b"PK\5\6")


def _is_mat(prefix: bytes) -> bool:
    return prefix.startswith(b"MATLAB") or prefix[124:128] in (b"\0\1IM", b"\1\0MI")


def _is_mindir(prefix: bytes) -> bool:
    """Match the IR version string, and the key of the next field."""
    return re.match(rb"\n[\x01-\x08][0-9.]+\x12", prefix) is not None


def _is_checkpoint(prefix: bytes) -> bool:
    """Match the first entry's length, its name, and the key of its tensor."""
    entry = re.match(rb"\n[\x80-\xff]{0,5}[\x01-\x7f]\n([\x80-\xff]?[\x01-\x7f])", prefix)
    if not entry:
        return False
    name_length = sum((byte & 127) << 7 * index for index, byte in enumerate(entry[1]))
    return prefix.startswith((b"\x12", b"\x1a"), entry.end() + name_length)


FORMATS = {
    spec.name: spec
    for spec in (
        FormatSpec("wts", _is_wts, "wts.reader:WtsReader", "wts.writer:WtsWriter"),
        FormatSpec(
            "safetensors",
            _is_safetensors,
            "safetensors.reader:SafetensorsReader",
            "safetensors.writer:SafetensorsWriter",
            supports_metadata=True,
        ),
        FormatSpec("npz", _is_npz, "npz:NpzReader", "npz:NpzWriter"),
        FormatSpec("mat", _is_mat, "mat.reader:MatReader", "mat.writer:MatWriter"),
        FormatSpec("mindir", _is_mindir, "mindir.reader:MindirReader", supports_external_data=True),
        FormatSpec("ckpt", _is_checkpoint, "mindir.checkpoint:CheckpointReader"),
    )
}
"""The formats by name, in the order of detection."""
WRITABLE_FORMATS = tuple(spec.name for spec in FORMATS.values() if spec.writer)


def detect_format(source_name: str, prefix: bytes) -> FormatSpec:
    """Return the format of the file that starts with `prefix`.

    Text that matches no format is treated as `.wts`, whose parser reports any error in detail.

    Raises:
        FormatError: the file is empty, is of a known other type, or is unknown binary data.
        UnsupportedError: the file is encrypted.
    """
    for spec in FORMATS.values():
        if spec.matches_prefix(prefix):
            return spec
    from .signatures import reject_known_signature

    reject_known_signature(source_name, prefix)
    return FORMATS["wts"]


def open_reader(source: Any, options: ReaderOptions) -> OpenResource[Reader]:
    """Open a weight file with the reader that its content selects.

    Args:
        source: a path, a buffer or a binary file object.
        options: passed to the reader.

    Returns:
        A context manager for the reader, which is closed when the `with` block ends.

    Raises:
        FormatError: the input is not a weight file, or its header is corrupt.
        ValueError: `options.external_data` is set for a format that has none.
    """
    opening = open_source(source, options.limits)
    opened, cleanups = opening.resource, opening.cleanups
    try:
        spec = detect_format(opened.name, opened.prefix)
        if options.external_data is not None and not spec.supports_external_data:
            raise ValueError(f"weights= is for MindIR, but {opened.name} is {spec.name}")
        reader: Reader = _import_class(spec.reader)(opened, options)
        if isinstance(opened, Stream) and (options.random_access or reader.needs_seek):
            cleanups.append((stack := contextlib.ExitStack()).close)
            reader.source = stack.enter_context(spool_to_file(opened))
        cleanups.append(reader.close)
    except BaseException:
        opening.__exit__()
        raise
    return OpenResource(reader, cleanups)


@cache
def _import_class(location: str) -> Any:
    module_name, class_name = location.split(":")
    return getattr(importlib.import_module(f".{module_name}", __package__), class_name)

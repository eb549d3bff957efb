"""Formats describe a file's tensors as records. They know no device."""

import contextlib
import re
from collections.abc import Iterator
from typing import Any

from ..source import Source, Stream, head, opened, spooled
from . import foreign
from .reader import HEAD_BYTES, Options, Reader
from .wts import WtsReader


@contextlib.contextmanager
def read(given: Any, options: Options) -> Iterator[Reader]:
    """Open a path, buffer or file object, and tell its format by its content."""
    with contextlib.ExitStack() as stack:
        source = stack.enter_context(opened(given, options.limits))
        reader = _recognise(source, head(source, HEAD_BYTES), options, given)
        if options.weights is not None and reader.format != "mindir":
            raise ValueError(f"weights= is for MindIR, but {source.label} is {reader.format}")
        if options.keep or reader.needs_seek:
            reader.source = stack.enter_context(spooled(source))
        stack.callback(reader.close)
        yield reader


def _recognise(source: Source | Stream, start: bytes, options: Options, given: Any) -> Reader:
    # Text has no zero bytes, but the top half of a safetensors header's length is all zeros.
    if start[4:8] == bytes(4) and start[8:].lstrip().startswith(b"{"):
        from .safetensors import SafetensorsReader

        return SafetensorsReader(source)
    if _starts_npz(start):
        from .npz import NpzReader

        return NpzReader(source)
    if not re.match(rb"\d+\r?\n[^\0]", start):  # A clean header need not wait for the signatures.
        if start.startswith(b"MATLAB") or start[124:128] in (b"\0\1IM", b"\1\0MI"):
            from .mat import MatReader

            return MatReader(source, start, options)
        if re.match(rb"\n[\x01-\x08][0-9.]+\x12", start):
            from .mindir import MindirReader

            return MindirReader(source, options, given)
        if _starts_checkpoint(start):
            from .mindir.checkpoint import CheckpointReader

            return CheckpointReader(source, options)
        foreign.refuse(source.label, start)
    return WtsReader(source, start, options)


def _starts_npz(start: bytes) -> bool:
    """A zip whose first member is an array, or one with no members."""
    first_name = start[30:][: int.from_bytes(start[26:28], "little")]
    return start[:4] == b"PK\5\6" or (start[:4] == b"PK\3\4" and first_name.endswith(b".npy"))


def _starts_checkpoint(start: bytes) -> bool:
    """An entry's length, a name, and a tensor."""
    entry = re.match(rb"\n[\x80-\xff]{0,5}[\x01-\x7f]\n([\x80-\xff]?[\x01-\x7f])", start)
    if not entry:
        return False
    length = sum((byte & 127) << 7 * place for place, byte in enumerate(entry[1]))
    return start[entry.end() + length :][:1] in (b"\x12", b"\x1a")

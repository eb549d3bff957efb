"""Detects the dialect of a `.wts` file from its first lines."""

import re
from typing import NamedTuple

import numpy as np

from ...core.dtypes import FLOAT32, DType
from ...core.messages import format_count, quote
from ...errors import FormatError

ONE_SPACE, TWO_SPACE, PREFIXED, UNPADDED = "one-space", "two-space", "0x-prefixed", "unpadded"
TYPED, BINARY = "typed", "binary"
FIXED_WIDTH_DIALECTS = (ONE_SPACE, TWO_SPACE)

_FLOAT32_CODE = b"0"
TYPE_CODES: dict[bytes, DType] = {
    _FLOAT32_CODE: FLOAT32,
    b"1": np.dtype("float16"),
    b"2": np.dtype("int8"),
    b"3": np.dtype("int32"),
}
"""The values of the type column, which are those of TensorRT's `DataType`."""

_FLOAT32_DIGITS = 8
_MIN_PARTIAL_LINE_VALUES = 9
_MIN_FULL_PREFIX_FIELDS = 1001
_PREAMBLE = re.compile(rb"(?:\xef\xbb\xbf)?[ \t\r\n]*")
_HEADER = re.compile(rb"(\d{1,18})(?=[ \t\r]*(?:\n|\Z)|[ \t]*\r)")
_BINARY_LINE = re.compile(rb"\s*\S+ \d+ \(")
_COUNT = re.compile(rb"0|[1-9]\d{0,17}")


class FileLayout(NamedTuple):
    """The dialect, header and line ending of a file."""

    dialect: str
    tensor_count: int | None
    """The count in the header; None if there is no header."""
    body_offset: int
    """The offset after the header's digits, or that of the first name if there is no header."""
    body_line: int
    """The number of the line that contains `body_offset`, counted from 1."""
    newline: bytes

    def check_tensor_count(self, source_name: str, actual_count: int) -> None:
        """Raise `FormatError` unless the header declares `actual_count` tensors."""
        if actual_count == self.tensor_count:
            return
        actual = f"the file holds {format_count(actual_count, 'tensor')}"
        if self.tensor_count is None:
            raise FormatError(
                f"{source_name}: the header is missing; {actual}, so its first line should be "
                f"{actual_count}"
            )
        alternative = "the file is truncated, or " if actual_count < self.tensor_count else ""
        raise FormatError(
            f"{source_name}: line {self.body_line}: the header declares {self.tensor_count}, but "
            f"{actual}; {alternative}the header should be {actual_count}"
        )


def detect_layout(source_name: str, prefix: bytes) -> FileLayout:
    """Return the layout of the file that starts with `prefix`.

    Raises:
        FormatError: The file is empty or not a `.wts`, or its dialect is ambiguous.
    """
    newline = b"\r" if b"\n" not in prefix and b"\r" in prefix else b"\n"
    preamble = _PREAMBLE.match(prefix)
    body_offset = preamble.end() if preamble else 0
    if body_offset == len(prefix):
        raise FormatError(f"{source_name}: the file is empty, apart from whitespace")
    body_line = 1 + prefix.count(newline, 0, body_offset)
    tensor_count = None
    if header := _HEADER.match(prefix, body_offset):
        tensor_count, body_offset = int(header[1]), header.end()
    if _BINARY_LINE.match(prefix, body_offset):
        dialect = BINARY
    else:
        lines = [line for line in prefix[body_offset:].split(newline) if line.strip()]
        if tensor_count is None:
            _check_headerless(source_name, lines)
        dialect = TYPED if _has_type_column(source_name, lines) else _detect_spacing(lines)
    return FileLayout(
        dialect=dialect,
        tensor_count=tensor_count,
        body_offset=body_offset,
        body_line=body_line,
        newline=newline,
    )


def _check_headerless(source_name: str, lines: list[bytes]) -> None:
    """Raise `FormatError` unless `lines` look like a `.wts` that lacks only its header."""
    fields = lines[0].split() if lines else []
    if len(fields) > 1 and re.fullmatch(rb"[0-9a-fA-F]{8}", fields[1]):
        # A count of eight digits implies a line that fills the whole prefix.
        fills_prefix = len(lines) == 1 and len(fields) >= _MIN_FULL_PREFIX_FIELDS
        if not (fills_prefix and _COUNT.fullmatch(fields[1])):
            raise FormatError(
                f"{source_name}: this is the .weights text of yolo-tensorrt (names and hex values, "
                "with no header and no counts), in which a truncated line cannot be detected; "
                "export a .wts"
            )
    if len(fields) < 2 or not _COUNT.fullmatch(fields[1]):
        excerpt = lines[0][:40] if lines else b""
        raise FormatError(
            f"{source_name}: not a weight file of a supported format. The header of a .wts is a "
            f"line with the number of tensors, but this file starts with {quote(excerpt)}"
        )


def _has_type_column(source_name: str, lines: list[bytes]) -> bool:
    """Return whether a type code precedes the counts, according to the first unambiguous line.

    `w 2 1 7f` is either one int8 or two float32 values. No line of over five fields is ambiguous.
    """
    ambiguous_line = None
    for line in lines:
        fields = line.split(maxsplit=5)
        if len(fields) < 3 or fields[1] not in TYPE_CODES or not _COUNT.fullmatch(fields[2]):
            return False
        value_count = len(line.split()) - 3
        is_valid_untyped = int(fields[1]) == value_count + 1
        # A long line may continue beyond the prefix, so its count cannot be checked.
        is_valid_typed = int(fields[2]) == value_count or value_count >= _MIN_PARTIAL_LINE_VALUES
        if is_valid_untyped != is_valid_typed:
            return is_valid_typed
        if is_valid_untyped and value_count:
            ambiguous_line = ambiguous_line or line
        elif not is_valid_untyped and fields[1] == _FLOAT32_CODE:
            return True  # The line is corrupt, and a type of 0 is more likely than a count of 0.
    if ambiguous_line:
        raise FormatError(
            f"{source_name}: it is ambiguous whether {quote(ambiguous_line.strip())} has a type "
            "column, and no other line decides it; pad float32 values to 8 digits, or add a "
            "float32 tensor"
        )
    return False


def _detect_spacing(lines: list[bytes]) -> str:
    """Return the dialect of an untyped file, from its first value."""
    for line in lines:
        if match := re.match(rb"\s*\S+\s+\d+(\s+)(\S+)\s", line + b"\n"):
            separator, token = match.groups()
            if token[:2].lower() == b"0x":
                return PREFIXED
            if len(token) < _FLOAT32_DIGITS:
                return UNPADDED
            return TWO_SPACE if len(separator) > 1 else ONE_SPACE
    return ONE_SPACE

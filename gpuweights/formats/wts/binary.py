"""Parses NVIDIA's binary variant of `.wts`: `name type (shape) `, raw bytes, and a newline."""

import math
import re
from collections.abc import Generator

from ...core.limits import MAX_NAME_BYTES
from ...core.messages import quote
from ...errors import FormatError
from ...io.source import Source
from ...io.stream import Stream
from ...transfer.records import Encoding, TensorRecord
from ..spans import SpanCursor, drain_spans
from .dialect import TYPE_CODES, FileLayout
from .text_parser import decode_name

_MAX_LINE_HEADER_BYTES = MAX_NAME_BYTES + 1024
# The shape is a printed tuple: `()`, `(10,)`, or from Python 2 `(2L, 3L)`.
_LINE_HEADER = re.compile(rb"(\S+) (\d+) \(((?: ?\d{1,18}L?(?:,|(?=\))))*)\) ")


def iter_binary_records(
    source: Source | Stream, layout: FileLayout
) -> Generator[TensorRecord, None, None]:
    """Yield the tensors of `source` in file order.

    Raises:
        FormatError: A line header is malformed, or disagrees with the data or the tensor count.
    """
    cursor = SpanCursor(source, layout.body_offset)
    if cursor.peek(1) == b"\r":
        raise FormatError(
            f"{source.name}: this binary .wts has CRLF line endings, so it was written or copied "
            "in text mode, which alters its raw bytes; export or copy it again in binary mode"
        )
    tensor_count = 0
    while window := cursor.peek(_MAX_LINE_HEADER_BYTES):
        if whitespace_bytes := len(window) - len(window.lstrip()):
            cursor.skip(whitespace_bytes)
            continue
        header = _LINE_HEADER.match(window)
        if not header or header[2] not in TYPE_CODES:
            raise FormatError(
                f"{source.name}: byte {cursor.position}: expected a name, a type from 0 to 3 "
                f"and a shape, found {quote(window[:40])}"
            )
        stored_name, type_code, shape_text = header.groups()
        tensor_count += 1
        name = decode_name(
            source.name, stored_name, layout.body_line + tensor_count, cursor.position
        )
        dtype, shape = TYPE_CODES[type_code], tuple(map(int, re.findall(rb"\d+", shape_text)))
        size = math.prod(shape)
        cursor.skip(header.end())
        spans = cursor.read_spans(name, size, dtype.itemsize)
        yield TensorRecord(name, dtype, shape, size, Encoding.RAW, spans)
        drain_spans(spans)
        if cursor.peek(1) not in (b"\n", b""):
            raise FormatError(
                f"{source.name}: tensor {quote(name)}, byte {cursor.position}: expected a newline "
                f"after {dtype} values of shape {shape}; its type or its shape is wrong"
            )
    layout.check_tensor_count(source.name, tensor_count)

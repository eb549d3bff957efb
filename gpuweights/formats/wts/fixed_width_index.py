"""Indexes a file whose values all have eight digits, so that a line's count gives its length.

Only the start of each line is read. Anything unexpected raises `DecodeError`, without a message.
"""

import re

from ...core.dtypes import FLOAT32
from ...io.cursor import Cursor
from ...io.source import Source
from ...transfer.records import HEX_STRIDE, DecodeError, Encoding, TensorTable
from .dialect import FileLayout

MAX_LINE_HEADER_BYTES = 512
"""The size of a name and a count that an index certainly accepts."""
_MAX_TRAILING_WHITESPACE_BYTES = 2048
# A value is a separator and its digits, so the last separator after the count is not matched.
_LINE_HEADER = re.compile(rb"([ \t\r\n]+)([^ \t\r\n\0]+)[ \t]+(\d{1,18})[ \t]*(?=[ \t\r\n])")


def decode_names(names: list[bytes]) -> list[str]:
    """Decode `names`, which contain no spaces, or raise `DecodeError`."""
    try:
        return b" ".join(names).decode().split(" ")
    except UnicodeDecodeError:
        raise DecodeError from None


def build_table(source: Source, layout: FileLayout) -> TensorTable:
    """Return the table of `source`. The digits are validated later, when they are decoded.

    Raises:
        DecodeError: The lines do not have the lengths that their counts imply.
    """
    names, sizes, offsets = [], [], []
    cursor, match_header, newline = Cursor(source), _LINE_HEADER.match, layout.newline[0]
    window, window_offset, index, max_index = b"", layout.body_offset, 0, -1
    for _ in range(layout.tensor_count or 0):
        if index > max_index:
            if (offset := window_offset + index) >= source.size:
                raise DecodeError
            window, window_offset = cursor.get_window(offset, MAX_LINE_HEADER_BYTES)
            index, max_index = offset - window_offset, len(window) - MAX_LINE_HEADER_BYTES
        if not (header := match_header(window, index)):
            raise DecodeError
        whitespace, name, digits = header.groups()
        if newline not in whitespace:
            raise DecodeError
        index, size = header.end(), int(digits)
        names.append(name)
        sizes.append(size)
        offsets.append(window_offset + index)
        index += size * HEX_STRIDE
    # A wrong count can skip exactly to the end of a later line. Only the file size reveals that.
    cursor.position = window_offset + index
    trailing_bytes = source.size - cursor.position
    if not 0 <= trailing_bytes <= _MAX_TRAILING_WHITESPACE_BYTES:
        raise DecodeError
    if cursor.read(trailing_bytes).strip(b" \t\r\n"):
        raise DecodeError
    return TensorTable(
        source=source,
        encoding=Encoding.HEX_FIXED,
        names=decode_names(names),
        dtypes=[FLOAT32] * len(sizes),
        shapes=list(zip(sizes)),
        sizes=sizes,
        offsets=offsets,
    )

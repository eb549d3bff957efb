"""Indexes a file whose values vary in width, from token counts that a kernel computes in parallel.

Anything unexpected raises `DecodeError`, without a message.
"""

import re

import numpy as np

from ...core.dtypes import FLOAT32
from ...io.cursor import Cursor
from ...io.source import Source
from ...transfer import text_index
from ...transfer.records import DecodeError, Encoding, TensorTable, TokenSpans
from .dialect import TYPE_CODES, TYPED, FileLayout
from .fixed_width_index import MAX_LINE_HEADER_BYTES, decode_names

_MAX_EXTRA_LINES = 64
_NAME, _COUNT = rb"[ \t\r]*([^ \t\r\n\0]+)", rb"[ \t]+(\d{1,18})(?=[ \t\r\n])"
_LINE_HEADER = re.compile(_NAME + rb"()" + _COUNT)
_TYPED_LINE_HEADER = re.compile(_NAME + rb"[ \t]+([0-3])" + _COUNT)


def build_table(source: Source, layout: FileLayout, thread_count: int) -> TensorTable:
    """Return the table of `source`, counting its tokens on up to `thread_count` threads.

    Raises:
        DecodeError: A line's token count differs from its header's, or the text is unusual.
    """
    # A last token with nothing after it may be truncated, which only the text parser checks.
    if layout.newline != b"\n" or source.read(source.size - 1, 1).strip(b" \t\r\n"):
        raise DecodeError
    tensor_count = layout.tensor_count or 0
    max_lines = 2 * tensor_count + _MAX_EXTRA_LINES  # Some writers put empty lines between tensors.
    fragments = text_index.split_lines(source, layout.body_offset, max_lines, thread_count)
    line_numbers = fragments["ends_line"].cumsum() - fragments["ends_line"]
    has_tokens = fragments["token_count"] > 0
    fragments, line_numbers = fragments[has_tokens], line_numbers[has_tokens]
    starts_line = np.diff(line_numbers, prepend=-1) > 0
    first_fragments = np.flatnonzero(starts_line)
    if len(first_fragments) != tensor_count:
        raise DecodeError

    is_typed = layout.dialect == TYPED
    names, type_codes, sizes, offsets = _read_line_headers(
        source, fragments["offset"][first_fragments].tolist(), is_typed
    )
    header_token_count = 3 if is_typed else 2
    token_counts = fragments["token_count"]
    if (np.add.reduceat(token_counts, first_fragments) - header_token_count).tolist() != sizes:
        raise DecodeError

    # A line header can cross a block boundary, so it is removed from every fragment that it spans.
    rows = starts_line.cumsum() - 1
    preceding_tokens = token_counts.cumsum() - token_counts
    first_elements = preceding_tokens - preceding_tokens[first_fragments][rows] - header_token_count
    element_counts = token_counts + np.minimum(first_elements, 0)
    starts = np.maximum(fragments["offset"], np.array(offsets)[rows])
    has_elements = element_counts > 0
    spans = TokenSpans(
        rows=rows[has_elements],
        offsets=starts[has_elements],
        nbytes=(fragments["offset"] + fragments["nbytes"] - starts)[has_elements],
        element_counts=element_counts[has_elements],
        first_elements=np.maximum(first_elements, 0)[has_elements],
    )
    return TensorTable(
        source=source,
        encoding=Encoding.HEX_TOKENS,
        names=decode_names(names),
        dtypes=[TYPE_CODES[code] for code in type_codes] if is_typed else [FLOAT32] * tensor_count,
        shapes=list(zip(sizes)),
        sizes=sizes,
        offsets=offsets,
        token_spans=spans,
    )


def _read_line_headers(
    source: Source, line_offsets: list[int], is_typed: bool
) -> tuple[list[bytes], list[bytes], list[int], list[int]]:
    """Return each line's name, type code, value count, and the offset that follows the count."""
    match_header = (_TYPED_LINE_HEADER if is_typed else _LINE_HEADER).match
    names, type_codes, sizes, value_offsets = [], [], [], []
    cursor, window, window_offset = Cursor(source), b"", 0
    for offset in line_offsets:
        if offset + MAX_LINE_HEADER_BYTES > window_offset + len(window):
            window, window_offset = cursor.get_window(offset, MAX_LINE_HEADER_BYTES)
        if not (header := match_header(window, offset - window_offset)):
            raise DecodeError
        name, type_code, digits = header.groups()
        names.append(name)
        type_codes.append(type_code)
        sizes.append(int(digits))
        value_offsets.append(window_offset + header.end())
    return names, type_codes, sizes, value_offsets

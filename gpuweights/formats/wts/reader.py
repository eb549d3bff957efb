"""Reads `.wts` files with the fastest parser that accepts them."""

import contextlib
from collections.abc import Generator
from functools import cached_property

from ...io.source import Source
from ...io.stream import Stream
from ...transfer.records import DecodeError, Encoding, TensorRecord, TensorTable
from ..base import Reader, ReaderOptions
from . import fixed_width_index
from .dialect import BINARY, FIXED_WIDTH_DIALECTS, detect_layout

_MIN_LINE_BYTES = 3  # A name, a space and a count.


class WtsReader(Reader):
    """Tries the fixed-width index, the token index and the text parser, in that order.

    Only the text parser formats error messages. Each fallback is imported when it is needed.
    """

    format = "wts"

    def __init__(self, source: Source | Stream, options: ReaderOptions) -> None:
        super().__init__(source, options)
        self._layout = detect_layout(source.name, source.prefix)
        self.dialect = self._layout.dialect
        self.is_text = self.dialect != BINARY
        tensor_count, limits = self._layout.tensor_count or 0, options.limits
        # A count that the file is too small for is a `FormatError`, which the parser reports.
        if isinstance(source, Source) and tensor_count < source.size // _MIN_LINE_BYTES:
            limits.check_usage("tensors", tensor_count, f"{source.name}: tensors")
        self._use_index = self.is_text and 0 < tensor_count <= limits.tensors

    @cached_property
    def _table(self) -> TensorTable | None:
        source, options = self.seekable_source, self.options
        if self.dialect in FIXED_WIDTH_DIALECTS:
            with contextlib.suppress(DecodeError):
                return fixed_width_index.build_table(source, self._layout)
        # The token index reads the whole file, whereas the text parser can stop early.
        if options.stop_after is None or options.verify_checksum:
            from . import token_index

            with contextlib.suppress(DecodeError):
                return token_index.build_table(source, self._layout, options.thread_count)
        return None

    def get_table(self) -> TensorTable | None:
        return self._table if self._use_index and not self.is_streaming else None

    def iter_records(self) -> Generator[TensorRecord, None, None]:
        if self.dialect == BINARY:
            from .binary import iter_binary_records

            yield from iter_binary_records(self.source, self._layout)
        elif table := self.get_table():
            yield from map(table.get_record, range(len(table.names)))
        else:
            from .text_parser import iter_text_records

            yield from iter_text_records(self.source, self._layout, self.options.thread_count)

    def enable_fallback_parser(self, error: DecodeError) -> None:
        record, span = error.record, error.span
        # Only the text parser's records have a line number.
        if record and span and record.encoding is Encoding.HEX_TOKENS and record.line_number:
            from .text_parser import make_invalid_value_error

            raise make_invalid_value_error(record, span) from None
        self._use_index = False

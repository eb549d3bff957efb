"""The container of MAT versions 5 to 7: a sequence of variables, compressed or not."""

import itertools
from collections.abc import Generator, Iterator

from ...errors import FormatError
from ...io.source import MemorySource, Source
from .container import HEADER_BYTES, make_truncation_error
from .cursors import TAG_BYTES, FileCursor, InflatingCursor
from .v5_parser import (
    HEADER_WINDOW_BYTES,
    MAX_INFLATED_BYTES,
    MI_COMPRESSED,
    MI_MATRIX,
    VariableParser,
    get_codec,
)
from .values import (
    FieldFilter,
    LimitTracker,
    Value,
)

# A transfer buffers this much of any stream, so inflating it all at once takes no more memory.
_MAX_PREINFLATED_BYTES = 2 << 20


class V5Container:
    """A `Container` for the byte order `byte_order`, which is "<" or ">"."""

    def __init__(
        self, source: Source, byte_order: str, tracker: LimitTracker, thread_count: int
    ) -> None:
        self._source = source
        self._codec = get_codec(byte_order)
        self._tracker = tracker
        self._thread_count = thread_count
        self._inflating_cursor: InflatingCursor | None = None
        self._position = 0
        self._variables: list[tuple[int, int, bytes | None]] = []
        """Each variable's start and end in the file and, unless it is compressed, its head."""
        self.is_forward_only = False
        self._index_variables()
        self.version = "v7" if self.is_forward_only else "v5"
        self._preinflated = self._preinflate() if self.is_forward_only else None
        self.has_persistent_values = not self.is_forward_only or self._preinflated is not None

    def _index_variables(self) -> None:
        source, start, unpack_tag = self._source, HEADER_BYTES, self._codec.unpack_tag
        cursor, variables, file_size = FileCursor(source), self._variables, source.size
        max_count = self._tracker.get_remaining("items")
        window, window_offset = source.prefix, 0
        while start < file_size:
            if start + HEADER_WINDOW_BYTES > window_offset + len(window):
                if start + TAG_BYTES > file_size:
                    raise make_truncation_error(source, start + TAG_BYTES)
                window, window_offset = cursor.get_window(start, HEADER_WINDOW_BYTES)
            index = start - window_offset
            element_type, nbytes = unpack_tag(window, index)
            if element_type == MI_MATRIX:
                head = window[index : index + HEADER_WINDOW_BYTES]
            elif element_type == MI_COMPRESSED:
                head, self.is_forward_only = None, True
            else:
                actual = f"an element of type {element_type}"
                if not element_type:
                    actual = "zeros, as an unfinished download leaves"
                raise FormatError(
                    f"{source.name}: byte {start}: expected a variable, found {actual}"
                )
            end = start + TAG_BYTES + nbytes
            if end > file_size:
                raise make_truncation_error(source, end)
            variables.append((start, end, head))
            if len(variables) > max_count:
                break
            start = end
        self._tracker.add_usage("items", len(variables))

    def _preinflate(self) -> tuple[bytes, Source, list[int]] | None:
        """Inflate a small file once for all passes.

        Returns:
            The concatenated variables as bytes and as a source, and their boundaries. None if the
            file is too large or has any defect: an `InflatingCursor` then reads or rejects it.
        """
        from .inflate import try_inflate_stream

        source, remaining_bytes = self._source, _MAX_PREINFLATED_BYTES
        if (
            source.size > remaining_bytes // 2
            or self._tracker.limits.stream_bytes < remaining_bytes
        ):
            return None
        parts = []
        for start, end, head in self._variables:
            if head is not None:
                return None
            stream = source.read(start + TAG_BYTES, end - start - TAG_BYTES)
            data = try_inflate_stream(stream, remaining_bytes)
            if data is None or len(data) < TAG_BYTES:
                return None
            if self._codec.unpack_tag(data, 0) != (MI_MATRIX, len(data) - TAG_BYTES):
                return None
            parts.append(data)
            remaining_bytes -= len(data)
        content, boundaries = b"".join(parts), [0, *itertools.accumulate(map(len, parts))]
        return content, MemorySource(source.name, content), boundaries

    @property
    def position(self) -> int:
        return self._inflating_cursor.file_position if self._inflating_cursor else self._position

    def iter_variables(
        self, should_verify: FieldFilter
    ) -> Generator[tuple[str, Value], None, None]:
        source, codec, tracker = self._source, self._codec, self._tracker
        for index, (start, end, head) in enumerate(self._variables):
            self._position = end
            if self._preinflated is not None:
                head, source, boundaries = self._preinflated
                cursor = FileCursor(source, boundaries[index])
                parser = VariableParser(cursor, codec, tracker, start, head, 0, True)
                name, value, _ = parser.read_matrix(cursor.position, boundaries[index + 1], 0)
            elif head is not None:
                cursor = FileCursor(source, start)
                parser = VariableParser(cursor, codec, tracker, start, head, start, False)
                name, value, _ = parser.read_matrix(start, end, 0)
            else:
                yield from self._iter_compressed_variable(start, end, should_verify)
                continue
            if name:  # MATLAB stores the state of its objects in a variable with no name.
                yield name, value

    def _iter_compressed_variable(
        self, start: int, end: int, should_verify: FieldFilter
    ) -> Iterator[tuple[str, Value]]:
        cursor = InflatingCursor(self._source, start, end, self._tracker, self._thread_count)
        self._inflating_cursor = cursor
        try:
            parser = VariableParser(cursor, self._codec, self._tracker, start, b"", 0, True)
            name, value, matrix_end = parser.read_matrix(0, MAX_INFLATED_BYTES, 0)
            if name:
                yield name, value
            if should_verify(name):
                cursor.verify_checksum(matrix_end)
        finally:
            self._inflating_cursor, self._position = None, cursor.file_position
            cursor.close()

    def close(self) -> None:
        """Do nothing: each pass closes its own cursors."""

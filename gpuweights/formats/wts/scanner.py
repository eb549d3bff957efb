"""Scans hex text line by line, and counts the tokens of each line without decoding them."""

import re
from collections.abc import Generator, Iterator
from contextlib import closing
from typing import NamedTuple

import numpy as np

from ...core.limits import MAX_NAME_BYTES
from ...core.threads import map_in_order
from ...io.source import MemorySource, Source
from ...io.stream import Stream
from ...transfer.records import Span
from ...transfer.text_index import count_tokens
from .dialect import FileLayout

_BLOCK_BYTES = 1 << 18  # Small enough to stay in a core's cache.
_TASK_BYTES = 16 * _BLOCK_BYTES
# A block is extended by up to this much, to the next whitespace, so that no valid token is split.
_MAX_TOKEN_BYTES = MAX_NAME_BYTES + 64
_WHITESPACE = re.compile(rb"[ \t\r\n]")
_NON_WHITESPACE = re.compile(rb"[^ \t\r\n]")
_TOKEN = re.compile(rb"[^ \t\r\n]+")


class _Block(NamedTuple):
    span: Span
    """Its `element_count` is the number of tokens before the first newline."""
    has_newline: bool


def _get_address(text: bytes | bytearray) -> int:
    return int(np.frombuffer(text, np.uint8).ctypes.data)


def _find_block_boundary(text: bytes | bytearray, start: int, size: int) -> int:
    """Return the index of the first whitespace from `start` on, in the first `size` bytes."""
    limit = min(start + _MAX_TOKEN_BYTES, size)
    whitespace = _WHITESPACE.search(text, start, limit)
    return whitespace.start() if whitespace else limit


class LineScanner:
    """A cursor over the text after the header. It loads only the blocks that contain a newline.

    Attributes:
        line_number: The current line, counted from 1.
        at_end: Whether the scan has reached the end of the file.
    """

    def __init__(self, source: Source | Stream, layout: FileLayout, thread_count: int) -> None:
        self._newline = layout.newline
        if isinstance(source, Stream):
            self._blocks = self._iter_stream_blocks(source, layout.body_offset)
        else:
            self._blocks = self._iter_file_blocks(source, layout.body_offset, thread_count)
        # The current block, and the cursor's index in it.
        self._source: Source = MemorySource(source.name, b"")
        self._block_offset = layout.body_offset
        self._text = b""
        self._address = 0
        self._index = 0
        self.line_number = layout.body_line
        self.at_end = False

    @property
    def position(self) -> int:
        """The cursor's offset in the file."""
        return self._block_offset + self._index

    def close(self) -> None:
        """Stop the threads that count tokens."""
        self._blocks.close()

    def start_next_line(self) -> bytes | None:
        """Skip empty lines and return the first token of the next line; None at the end."""
        while not (match := _NON_WHITESPACE.search(self._text, self._index)):
            self.line_number += self._text.count(self._newline, self._index)
            if not self._load_block(next(self._blocks, None)):
                return None
        self.line_number += self._text.count(self._newline, self._index, match.start())
        self._index = match.start()
        return self.read_token()

    def read_token(self) -> bytes | None:
        """Return the next token of the current line; None at the end of the line."""
        while True:
            token = _TOKEN.search(self._text, self._index)
            token_start = token.start() if token else len(self._text)
            if self._text.find(self._newline, self._index, token_start) >= 0:
                return None
            if token:
                self._index = token.end()
                return token[0]
            if not self._load_block(next(self._blocks, None)):
                return None

    def iter_line_spans(self) -> Iterator[Span]:
        """Yield the remainder of the current line, as spans with their token counts."""
        while True:
            start = self._index
            newline_index = self._text.find(self._newline, start)
            self._index = newline_index if newline_index >= 0 else len(self._text)
            if nbytes := self._index - start:
                token_count, _ = count_tokens(self._address + start, nbytes, self._newline[0])
                yield Span(self._source, self._block_offset + start, nbytes, token_count)
            if newline_index >= 0:
                return
            while (block := next(self._blocks, None)) and not block.has_newline:
                self._block_offset = block.span.offset + block.span.nbytes
                self._text, self._index = b"", 0
                if block.span.nbytes:
                    yield block.span
            if not self._load_block(block):
                return

    def _load_block(self, block: _Block | None) -> bool:
        """Move the cursor to the start of `block`. Return False if it is None: the file's end."""
        if block is None:
            self._index = len(self._text)
            self.at_end = True
            return False
        self._source, self._block_offset, nbytes, _ = block.span
        self._text = self._source.read(self._block_offset, nbytes)
        self._address = _get_address(self._text)
        self._index = 0
        return True

    def _scan_block(self, source: Source, offset: int, nbytes: int, address: int) -> _Block:
        token_count, has_newline = count_tokens(address, nbytes, self._newline[0])
        return _Block(Span(source, offset, nbytes, token_count), has_newline)

    def _iter_file_blocks(
        self, source: Source, body_offset: int, thread_count: int
    ) -> Generator[_Block, None, None]:
        def scan_task(task_offset: int) -> list[_Block]:
            text = bytearray(min(_BLOCK_BYTES + _MAX_TOKEN_BYTES, source.size))
            view, address = memoryview(text), _get_address(text)
            task_end = min(task_offset + _TASK_BYTES, source.size)
            blocks = []
            for offset in range(task_offset, task_end, _BLOCK_BYTES):
                size = source.read_into(offset, view)
                start = _find_block_boundary(text, 0, size) if offset > body_offset else 0
                end = _find_block_boundary(text, _BLOCK_BYTES, size)
                blocks.append(
                    self._scan_block(source, offset + start, end - start, address + start)
                )
            return blocks

        task_offsets = range(body_offset, source.size, _TASK_BYTES)
        with closing(map_in_order(scan_task, task_offsets, thread_count)) as results:
            for blocks in results:
                yield from blocks

    def _iter_stream_blocks(
        self, stream: Stream, body_offset: int
    ) -> Generator[_Block, None, None]:
        stream.read(body_offset)
        while text := stream.read(_BLOCK_BYTES):
            lookahead = stream.peek(_MAX_TOKEN_BYTES)
            text += stream.read(_find_block_boundary(lookahead, 0, len(lookahead)))
            offset = stream.position - len(text)
            source = MemorySource(stream.name, text, offset)
            yield self._scan_block(source, offset, len(text), _get_address(text))

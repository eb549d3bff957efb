"""Produces the spans of binary tensors: from a cursor, or by converting other spans on the host."""

from collections.abc import Callable, Iterable, Iterator

import numpy as np

from ..core.array_types import HostArray
from ..core.messages import quote
from ..errors import FormatError
from ..io.cursor import Cursor
from ..io.source import MemorySource
from ..io.stream import Stream
from ..transfer.records import Span, make_array_span

_BLOCK_BYTES = 1 << 20


class SpanCursor(Cursor):
    """A cursor that can also return the bytes at its position as spans."""

    def read_spans(self, tensor_name: str, element_count: int, itemsize: int) -> Iterable[Span]:
        """Return the next `element_count` raw elements, of `itemsize` bytes each.

        A stream's spans are read on demand, and raise `FormatError` if it is truncated. Pass them
        to `drain_spans` before using the cursor again.
        """
        if isinstance(self.source, Stream):
            return self._iter_stream_spans(tensor_name, element_count, itemsize)
        span = Span(self.source, self.position, element_count * itemsize, element_count)
        self.position += span.nbytes
        return (span,)

    def _iter_stream_spans(
        self, tensor_name: str, element_count: int, itemsize: int
    ) -> Iterator[Span]:
        source_name = self.source.name
        end = self.position + element_count * itemsize
        while (offset := self.position) < end:
            nbytes = min(_BLOCK_BYTES, end - offset)
            data = self.read(nbytes)
            if len(data) < nbytes:
                subject = f"tensor {quote(tensor_name)}"
                raise FormatError.from_truncation(
                    source_name, self.position, required_size=end, subject=subject
                )
            yield Span(MemorySource(source_name, data, offset), offset, nbytes, nbytes // itemsize)


def drain_spans(spans: Iterable[Span]) -> None:
    """Consume the `spans` of a stream's record that its consumer has not read."""
    for _ in spans:
        pass


class ConvertedSpans:
    """The elements of spans that no kernel can decode, converted on the host as they are read.

    Args:
        stored: the spans in the file.
        convert: maps a uint8 block of `stored` to its elements. A block may end at any byte.
    """

    def __init__(self, stored: Iterable[Span], convert: Callable[[HostArray], HostArray]) -> None:
        self._stored = stored
        self._convert = convert

    def __iter__(self) -> Iterator[Span]:
        for source, start, nbytes, _ in self._stored:
            end = start + nbytes
            for offset in range(start, end, _BLOCK_BYTES):
                block = source.read(offset, min(_BLOCK_BYTES, end - offset))
                yield make_array_span(source.name, self._convert(np.frombuffer(block, np.uint8)))

"""The numeric arrays of a MAT v5 variable, which are read on demand or buffered."""

import mmap
from collections import deque
from collections.abc import Iterable, Iterator
from typing import TYPE_CHECKING

import numpy as np

from ...core.array_types import HostArray
from ...core.dtypes import DType
from ...core.tensor_info import Shape
from ...transfer.records import Span, make_array_span
from .cursors import TAG_BYTES, FileCursor
from .values import NumericArray, concatenate_into

if TYPE_CHECKING:
    from .v5_parser import VariableParser

_MIN_MMAP_BYTES = 1 << 18


class StoredArray(NumericArray):
    """An array whose real part is at the position `start`, and which ends at `end`.

    MATLAB stores the values in the narrowest type that holds them, which can differ from `dtype`.
    """

    def __init__(
        self,
        parser: "VariableParser",
        shape: Shape,
        size: int,
        dtype: DType,
        stored_dtype: DType,
        start: int,
        end: int,
    ) -> None:
        self.shape = shape
        self.size = size
        self.dtype = dtype
        self._parser = parser
        self._stored_dtype = stored_dtype
        self._start = start
        self._end = end

    def get_spans(self) -> Iterable[Span]:
        cursor = self._parser.cursor
        if isinstance(cursor, FileCursor) and self._stored_dtype == self.dtype:
            return (Span(cursor.source, self._start, self.size * self.dtype.itemsize, self.size),)
        return self

    def get_stored_offset(self) -> int | None:
        is_verbatim = not self._parser.is_compressed and self._stored_dtype == self.dtype
        return self._start if is_verbatim else None

    def __iter__(self) -> Iterator[Span]:
        """Decode the elements. An uncompressed array can be iterated repeatedly."""
        if self.dtype.kind == "c":
            blocks: Iterable[HostArray] = [self._read_complex()]
        else:
            blocks = self._iter_blocks(self._start, self._stored_dtype, self.dtype)
        source_name = self._parser.tracker.source_name
        yield from (make_array_span(source_name, block) for block in blocks if block.size)

    def _iter_blocks(self, start: int, stored_dtype: DType, dtype: DType) -> Iterator[HostArray]:
        is_safe_cast = dtype.kind == "b" or np.can_cast(stored_dtype, dtype)
        for block in self._parser.cursor.iter_blocks(start, self.size, stored_dtype):
            with np.errstate(all="ignore"):
                result = block.astype(dtype, copy=False)
                if not is_safe_cast and ((result != block) & ~np.isnan(block)).any():
                    raise self._parser.make_error(
                        f"an array of {dtype} is stored as {stored_dtype.name}, with values that "
                        f"{dtype} cannot represent"
                    )
            yield result

    def _read_complex(self) -> HostArray:
        """Interleave the real and imaginary parts, which are separate elements."""
        self._parser.tracker.add_usage("structure_bytes", self.size * self.dtype.itemsize)
        values = np.empty(self.size, self.dtype)
        part_dtype = values.real.dtype
        real_blocks = self._iter_blocks(self._start, self._stored_dtype, part_dtype)
        concatenate_into(values.real, real_blocks)
        real_end = self._start + self.size * self._stored_dtype.itemsize
        self._parser.cursor.seek(real_end + (self._end - real_end) % TAG_BYTES)
        stored_dtype, start = self._parser.read_data_tag(self.shape, self._end)
        concatenate_into(values.imag, self._iter_blocks(start, stored_dtype, part_dtype))
        return values

    def materialize(self, *, single_use: bool) -> NumericArray:
        if not self._parser.is_compressed:
            return self
        self._parser.tracker.add_usage("total_bytes", self.size * self.dtype.itemsize)
        if (stored_spans := self.get_spans()) is not self:  # They refer to preinflated data.
            return self
        spans = map(_copy_span, stored_spans)
        return BufferedArray(self.shape, self.dtype, spans, single_use=single_use)


class BufferedArray(NumericArray):
    """An array whose inflated elements are in memory."""

    def __init__(
        self, shape: Shape, dtype: DType, spans: Iterable[Span], *, single_use: bool
    ) -> None:
        super().__init__(shape, dtype)
        self._spans = deque(spans)
        self._single_use = single_use

    def get_spans(self) -> Iterable[Span]:
        if self._single_use:
            return (self._spans.popleft() for _ in range(len(self._spans)))
        return tuple(self._spans)


def _copy_span(span: Span) -> Span:
    # A freed mapping returns to the operating system at once; memory from malloc may not.
    is_large = span.nbytes >= _MIN_MMAP_BYTES
    buffer = mmap.mmap(-1, span.nbytes, mmap.MAP_PRIVATE) if is_large else bytearray(span.nbytes)
    buffer[:] = span.source.get_view(span.offset, span.nbytes)
    copy = make_array_span(span.source.name, np.frombuffer(buffer, np.uint8))
    return copy._replace(element_count=span.element_count)

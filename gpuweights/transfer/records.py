"""The descriptions of stored tensors that formats produce and transfers consume."""

import enum
import itertools
import math
from collections.abc import Iterable, Sequence
from operator import add, attrgetter, mul
from typing import NamedTuple

from ..core.array_types import HostArray
from ..core.dtypes import DType
from ..io.source import MemorySource, Source

HEX_STRIDE = 9
"""The bytes per fixed-width value: one separator and eight digits."""
MAX_SCATTER_AXES = 8
get_itemsize = attrgetter("itemsize")

type ScatterAxes = tuple[tuple[int, int], ...]
"""The size and the target stride, in elements, of each stored axis, innermost first."""


class Encoding(enum.IntEnum):
    """How the bytes of a span represent its elements."""

    RAW = 0
    """Little-endian elements."""
    HEX_FIXED = 1
    """32-bit elements, each a space or tab and then eight hex digits."""
    HEX_TOKENS = 2
    """An optional `0x` and up to two hex digits per byte, between runs of space, tab or CR.

    Only the format can split such a span, since it counts the tokens. It keeps each below 512 KiB.
    """


class Span(NamedTuple):
    """A byte range of a source that holds `element_count` complete elements."""

    source: Source
    offset: int
    nbytes: int
    element_count: int


class TensorRecord(NamedTuple):
    """One stored tensor."""

    name: str
    dtype: DType
    shape: tuple[int, ...]
    size: int
    """The product of `shape`."""
    encoding: Encoding
    spans: Iterable[Span]
    """The elements. A stream's spans are read on demand, and expire with the next record."""
    line_number: int = 0
    """The 1-based line, if the general text parser produced the record."""
    scatter_axes: ScatterAxes = ()
    """Empty if the elements are stored in C order."""

    @property
    def source_bytes(self) -> int:
        """The total size of `spans`, or the decoded size if they are produced on demand."""
        if isinstance(self.spans, tuple):
            return sum(span.nbytes for span in self.spans)
        return self.size * self.dtype.itemsize


class TensorRequest(NamedTuple):
    """A record, and the name, dtype, shape and size of the array to create from it."""

    name: str
    record: TensorRecord
    dtype: DType
    shape: tuple[int, ...]
    nbytes: int


class TokenSpans(NamedTuple):
    """The spans of a `TensorTable` of HEX_TOKENS, in file order, as int64 arrays."""

    rows: HostArray
    """The table row that each span belongs to."""
    offsets: HostArray
    nbytes: HostArray
    element_counts: HostArray
    first_elements: HostArray
    """The index in its tensor of each span's first element."""


class TensorTable(NamedTuple):
    """The records of tensors in one source, as columns.

    Most of a network's tensors are so small that creating a record takes longer than decoding.
    """

    source: Source
    encoding: Encoding
    names: Sequence[str]
    dtypes: Sequence[DType]
    shapes: Sequence[tuple[int, ...]]
    sizes: Sequence[int]
    offsets: Sequence[int]
    """The start of each tensor's data. The ranges are inside the source, and do not overlap."""
    token_spans: TokenSpans | None = None
    """Required for HEX_TOKENS. With the other encodings, each tensor is one span."""
    scatter_axes: Sequence[ScatterAxes] | None = None
    """None if every tensor is stored in C order."""
    checksums: Sequence[tuple[int, int]] | None = None
    """For RAW in C order: the initial and the expected CRC-32 of each tensor's bytes.

    A transfer of the table raises `DecodeError` on a mismatch. `get_record` omits them.
    """

    def get_stride[Size](self, itemsize: Size) -> Size | int:
        """Return the source bytes per element, for RAW and HEX_FIXED."""
        return itemsize if self.encoding is Encoding.RAW else HEX_STRIDE

    def get_record(self, row: int) -> TensorRecord:
        """Return the record of the tensor in `row`."""
        dtype, size = self.dtypes[row], self.sizes[row]
        spans: tuple[Span, ...]
        if (tokens := self.token_spans) is None:
            nbytes = size * self.get_stride(dtype.itemsize)
            spans = (Span(self.source, self.offsets[row], nbytes, size),)
        else:
            rows = slice(*tokens.rows.searchsorted((row, row + 1)).tolist())
            columns = tokens.offsets, tokens.nbytes, tokens.element_counts
            values = (column[rows].tolist() for column in columns)
            spans = tuple(map(Span, itertools.repeat(self.source), *values))
        name, shape = self.names[row], self.shapes[row]
        scatter_axes = self.scatter_axes[row] if self.scatter_axes else ()
        return TensorRecord(name, dtype, shape, size, self.encoding, spans, 0, scatter_axes)


def tabulate_records(records: Sequence[TensorRecord]) -> TensorTable | None:
    """Return `records` as a table; None unless each is one RAW span, inside one shared source."""
    if not records:
        return None
    names, dtypes, shapes, sizes, encodings, spans, _, scatter_axes = zip(*records, strict=True)
    if (
        set(encodings) != {Encoding.RAW}
        or set(map(type, spans)) != {tuple}
        or set(map(len, spans)) != {1}
    ):
        return None
    sources, offsets, byte_counts, element_counts = zip(
        *itertools.chain.from_iterable(spans), strict=True
    )
    source = sources[0]
    if (
        sources.count(source) != len(sources)
        or element_counts != sizes
        or byte_counts != tuple(map(mul, sizes, map(get_itemsize, dtypes)))
        or max(map(add, offsets, byte_counts)) > source.size
        or sum(byte_counts) > source.size
    ):
        return None
    return TensorTable(
        source=source,
        encoding=Encoding.RAW,
        names=names,
        dtypes=dtypes,
        shapes=shapes,
        sizes=sizes,
        offsets=offsets,
        scatter_axes=scatter_axes if any(scatter_axes) else None,
    )


class DecodeError(Exception):
    """Data does not match its encoding, its checksum, or the layout that a fast index assumes.

    The loader passes it to `Reader.enable_fallback_parser`, so it never reaches the caller.
    """

    def __init__(self, record: TensorRecord | None = None, span: Span | None = None) -> None:
        self.record = record
        self.span = span


def compute_scatter_axes(stored_shape: Sequence[int], axes: Sequence[int]) -> ScatterAxes:
    """Compute the `TensorRecord.scatter_axes` of a column-major array.

    Args:
        stored_shape: the sizes of the stored axes, innermost first.
        axes: the stored axis that each axis of the C-order result corresponds to.

    Returns:
        The axes, with adjacent ones merged; empty if the stored order is already the result's.
    """
    strides: dict[int, int] = {}
    element_count = 1
    for axis in reversed(axes):
        strides[axis] = element_count
        element_count *= stored_shape[axis]
    merged: list[tuple[int, int]] = []
    for axis, size in enumerate(stored_shape):
        if merged and size > 1 and math.prod(merged[-1]) == strides[axis]:
            merged[-1] = merged[-1][0] * size, merged[-1][1]
        elif size > 1:
            merged.append((size, strides[axis]))
    return tuple(merged) if element_count and len(merged) > 1 else ()


def slice_request(request: TensorRequest, start: int, stop: int) -> TensorRequest | None:
    """Return a request for the flat elements from `start` to `stop`.

    Returns None if they have no fixed byte range: the tensor is column-major, is compressed, or is
    text of varying width.
    """
    record = request.record
    if (
        record.scatter_axes
        or record.encoding is Encoding.HEX_TOKENS
        or not isinstance(record.spans, tuple)
    ):
        return None
    spans, span_start = [], 0
    for source, offset, nbytes, element_count in record.spans:
        first, end = max(start - span_start, 0), min(stop - span_start, element_count)
        if first < end:
            stride = nbytes // element_count
            spans.append(Span(source, offset + first * stride, (end - first) * stride, end - first))
        span_start += element_count
    size = stop - start
    record = record._replace(shape=(size,), size=size, spans=tuple(spans))
    return request._replace(record=record, shape=(size,), nbytes=size * request.dtype.itemsize)


def make_array_span(source_name: str, array: HostArray) -> Span:
    """Return a RAW span over the contiguous `array`, which a format has decoded itself."""
    flat = array.reshape(-1)
    return Span(MemorySource(source_name, flat.view("u1")), 0, flat.nbytes, flat.size)

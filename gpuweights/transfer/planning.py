"""Builds the segment table, from a format's `TensorTable` or from requests."""

import struct
from collections.abc import Callable, Iterable, Iterator, Sequence
from operator import mul
from typing import NamedTuple

import numpy as np

from ..core.array_types import HostArray
from ..core.dtypes import DType
from ..core.messages import quote
from .checksums import ChecksumVerifier
from .layout import SlabLayout
from .records import (
    HEX_STRIDE,
    Encoding,
    ScatterAxes,
    Span,
    TensorRequest,
    TensorTable,
    get_itemsize,
)
from .structs import SEGMENT, locate_permutation

type KernelSelector = Callable[[Encoding, DType, DType, bool], tuple[int, int, int]]
"""Maps the encoding, the stored dtype, the target dtype and whether the tensor is column-major
to a SEGMENT's `decoder`, `caster` and `scatterer`."""

# Spans that a format produces on demand occupy memory, so a plan ends after this many such bytes.
_WINDOW_BYTES = 2 << 20
_SPAN_OVERHEAD_BYTES = 512
_pack_segment = struct.Struct(f"{SEGMENT.itemsize // 8}q").pack


class TransferPlan(NamedTuple):
    """Segments in file order, and the arrays that are first referenced by them."""

    segments: HostArray
    get_origin: Callable[[int], tuple[TensorRequest, Span]]
    """Return the request and the span that a segment's `origin` refers to.

    For a `TensorTable`, the span is the tensor's first.
    """
    get_dtypes: Callable[[int], tuple[DType, DType]]
    """Return the stored and target dtypes for an `origin`."""
    names: Sequence[str]
    offsets: Sequence[int]
    shapes: Sequence[tuple[int, ...]]
    dtypes: Sequence[DType]
    is_partial: bool = False
    """The segments are one window of spans that are produced on demand."""
    permutations: Sequence[HostArray] = ()
    """Keeps alive the structs that the segments refer to."""
    checksums: ChecksumVerifier | None = None


def _get_conversion(
    select_kernels: KernelSelector,
    encoding: Encoding,
    stored: DType,
    target: DType,
    is_column_major: bool,
) -> tuple[int, ...]:
    """Return the fields of a SEGMENT from `encoding` onwards."""
    kernels = select_kernels(encoding, stored, target, is_column_major)
    return int(encoding), stored.itemsize, target.itemsize, *kernels


def plan_table(
    table: TensorTable, layout: SlabLayout, select_kernels: KernelSelector
) -> TransferPlan:
    """Plan every row of `table` as it is stored, with no Python object per tensor."""
    dtypes, source = table.dtypes, table.source
    byte_counts = list(map(mul, table.sizes, map(get_itemsize, dtypes)))
    offsets = layout.reserve(byte_counts)

    def make_template(dtype: DType, axes: ScatterAxes = ()) -> bytes:
        """Return a SEGMENT with the fields that depend only on the arguments."""
        address = 0
        if axes:
            permutation, address = locate_permutation(axes)
            permutations.append(permutation)
        conversion = _get_conversion(select_kernels, table.encoding, dtype, dtype, bool(axes))
        return _pack_segment(source.fd, 0, 0, 0, 0, 0, 0, address, *conversion)

    permutations: list[HostArray] = []
    if table.scatter_axes:
        rows = bytearray().join(map(make_template, dtypes, table.scatter_axes))
    elif dtypes.count(dtypes[0]) == len(dtypes):
        rows = bytearray(make_template(dtypes[0])) * len(dtypes)
    else:
        templates = {dtype: make_template(dtype) for dtype in set(dtypes)}
        rows = bytearray().join(map(templates.__getitem__, dtypes))
    segments = np.frombuffer(rows, SEGMENT)
    segments["target"] = offsets
    segments["origin"] = np.arange(len(offsets))
    if (spans := table.token_spans) is None:
        segments["position"] = table.offsets
        segments["length"] = table.sizes
        is_raw = table.encoding is Encoding.RAW
        segments["nbytes"] = byte_counts if is_raw else segments["length"] * HEX_STRIDE
    else:
        segments = segments.take(spans.rows)
        segments["position"] = spans.offsets
        segments["length"] = spans.element_counts
        segments["nbytes"] = spans.nbytes
        segments["first"] = spans.first_elements
        segments["target"] += spans.first_elements * segments["itemsize"]
    if source.base:
        segments["position"] += source.base

    def get_origin(row: int) -> tuple[TensorRequest, Span]:
        record = table.get_record(row)
        nbytes = record.size * record.dtype.itemsize
        request = TensorRequest(record.name, record, record.dtype, record.shape, nbytes)
        return request, next(iter(record.spans))

    return TransferPlan(
        segments=segments,
        get_origin=get_origin,
        get_dtypes=lambda row: (dtypes[row], dtypes[row]),
        names=table.names,
        offsets=offsets,
        shapes=table.shapes,
        dtypes=dtypes,
        permutations=permutations,
        checksums=ChecksumVerifier(table.checksums, byte_counts) if table.checksums else None,
    )


class _PlanBuilder:
    """Collects the rows of one plan."""

    def __init__(self) -> None:
        self.rows: list[tuple[int, ...]] = []
        self.origins: list[tuple[TensorRequest, Span]] = []
        self.requests: list[TensorRequest] = []
        self.offsets: list[int] = []
        self.permutations: list[HostArray] = []
        self.buffered_bytes = 0

    def _get_dtypes(self, origin: int) -> tuple[DType, DType]:
        request, _ = self.origins[origin]
        return request.record.dtype, request.dtype

    def build(self) -> TransferPlan:
        names, _, dtypes, shapes, _ = (
            zip(*self.requests, strict=True) if self.requests else [()] * 5
        )
        return TransferPlan(
            segments=np.array(self.rows, SEGMENT),
            get_origin=self.origins.__getitem__,
            get_dtypes=self._get_dtypes,
            names=names,
            offsets=self.offsets,
            shapes=shapes,
            dtypes=dtypes,
            is_partial=self.buffered_bytes >= _WINDOW_BYTES,
            permutations=self.permutations,
        )


def plan_requests(
    requests: Iterable[TensorRequest], layout: SlabLayout, select_kernels: KernelSelector
) -> Iterator[TransferPlan]:
    """Yield one plan for `requests`, or one per window if their spans are produced on demand."""
    offsets = None
    if isinstance(requests, Sequence):
        offsets = layout.reserve([request.nbytes for request in requests])
    builder = _PlanBuilder()
    previous_key = None
    try:
        for index, request in enumerate(requests):
            name, record, dtype, _, nbytes = request
            offset = layout.reserve([nbytes])[0] if offsets is None else offsets[index]
            builder.requests.append(request)
            builder.offsets.append(offset)
            key = record.encoding, record.dtype, dtype, bool(record.scatter_axes)
            if key != previous_key:
                conversion = _get_conversion(select_kernels, *key)
                previous_key = key
            permutation, permutation_address = (
                locate_permutation(record.scatter_axes) if record.scatter_axes else (None, 0)
            )
            is_buffered = offsets is None or type(record.spans) is not tuple
            itemsize = dtype.itemsize
            first = 0
            for span in record.spans:
                source, position, span_bytes, length = span
                target, end = offset + first * itemsize, first + length
                if end * itemsize > nbytes:
                    first = end
                    break
                if length:
                    # The fields of a SEGMENT, by position: keywords would slow this loop.
                    location = source.fd, source.base + position, span_bytes, length, target
                    builder.rows.append(
                        (*location, first, len(builder.origins), permutation_address, *conversion)
                    )
                    builder.origins.append((request, span))
                    if permutation is not None:
                        builder.permutations.append(permutation)
                first = end
                if is_buffered:
                    builder.buffered_bytes += span_bytes + _SPAN_OVERHEAD_BYTES
                    if builder.buffered_bytes >= _WINDOW_BYTES:
                        yield builder.build()
                        builder = _PlanBuilder()
            # The kernels write through raw pointers, so a format's spans are not trusted.
            if first * itemsize != nbytes:
                raise RuntimeError(
                    f"the spans of {quote(name)} do not match its shape {request.shape}"
                )
    except Exception:
        # The spans before a stream's error are still decoded, so that the error reported is the
        # first in the file wherever the windows end.
        yield builder.build()
        raise
    yield builder.build()

"""Reads safetensors files. The header is validated completely before any tensor is read."""

import itertools
import math
import re
from collections.abc import Generator, Iterator, Sequence
from functools import lru_cache
from operator import itemgetter
from typing import Any

import numpy as np

from ...core.array_types import HostArray
from ...core.dtypes import DType, get_dtype
from ...core.limits import MAX_RANK
from ...core.messages import quote
from ...core.tensor_info import Shape
from ...errors import FormatError, LimitError, UnsupportedError
from ...io.source import Source
from ...io.stream import Stream
from ...transfer.records import Encoding, Span, TensorRecord, TensorTable
from ..base import Reader, ReaderOptions
from ..spans import ConvertedSpans, SpanCursor, drain_spans
from .header import DTYPE_NAMES, LENGTH_BYTES, METADATA_KEY, get_bit_count

_MAX_HEADER_BYTES = 100_000_000  # The reference implementation's limit.
_MAX_INTEGER = (1 << 63) - 1
_get_fields = itemgetter("dtype", "shape", "data_offsets")
_INTEGER = "(?:0|[1-9][0-9]{0,17}+)"
# The groups are the name, the layout, and the two offsets.
_COMPACT_ENTRY = re.compile(
    r'"([^"\\\0-\x1f]*+)":\{"dtype":"([^]]{0,256}+)\],"data_offsets":\['
    r"([0-9]{1,18}+),([1-9][0-9]{0,17}+)\]\}"
)
_COMPACT_LAYOUT = re.compile(rf'(\w+)","shape":\[({_INTEGER}(?:,{_INTEGER})*)?')
_LAYOUT_GETTERS = [itemgetter(index) for index in range(4)]

type _Entry = tuple[str, Any]
"""A member of the header: a tensor's name, and the JSON value that describes it."""


class SafetensorsReader(Reader):
    """Yields the tensors in the order of the header, which can differ from that of their data."""

    format = "safetensors"

    def __init__(self, source: Source | Stream, options: ReaderOptions) -> None:
        super().__init__(source, options)
        length = int.from_bytes(source.prefix[:LENGTH_BYTES], "little")
        self._data_start = LENGTH_BYTES + length
        text = self._read_header(length)
        if not self._parse_compact_header(text):
            self._parse_header(text)

    def _parse_compact_header(self, text: str) -> bool:
        """Do what `_parse_header` does, for valid headers as the reference implementation writes.

        Returns:
            False, with nothing changed, for any other header.
        """
        parts = _COMPACT_ENTRY.split(text)
        prefix, names, separators = parts[0], parts[1::5], parts[5::5]
        begins, ends = parts[3::5], parts[4::5]
        if (
            not names
            or separators.pop().rstrip(" ") != "}"
            or separators.count(",") != len(separators)
            or begins != ["0", *ends[:-1]]
            or METADATA_KEY in names
        ):
            return False
        metadata = {} if prefix == "{" else _parse_metadata_prefix(prefix)
        layouts: list[Any] = list(map(_parse_compact_layout, parts[2::5]))
        if metadata is None or None in layouts:
            return False
        dtypes, shapes, sizes, byte_counts = [list(map(get, layouts)) for get in _LAYOUT_GETTERS]
        if list(itertools.accumulate(byte_counts)) != list(map(int, ends)):
            return False
        offsets = list(itertools.accumulate(byte_counts, initial=self._data_start))
        self._data_end = offsets.pop()
        self._names, self._dtypes, self._shapes, self._sizes = names, dtypes, shapes, sizes
        self._offsets, self._has_packed_dtypes, self.metadata = offsets, False, metadata
        return True

    def _parse_header(self, text: str) -> None:
        entries = self._parse_entries(text)
        self._names = [name for name, _ in entries]
        columns = _extract_columns(entries)
        if columns is None:
            name, fields = next(entry for entry in entries if _extract_columns([entry]) is None)
            raise self.make_error(
                f"tensor {quote(name)} needs a dtype string, a shape of at most {MAX_RANK} axes "
                f"and two data_offsets, as non-negative integers, but has {quote(repr(fields))}"
            )
        codes, self._shapes, ranges = columns
        dtypes = {code: get_dtype(DTYPE_NAMES[code]) for code in DTYPE_NAMES.keys() & codes}
        bit_counts = {code: get_bit_count(dtype) for code, dtype in dtypes.items()}
        self._has_packed_dtypes = min(bit_counts.values(), default=8) < 8
        self._sizes = list(map(math.prod, self._shapes))
        rows = zip(codes, self._sizes, ranges, strict=True)
        for row, (code, size, (begin, end)) in enumerate(rows):
            if code not in dtypes:
                raise UnsupportedError(
                    f"{self.source.name}: tensor {quote(self._names[row])} has the unknown dtype "
                    f"{quote(code)}"
                )
            if size * bit_counts[code] != 8 * (end - begin):
                raise self.make_error(
                    f"tensor {quote(self._names[row])} is {code} of shape {self._shapes[row]}, "
                    f"which does not match its {end - begin} bytes"
                )
        self._dtypes = [dtypes[code] for code in codes]
        self._offsets = [self._data_start + begin for begin, _ in ranges]
        sorted_ranges = sorted(ranges)
        self.needs_seek = sorted_ranges != ranges
        self._data_end = self._validate_ranges(ranges, sorted_ranges)

    def _read_header(self, length: int) -> str:
        source, end = self.source, self._data_start
        if length > _MAX_HEADER_BYTES:
            raise LimitError(
                f"{source.name}: a header of {length:,} bytes exceeds the format's limit of "
                f"{_MAX_HEADER_BYTES:,}"
            )
        data = source.prefix
        if len(data) < end:
            data = source.peek(end) if isinstance(source, Stream) else source.read(0, end)
        if len(data) < end:
            raise FormatError.from_truncation(
                source.name, len(data), required_size=end, subject="its header"
            )
        try:
            return data[LENGTH_BYTES:end].decode()
        except ValueError as error:
            raise self._make_json_error(error) from None

    def _make_json_error(self, error: Exception) -> FormatError:
        return self.make_error(f"the safetensors header is not valid JSON: {error}")

    def _parse_entries(self, text: str) -> list[_Entry]:
        """Store the metadata of the header `text`, and return its other members."""
        try:
            members = _parse_json_members(text)
        except (ValueError, RecursionError) as error:
            raise self._make_json_error(error) from None
        for fields in [fields for name, fields in members if name == METADATA_KEY]:
            if _is_metadata(fields):
                self.metadata.update(fields)
            elif fields is not None:
                raise self.make_error(
                    f"{METADATA_KEY} must map strings to strings, but is {quote(repr(fields))}"
                )
        return [member for member in members if member[0] != METADATA_KEY]

    def _validate_ranges(self, ranges: list[list[int]], sorted_ranges: list[list[int]]) -> int:
        """Check that the tensors neither overlap nor leave a gap, and return the file's end."""
        previous_end = 0
        for byte_range in sorted_ranges:
            if byte_range[0] != previous_end:
                row = next(row for row, other in enumerate(ranges) if other is byte_range)
                raise self.make_error(
                    f"tensor {quote(self._names[row])} starts at byte {self._offsets[row]}, "
                    f"but the data before it ends at byte {self._data_start + previous_end}"
                )
            previous_end = byte_range[1]
        return self._data_start + previous_end

    def _make_table(self, source: Source) -> TensorTable:
        return TensorTable(
            source=source,
            encoding=Encoding.RAW,
            names=self._names,
            dtypes=self._dtypes,
            shapes=self._shapes,
            sizes=self._sizes,
            offsets=self._offsets,
        )

    def list_names(self) -> Sequence[str]:
        return self._names

    def get_table(self) -> TensorTable | None:
        source = self.seekable_source
        if self._has_packed_dtypes or source.size != self._data_end:
            return None
        return self._make_table(source)

    def iter_records(self) -> Generator[TensorRecord, None, None]:
        source = self.source
        if isinstance(source, Stream):
            yield from self._iter_stream_records(source)
            has_trailing_data = bool(source.peek(1))
        else:
            records = map(self._make_table(source).get_record, range(len(self._names)))
            if self._has_packed_dtypes:
                records = map(self._unpack_file_record, records)
            yield from records
            has_trailing_data = source.size > self._data_end
        if has_trailing_data:
            raise self.make_error(
                f"more data follows the last tensor, which ends at byte {self._data_end}"
            )

    def _iter_stream_records(self, stream: Stream) -> Iterator[TensorRecord]:
        cursor = SpanCursor(stream, self._data_start)
        rows = zip(self._names, self._dtypes, self._shapes, self._sizes, strict=True)
        for name, dtype, shape, size in rows:
            bit_count = get_bit_count(dtype)
            if is_packed := bit_count < 8:
                spans = cursor.read_spans(name, size * bit_count // 8, 1)
            else:
                spans = cursor.read_spans(name, size, dtype.itemsize)
            record = TensorRecord(name, dtype, shape, size, Encoding.RAW, spans)
            yield self._unpack_record(record) if is_packed else record
            drain_spans(spans)

    def _unpack_file_record(self, record: TensorRecord) -> TensorRecord:
        """Correct the span of a packed tensor: a `TensorTable` assumes one byte per element."""
        if (bit_count := get_bit_count(record.dtype)) >= 8:
            return record
        ((source, offset, _, _),) = record.spans
        nbytes = record.size * bit_count // 8
        if offset + nbytes > source.size:
            raise FormatError.from_truncation(
                source.name,
                source.size,
                required_size=offset + nbytes,
                subject=f"tensor {quote(record.name)}",
            )
        return self._unpack_record(record._replace(spans=(Span(source, offset, nbytes, nbytes),)))

    def _unpack_record(self, record: TensorRecord) -> TensorRecord:
        """Return `record`, whose spans hold packed bytes, with spans of one byte per element."""

        def unpack_block(block: HostArray) -> HostArray:
            if get_bit_count(record.dtype) != 4:
                raise UnsupportedError(
                    f"{self.source.name}: tensor {quote(record.name)} is {record.dtype}, whose "
                    "bit order is not implemented; select the other tensors with names="
                )
            # The low nibble comes first, as in PyTorch's float4_e2m1fn_x2.
            return np.stack([block & 0x0F, block >> 4], axis=1)

        return record._replace(spans=ConvertedSpans(record.spans, unpack_block))


def _is_metadata(fields: Any) -> bool:
    return isinstance(fields, dict) and all(isinstance(x, str) for x in fields.values())


def _parse_metadata_prefix(prefix: str) -> dict[str, Any] | None:
    """Return the metadata in the text before the first tensor; None if it holds anything else."""
    if not (prefix.startswith("{") and prefix.endswith(",")):
        return None
    try:
        ((name, fields),) = _parse_json_members(prefix[:-1] + "}")
    except (ValueError, RecursionError):
        return None
    return fields if name == METADATA_KEY and _is_metadata(fields) else None


@lru_cache(1024)
def _parse_compact_layout(text: str) -> tuple[DType, Shape, int, int] | None:
    """Return the dtype, shape, size and bytes of `F32","shape":[2,3`; None if it is unusual."""
    if not (match := _COMPACT_LAYOUT.fullmatch(text)) or match[1] not in DTYPE_NAMES:
        return None
    dtype = get_dtype(DTYPE_NAMES[match[1]])
    shape = tuple(map(int, match[2].split(","))) if match[2] else ()
    if get_bit_count(dtype) < 8 or len(shape) > MAX_RANK:
        return None
    return dtype, shape, math.prod(shape), math.prod(shape) * dtype.itemsize


def _parse_json_members(text: str) -> list[_Entry]:
    """Return the members of the JSON object `text`, including those with a repeated key."""
    import json

    last_members: list[_Entry] = []

    def build_object(members: list[_Entry]) -> dict[str, Any]:
        nonlocal last_members
        last_members = members  # The outermost object is the last to be completed.
        return dict(members)

    json.loads(text, object_pairs_hook=build_object)
    return last_members


def _extract_columns(
    entries: list[_Entry],
) -> tuple[list[str], list[Shape], list[list[int]]] | None:
    """Return the dtype codes, shapes and byte ranges; None if any of `entries` is malformed.

    Validating a column at a time keeps the loops in C.
    """
    if not entries:
        return [], [], []
    try:
        codes, shapes, ranges = zip(*[_get_fields(fields) for _, fields in entries], strict=True)
        integers = list(itertools.chain(*shapes, *ranges))
    except (KeyError, TypeError):
        return None
    if (
        set(map(type, codes)) != {str}
        or set(map(type, shapes + ranges)) != {list}
        or set(map(type, integers)) != {int}
        or set(map(len, ranges)) != {2}
        or max(map(len, shapes)) > MAX_RANK
        or not 0 <= min(integers) <= max(integers) <= _MAX_INTEGER
    ):
        return None
    return list(codes), list(map(tuple, shapes)), list(ranges)

"""Reads MindSpore's `.ckpt`: protobuf entries, then an optional CRC.

A large tensor is split into slices, which are consecutive entries with the same name.
"""

import itertools
import math
import re
from collections.abc import Iterator
from functools import lru_cache
from operator import attrgetter

from ...core.dtypes import DType, get_dtype
from ...core.limits import MAX_RANK
from ...core.messages import quote
from ...errors import UnsupportedError
from ...io.compression import import_zlib
from ...io.cursor import Cursor
from ...transfer.records import Encoding, Span, TensorRecord
from ..base import ScanningReader
from ..containers.protobuf import Message, WireScanner
from .schema import (
    CHECKPOINT_ENTRY,
    CHECKPOINT_ENTRY_FILTER,
    DTYPE_NAMES,
    decode_text,
    parse_message,
)

_CRC_MARKER = b"crc_num"
_CRC_TRAILER_BYTES = len(_CRC_MARKER) + 10
_CRC_BLOCK_BYTES = 1 << 20

_VARINT = rb"[\x80-\xff]{0,5}[\0-\x7f]"
_DIMENSION = re.compile(rb"\x08(%s)" % _VARINT)
# The entry's key and length, and the tag's key and length.
_ENTRY_HEADER = re.compile(rb"\n(%s)\n[\0-\x7f]" % _VARINT)
# The tensor's key and length, then its fields up to the data: dimensions, type, and data length.
_TENSOR_HEADER = re.compile(
    rb"\x12(%s)(((?:\x08%s){0,16})\x12([\1-\x10]\w{1,16})\x1a(%s))" % ((_VARINT,) * 3)
)
_MAX_PLAIN_HEADER_BYTES = 320
_PLAIN_ENTRY_FIELD_COUNT = 5  # The entry, its tag, its tensor, and that tensor's type and data.


@lru_cache(32)
def _get_entry_dtype(type_name: bytes) -> DType | None:
    name = decode_text(type_name).lower()
    return get_dtype(name) if name in DTYPE_NAMES.values() else None


@lru_cache(1024)
def _decode_varint(data: bytes) -> int:
    return sum((byte & 127) << 7 * index for index, byte in enumerate(data))


@lru_cache(1024)
def _parse_layout(
    tensor_length: bytes, fields: bytes, dims: bytes, type_name: bytes, data_length: bytes
) -> tuple[DType, tuple[int, ...], int, int] | None:
    """Return the dtype, shape, size and bytes for the groups of `_TENSOR_HEADER`, if they agree."""
    dtype, nbytes = _get_entry_dtype(type_name[1:]), _decode_varint(data_length)
    shape = tuple(map(_decode_varint, _DIMENSION.findall(dims)))
    if (
        dtype is None
        or type_name[0] != len(type_name) - 1
        or _decode_varint(tensor_length) != len(fields) + nbytes
        or math.prod(shape) * dtype.itemsize != nbytes
    ):
        return None
    return dtype, shape, math.prod(shape), nbytes


class CheckpointReader(ScanningReader):
    """Joins the slices of each tensor. String entries become `metadata`."""

    format = "ckpt"

    def scan_records(self) -> Iterator[TensorRecord]:
        source, options = self.seekable_source, self.options
        end = source.size
        trailer = source.read(max(end - _CRC_TRAILER_BYTES, 0), _CRC_TRAILER_BYTES)
        if trailer.startswith(_CRC_MARKER):
            end -= _CRC_TRAILER_BYTES
            self.dialect = "with a CRC"
            reads_values = options.random_access or not options.read_metadata  # Not in `inspect`.
            if reads_values and options.verify_checksum:
                self._verify_crc(end, int.from_bytes(trailer[len(_CRC_MARKER) :]))
        if (records := self._scan_plain_entries(end)) is not None:
            yield from records
            return
        for tag, entries in itertools.groupby(self._iter_entries(end), attrgetter("tag")):
            name, slices = decode_text(tag), [entry.tensor for entry in entries]
            if slices[0].tensor_type == b"str":
                self.metadata[name] = self._read_string(slices)
            else:
                yield self._make_record(name, slices)

    def _scan_plain_entries(self, end: int) -> list[TensorRecord] | None:
        """Return the records if every entry is a whole, valid tensor with its fields in order.

        Returns None for any other file. Two pattern matches replace the scan of each field.
        """
        source, limits = self.seekable_source, self.options.limits
        cursor, records, previous_tag = Cursor(source), [], None
        offset = field_count = 0
        while offset < end:
            window, window_offset = cursor.get_window(offset, _MAX_PLAIN_HEADER_BYTES)
            if not (entry := _ENTRY_HEADER.match(window, offset - window_offset)):
                return None
            tag_end = entry.end() + window[entry.end() - 1]
            tag, tensor = window[entry.end() : tag_end], _TENSOR_HEADER.match(window, tag_end)
            if not tensor or tag == previous_tag or not (layout := _parse_layout(*tensor.groups())):
                return None
            dtype, shape, size, nbytes = layout
            data_offset = window_offset + tensor.end()
            offset = data_offset + nbytes
            field_count += _PLAIN_ENTRY_FIELD_COUNT + len(shape)
            if (
                _decode_varint(entry[1]) != offset - window_offset - entry.end(1)
                or field_count > limits.items
            ):
                return None
            spans, previous_tag = (Span(source, data_offset, nbytes, size),), tag
            records.append(TensorRecord(decode_text(tag), dtype, shape, size, Encoding.RAW, spans))
        is_within_limit = len(records) * _MAX_PLAIN_HEADER_BYTES <= limits.structure_bytes
        return records if offset == end and is_within_limit else None

    def _iter_entries(self, end: int) -> Iterator[Message]:
        scanner = WireScanner(self.seekable_source, self.options.limits)
        for number, offset, content_offset, field_end in scanner.iter_fields(0, end):
            data = scanner.read_without_payloads(content_offset, field_end, CHECKPOINT_ENTRY_FILTER)
            entry = parse_message("CheckpointEntry", data) if number == CHECKPOINT_ENTRY else None
            if entry is not None and entry.HasField("maptensor"):
                raise UnsupportedError(
                    f"{self.source.name}: {quote(entry.tag)} is a hash table, not a tensor"
                )
            if entry is None or not entry.HasField("tensor"):
                raise self.make_error(f"byte {offset}: expected a checkpoint entry with a tensor")
            yield entry

    def _verify_crc(self, end: int, expected: int) -> None:
        source, crc32 = self.seekable_source, import_zlib().crc32
        actual = 0
        for offset in range(0, end, _CRC_BLOCK_BYTES):
            actual = crc32(source.read(offset, min(_CRC_BLOCK_BYTES, end - offset)), actual)
        if actual != expected:
            raise self.make_error(
                f"the file is corrupt: its CRC is {actual:#010x}, expected {expected:#010x}"
            )

    def _read_string(self, slices: list[Message]) -> str:
        source = self.seekable_source
        nbytes = sum(part.payload_nbytes for part in slices)
        self.options.limits.check_usage("structure_bytes", nbytes, f"{source.name}: a string")
        data = b"".join(source.read(part.payload_offset, part.payload_nbytes) for part in slices)
        return data.decode("utf-32-le", "replace")

    def _make_record(self, name: str, slices: list[Message]) -> TensorRecord:
        first = slices[0]
        if (dtype := _get_entry_dtype(first.tensor_type)) is None:
            problem = f"has the unknown type {quote(decode_text(first.tensor_type))}"
            if first.tensor_type == b"Int4":
                problem = "is quantized to Int4"
            raise UnsupportedError(f"{self.source.name}: tensor {quote(name)} {problem}")
        shape = tuple(first.dims[: MAX_RANK + 1])
        source, spans, nbytes = self.seekable_source, [], 0
        for part in slices:
            if part is not first and (
                part.dims != first.dims or part.tensor_type != first.tensor_type
            ):
                raise self.make_error(
                    f"tensor {quote(name)} is {dtype} of shape {shape}, but its slice at byte "
                    f"{part.payload_offset} declares another type or shape"
                )
            part_bytes = part.payload_nbytes
            element_count, remainder = divmod(part_bytes, dtype.itemsize)
            if remainder:
                raise self.make_error(
                    f"tensor {quote(name)} has a slice of {part_bytes:,} bytes, "
                    f"expected a multiple of {dtype.itemsize}"
                )
            spans.append(Span(source, part.payload_offset, part_bytes, element_count))
            nbytes += part_bytes
        if shape == (0,) and nbytes:  # Older releases give a scalar this shape.
            shape = ()
        size = math.prod(shape)
        if size * dtype.itemsize != nbytes:
            raise self.make_error(
                f"tensor {quote(name)} is {dtype} of shape {shape}, but has {nbytes:,} bytes; "
                "the file may be truncated"
            )
        return TensorRecord(name, dtype, shape, size, Encoding.RAW, tuple(spans))

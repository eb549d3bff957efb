"""Reads protobuf files without copying their tensor data.

`WireScanner` replaces each large `bytes` field, the payload, by its byte range. `Schema` parses the
small message that remains. The wire format is specified at
https://protobuf.dev/programming-guides/encoding/.
"""

import struct
from collections.abc import Iterator, Mapping
from functools import cached_property, lru_cache
from typing import Any, NamedTuple

from ...core.limits import Limits
from ...errors import FormatError
from ...io.cursor import Cursor
from ...io.source import Source

type Message = Any
"""An instance of a protobuf class that is generated at run time."""

# The wire types: the low three bits of a field's key.
_VARINT, _I64, _LEN, _I32 = 0, 1, 2, 5
_FIXED_SIZES = {_I64: 8, _I32: 4}
_MAX_VARINT_BYTES = 10
_MAX_FIELD_HEADER_BYTES = 2 * _MAX_VARINT_BYTES
# For each key below 256: the field's number if it is length-delimited, 0 if it is a
# varint, and otherwise -1.
_SHORT_KEY_NUMBERS = tuple(
    {_LEN: key >> 3, _VARINT: 0}.get(key & 7, -1) if key >= 8 else -1 for key in range(256)
)

_OFFSET_FIELD, _NBYTES_FIELD = 1000, 1001
PAYLOAD_RANGE_FIELDS = (
    f"{_OFFSET_FIELD} fixed64 payload_offset, {_NBYTES_FIELD} fixed64 payload_nbytes"
)
"""The `Schema` declaration of the two fields that replace a payload."""


class FieldRule(NamedTuple):
    """Selects a length-delimited field for `WireScanner.read_without_payloads`."""

    fields: "FieldFilter | None"
    """The rules for the nested message; None if the field is itself a payload."""
    min_bytes: int = 0
    """A smaller field is copied unchanged, which is faster than scanning it."""


type FieldFilter = Mapping[int, FieldRule]
"""Rules by field number."""

PAYLOAD = FieldRule(fields=None)


@lru_cache(1024)
def _encode_varint(number: int) -> bytes:
    encoded = bytearray()
    while number > 127:
        encoded.append(number & 127 | 128)
        number >>= 7
    encoded.append(number)
    return bytes(encoded)


_OFFSET_KEY = _encode_varint(_OFFSET_FIELD << 3 | _I64)
_NBYTES_KEY = _encode_varint(_NBYTES_FIELD << 3 | _I64)
_pack_payload_range = struct.Struct("<2sQ2sQ").pack


class WireScanner:
    """Iterates over the fields of the messages in `source`, and counts them against `limits`."""

    def __init__(self, source: Source, limits: Limits) -> None:
        self._source = source
        self._limits = limits
        self._cursor = Cursor(source)
        self._window = b""
        self._window_offset = 0
        self._remaining_fields = limits.items
        self._copied_bytes = 0

    def _make_error(self, offset: int, problem: str) -> FormatError:
        return FormatError(f"{self._source.name}: byte {offset}: corrupt protobuf data: {problem}")

    def _read_varint(self, offset: int) -> tuple[int, int]:
        """Return the varint at `offset`, which is inside the window, and the offset after it."""
        index = offset - self._window_offset
        if index < len(self._window) and (byte := self._window[index]) < 128:
            return byte, offset + 1
        value = 0
        for byte_index, byte in enumerate(self._window[index : index + _MAX_VARINT_BYTES]):
            value |= (byte & 127) << 7 * byte_index
            if byte < 128:
                return value, offset + byte_index + 1
        if offset + _MAX_VARINT_BYTES > self._source.size:
            raise FormatError.from_truncation(
                self._source.name, self._source.size, subject="a protobuf varint"
            )
        raise self._make_error(offset, f"a varint is longer than {_MAX_VARINT_BYTES} bytes")

    def iter_fields(self, offset: int, end: int) -> Iterator[tuple[int, int, int, int]]:
        """Scan the message in the byte range from `offset` to `end`.

        Yields:
            For each field: its number (0 unless it is length-delimited), the offset of its key,
            the offset of its content, and its end.

        Raises:
            FormatError: The message is corrupt or truncated.
            LimitError: The file has more fields than `Limits.items`.
        """
        while offset < end:
            number, content_offset, field_end = self._read_field(offset, end)
            yield number, offset, content_offset, field_end
            offset = field_end

    def _read_field(self, offset: int, end: int) -> tuple[int, int, int]:
        """Return the number, the content's offset and the end of the field at `offset`."""
        if not 0 <= offset - self._window_offset <= len(self._window) - _MAX_FIELD_HEADER_BYTES:
            self._window, self._window_offset = self._cursor.get_window(
                offset, _MAX_FIELD_HEADER_BYTES
            )
        key, content_offset = self._read_varint(offset)
        number, wire_type = key >> 3, key & 7
        if wire_type == _LEN and number:
            nbytes, content_offset = self._read_varint(content_offset)
            field_end = content_offset + nbytes
        elif wire_type == _VARINT and number:
            number, field_end = 0, self._read_varint(content_offset)[1]
            content_offset = field_end
        elif wire_type in _FIXED_SIZES:
            number, field_end = 0, content_offset + _FIXED_SIZES[wire_type]
        else:
            raise self._make_error(offset, f"invalid field {number} of wire type {wire_type}")
        if field_end > end:
            if end < self._source.size:
                raise self._make_error(
                    offset, f"a field ends at byte {field_end}, but its message at byte {end}"
                )
            raise FormatError.from_truncation(self._source.name, end, required_size=field_end)
        self._remaining_fields -= 1
        if self._remaining_fields < 0:
            field_count = self._limits.items - self._remaining_fields
            self._limits.check_usage("items", field_count, f"{self._source.name}: protobuf fields")
        return number, content_offset, field_end

    def _copy_range(self, start: int, end: int) -> bytes:
        self._copied_bytes += end - start
        window, window_offset = self._window, self._window_offset
        if window_offset <= start and end <= window_offset + len(window):
            return window[start - window_offset : end - window_offset]
        subject = f"{self._source.name}: its graph"
        self._limits.check_usage("structure_bytes", self._copied_bytes, subject)
        return self._source.read(start, end - start)

    def read_without_payloads(self, start: int, end: int, field_filter: FieldFilter) -> bytes:
        """Read the message in the byte range from `start` to `end`.

        Returns:
            The serialized message, with `PAYLOAD_RANGE_FIELDS` in place of each payload that
            `field_filter` selects.

        Raises:
            FormatError: The message is corrupt or truncated.
            LimitError: It exceeds `Limits.items` or `Limits.structure_bytes`.
        """
        parts: list[bytes] = []
        offset = copied_until = start
        while offset < end:
            window, index = self._window, offset - self._window_offset
            field_end = 0
            # The common case of `_read_field`, inlined: a valid field with a short key.
            if 0 <= index <= len(window) - _MAX_FIELD_HEADER_BYTES:
                key, header_bytes = window[index], 2
                if key > 127 and window[index + 1] == 1:  # The key of the fields 16 to 31.
                    index, header_bytes = index + 1, 3
                elif key > 127:
                    key = 0
                if (number := _SHORT_KEY_NUMBERS[key]) >= 0:
                    if (value := window[index + 1]) > 127:
                        value, header_bytes = (
                            value - 128 + (window[index + 2] << 7),
                            header_bytes + 1,
                        )
                        if value >> 14:
                            value, content_offset = self._read_varint(
                                self._window_offset + index + 1
                            )
                            header_bytes = content_offset - offset
                    content_offset = offset + header_bytes
                    field_end = content_offset + value if number else content_offset
            if 0 < field_end <= end and self._remaining_fields > 0:
                self._remaining_fields -= 1
            else:
                number, content_offset, field_end = self._read_field(offset, end)
            if number in field_filter:
                rule, nbytes = field_filter[number], field_end - content_offset
                if nbytes >= rule.min_bytes:
                    if copied_until < offset:
                        parts.append(self._copy_range(copied_until, offset))
                    copied_until = field_end
                    if rule.fields is None:
                        parts.append(
                            _pack_payload_range(_OFFSET_KEY, content_offset, _NBYTES_KEY, nbytes)
                        )
                    else:
                        content = self.read_without_payloads(content_offset, field_end, rule.fields)
                        encoded_key = _encode_varint(number << 3 | _LEN)
                        parts += encoded_key, _encode_varint(len(content)), content
            offset = field_end
        if copied_until < end:
            parts.append(self._copy_range(copied_until, end))
        return b"".join(parts)


class Schema:
    """Message types that are built on first use, so that no generated module is needed.

    Args:
        file_name: The name of the `.proto` file that the types belong to.
        messages: For each type, its fields as comma-separated "number type name" triples. A `*`
            before the type makes the field repeated.
    """

    def __init__(self, file_name: str, messages: Mapping[str, str]) -> None:
        self._file_name = file_name
        self._messages = messages
        self._classes: dict[str, Any] = {}

    @cached_property
    def _descriptor_pool(self) -> Any:
        from google.protobuf import descriptor_pb2, descriptor_pool

        field_proto = descriptor_pb2.FieldDescriptorProto
        file = descriptor_pb2.FileDescriptorProto(name=self._file_name)
        for message_name, fields in self._messages.items():
            message = file.message_type.add(name=message_name)
            for number, type_name, name in map(str.split, filter(None, fields.split(", "))):
                is_repeated = type_name.startswith("*")
                type_name = type_name.removeprefix("*")
                label = field_proto.LABEL_REPEATED if is_repeated else field_proto.LABEL_OPTIONAL
                field = message.field.add(name=name, number=int(number), label=label)
                if type_name in self._messages:
                    field.type, field.type_name = field_proto.TYPE_MESSAGE, f".{type_name}"
                else:
                    field.type = getattr(field_proto, f"TYPE_{type_name.upper()}")
        pool = descriptor_pool.DescriptorPool()
        pool.Add(file)
        return pool

    def parse_message(self, type_name: str, data: bytes) -> Message | None:
        """Return `data` parsed as the message type `type_name`, or None if it is invalid."""
        if type_name not in self._classes:
            from google.protobuf import message_factory

            descriptor = self._descriptor_pool.FindMessageTypeByName(type_name)
            self._classes[type_name] = message_factory.GetMessageClass(descriptor)
        try:
            return self._classes[type_name].FromString(data)
        except _import_decode_error():
            return None


def _import_decode_error() -> type[Exception]:
    from google.protobuf.message import DecodeError

    error_type: type[Exception] = DecodeError
    return error_type

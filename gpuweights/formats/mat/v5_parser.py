"""Parses the tagged elements of one MAT v5 variable.

The names of the codes are those of MathWorks' "MAT-File Format": `mi` for element types, and `mx`
for array classes.
"""

import itertools
import math
import struct
from collections import deque
from collections.abc import Callable, Iterator
from functools import cache, lru_cache, partial
from typing import Any, NamedTuple

import numpy as np

from ...core.dtypes import DType
from ...core.tensor_info import Shape
from ...errors import FormatError
from .cursors import TAG_BYTES, VariableCursor
from .v5_arrays import BufferedArray, StoredArray
from .values import (
    CellArray,
    FieldFilter,
    LimitTracker,
    OpaqueValue,
    StructArray,
    Value,
    split_char_array,
)

_MI_INT8, _MI_UINT8, _MI_INT16, _MI_UINT16, _MI_INT32, _MI_UINT32, _MI_SINGLE = range(1, 8)
_MI_DOUBLE = 9
_MI_INT64, _MI_UINT64, MI_MATRIX, MI_COMPRESSED, _MI_UTF8, _MI_UTF16, _MI_UTF32 = range(12, 19)
_ELEMENT_DTYPES = {
    _MI_INT8: "i1",
    _MI_UINT8: "u1",
    _MI_INT16: "i2",
    _MI_UINT16: "u2",
    _MI_INT32: "i4",
    _MI_UINT32: "u4",
    _MI_SINGLE: "f4",
    _MI_DOUBLE: "f8",
    _MI_INT64: "i8",
    _MI_UINT64: "u8",
}
# Every other element type is Latin-1. "{}" is the byte order.
_TEXT_ENCODINGS = {
    _MI_UINT16: "utf-16-{}",
    _MI_UTF8: "utf-8",
    _MI_UTF16: "utf-16-{}",
    _MI_UTF32: "utf-32-{}",
}

_MX_CELL, _MX_STRUCT, _MX_OBJECT, _MX_CHAR, _MX_SPARSE, _MX_DOUBLE = range(1, 7)
_MX_FUNCTION, _MX_OPAQUE = 16, 17
_CLASS_DTYPES = dict(
    enumerate(["f8", "f4", "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8"], start=_MX_DOUBLE)
)
_CLASS_MASK, _LOGICAL_FLAG, _COMPLEX_FLAG = 0xFF, 0x200, 0x800
_DTYPE_MASK = _CLASS_MASK | _LOGICAL_FLAG | _COMPLEX_FLAG
_REAL_DTYPES = {
    **{array_class: np.dtype(code) for array_class, code in _CLASS_DTYPES.items()},
    **{array_class | _LOGICAL_FLAG: np.dtype(bool) for array_class in _CLASS_DTYPES},
}
_NUMERIC_DTYPES = _REAL_DTYPES | {
    flags | _COMPLEX_FLAG: np.promote_types(dtype, "c8") for flags, dtype in _REAL_DTYPES.items()
}
"""By the bits of an array's flags that `_DTYPE_MASK` selects."""

MAX_INFLATED_BYTES = 1 << 33  # Above what the 32-bit length in a tag can declare.
_MAX_SMALL_ELEMENT_BYTES = 4
_MAX_INTEGER_ELEMENT_BYTES = 1024

_FIXED_HEADER_BYTES = 32  # An array's tag, its flags element, and the tag of its shape.
HEADER_WINDOW_BYTES = 160  # Enough for the header of a 4-D array with a name of 96 bytes.
_MAX_COMMON_RANK = 8
_MAX_CACHED_NAMES_BYTES = 4096
_MAX_INT32 = (1 << 31) - 1

type _Unpacker = Callable[[bytes, int], tuple[Any, ...]]


class _Codec(NamedTuple):
    """The decoders for one byte order."""

    byte_order: str
    unpack_word: Callable[[bytes], tuple[int]]
    unpack_tag: _Unpacker
    unpack_fixed_header: _Unpacker
    shape_unpackers: dict[int, _Unpacker]
    """By the size of the shape element."""
    empty_name: bytes
    element_dtypes: dict[int, DType]
    text_encodings: dict[int, str]


@cache
def get_codec(byte_order: str) -> _Codec:
    suffix = "le" if byte_order == "<" else "be"
    return _Codec(
        byte_order=byte_order,
        unpack_word=struct.Struct(f"{byte_order}I").unpack,
        unpack_tag=struct.Struct(f"{byte_order}2I").unpack_from,
        unpack_fixed_header=struct.Struct(f"{byte_order}4Ii4x2I").unpack_from,
        shape_unpackers={
            4 * rank: struct.Struct(f"{byte_order}{rank}I").unpack_from
            for rank in range(2, _MAX_COMMON_RANK + 1)
        },
        empty_name=struct.pack(f"{byte_order}2I", _MI_INT8, 0),
        element_dtypes={key: np.dtype(byte_order + code) for key, code in _ELEMENT_DTYPES.items()},
        text_encodings={key: name.format(suffix) for key, name in _TEXT_ENCODINGS.items()},
    )


class VariableParser:
    """Parses the variable at `file_offset`. Each `end` is the position where the parent ends.

    `window` holds the cursor's bytes from the position `window_offset` on, and may be empty.
    """

    def __init__(
        self,
        cursor: VariableCursor,
        codec: _Codec,
        tracker: LimitTracker,
        file_offset: int,
        window: bytes,
        window_offset: int,
        is_compressed: bool,
    ) -> None:
        self.cursor = cursor
        self.codec = codec
        self.tracker = tracker
        self.is_compressed = is_compressed
        self._file_offset = file_offset
        self._window = window
        self._window_offset = window_offset

    def make_error(self, problem: str) -> FormatError:
        return FormatError(
            f"{self.tracker.source_name}: the variable at byte {self._file_offset} is corrupt: "
            f"{problem}"
        )

    def read_tag(self, end: int) -> tuple[int, int]:
        """Return an element's type and size in bytes, and advance to its data."""
        cursor = self.cursor
        max_bytes = end - cursor.position - TAG_BYTES
        if max_bytes < 0:
            raise self.make_error(
                f"an array has {end - cursor.position} bytes left, expected another element"
            )
        (word,) = self.codec.unpack_word(cursor.read(4))
        if nbytes := word >> 16:  # The small element format: the tag's second word is the data.
            element_type, max_bytes = word & 0xFFFF, _MAX_SMALL_ELEMENT_BYTES
        else:
            element_type, (nbytes,) = word, self.codec.unpack_word(cursor.read(4))
        if nbytes > max_bytes:
            raise self.make_error(
                f"an element has {nbytes:,} bytes, expected at most {max_bytes:,}"
            )
        return element_type, nbytes

    def _read_element(self, end: int) -> tuple[int, bytes]:
        cursor = self.cursor
        start = cursor.position
        element_type, nbytes = self.read_tag(end)
        self.tracker.add_usage("structure_bytes", nbytes)
        data = cursor.read(nbytes)
        if padding := (start - cursor.position) % TAG_BYTES:
            cursor.seek(min(cursor.position + padding, end))
        return element_type, data

    def _read_integers(self, end: int, field_name: str) -> tuple[int, ...]:
        element_type, data = self._read_element(end)
        if (
            element_type not in (_MI_INT32, _MI_UINT32)
            or not 0 < len(data) <= _MAX_INTEGER_ELEMENT_BYTES
            or len(data) % 4
        ):
            raise self.make_error(
                f"expected an array's {field_name} as 32-bit integers, found {len(data):,} bytes "
                f"of type {element_type}"
            )
        return struct.unpack(f"{self.codec.byte_order}{len(data) // 4}i", data)

    def _read_name(self, end: int) -> str:
        return self._read_element(end)[1].decode(errors="replace")

    def read_matrix(self, position: int, parent_end: int, depth: int) -> tuple[str, Value, int]:
        """Parse the header of the array at `position`. Return its name, unread value and end."""
        window, index = self._window, position - self._window_offset
        if index < 0 or index + HEADER_WINDOW_BYTES > len(window):
            window, self._window_offset = self.cursor.get_window(position, HEADER_WINDOW_BYTES)
            self._window, index = window, position - self._window_offset
        return self._match_matrix(
            window, index, parent_end - position, depth
        ) or self._read_matrix_elements(position, parent_end, depth)

    def _match_matrix(
        self, window: bytes, index: int, max_bytes: int, depth: int
    ) -> tuple[str, Value, int] | None:
        """Do as `_read_matrix_elements` for the usual header at `index` of `window`.

        Returns:
            None, with no side effect, if the header is unusual, invalid or not all in `window`.
        """
        codec, window_bytes = self.codec, len(window)
        offset = index + _FIXED_HEADER_BYTES
        if offset > window_bytes:
            return None
        element_type, nbytes, flags_type, flags_bytes, flags, shape_type, shape_bytes = (
            codec.unpack_fixed_header(window, index)
        )
        end = index + TAG_BYTES + nbytes
        available_end = end if end < window_bytes else window_bytes
        name_tag = offset + shape_bytes + shape_bytes % TAG_BYTES
        if (
            element_type != MI_MATRIX
            or flags_type != _MI_UINT32
            or flags_bytes != 8
            or shape_type != _MI_INT32
            or shape_bytes not in codec.shape_unpackers
            or end - index > max_bytes
            or name_tag + TAG_BYTES > available_end
        ):
            return None
        shape = codec.shape_unpackers[shape_bytes](window, offset)
        size = math.prod(shape)
        if not (0 < size <= _MAX_INT32 or max(shape) <= 1):
            return None
        if window[name_tag : name_tag + TAG_BYTES] == codec.empty_name:  # As in a cell or a field.
            name, name_bytes, data_tag = "", 0, name_tag + TAG_BYTES
        else:
            _, start, name_bytes, data_tag = _locate_element(codec, window, name_tag)
            if data_tag > available_end:
                return None
            name = window[start : start + name_bytes].decode("utf-8", "replace")
        header_bytes = flags_bytes + shape_bytes + name_bytes
        array_class, base = flags & _CLASS_MASK, self._window_offset
        if array_class == _MX_CELL:
            if not self.tracker.try_add_structure_bytes(header_bytes):
                return None
            return name, self._make_cell(size, base + data_tag, base + end, depth), base + end

        if data_tag + TAG_BYTES > available_end:
            return None
        data_type, start, data_bytes, next_tag = _locate_element(codec, window, data_tag)
        if array_class == _MX_CHAR:
            if next_tag > available_end or not self.tracker.try_add_structure_bytes(
                header_bytes + data_bytes
            ):
                return None
            text = self._decode_text(data_type, window[start : start + data_bytes], shape)
            return name, text, base + end
        if array_class == _MX_STRUCT:
            if data_type != _MI_INT32 or data_bytes != 4 or next_tag + TAG_BYTES > available_end:
                return None
            (width,) = codec.unpack_word(window[start : start + 4])
            _, start, data_bytes, next_tag = _locate_element(codec, window, next_tag)
            if (
                next_tag > available_end
                or not 0 < width <= data_bytes
                or data_bytes % width
                or not self.tracker.try_add_structure_bytes(header_bytes + 4 + data_bytes)
            ):
                return None
            names = self._decode_field_names(window[start : start + data_bytes], width)
            return (
                name,
                self._make_struct(names, size, base + next_tag, base + end, depth),
                base + end,
            )
        dtype = _NUMERIC_DTYPES.get(flags & _DTYPE_MASK)
        stored_dtype = codec.element_dtypes.get(data_type)
        if (
            dtype is None
            or stored_dtype is None
            or data_bytes != size * stored_dtype.itemsize
            or next_tag > end
            or not self.tracker.try_add_structure_bytes(header_bytes)
        ):
            return None
        end += base
        return name, StoredArray(self, shape, size, dtype, stored_dtype, base + start, end), end

    def _read_matrix_elements(
        self, position: int, parent_end: int, depth: int
    ) -> tuple[str, Value, int]:
        self.cursor.seek(position)
        element_type, nbytes = self.read_tag(parent_end)
        end = self.cursor.position + nbytes
        if element_type != MI_MATRIX:
            raise self.make_error(f"expected an array, found an element of type {element_type}")
        if not nbytes:
            return "", BufferedArray((0, 0), np.dtype("f8"), (), single_use=False), end
        flags = self._read_integers(end, "flags")[0]
        if flags & _CLASS_MASK == _MX_OPAQUE:
            name, _type_system, class_name = (self._read_name(end) for _ in range(3))
            return name, OpaqueValue(class_name), end
        shape = self.tracker.validate_shape(self._read_integers(end, "shape"))
        name = self._read_name(end)
        return name, self._read_value(flags, shape, end, depth), end

    def _read_value(self, flags: int, shape: Shape, end: int, depth: int) -> Value:
        array_class = flags & _CLASS_MASK
        size = math.prod(shape)
        if (dtype := _NUMERIC_DTYPES.get(flags & _DTYPE_MASK)) is not None:
            stored_dtype, start = self.read_data_tag(shape, end)
            return StoredArray(self, shape, size, dtype, stored_dtype, start, end)
        if array_class == _MX_CHAR:
            return self._decode_text(*self._read_element(end), shape)
        if array_class == _MX_CELL:
            return self._make_cell(size, self.cursor.position, end, depth)
        if array_class in (_MX_STRUCT, _MX_OBJECT):
            if array_class == _MX_OBJECT:
                self._read_name(end)  # Its class name; the remainder is a struct.
            names = self._read_field_names(end)
            return self._make_struct(names, size, self.cursor.position, end, depth)
        if array_class in (_MX_SPARSE, _MX_FUNCTION):
            return OpaqueValue("sparse array" if array_class == _MX_SPARSE else "function handle")
        raise self.make_error(f"an array has the unknown class {array_class}")

    def _decode_text(self, element_type: int, data: bytes, shape: Shape) -> str | list[str]:
        encoding = self.codec.text_encodings.get(element_type, "latin-1")
        return split_char_array(data.decode(encoding, "replace"), shape)

    def read_data_tag(self, shape: Shape, end: int) -> tuple[DType, int]:
        """Return the stored dtype and the position of an array's real or imaginary part."""
        element_type, nbytes = self.read_tag(end)
        if (dtype := self.codec.element_dtypes.get(element_type)) is None:
            raise self.make_error(f"a numeric array has data of the unknown type {element_type}")
        if nbytes != (expected_bytes := math.prod(shape) * dtype.itemsize):
            raise self.make_error(
                f"an array of shape {shape} has {nbytes:,} bytes of {dtype.name}, "
                f"expected {expected_bytes:,}"
            )
        return dtype, self.cursor.position

    def _iter_items(self, count: int, position: int, end: int, depth: int) -> Iterator[Value]:
        """Yield the `count` arrays from `position` on. The consumer need not read them."""
        self.tracker.enter_container(depth, count)
        for _ in range(count):
            _, value, position = self.read_matrix(position, end, depth)
            position += (end - position) % TAG_BYTES
            yield value

    def _read_field_names(self, end: int) -> tuple[str, ...]:
        width = self._read_integers(end, "field name length")[0]
        packed = self._read_element(end)[1]
        if width < 0 or (packed and (not width or len(packed) % width)):
            raise self.make_error(
                f"a struct's field names have {len(packed):,} bytes, expected a multiple of the "
                f"field name length {width}"
            )
        return self._decode_field_names(packed, width)

    def _decode_field_names(self, packed: bytes, width: int) -> tuple[str, ...]:
        self.tracker.add_usage("items", len(packed) // (width or 1))
        split = _split_short_names if len(packed) <= _MAX_CACHED_NAMES_BYTES else _split_names
        return split(packed, width)

    def _make_cell(self, size: int, position: int, end: int, depth: int) -> CellArray:
        return CellArray(size, partial(self._iter_items, size, position, end, depth + 1))

    def _make_struct(
        self, names: tuple[str, ...], size: int, position: int, end: int, depth: int
    ) -> StructArray:
        def iter_elements(is_selected: FieldFilter) -> Iterator[Iterator[tuple[str, Value]]]:
            self.tracker.add_usage("items", size)
            members = self._iter_items(size * len(names), position, end, depth + 1)
            selectors = list(map(is_selected, names))
            for remaining_count in reversed(range(size)):
                # Advancing past the last selected field could inflate the whole remaining variable.
                while not remaining_count and selectors and not selectors[-1]:
                    selectors.pop()
                fields = zip(names[: len(selectors)], members, strict=False)
                yield itertools.compress(fields, selectors)
                if remaining_count:
                    deque(fields, maxlen=0)  # Skips the fields that the consumer left.

        return StructArray(size, names, iter_elements)


def _locate_element(codec: _Codec, window: bytes, tag: int) -> tuple[int, int, int, int]:
    """Return the type, data index, size and padded end of the element at `tag` of `window`.

    The end of an invalid element is beyond that of any array.
    """
    word, nbytes = codec.unpack_tag(window, tag)
    if word <= 0xFFFF:
        return word, tag + TAG_BYTES, nbytes, tag + TAG_BYTES + nbytes + -nbytes % TAG_BYTES
    nbytes = word >> 16
    end = tag + (TAG_BYTES if nbytes <= _MAX_SMALL_ELEMENT_BYTES else MAX_INFLATED_BYTES)
    return word & 0xFFFF, tag + 4, nbytes, end


def _split_names(packed: bytes, width: int) -> tuple[str, ...]:
    return tuple(
        packed[offset : offset + width].partition(b"\0")[0].decode(errors="replace")
        for offset in range(0, len(packed), width or 1)
    )


_split_short_names = lru_cache(64)(_split_names)  # The layers of one type have the same fields.

"""Reads and writes NumPy's `.npz`: a zip archive of `.npy` arrays. Nothing is ever unpickled."""

import contextlib
import io
import math
import re
import tokenize
import zipfile
import zlib
from collections.abc import Generator, Iterator, Mapping, Sequence
from functools import cached_property, lru_cache

import numpy as np
from numpy.lib import format as npy

from ..core.dtypes import FLOAT32, DType
from ..core.messages import quote
from ..core.tensor_info import Shape, TensorInfo
from ..errors import Error, FormatError, UnsupportedError
from ..io.output import OutputStream
from ..transfer.checksums import supports_checksums
from ..transfer.records import (
    DecodeError,
    Encoding,
    Span,
    TensorRecord,
    TensorTable,
    compute_scatter_axes,
    make_array_span,
    tabulate_records,
)
from .base import Reader, TensorDataProvider, Writer
from .containers.zip import ZIP_ERRORS, ZipMember, list_members

_BLOCK_BYTES = 1 << 20
# A `.npy` starts with a magic string and a version. The length of the header text follows, in
# 2 bytes for version 1 and in 4 for later versions.
_MAJOR_VERSION_OFFSET = 6
_LENGTH_OFFSET = 8
_MAX_PREAMBLE_BYTES = 12
_MAX_HEADER_BYTES = 1 << 14  # Above NumPy's own limit, so that NumPy reports the error.
_HEADER_ERRORS = (*ZIP_ERRORS, SyntaxError, TypeError, RecursionError, tokenize.TokenError)
_NUMERIC_KINDS = "biufc"
_UNSAFE_PATH = r"\0|^[/\\]|(?:^|[/\\])\.\.[/\\]"


class NpzReader(Reader):
    format = "npz"
    needs_seek = True
    _use_table = True

    @cached_property
    def _members(self) -> list[ZipMember]:
        return list_members(self.seekable_source)

    def get_table(self) -> TensorTable | None:
        members = self._members
        with contextlib.suppress(Error, *_HEADER_ERRORS):  # `iter_records` reports it.
            return _build_table(members) if self._use_table and supports_checksums() else None
        return None

    def iter_records(self) -> Generator[TensorRecord, None, None]:
        yield from map(_read_record, self._members)

    def enable_fallback_parser(self, error: DecodeError) -> None:
        self._use_table = False


def _build_table(members: list[ZipMember]) -> TensorTable | None:
    """Return the table of `members` if each is an uncompressed array that needs no conversion."""
    records, checksums = [], []
    for member in members:
        if not member.name.endswith(".npy") or not (stored := member.read_stored_prefix()):
            return None
        data_offset, prefix = stored
        header_bytes = _get_header_bytes(prefix)
        if not (layout := _parse_plain_header(prefix[:header_bytes])):
            return None
        dtype, shape, size, header_crc = layout
        spans = (
            Span(member.source, data_offset + header_bytes, member.nbytes - header_bytes, size),
        )
        name = member.name.removesuffix(".npy")
        records.append(TensorRecord(name, dtype, shape, size, Encoding.RAW, spans))
        checksums.append((header_crc, member.crc))
    table = tabulate_records(records)
    return table._replace(checksums=checksums) if table else None


@lru_cache(256)
def _parse_plain_header(header: bytes) -> tuple[DType, Shape, int, int] | None:
    """Return the dtype, shape, size and `header`'s CRC; None if the array needs conversion."""
    shape, is_fortran_order, dtype = _parse_header(header)
    if is_fortran_order or dtype.kind not in _NUMERIC_KINDS or not dtype.isnative:
        return None
    return dtype.newbyteorder("="), tuple(map(int, shape)), math.prod(shape), zlib.crc32(header)


def _get_header_bytes(preamble: bytes) -> int:
    """Return the offset of the data, in the `.npy` that starts with `preamble`."""
    is_version_1 = preamble.startswith(b"\1", _MAJOR_VERSION_OFFSET)
    text_offset = _LENGTH_OFFSET + (2 if is_version_1 else 4)
    return text_offset + int.from_bytes(preamble[_LENGTH_OFFSET:text_offset], "little")


@lru_cache(256)  # NumPy evaluates a header as a literal, which is slow, and shapes repeat.
def _parse_header(header: bytes) -> tuple[Shape, bool, DType]:
    """Return the shape, whether the order is Fortran's, and the dtype."""
    file = io.BytesIO(header)
    if npy.read_magic(file) == (1, 0):
        return npy.read_array_header_1_0(file)
    return npy.read_array_header_2_0(file)


def _read_record(member: ZipMember) -> TensorRecord:
    if not member.name.endswith(".npy"):
        raise FormatError(
            f"{member.location} is not a .npy array, so this zip is not a .npz; unpack it first"
        )
    with member.translate_errors(_HEADER_ERRORS), member.open() as file:
        preamble = file.read(_MAX_PREAMBLE_BYTES)
        header_bytes = _get_header_bytes(preamble)
        remaining_bytes = max(0, min(header_bytes, _MAX_HEADER_BYTES) - _MAX_PREAMBLE_BYTES)
        shape, is_fortran_order, dtype = _parse_header(preamble + file.read(remaining_bytes))
    if dtype.kind not in _NUMERIC_KINDS:
        actual = "pickled objects, which are never loaded" if dtype.hasobject else quote(str(dtype))
        raise UnsupportedError(f"{member.location} holds {actual}; expected a numeric dtype")
    shape, size = tuple(map(int, shape)), math.prod(shape)
    expected_bytes = header_bytes + size * dtype.itemsize
    if member.nbytes != expected_bytes:
        raise FormatError(
            f"{member.location} has {member.nbytes} bytes, which does not match its shape "
            f"{shape} and dtype {dtype}"
        )
    return TensorRecord(
        name=member.name.removesuffix(".npy"),
        dtype=dtype.newbyteorder("="),
        shape=shape,
        size=size,
        encoding=Encoding.RAW,
        spans=_ArraySpans(member, header_bytes, dtype),
        scatter_axes=compute_scatter_axes(shape, range(len(shape))) if is_fortran_order else (),
    )


class _ArraySpans:
    """The elements of one array, in native byte order. Each iteration verifies the member's CRC."""

    def __init__(self, member: ZipMember, header_bytes: int, stored_dtype: DType) -> None:
        self._member = member
        self._header_bytes = header_bytes
        self._stored_dtype = stored_dtype

    def __iter__(self) -> Iterator[Span]:
        member, native_dtype = self._member, self._stored_dtype.newbyteorder("=")
        with member.translate_errors(), member.open() as file:
            file.read(self._header_bytes)
            for offset in range(self._header_bytes, member.nbytes, _BLOCK_BYTES):
                nbytes = min(_BLOCK_BYTES, member.nbytes - offset)
                if len(block := file.read(nbytes)) < nbytes:
                    raise EOFError(f"it has {offset + len(block)} bytes, expected {member.nbytes}")
                values = np.frombuffer(block, self._stored_dtype).astype(native_dtype, copy=False)
                yield make_array_span(member.source.name, values)


class NpzWriter(Writer):
    def get_stored_dtype(self, dtype: DType) -> DType:
        """`.npy` cannot name the dtypes of ml_dtypes, and float32 represents all their values."""
        return FLOAT32 if dtype.type.__module__.startswith("ml_dtypes") else dtype

    def write_tensors(
        self,
        tensors: Sequence[TensorInfo],
        get_data: TensorDataProvider,
        metadata: Mapping[str, str],
    ) -> None:
        for info in tensors:
            # When the archive is extracted, no member may be written outside the target directory.
            if re.search(_UNSAFE_PATH, info.name):
                raise FormatError(
                    f"{quote(info.name)} cannot be a name in a .npz: expected a relative path "
                    "without '..' or NUL"
                )
        with zipfile.ZipFile(self.output, "w") as archive:
            for info, chunks in get_data(tensors):
                entry = zipfile.ZipInfo(f"{info.name}.npy")
                with archive.open(entry, "w", force_zip64=True) as file:
                    header = {"descr": info.dtype.str, "fortran_order": False, "shape": info.shape}
                    npy.write_array_header_1_0(file, header)
                    OutputStream(file).write_arrays(chunks)

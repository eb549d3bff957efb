"""Locates the members of a zip archive as byte ranges, and reads them with CRC verification.

The format is specified in PKWARE's APPNOTE.TXT.
"""

import contextlib
import io
import itertools
import struct
import zipfile
import zlib
from collections.abc import Sequence

from ...core.messages import quote
from ...errors import FormatError, UnsupportedError
from ...io.compression import import_zlib
from ...io.source import Source, SourceFile
from ..base import translate_parse_errors

ZIP_ERRORS = (
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    ValueError,
    OverflowError,
    IndexError,
    struct.error,
    NotImplementedError,
)
"""The exceptions that reading a corrupt archive can raise."""

# The signature, the flags, and the lengths of the name and of the extra field.
_LOCAL_HEADER = struct.Struct("<4s2xH18xHH")
_LOCAL_HEADER_SIGNATURE = b"PK\3\4"
_ENCRYPTED_FLAG = 0x1
_UTF8_NAME_FLAG = 0x800
_READ_AHEAD_BYTES = 256


class ZipMember:
    """One file of the archive `source`.

    Attributes:
        name: Its path in the archive.
        nbytes: Its uncompressed size.
        crc: The CRC-32 of its uncompressed bytes.
    """

    def __init__(self, source: Source, entry: zipfile.ZipInfo) -> None:
        self.source = source
        self.name = entry.filename
        self.nbytes = entry.file_size
        self.crc = entry.CRC
        self._entry = entry
        self._data_offset: int | None = None

    @property
    def location(self) -> str:
        """The start of an error message about the member."""
        return f"{self.source.name}: {quote(self.name)}"

    def read_stored_prefix(self) -> tuple[int, bytes] | None:
        """Return `get_data_offset()` and a few hundred bytes from there; None if it is compressed.

        The bytes are not verified, and can extend beyond the member.
        """
        if self._entry.compress_type != zipfile.ZIP_STORED:
            return None
        self._data_offset, prefix = self._read_local_header()
        return self._data_offset, prefix

    def get_data_offset(self) -> int:
        """Validate the member's local header, and return the offset of its stored bytes.

        Raises:
            FormatError: The local header is corrupt.
            UnsupportedError: The member is encrypted, or compressed by another method than deflate.
        """
        if self._data_offset is None:
            self._data_offset, _ = self._read_local_header()
        return self._data_offset

    def open(self) -> "_StoredFile | zipfile.ZipExtFile":
        """Return a binary file that verifies the CRC at its end. Its reads raise `ZIP_ERRORS`.

        `ZipFile.open` is avoided, since a forked child could inherit its lock in the locked state.
        """
        data_offset = self.get_data_offset()
        if self._entry.compress_type == zipfile.ZIP_STORED:
            return _StoredFile(self.source, data_offset, self.nbytes, self.crc)
        file = SourceFile(self.source)
        file.seek(data_offset)
        return zipfile.ZipExtFile(file, "r", self._entry)

    def translate_errors(
        self, error_types: tuple[type[Exception], ...] = ZIP_ERRORS
    ) -> contextlib.AbstractContextManager[None]:
        """Return a context manager that translates `error_types` to `FormatError`."""
        return translate_parse_errors(error_types, f"{self.location} is corrupt")

    def _read_local_header(self) -> tuple[int, bytes]:
        entry, source = self._entry, self.source
        if entry.flag_bits & _ENCRYPTED_FLAG:
            raise UnsupportedError(f"{self.location} is encrypted")
        if entry.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
            raise UnsupportedError(
                f"{self.location} has the compression method {entry.compress_type}, expected "
                f"{zipfile.ZIP_STORED} (stored) or {zipfile.ZIP_DEFLATED} (deflate)"
            )
        name_offset = entry.header_offset + _LOCAL_HEADER.size
        if entry.header_offset < 0 or name_offset > source.size:
            raise FormatError(
                f"{self.location} is corrupt: its local header is at byte {entry.header_offset}, "
                f"outside the file's {source.size} bytes"
            )
        # A name takes at most 4 bytes per character, so a longer one cannot match.
        nbytes = _LOCAL_HEADER.size + 4 * len(entry.orig_filename) + _READ_AHEAD_BYTES
        header = source.read(entry.header_offset, nbytes)
        signature, flags, name_length, extra_length = _LOCAL_HEADER.unpack_from(header)
        name_end = _LOCAL_HEADER.size + name_length
        stored_name = header[_LOCAL_HEADER.size : name_end]
        encoding = "utf-8" if flags & _UTF8_NAME_FLAG or stored_name.isascii() else "cp437"
        name = stored_name.decode(encoding, "surrogateescape")
        # The CRC does not cover the name, but the name is stored twice.
        if signature != _LOCAL_HEADER_SIGNATURE or name != entry.orig_filename:
            raise FormatError(
                f"{self.location} is corrupt: its local header at byte {entry.header_offset} does "
                "not match the central directory"
            )
        data_index = name_end + extra_length
        return entry.header_offset + data_index, header[data_index:]


def list_members(source: Source) -> list[ZipMember]:
    """Return the files of the archive `source`, in the order of its central directory.

    Raises:
        FormatError: The central directory is truncated or corrupt, or two members overlap.
    """
    context = f"{source.name}: the zip's central directory is truncated or corrupt"
    with translate_parse_errors(ZIP_ERRORS, context):
        entries = zipfile.ZipFile(SourceFile(source)).infolist()
    _check_disjoint(source.name, entries)
    return [ZipMember(source, entry) for entry in entries if not entry.filename.endswith("/")]


def _check_disjoint(source_name: str, entries: Sequence[zipfile.ZipInfo]) -> None:
    """Reject members that share bytes, with which a small file could exhaust memory."""
    sorted_entries = sorted(entries, key=lambda entry: entry.header_offset)
    for first, second in itertools.pairwise(sorted_entries):
        is_stored = first.compress_type == zipfile.ZIP_STORED
        nbytes = first.file_size if is_stored else first.compress_size
        if first.header_offset + _LOCAL_HEADER.size + nbytes > second.header_offset:
            raise FormatError(
                f"{source_name}: {quote(first.filename)} overlaps {quote(second.filename)}, "
                f"which starts at byte {second.header_offset}"
            )


class _StoredFile(io.RawIOBase):
    """An uncompressed member. It uses ISA-L's CRC, since `zipfile` spends most time on zlib's."""

    def __init__(self, source: Source, offset: int, nbytes: int, expected_crc: int) -> None:
        self._source = source
        self._position = offset
        self._end = offset + nbytes
        self._expected_crc = expected_crc
        self._crc = 0

    def read(self, size: int = -1) -> bytes:
        remaining_bytes = self._end - self._position
        size = remaining_bytes if size < 0 else min(size, remaining_bytes)
        data = self._source.read(self._position, size)
        self._position += len(data)
        self._crc = import_zlib().crc32(data, self._crc)
        if self._position == self._end and self._crc != self._expected_crc:
            raise zipfile.BadZipFile(
                f"its CRC-32 is {self._crc:#010x}, expected {self._expected_crc:#010x}"
            )
        return data

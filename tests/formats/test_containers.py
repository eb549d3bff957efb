"""The zip and protobuf parsers that formats share."""

import io
import zipfile

import pytest

import gpuweights as gw
from gpuweights.formats.containers.protobuf import (
    PAYLOAD,
    PAYLOAD_RANGE_FIELDS,
    FieldRule,
    Schema,
    WireScanner,
)
from gpuweights.formats.containers.zip import list_members
from gpuweights.io.source import MemorySource
from tests.support.environment import import_or_skip

CONTENTS = {"archive/a": b"first", "archive/data/0": b"second" * 100}
# Field 1 is the varint 150. Field 2 occurs twice, with a field 3 of 5 bytes and then of 2.
MESSAGE = b"\x08\x96\x01" + b"\x12\x07\x1a\x05hello" + b"\x12\x04\x1a\x02hi"


def make_archive(compression):
    with zipfile.ZipFile(output := io.BytesIO(), "w", compression) as archive:
        archive.mkdir("archive")
        for name, content in CONTENTS.items():
            archive.writestr(name, content)
    return MemorySource("a.zip", output.getvalue())


def strip_payloads(data, field_filter):
    scanner = WireScanner(MemorySource("a.pb", data), gw.Limits())
    return scanner.read_without_payloads(0, len(data), field_filter)


def test_stored_zip_member_is_byte_range():
    source = make_archive(zipfile.ZIP_STORED)
    members = list_members(source)
    assert {x.name: source.read(x.get_data_offset(), x.nbytes) for x in members} == CONTENTS


@pytest.mark.parametrize("compression", [zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED])
def test_zip_member_read_stops_at_its_end(compression):
    members = list_members(make_archive(compression))
    assert {member.name: member.open().read(10_000) for member in members} == CONTENTS


def test_zip_member_with_other_compression_is_unsupported():
    member, _ = list_members(make_archive(zipfile.ZIP_LZMA))
    with pytest.raises(gw.UnsupportedError, match="'archive/a' has the compression method 14"):
        member.open()


def test_wire_scanner_replaces_only_large_payloads_by_ranges():
    import_or_skip("google.protobuf")
    messages = {
        "Outer": "1 int64 number, 2 *Inner inner",
        "Inner": f"3 bytes data, {PAYLOAD_RANGE_FIELDS}",
    }
    data = strip_payloads(MESSAGE, {2: FieldRule({3: PAYLOAD}, min_bytes=5)})
    outer = Schema("test.proto", messages).parse_message("Outer", data)
    assert outer.number == 150
    actual = [(inner.data, inner.payload_offset, inner.payload_nbytes) for inner in outer.inner]
    assert actual == [(b"", 7, 5), (b"hi", 0, 0)]


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (MESSAGE[:2], "truncated at byte 2, inside a protobuf varint"),
        (MESSAGE[:8], "truncated at byte 8; its content extends to byte 12"),
        (b"\x0b" + MESSAGE, "byte 0: .* field 1 of wire type 3"),
        (b"\x08" + b"\xff" * 11, "byte 1: .* longer than 10 bytes"),
        (MESSAGE.replace(b"\x05", b"\x06"), "field ends at byte 13, but its message at byte 12"),
    ],
)
def test_wire_scanner_error_locates_corruption(data, message):
    with pytest.raises(gw.FormatError, match=message):
        strip_payloads(data, {2: FieldRule({3: PAYLOAD})})

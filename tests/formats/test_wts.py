"""Reading `.wts`: every dialect and every kind of corruption, on every route."""

import gzip
import json
import re

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpuweights as gw
from tests.support import wts_text
from tests.support.assertions import assert_tensors_identical, to_numpy
from tests.support.environment import DATA, get_shared_path, import_or_skip, list_shared_names
from tests.support.inputs import Pipe, make_random_bits, make_sources

DIALECTS = list(wts_text.TOKEN_FORMATS)
SMALL = {
    "conv.weight": make_random_bits(19),
    "conv.bias": make_random_bits(3, 1),
    "fc": make_random_bits(9, 2),
}


def assert_case_matches(path, route, directory):
    case = json.loads(path.with_name("expected.json").read_text())[path.name]
    if path.name == "gzipped.wts":
        import_or_skip("isal")
    for source in make_sources(path.read_bytes(), directory):
        if "tensors" in case:
            expected = {
                name: np.frombuffer(bytes.fromhex(bits), dtype).reshape(shape)
                for name, dtype, shape, bits in case["tensors"]
            }
            assert_tensors_identical(gw.load(source, **route), expected)
        else:
            # A pipe has no size that a huge count could be checked against.
            error_types = (
                (gw.FormatError, gw.LimitError) if isinstance(source, Pipe) else gw.FormatError
            )
            with pytest.raises(error_types) as error:
                gw.load(source, **route)
            message = str(error.value).replace(str(directory), "").lower()
            assert all(word in message for word in case["error_mentions"])


@pytest.mark.parametrize("name", sorted(path.name for path in DATA.glob("wts/*.wts")))
def test_bundled_case_matches_expected_json(name, route, tmp_path):
    assert_case_matches(DATA / "wts" / name, route, tmp_path)


@pytest.mark.parametrize("name", list_shared_names("wts/cases/*.wts"))
def test_shared_case_matches_expected_json(name, route, tmp_path):
    assert_case_matches(get_shared_path(name), route, tmp_path)


def test_published_typed_file_matches_its_tokens(route):
    path = get_shared_path("wts/public/lightnet_typed.wts")
    rows = [line.split() for line in path.read_text().splitlines()[1:] if line]
    actual = gw.load(path, **route)
    assert list(actual) == [row[0] for row in rows]
    for name, _, _, *tokens in rows:
        array = to_numpy(actual[name])
        assert array.view(f"u{array.itemsize}").tolist() == [int(t, 16) for t in tokens]


@pytest.mark.parametrize("dialect", DIALECTS)
def test_lengths_around_vector_and_tile_sizes_load(dialect, route):
    sizes = [*range(35), 255, 256, 257, 1023, 1024, 1025, 4097, 16383, 16385, 0]
    tensors = {f"t{n}": make_random_bits(size, n) for n, size in enumerate(sizes)}
    assert_tensors_identical(gw.load(wts_text.encode_wts(tensors, dialect), **route), tensors)


@pytest.mark.parametrize("dialect", ["two-space", "prefixed"])
def test_line_longer_than_block_and_staging_buffer_loads(dialect, route, tmp_path):
    words = make_random_bits(1_200_003).view("u4") >> np.random.default_rng(1).integers(
        0, 32, 1_200_003, "u4"
    )
    tensors = {"a": make_random_bits(5), "long": words.view("f4"), "b": make_random_bits(70_001)}
    for source in make_sources(wts_text.encode_wts(tensors, dialect), tmp_path):
        assert_tensors_identical(gw.load(source, **route), tensors)


@pytest.mark.parametrize("dialect", ["one-space", "prefixed"])
@pytest.mark.parametrize("boundary", [2048, 1 << 16, 1 << 18])
def test_line_break_near_chunk_boundary_loads(dialect, boundary, tmp_path):
    values = np.full(boundary // (9 if dialect == "one-space" else 11) - 5, 1.5, "f4")
    for shift in range(1, 70):
        tensors = {"p" * shift: values, "next": make_random_bits(3), "empty": make_random_bits(0)}
        text = wts_text.encode_wts(tensors, dialect).replace(b"\n", b"\r\n")
        assert_tensors_identical(gw.load(text), tensors)
        assert_tensors_identical(gw.load(Pipe(text)), tensors)


@pytest.mark.parametrize(
    "change",
    [
        lambda text: text.replace(b"\n", b"\r\n"),
        lambda text: text.replace(b"\n", b"\r"),
        lambda text: text.replace(b"\n", b" \t\n\n  "),
        lambda text: text.replace(b" ", b"\t"),
        lambda text: text.replace(b" ", b"   "),
        lambda text: re.sub(rb" \w+", lambda token: token[0].upper(), text),
        lambda text: b"\xef\xbb\xbf\n\n" + text,
        lambda text: text + b"\n" * 5000,
    ],
)
@pytest.mark.parametrize("dialect", DIALECTS)
def test_whitespace_case_and_bom_variants_load_identically(change, dialect, route):
    assert_tensors_identical(gw.load(change(wts_text.encode_wts(SMALL, dialect)), **route), SMALL)


@pytest.mark.parametrize("dialect", DIALECTS)
def test_every_truncation_is_format_error(dialect):
    text = wts_text.encode_wts(SMALL, dialect)
    for length in range(len(text) - 1):
        for source in (text[:length], Pipe(text[:length])):
            with pytest.raises(gw.FormatError):
                gw.load(source)


@pytest.mark.parametrize("dialect", ["one-space", "unpadded"])
def test_invalid_byte_error_names_tensor_line_and_offset(dialect, route):
    text = wts_text.encode_wts({"a": make_random_bits(2), "w": np.full(40, 1.1, "f4")}, dialect)
    values_offset = text.index(b"w 40") + 4
    for byte in set(range(256)) - set(b"0123456789abcdefABCDEFxX \t\r\n"):
        offset = values_offset + 1 + byte * 7 % 359
        with pytest.raises(gw.FormatError, match=f"'w', line 3, byte {offset}:"):
            gw.load(text[:offset] + bytes([byte]) + text[offset + 1 :], **route)


def test_first_of_several_invalid_bytes_is_reported(route):
    text = bytearray(wts_text.encode_wts({"w": np.ones(1_000_000, "f4")}))
    text[8_500_000] = text[4_300_003] = ord("g")
    with pytest.raises(gw.FormatError, match="byte 4300003:"):
        gw.load(text, **route)


@pytest.mark.parametrize("token", ["-1", "+1", "1_0", "0x", "x1", "0x0x1", "123456789", "1x2"])
def test_malformed_hex_token_is_format_error(token, route):
    with pytest.raises(gw.FormatError, match="'w', line 2"):
        gw.load(f"1\nw 5 1 2 {token} 4 5\n".encode(), **route)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (b"a 1 3f800000\nb 1 3f800000\n", "first line should be 2"),
        (b"3\na 1 3f800000\n", "header should be 1"),
        (b"a 3f800000 3f800000\n", "yolo-tensorrt"),
        (b"1\nw 2 1 7f\n", "ambiguous"),
        (b"1\nq 2 5 7f 1 2 3 100\n", "up to 2 digits"),
        (b"1\r\nw 0 (1,) \0\0\0\0\r\n", "text mode"),
        (b"1\nw 0 (1,) 12345678\n", "type or its shape"),
        (b"\x80\x04\x95", "pickle"),
        (b"<!DOCTYPE html>", "web page"),
        (b"STRING 1\n{", "Warcraft"),
        (bytes(100), "unfinished download"),
        (b"1\n\x1b[31m 1 zzzzzzzz\n", r"'\\x1b\[31m'"),
    ],
)
def test_invalid_file_error_names_cause(text, message):
    with pytest.raises(gw.FormatError, match=message):
        gw.load(text)


def test_deduplicated_name_does_not_collide_with_stored_name():
    actual = gw.load(b"3\nw#2 1 3f800000\nw 1 40000000\nw 1 40400000\n")
    assert {name: float(array[0]) for name, array in actual.items()} == {"w#2": 1, "w": 2, "w#3": 3}


def test_corrupt_gzip_trailer_is_format_error(route):
    import_or_skip("isal")
    compressed = gzip.compress(wts_text.encode_wts(SMALL))
    assert_tensors_identical(gw.load(compressed, **route), SMALL)
    for corrupt in (compressed[:-3], compressed[:-8] + bytes(4) + compressed[-4:]):
        with pytest.raises(gw.FormatError, match="gzip"):
            gw.load(corrupt, **route)


WORDS = st.lists(st.integers(0, 2**32 - 1) | st.integers(0, 300), min_size=6, max_size=40)
EDIT = st.tuples(
    st.integers(0), st.integers(0, 9), st.sampled_from([b"", *b"0,a, ,\n,g,x,\t, 1".split(b",")])
)


@given(st.lists(WORDS, max_size=4), st.sampled_from(DIALECTS), st.lists(EDIT, max_size=2))
def test_edited_text_matches_reference_decoder(route, rows, dialect, edits):
    # The first line is not edited, so that the dialect cannot become the typed one.
    tensors = {f"t{n}": np.array(row, "u4").view("f4") for n, row in enumerate([range(6), *rows])}
    text = wts_text.encode_wts(tensors, dialect)
    first_line_end = text.index(b"\n", 3) + 1
    for position, deleted_count, inserted in edits:
        offset = first_line_end + position % (len(text) - first_line_end + 1)
        text = text[:offset] + inserted + text[offset + deleted_count :] + b"\n"
    expected = wts_text.decode_wts(text)
    if expected is None:
        with pytest.raises(gw.FormatError) as cpu_error:
            gw.load(text)
        with pytest.raises(gw.FormatError, match=re.escape(str(cpu_error.value))):
            gw.load(text, **route)
    else:
        actual = gw.load(text, **route)
        assert [name.partition("#")[0] for name in actual] == [name for name, _ in expected]
        assert_tensors_identical(
            actual, dict(zip(actual, (values for _, values in expected), strict=True))
        )


@pytest.fixture
def forbid_text_parser(monkeypatch):
    monkeypatch.delattr("gpuweights.formats.wts.text_parser.iter_text_records")


@pytest.mark.parametrize("newline", [b"\n", b"\r\n", b" \n\n"])
def test_token_index_handles_header_across_block_boundary(newline, forbid_text_parser):
    values = np.full((1 << 18) // 11 - 5, 1.5, "f4")
    for shift in range(1, 70):
        tensors = {
            "p" * shift: values,
            "next.weight": make_random_bits(12),
            "last": make_random_bits(1),
        }
        assert_tensors_identical(
            gw.load(wts_text.encode_wts(tensors, "prefixed").replace(b"\n", newline)), tensors
        )


def test_token_index_splits_large_file_among_threads(forbid_text_parser, tmp_path):
    tensors = {
        f"t{n}": make_random_bits(size, n) for n, size in enumerate([500_000, 0, 3, 600_000, 7])
    }
    (path := tmp_path / "net.wts").write_bytes(wts_text.encode_wts(tensors, "unpadded"))
    assert_tensors_identical(gw.load(path, threads=3), tensors)
    with gw.open(path, threads=3) as file:
        assert_tensors_identical(
            file.read(["t4", "t3"]), {name: tensors[name] for name in ("t4", "t3")}
        )


def test_token_index_reads_type_column(route, forbid_text_parser):
    actual = gw.load(b"3\na 0 1 3f800000\nb 1 2 3c00 0\nc 2 3 7f ff 1\n", **route)
    expected = {"a": np.ones(1, "f4"), "b": np.array([1, 0], "f2"), "c": np.int8([127, -1, 1])}
    assert_tensors_identical(actual, expected)

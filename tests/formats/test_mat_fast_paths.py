"""The fast paths of the MAT v5 reader give the results and the errors of the general paths."""

import itertools
import random
import struct
import zlib

import numpy as np
import pytest

import gpuweights as gw
from gpuweights.formats.mat import inflate, v5
from gpuweights.formats.mat.reader import MatReader
from gpuweights.formats.mat.v5_parser import VariableParser
from tests.support.inputs import make_random_array
from tests.support.mat_files import encode_mat, make_cell, make_struct_array

HEADER_BYTES = 128
ARRAYS = {
    "w": make_random_array(2, 3, 2),
    "long_name": np.array([[1, 200]], "u1"),
    "mask": np.array([[True, False]]),
    "empty": np.zeros((0, 0)),
}
WEIGHTS = make_cell([make_random_array(1, 2, 1, 2), make_random_array(2, 1)])
CONTENTS = {
    "arrays": ARRAYS,
    "table": {name: ARRAYS[name] for name in ("w", "long_name")},
    "layers": {
        "layers": make_cell([{"name": "conv1", "type": "conv", "weights": WEIGHTS, "pad": 1.0}]),
        "z": np.array([[1 + 2j]], "c8"),
        "s": make_struct_array([{"a": "text", "b": 1.0}, {"a": "", "b": make_cell([])}]),
    },
}
WORDS = (0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 12, 14, 16, 17, 0x807, 0x50001, 0x40007, 2**31, 2**32 - 1)


def disable_fast_paths(patch):
    patch.setattr(VariableParser, "_match_matrix", lambda *_: None)
    patch.setattr(v5.V5Container, "_preinflate", lambda _: None)
    patch.setattr(
        v5.V5Container,
        "has_persistent_values",
        property(lambda _: False, lambda *_: None),
        raising=False,
    )


def describe_arrays(arrays):
    return [(name, array.dtype, array.shape, array.tobytes()) for name, array in arrays.items()]


def load_arrays(data, **options):
    return describe_arrays(gw.load(data, **options))


def open_arrays(data, **options):
    with gw.open(data, **options) as file:
        return describe_arrays(file), repr(file.metadata)


def get_outcome(read, data, options):
    try:
        return read(data, **options)
    except gw.Error as error:
        return f"{type(error).__name__}: {error}"


def assert_paths_agree(cases, monkeypatch):
    """Each case is a file and its options. Some must load, and some must be rejected."""
    calls = [(read, *case) for case in cases for read in (load_arrays, open_arrays)]
    actual = list(itertools.starmap(get_outcome, calls))
    disable_fast_paths(monkeypatch)
    for call, outcome in zip(calls, actual, strict=True):
        assert outcome == get_outcome(*call), call
    assert {isinstance(outcome, str) for outcome in actual} == {False, True}


def encode_variables(content):
    return [encode_mat({name: value}, "v5")[HEADER_BYTES:] for name, value in content.items()]


def join_variables(variables, is_compressed):
    if is_compressed:
        streams = map(zlib.compress, variables)
        variables = [struct.pack("<2I", 15, len(stream)) + stream for stream in streams]
    return encode_mat({}, "v5") + b"".join(variables)


@pytest.mark.parametrize("is_compressed", [False, True])
@pytest.mark.parametrize("content", CONTENTS)
def test_fast_paths_with_mutated_word_match_general_paths(content, is_compressed, monkeypatch):
    variables, rng, cases = encode_variables(CONTENTS[content]), random.Random(0), []
    for index, variable in enumerate(variables):
        for offset in range(0, len(variable), 4):
            (original,) = struct.unpack_from("<I", variable, offset)
            for word in (original + rng.choice((1, -1, 8, -8)), rng.choice(WORDS)):
                mutated = bytearray(variable)
                struct.pack_into("<I", mutated, offset, word % 2**32)
                parts = [*variables[:index], mutated, *variables[index + 1 :]]
                cases.append((join_variables(parts, is_compressed), {}))
    assert_paths_agree(cases, monkeypatch)


def test_fast_paths_with_mutated_stream_match_general_paths(monkeypatch):
    data, cases = encode_mat(ARRAYS), []
    for offset in range(HEADER_BYTES, len(data)):
        mutated = bytearray(data)
        mutated[offset] ^= 1 << offset % 8
        cases.append((bytes(mutated), {}))
    assert_paths_agree([(data, {}), *cases], monkeypatch)


@pytest.mark.parametrize("version", ["v5", "v7"])
@pytest.mark.parametrize("content", CONTENTS)
def test_fast_paths_at_limits_match_general_paths(content, version, monkeypatch):
    data = encode_mat(CONTENTS[content], version)
    amounts = {
        "items": range(30),
        "nesting": range(5),
        "total_bytes": range(0, 80, 4),
        "structure_bytes": range(0, 600, 7),
        "stream_bytes": range(0, 2000, 100),
    }
    limits = [gw.Limits(**{name: n}) for name, values in amounts.items() for n in values]
    assert_paths_agree([(data, {"limits": limit}) for limit in limits], monkeypatch)


@pytest.mark.parametrize("version", ["v5", "v7"])
def test_small_file_of_arrays_uses_no_general_path(version, monkeypatch):
    monkeypatch.delattr(VariableParser, "_read_matrix_elements")
    monkeypatch.delattr(inflate, "Inflater")
    assert load_arrays(encode_mat(ARRAYS, version)) == describe_arrays(ARRAYS)


def test_uncompressed_arrays_load_without_records(monkeypatch):
    monkeypatch.delattr(MatReader, "iter_records")
    arrays = CONTENTS["table"]
    assert load_arrays(encode_mat(arrays, "v5")) == describe_arrays(arrays)


@pytest.mark.parametrize("split", [0, 1, 65521, 70_000])
def test_combined_checksum_matches_zlib(split):
    data = random.Random(0).randbytes(70_000)
    first, second = zlib.adler32(data[:split]), zlib.adler32(data[split:])
    assert inflate._combine_checksums(first, second, len(data) - split) == zlib.adler32(data)

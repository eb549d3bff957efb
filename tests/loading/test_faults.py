"""The classes of vulnerability that other weight loaders have had, one per test.

Others are tested with their format: overlaps and trailing data with safetensors, paths and links
with MindIR and HDF5, malformed hex and duplicate names with `.wts`, and saving with `save`.
"""

import gzip
import io
import json
import pickle
import re
import struct
import zlib

import numpy as np
import pytest

import gpuweights as gw
from gpuweights.formats.mindir import schema
from tests.simulated_gpu.memory import Guarded
from tests.support import wts_text
from tests.support.assertions import assert_tensors_identical
from tests.support.environment import DATA, run_python
from tests.support.inputs import make_random_array, make_random_bits
from tests.support.mat_files import encode_mat, make_cell

UNCOMPRESSED_MAT = encode_mat({"w": make_random_array(2, 3)}, "v5")
MINDIR = (DATA / "mindir/dynamic/dynamic.mindir").read_bytes()


def replace_shape(*sizes):
    return UNCOMPRESSED_MAT.replace(struct.pack("<2i", 2, 3), struct.pack("<2i", *sizes))


def load_with_resource_limits(data, directory):
    """Return the error of loading `data` with 1.5 GiB of address space and 10 s of CPU time."""
    gw.load(UNCOMPRESSED_MAT)
    (path := directory / "malformed").write_bytes(data)
    code = """
        import resource, sys, gpuweights as gw
        resource.setrlimit(resource.RLIMIT_AS, (1536 << 20,) * 2)
        resource.setrlimit(resource.RLIMIT_CPU, (10, 10))
        try:
            gw.load(sys.argv[1], threads=2, limits=gw.Limits(**eval(sys.argv[2])))
        except gw.Error as error:
            print(type(error).__name__, error)
    """
    return run_python(code, path, "dict(stream_bytes=1 << 28)", OPENBLAS_NUM_THREADS=1).stdout


def make_compressed_file(element):
    deflated = zlib.compress(element, 1)
    return UNCOMPRESSED_MAT[:128] + struct.pack("<2I", 15, len(deflated)) + deflated


def make_matrix_element(class_code, shape, content, size=None):
    header = struct.pack("<6I2i", 6, 8, class_code, 0, 5, 8, *shape) + struct.pack(
        "<2H4s", 1, 1, b"x"
    )
    return (
        struct.pack("<2I", 14, len(header) + (len(content) if size is None else size))
        + header
        + content
    )


def test_load_pickle_runs_no_code(tmp_path):
    class Touch:
        def __reduce__(self):
            return (tmp_path / "ran").touch, ()

    np.savez(output := io.BytesIO(), a=np.array([Touch()]))
    for data in (pickle.dumps(Touch()), output.getvalue()):
        with pytest.raises(gw.Error, match="pickle"):
            gw.load(data)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("sizes", [(1 << 16, 1 << 16), (2**31 - 1, 2**31 - 1), (-2, -3), (3, 3)])
def test_load_overflowing_negative_or_inconsistent_shape_is_format_error(sizes):
    with pytest.raises(gw.FormatError, match="shape"):
        gw.load(replace_shape(*sizes))


@pytest.mark.parametrize(
    ("data", "pattern"),
    [
        (b"1\nw 20000000000 3f800000\n", "FormatError .* expected 20,000,000,000 values"),
        (
            make_compressed_file(
                make_matrix_element(
                    7, (1 << 14, 1 << 14), struct.pack("<2I", 7, 1 << 30), 8 + (1 << 30)
                )
            ),
            "ends before",
        ),
        (
            make_compressed_file(make_matrix_element(1, (1 << 20, 1 << 20), b"")),
            "LimitError .*items",
        ),
        (b"1\n" + b"n" * 5000 + b" 1 00000000\n", "LimitError .* limit of 4,096"),
        (b"1\nw 0 (" + b"1," * 40 + b") 0000\n", "LimitError .* axes .* limit of 32"),
    ],
    ids=["count", "inflated size", "cells", "name", "rank"],
)
def test_load_huge_declared_count_fails_before_allocating(data, pattern, tmp_path):
    assert re.search(pattern, load_with_resource_limits(data, tmp_path))


def test_load_decompression_bomb_exceeds_stream_limit(tmp_path):
    member = gzip.compress(b"\n" * (1 << 24), 9)
    assert "stream_bytes" in load_with_resource_limits(
        gzip.compress(b"1\nw 0") + member * 1000, tmp_path
    )
    assert "stream_bytes" in load_with_resource_limits(
        make_compressed_file(make_matrix_element(16, (1, 1), bytes(300 << 20))), tmp_path
    )


def test_load_too_many_tensors_is_limit_error(tmp_path):
    assert "LimitError" in load_with_resource_limits(b"1000001\n" + b"w 0\n" * 1_000_001, tmp_path)


def test_load_deep_nesting_is_limit_error():
    element = make_matrix_element(6, (0, 0), struct.pack("<2I", 9, 0))
    for _ in range(2000):
        element = make_matrix_element(1, (1, 1), element)
    with pytest.raises(gw.LimitError, match="nesting"):
        gw.load(make_compressed_file(element))


def test_load_with_raised_nesting_limit_succeeds():
    value = make_random_array(1, 1)
    for _ in range(70):
        value = make_cell([value])
    assert len(gw.load(encode_mat({"x": value}), limits=gw.Limits(nesting=80))) == 1


@pytest.mark.parametrize(
    ("data", "name", "rank"),
    [
        (b"1\n" + "é".encode() * 8192 + b" 1 3f800000\n", "é" * 8192, 1),
        (b"1\nw 0 (" + b"1," * 64 + b") \0\0\x80\x3f\n", "w", 64),
    ],
    ids=["name", "rank"],
)
def test_load_with_maximum_name_and_rank_limits_succeeds(data, name, rank, device):
    with pytest.raises(gw.LimitError, match="raise it"):
        gw.load(data)
    actual = gw.load(data, device=device, limits=gw.Limits(name_bytes=16384, rank=64))
    assert_tensors_identical(actual, {name: np.ones((1,) * rank, "f4")})
    with pytest.raises(ValueError, match="at most 64"):
        gw.Limits(rank=65)


def test_load_overlapping_external_data_is_format_error():
    model = schema.parse_message(
        "Model", (DATA / "mindir/dynamic/dynamic_graph.mindir").read_bytes()
    )
    model.graph.parameter.extend([model.graph.parameter[0]] * 1000)
    data = (DATA / "mindir/dynamic/dynamic_variables/data_0").read_bytes()
    with pytest.raises(gw.FormatError, match="overlap"):
        gw.load(model.SerializeToString(), weights=data)


def test_load_constant_bytes_after_header_is_format_error():
    for data in (
        UNCOMPRESSED_MAT[:128] + bytes(1000),
        MINDIR[:30] + bytes(1000),
        MINDIR[:30] + b"\xff" * 1000,
    ):
        with pytest.raises(gw.FormatError):
            gw.load(data)


def test_load_truncated_mindir_fails_or_is_complete():
    expected = gw.load(MINDIR)
    for length in range(0, len(MINDIR), 7):
        try:
            assert_tensors_identical(gw.load(MINDIR[:length]), expected)
        except gw.FormatError:
            continue


def test_open_metadata_keys_set_no_attributes():
    text = json.dumps(
        {"__metadata__": {"__class__": "x", "pixel_max": "1", "input_shapes": "y"}}
    ).encode()
    with gw.open(len(text).to_bytes(8, "little") + text) as file:
        assert (type(file), file.metadata["__class__"]) == (gw.WeightFile, "x")


def test_load_unknown_enum_value_raises():
    with pytest.raises(gw.FormatError, match="unknown class 99"):
        gw.load(UNCOMPRESSED_MAT[:128] + make_matrix_element(99, (1, 1), b""))
    (model := schema.parse_message("Model", MINDIR)).graph.parameter[0].data_type = 77
    with pytest.raises(gw.UnsupportedError, match="unknown type 77"):
        gw.load(model.SerializeToString())


@pytest.mark.parametrize(
    "options", [{"stride": 0}, {"pad": -1}, {"stride": np.nan}, {"dilate": [1, 2, 3]}]
)
def test_load_model_invalid_layer_attribute_is_format_error(options):
    with pytest.raises(gw.FormatError, match=next(iter(options))):
        gw.load_model(
            encode_mat(
                {
                    "layers": make_cell(
                        [
                            {
                                "type": "conv",
                                "weights": make_cell([make_random_array(3, 3)]),
                                **options,
                            }
                        ]
                    )
                }
            )
        )


@pytest.mark.parametrize("dialect", ["one-space", "unpadded"])
def test_hex_decoders_access_only_their_buffers(dialect, guard_pages):
    for size in range(1, 70):
        tensors = {
            "w": make_random_bits(size) if dialect == "one-space" else np.full(size, -1.5, "f4")
        }
        text = wts_text.encode_wts(tensors, dialect)[:-1]
        (source := Guarded(len(text))).view[:] = text
        assert_tensors_identical(gw.load(source.view), tensors)


def test_validation_runs_with_assertions_disabled():
    code = "import gpuweights; gpuweights.load(b'2\\nw 1 00000000')"
    assert "FormatError" in run_python(code, check=False, PYTHONOPTIMIZE=2).stderr


def test_load_file_truncated_concurrently_is_format_error(tmp_path):
    gw.save({"w": np.zeros(9_000_000, "f4")}, path := tmp_path / "net.wts")
    with pytest.raises(gw.FormatError, match="changed"):
        gw.load(path, threads=1, progress=lambda *_: path.write_bytes(b"1\n"))


def test_save_write_error_keeps_old_file(tmp_path):
    (target := tmp_path / "output.npz").write_bytes(b"old")
    code = """
        import resource, sys, numpy, gpuweights as gw
        resource.setrlimit(resource.RLIMIT_FSIZE, (100_000,) * 2)
        gw.save({"w": numpy.zeros(100_000)}, sys.argv[1])
    """
    assert "OSError" in run_python(code, target, check=False).stderr
    assert [path.read_bytes() for path in tmp_path.iterdir()] == [b"old"]

"""The MAT containers, with SciPy as the reference."""

import io
import re
import struct
import warnings
import zlib
from pathlib import Path

import numpy as np
import pytest

import gpuweights as gw
from gpuweights.errors import InternalError
from gpuweights.formats.mat.inflate import InflateError, Inflater
from gpuweights.io.source import MemorySource
from tests.support.assertions import assert_tensors_identical
from tests.support.environment import DEMO, import_or_skip
from tests.support.inputs import make_random_array, make_sources
from tests.support.mat_files import encode_mat, make_cell, make_struct_array

# Of the first variable in a v5 file. Its shape, name and data follow at +8, +24 and +32.
CLASS_OFFSET = 144
VERSIONS = ["v5", "v7", "v7.3"]
SCIPY_FILES = Path(import_or_skip("scipy.io").__file__).parent / "matlab" / "tests" / "data"
CORRUPT_FILES = ("corrupted_zlib_checksum", "corrupted_zlib_data", "malformed1", "bad_miuint32")
# SciPy cannot read the first two either, and it renames the third one's fields.
EXCLUDED_FILES = (
    "testhdf5_7.4_GLNX86",
    "bad_miutf8_array_name",
    "nasty_duplicate_fieldnames",
    *CORRUPT_FILES,
)


def iter_numeric_arrays(path, value):
    is_opaque = type(value).__name__ in ("MatlabFunction", "MatlabOpaque")
    if not isinstance(value, np.ndarray) or is_opaque:
        return
    if value.dtype.kind in "biufc":
        yield path, value
    for number, item in enumerate(value.ravel("F") if value.dtype.kind in "OV" else (), 1):
        if not value.dtype.names:
            yield from iter_numeric_arrays(f"{path}{{{number}}}", item)
        subscript = f"({number})" if value.size > 1 else ""
        for name in value.dtype.names or ():
            yield from iter_numeric_arrays(f"{path}{subscript}.{name}", item[name])


def read_with_scipy(path, **options):
    arrays = {}
    for name, value in import_or_skip("scipy.io").loadmat(path, **options).items():
        if not name.startswith("_"):
            arrays.update(iter_numeric_arrays(name, value))
    return arrays


@pytest.mark.parametrize(
    "path",
    [
        p
        for p in sorted(SCIPY_FILES.glob("*.mat"))
        if p.read_bytes()[126:128] in (b"IM", b"MI") and p.stem not in EXCLUDED_FILES
    ],
    ids=lambda path: path.stem,
)
def test_scipy_test_file_matches_loadmat(path):

    with warnings.catch_warnings(action="ignore"):  # `mat_dtype` discards imaginary parts.
        expected, matlab_typed = read_with_scipy(path), read_with_scipy(path, mat_dtype=True)
    if not expected and re.search("sparse|func|parabola|sqr|matlabstring", path.stem):
        with pytest.raises(
            gw.UnsupportedError, match=r"class '(sparse array|function handle|string)'"
        ):
            gw.load(path)
        return
    actual = gw.load(path)
    assert list(actual) == list(expected)
    for name, array in actual.items():
        if array.size or expected[name].size:
            np.testing.assert_array_equal(array, expected[name])
            assert array.shape == expected[name].shape
            assert array.real.dtype == matlab_typed[name].dtype.newbyteorder("=")


@pytest.mark.parametrize("name", CORRUPT_FILES)
def test_corrupt_scipy_test_file_is_rejected(name):
    with pytest.raises(gw.Error):
        gw.load(SCIPY_FILES / f"{name}.mat")


@pytest.mark.parametrize("version", VERSIONS)
def test_plain_arrays_load_with_matlab_paths_and_shapes(version, device, tmp_path):
    large_array, rank_5_array = (
        make_random_array(700, 3, 601),
        make_random_array(2, 3, 1, 4, 5).astype("f8"),
    )
    small_arrays = {
        "i": np.arange(6, dtype="i1").reshape(2, 3),
        "j": np.eye(2, 3, dtype="u2"),
        "k": np.eye(3, 2) > 0,
    }
    rows = make_struct_array([{"w": make_random_array(2, 2)}, {"w": np.zeros((0, 3))}])
    data = encode_mat(
        {
            "a": large_array,
            "b": {"c": make_cell([rank_5_array, "words"]), **small_arrays},
            "s": rows,
        },
        version,
    )
    expected = {
        "a": large_array,
        "b.c{1}": rank_5_array,
        **{f"b.{name}": array for name, array in small_arrays.items()},
    }
    expected |= {"s(1).w": make_random_array(2, 2), "s(2).w": np.zeros((0, 3))}
    for source in make_sources(data, tmp_path):
        assert_tensors_identical(gw.load(source, device=device), expected)
    assert_tensors_identical(
        gw.load(data, device=device, names="a", dtype="float16"), {"a": large_array.astype("f2")}
    )
    with gw.open(data, device=device) as file:
        assert_tensors_identical(
            {name: file[name] for name in reversed(expected)}, dict(reversed(expected.items()))
        )
        assert file.metadata == {"text": {"b.c{2}": "words"}}


@pytest.mark.parametrize("version", VERSIONS)
def test_truncated_file_error_reports_missing_bytes(version):
    data = encode_mat({"a": make_random_array(3, 3), "w": make_random_array(60, 60)}, version)
    with pytest.raises(gw.FormatError, match=r"truncated.* 1,000 bytes too short"):
        gw.load(data[:-1000], until="a")
    for length in range(129, len(data), 97):
        with pytest.raises(gw.FormatError):
            gw.load(data[:length], names="w")


def test_checksum_of_plain_arrays_is_verified_unless_disabled():
    data = bytearray(
        encode_mat({"s": {"a": make_random_array(2, 2), "b": make_random_array(400, 400)}})
    )
    data[-1] ^= 1
    assert_tensors_identical(
        gw.load(data, until="s.a", verify_checksum=False), {"s.a": make_random_array(2, 2)}
    )
    for until in (None, "s.a"):
        with pytest.raises(gw.FormatError, match="checksum"):
            gw.load(data, until=until)


@pytest.mark.parametrize("content", ["weights", "repetitive", "incompressible", "mixed"])
def test_parallel_inflate_matches_zlib_input(content, monkeypatch):
    weights = make_random_array(3_500_000) / 100
    parts = {
        "weights": [weights],
        "repetitive": [weights.astype("f2").astype("f4")] * 2,
        "incompressible": [np.random.default_rng(0).bytes(11 << 20)],
        "mixed": [weights[:1_500_000], bytes(30 << 20), weights[::-1].copy()],
    }
    expected = b"".join(parts[content])
    adoptions, synchronize_chunk = [], Inflater._synchronize_chunk

    def record_adoption(self, chunk):
        adoptions.append((yield from synchronize_chunk(self, chunk)))
        return adoptions[-1]

    monkeypatch.setattr(Inflater, "_synchronize_chunk", record_adoption)
    compressed = zlib.compress(expected, 3)
    inflater = Inflater(MemorySource("", compressed), 0, len(compressed), thread_count=3)
    assert b"".join(inflater.iter_blocks()) == expected
    if content == "weights":
        assert adoptions == [True, True]
        corrupt = bytearray(compressed)
        corrupt[3 << 20] ^= 1  # Inside the first speculative chunk.
        with pytest.raises(InflateError, match="checksum"):
            list(Inflater(MemorySource("", corrupt), 0, len(corrupt), 3).iter_blocks())


def test_double_stored_as_uint8_loads_as_float64():
    data = bytearray(encode_mat({"x": np.array([[1, 200]], "u1")}, "v5"))
    data[CLASS_OFFSET] = 6  # mxDOUBLE_CLASS
    assert_tensors_identical(gw.load(data), {"x": np.array([[1.0, 200.0]])})


@pytest.mark.parametrize(
    ("offset", "word", "message"),
    [
        (CLASS_OFFSET, 99, "unknown class 99"),
        (CLASS_OFFSET, 8, "int8 is stored as float32, with values that int8 cannot represent"),
        (CLASS_OFFSET + 8, 7, "shape as 32-bit integers, found 8 bytes of type 7"),
        (CLASS_OFFSET + 12, 1000, "an element has 1,000 bytes, expected at most 32"),
        (CLASS_OFFSET + 16, 2, r"shape \(2, 2\) has 8 bytes of float32, expected 16"),
        (CLASS_OFFSET + 16, -1, r"invalid shape \(-1, 2\)"),
        (CLASS_OFFSET + 32, 8, "data of the unknown type 8"),
    ],
)
def test_corrupt_v5_field_error_names_actual_value(offset, word, message):
    data = bytearray(encode_mat({"x": np.array([[0.5, 2]], "f4")}, "v5"))
    struct.pack_into("<i", data, offset, word)
    with pytest.raises(gw.FormatError, match=message):
        gw.load(data)


@pytest.mark.parametrize("reference_type", ["link", "storage", "virtual", "cycle"])
def test_hdf5_external_reference_or_cycle_is_rejected(reference_type, tmp_path):
    h5py = import_or_skip("h5py")
    (external_path := tmp_path / "external_path").write_bytes(
        encode_mat({"x": make_random_array(2, 2)}, "v7.3")
    )
    output = io.BytesIO(encode_mat({"a": make_random_array(2, 2)}, "v7.3"))
    with h5py.File(output, "a") as file:
        if reference_type == "link":
            file["b"] = h5py.ExternalLink(external_path, "x")
        elif reference_type == "storage":
            file.create_dataset("b", (2, 2), "f4", external=[(external_path, 0, 16)])
        elif reference_type == "virtual":
            (layout := h5py.VirtualLayout((2, 2), "f4"))[:] = h5py.VirtualSource(
                external_path, "x", (2, 2)
            )
            file.create_virtual_dataset("b", layout)
        else:
            group = file.create_group("b")
            group["b"] = group
        if reference_type != "link":
            file["b"].attrs["MATLAB_class"] = np.bytes_(
                "struct" if reference_type == "cycle" else "single"
            )
    with pytest.raises(gw.Error, match=r"link|another file|nesting"):
        gw.load(output.getvalue())


def test_hdf5_null_dataspace_is_format_error():
    h5py = import_or_skip("h5py")
    with h5py.File(
        output := io.BytesIO(encode_mat({"a": make_random_array(2, 2)}, "v7.3")), "r+"
    ) as file:
        file["b"] = h5py.Empty("f4")
    with pytest.raises(gw.FormatError, match="null dataspace"):
        gw.load(output.getvalue())


def test_bug_in_hdf5_reader_is_internal_error(monkeypatch):
    data = encode_mat({"a": make_random_array(2, 2)}, "v7.3")
    monkeypatch.delattr("gpuweights.formats.mat.v73.V73Container._check_storage")
    with pytest.raises(InternalError, match="AttributeError"):
        gw.load(data)


def test_saved_mat_matches_loadmat(tmp_path):
    tensors = {
        "conv.weight": make_random_array(2, 3, 4, 5),
        "bias": make_random_array(3).astype("f2"),
        "n": np.array([[2**60 + 1]]),
    }
    gw.save(tensors, path := tmp_path / "output.mat")
    expected = {**tensors, "bias": tensors["bias"].astype("f4")[None]}
    assert_tensors_identical(gw.load(path), expected)
    actual = import_or_skip("scipy.io").loadmat(path)
    assert_tensors_identical({name: actual[name] for name in tensors}, expected)
    with pytest.raises(gw.FormatError, match="_hidden"):
        gw.save({"_hidden": make_random_array(1)}, path)


def test_saved_mat_fits_its_architecture():
    tensors = gw.load(DEMO / "lenet5.wts", arch="lenet5-max")
    gw.save(tensors, output := io.BytesIO(), format="mat")
    assert_tensors_identical(gw.load(output.getvalue(), arch="lenet5-max"), tensors)


def test_architecture_is_inferred_from_plain_arrays():
    data = encode_mat(
        {"linear.weight": np.array([[2, 3], [4, 5]], "f4"), "linear.bias": np.ones(2, "f4")}
    )
    model = gw.load_model(data)
    assert (model.arch, model([[10.0, 100.0]]).tolist()) == ("mlp", [[321, 541]])


def test_large_uncompressed_hdf5_dataset_loads_in_blocks():
    output = io.BytesIO(encode_mat({"a": make_random_array(2, 2)}, "v7.3"))
    with import_or_skip("h5py").File(output, "r+") as file:
        file["large"] = (values := make_random_array(1100, 1000)).T
        file["large"].attrs["MATLAB_class"] = np.bytes_("single")
    assert_tensors_identical(gw.load(output.getvalue(), names="large"), {"large": values})

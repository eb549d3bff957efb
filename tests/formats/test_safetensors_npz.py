"""safetensors and `.npz`, with the libraries that define them as the reference."""

import io
import json
import zipfile

import ml_dtypes
import numpy as np
import pytest
from safetensors import deserialize
from safetensors.numpy import save

import gpuweights as gw
from tests.support.assertions import assert_tensors_identical, to_numpy
from tests.support.inputs import make_random_array, make_random_bits, make_sources

MIXED = {
    "f": make_random_bits(600_000).reshape(3, 200, 1000),
    "scalar": np.array(2.5),
    "empty": np.zeros((0, 3), "f2"),
    "flags": np.array([True, False, True]),
    **{name: np.arange(7).astype(name) for name in ("i1", "u1", "i2", "u4", "i8", "f2", "c8")},
}


def encode_npz(writer=np.savez, **arrays):
    writer(output := io.BytesIO(), **arrays)
    return output.getvalue()


def encode_safetensors(header, data=b""):
    text = json.dumps(header).encode()
    return len(text).to_bytes(8, "little") + text + data


def make_entry(begin, end, shape=(1,), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [begin, end]}


def test_safetensors_of_every_dtype_loads(device, tmp_path):
    tensors = {**MIXED, "bf": make_random_array(2, 3).astype(ml_dtypes.bfloat16)}
    for source in make_sources(save(tensors, {"by": "test"}), tmp_path):
        actual = gw.load(source, device=device)
        assert actual.keys() == tensors.keys()
        assert_tensors_identical(actual, {name: tensors[name] for name in actual})
    with gw.open(tmp_path / "weights") as file:
        assert (file.format, file.metadata) == ("safetensors", {"by": "test"})


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (encode_safetensors({"a": make_entry(0, 4), "b": make_entry(0, 4)}, bytes(4)), "starts at"),
        (encode_safetensors({"a": make_entry(4, 8)}, bytes(8)), "starts at"),
        (encode_safetensors({"a": make_entry(0, 4, (2,))}, bytes(4)), "does not match"),
        (encode_safetensors({"a": make_entry(0, 4, (-1,))}, bytes(4)), "needs a dtype"),
        (encode_safetensors({"a": make_entry(0, 0, (2**32, 2**32))}), "does not match"),
        (encode_safetensors({"a": make_entry(0, 0, (0, 2**62))}), "invalid shape"),
        (encode_safetensors({"a": make_entry(0, 4)}, bytes(3)), "truncated at byte"),
        (encode_safetensors({"a": make_entry(0, 4)}, bytes(5)), "more data follows"),
        (encode_safetensors({"a": make_entry(0, 4, dtype="F5")}, bytes(4)), "'F5'"),
        (encode_safetensors({"a": make_entry(0, 2, (3,), "F4")}, bytes(2)), "does not match"),
        (encode_safetensors({"a": make_entry(0, 2, (4,), "F4")}, bytes(1)), "at byte 69"),
        (encode_safetensors({"a": make_entry(0, 4)})[:20], "truncated at byte 20; its header"),
        (encode_safetensors({"__metadata__": {"a": 1}}), "strings"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_corrupt_safetensors_error_names_cause(data, message, tmp_path):
    for source in make_sources(data, tmp_path):
        with pytest.raises(gw.Error, match=message):
            gw.load(source)


@pytest.mark.parametrize("writer", [np.savez, np.savez_compressed])
def test_npz_of_every_dtype_and_order_loads(writer, device, tmp_path):
    array = make_random_array(3, 4, 5)
    data = encode_npz(
        writer, **MIXED, fortran=np.asfortranarray(array), big_endian=array.astype(">f4")
    )
    for source in make_sources(data, tmp_path):
        assert_tensors_identical(
            gw.load(source, device=device), {**MIXED, "fortran": array, "big_endian": array}
        )


def test_npz_is_never_unpickled():
    with pytest.raises(gw.UnsupportedError, match="pickled"):
        gw.load(encode_npz(a=np.array([print], object)))


def test_npz_checksum_is_verified():
    data = bytearray(encode_npz(a=np.ones(50_000, "f4")))
    data[100_000] ^= 1
    with pytest.raises(gw.FormatError, match="CRC"):
        gw.load(data)


def test_every_npz_truncation_is_format_error():
    data = encode_npz(a=make_random_array(3))
    for length in range(len(data)):
        with pytest.raises(gw.FormatError):
            gw.load(data[:length])


def test_zip_with_non_array_member_is_format_error():
    output = io.BytesIO(encode_npz(a=make_random_array(3)))
    with zipfile.ZipFile(output, "a") as archive:
        archive.writestr("notes.txt", "hello")
    with pytest.raises(gw.FormatError, match=r"not a \.npz"):
        gw.load(output.getvalue())


# The values follow from each type's definition: its exponent bias, and its NaN.
NARROW_CASES = [
    ("F8_E8M0", "float8_e8m0fnu", b"\x7f\x80\x7c\xff", [1, 2, 0.125, np.nan]),
    ("F8_E4M3FNUZ", "float8_e4m3fnuz", b"\x40\xc4\x7f\x80", [1, -1.5, 240, np.nan]),
    ("F8_E5M2FNUZ", "float8_e5m2fnuz", b"\x40\xc2\x7f\x80", [1, -1.5, 57344, np.nan]),
    ("F4", "float4_e2m1fn", b"\x21\xf5", [0.5, 1, 3, -6]),
]


def make_quantized_file(code, payload, shape):
    end = len(payload)
    header = {"q": make_entry(0, end, shape, code), "norm": make_entry(end, end + 4)}
    return encode_safetensors(header, payload + np.float32(3).tobytes())


@pytest.mark.parametrize(("code", "dtype_name", "payload", "values"), NARROW_CASES)
def test_narrow_float_loads_in_its_own_dtype(code, dtype_name, payload, values, tmp_path):
    data = make_quantized_file(code, payload, (2, 2))
    for source in make_sources(data, tmp_path):
        actual = gw.load(source)
        assert (actual["q"].dtype.name, actual["norm"].tolist()) == (dtype_name, [3])
        np.testing.assert_array_equal(actual["q"].astype("f8"), np.reshape(values, (2, 2)))
    assert gw.verify(data).nan == ({} if code == "F4" else {"q": 1})


@pytest.mark.parametrize(("code", "dtype_name", "payload", "values"), NARROW_CASES)
def test_narrow_float_is_cast_on_load(code, dtype_name, payload, values, device, tmp_path):
    for source in make_sources(make_quantized_file(code, payload, (4,)), tmp_path):
        actual = to_numpy(gw.load(source, dtype="float16", device=device)["q"])
        np.testing.assert_array_equal(actual, np.array(values, "f2"), strict=True)


@pytest.mark.parametrize(("code", "dtype_name", "payload", "values"), NARROW_CASES)
def test_narrow_float_is_saved_unchanged(code, dtype_name, payload, values):
    tensors = gw.load(make_quantized_file(code, payload, (2, 2)))
    gw.save(tensors, output := io.BytesIO(), format="safetensors")
    stored = dict(deserialize(output.getvalue()))["q"]
    assert (stored["dtype"], stored["shape"], stored["data"]) == (code, [2, 2], payload)
    for dtype in (None, "float16"):
        gw.save(tensors, output := io.BytesIO(), format="npz", dtype=dtype)
        np.testing.assert_array_equal(np.load(io.BytesIO(output.getvalue()))["q"].ravel(), values)


def test_e8m0_overflow_is_cast_error():
    with pytest.raises(gw.CastError, match="overflow float16"):
        gw.load(make_quantized_file("F8_E8M0", b"\xa0", (1,)), dtype="float16")


def test_float4_is_packed_across_chunks_of_odd_size():
    codes = np.random.default_rng(0).integers(0, 16, ((1 << 20) + 1, 2), "u1").T
    gw.save(
        {"q": codes.view(ml_dtypes.float4_e2m1fn)}, output := io.BytesIO(), format="safetensors"
    )
    pairs = codes.reshape(-1, 2)
    assert (
        deserialize(output.getvalue())[0][1]["data"] == (pairs[:, 0] + 16 * pairs[:, 1]).tobytes()
    )
    with pytest.raises(gw.FormatError, match="3 values"):
        gw.save({"q": np.ones(3, ml_dtypes.float4_e2m1fn)}, io.BytesIO(), format="safetensors")


@pytest.mark.parametrize("code", ["F6_E2M3", "F6_E3M2"])
def test_float6_tensor_leaves_other_tensors_readable(code, tmp_path):
    data = make_quantized_file(code, bytes(3), (4,))
    assert [info.shape for info in gw.inspect(data).tensors] == [(4,), (1,)]
    for source in make_sources(data, tmp_path):
        assert gw.load(source, names="norm")["norm"].tolist() == [3]
    with pytest.raises(gw.UnsupportedError, match=r"'q' is float6.*names="):
        gw.load(data)


@pytest.mark.parametrize("writer", [np.savez, np.savez_compressed])
def test_npz_corrupt_member_name_is_format_error(writer):
    before, _, after = encode_npz(writer, weight=make_random_array(3)).rpartition(b"weight")
    with pytest.raises(gw.FormatError, match="local header"):
        gw.load(before + b"weigxt" + after)


@pytest.mark.parametrize("writer", [np.savez, np.savez_compressed])
def test_npz_overlapping_members_are_format_error(writer):
    output = io.BytesIO(encode_npz(writer, a=make_random_array(3)))
    with zipfile.ZipFile(output, "a") as archive:
        archive.filelist.append(archive.filelist[0])
        archive.comment = b"makes zipfile write the directory again"
    with pytest.raises(gw.FormatError, match="overlaps"):
        gw.load(output.getvalue())

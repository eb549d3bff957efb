"""`save`: the bytes that it writes, the values that it rejects, and atomic replacement."""

import io
import os
import struct

import ml_dtypes
import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as hnp
from safetensors.numpy import load as load_safetensors

import gpuweights as gw
from tests.support import wts_text
from tests.support.assertions import assert_tensors_identical
from tests.support.inputs import make_random_array, make_random_bits

FORMATS = ["wts", "safetensors", "npz"]


def save_to_bytes(tensors, format, **options):
    gw.save(tensors, output := io.BytesIO(), format=format, **options)
    return output.getvalue()


def read_independently(data, format):
    if format == "wts":
        return dict(wts_text.decode_wts(data))
    return load_safetensors(data) if format == "safetensors" else dict(np.load(io.BytesIO(data)))


def test_save_wts_matches_reference_exporter():
    tensors = {
        "a.weight": make_random_array(3, 40_000),
        "a.bias": make_random_array(7),
        "count": np.array(18760),
    }
    text = "3\n"
    for name, array in tensors.items():
        digits = "".join(" " + struct.pack(">f", float(v)).hex() for v in array.reshape(-1))
        text += f"{name} {array.size}{digits}\n"
    assert save_to_bytes(tensors, "wts") == text.encode()


class OnlyDLPack:
    def __init__(self, array):
        self.__dlpack__, self.__dlpack_device__ = array.__dlpack__, array.__dlpack_device__


@pytest.mark.parametrize("format", FORMATS)
@pytest.mark.parametrize(
    "view",
    [
        np.asfortranarray,
        lambda a: a[::-1, ::2],
        lambda a: a.transpose(1, 2, 0),
        lambda a: a.astype(">f4"),
        lambda a: np.broadcast_to(a[0], a.shape),
    ],
)
def test_save_strided_or_byte_swapped_array_writes_c_order(view, format):
    array = view(make_random_array(3, 4, 5))
    actual = read_independently(save_to_bytes({"w": array}, format), format)["w"]
    assert actual.ravel().tolist() == array.ravel().tolist()


@pytest.mark.parametrize("format", FORMATS)
def test_save_accepts_numpy_cupy_and_dlpack_arrays(format, device):
    host_array = make_random_array(3, 4)
    array = gw.load(save_to_bytes({"w": host_array}, "safetensors"), device=device)["w"]
    tensors = {"contiguous": array, "view": array[::-1, 1:].T, "foreign": OnlyDLPack(host_array.T)}
    actual = read_independently(save_to_bytes(tensors, format), format)
    for name, expected in zip(
        tensors, (host_array, host_array[::-1, 1:].T, host_array.T), strict=True
    ):
        assert actual[name].ravel().tolist() == expected.ravel().tolist()


NAMES = st.text(st.characters(categories="LNP", exclude_characters="/\\"), min_size=1, max_size=9)
SHAPES = hnp.array_shapes(min_dims=0, min_side=0, max_side=6)


@pytest.mark.parametrize("format", FORMATS)
@given(data=st.data())
def test_save_then_load_is_bit_exact(format, data):
    dtypes = ["f4"] if format == "wts" else ["f2", "f4", "f8", "i1", "u2", "i4", "i8", "c8"]
    tensors = {}
    for name in data.draw(st.lists(NAMES, max_size=4, unique=True)):
        shape, dtype = data.draw(SHAPES), data.draw(st.sampled_from(dtypes))
        bits = make_random_bits(2000, data.draw(st.integers(0, 99))).view(dtype)
        tensors[name] = bits[: int(np.prod(shape))].reshape(shape)
    shapes = tensors if format == "wts" else None
    assert_tensors_identical(gw.load(save_to_bytes(tensors, format), arch=shapes), tensors)


def test_save_wts_restores_duplicate_names():
    text = b"3\nw 1 3f800000\nb 1 3f800000\nw 1 40000000\n"
    assert save_to_bytes(gw.load(text), "wts") == text


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16])
def test_save_wts_widens_16_bit_floats(dtype):
    values = make_random_array(9).astype(dtype)
    assert save_to_bytes({"w": values}, "wts") == wts_text.encode_wts({"w": values.astype("f4")})


@pytest.mark.parametrize("value", [0.1, 2**24 + 1, 2**63 - 1, 1e300, 1j])
def test_save_unrepresentable_value_is_cast_error(value):
    with pytest.raises(gw.CastError, match="'w'"):
        save_to_bytes({"w": np.array([1, value])}, "wts")


@pytest.mark.parametrize(
    ("array", "format", "dtype"),
    [
        (np.array([0.1]), "wts", "float64"),
        *((np.array([2**24 + 1]), "wts", dtype) for dtype in ("float16", "float32", "float64")),
        (np.array([2**64 - 1], "u8"), "wts", "float32"),
        (np.array([0.1 + 1j]), "safetensors", "float32"),
        (np.array([complex(np.nan, 0.1)]), "safetensors", None),
    ],
)
def test_save_dtype_permits_no_other_narrowing(array, format, dtype):
    with pytest.raises(gw.CastError, match=r"'w'.*cannot hold exactly"):
        save_to_bytes({"w": array}, format, dtype=dtype)


def test_save_dtype_keeps_exact_values_of_other_types():
    tensors = {"w": np.array([0.1]), "count": np.array([2**24])}
    assert save_to_bytes(tensors, "wts", dtype="float16") == b"2\nw 1 3dccc000\ncount 1 4b800000\n"


def test_save_dtype_rounds_and_rejects_overflow():
    assert save_to_bytes({"w": np.array([0.1])}, "wts", dtype="float32") == b"1\nw 1 3dcccccd\n"
    with pytest.raises(gw.CastError, match="overflow float16"):
        save_to_bytes({"w": np.array([7e4])}, "npz", dtype="float16")


@pytest.mark.parametrize(
    ("name", "format"),
    [("a b", "wts"), ("", "wts"), ("../a", "npz"), ("__metadata__", "safetensors")],
)
def test_save_unrepresentable_name_is_format_error(name, format):
    with pytest.raises(gw.FormatError):
        save_to_bytes({name: make_random_array(1)}, format)


@pytest.mark.parametrize("format", FORMATS)
def test_save_interrupted_keeps_old_file(format, tmp_path):
    def interrupt(completed, total):
        raise KeyboardInterrupt

    (path := tmp_path / f"net.{format}").write_bytes(b"old")
    with pytest.raises(KeyboardInterrupt):
        gw.save({"a": make_random_array(9), "b": make_random_array(9)}, path, progress=interrupt)
    assert path.read_bytes() == b"old"
    assert list(tmp_path.iterdir()) == [path]


def test_save_to_full_device_is_os_error():
    with pytest.raises(OSError, match="No space"):
        gw.save({"w": make_random_array(9)}, "/dev/full", format="wts")


def test_save_follows_symlink_and_keeps_permissions(tmp_path):
    (target := tmp_path / "target").write_bytes(b"old")
    target.chmod(0o640)
    (link := tmp_path / "link.wts.gz").symlink_to(target)
    gw.save({"w": make_random_array(2)}, link)
    assert link.is_symlink()
    assert os.stat(target).st_mode & 0o777 == 0o640
    assert target.read_bytes()[:2] == b"\x1f\x8b"
    assert_tensors_identical(gw.load(target), {"w": make_random_array(2)})


def test_save_completes_partial_writes():
    class PartialWriter(io.BytesIO):
        def write(self, data):
            return super().write(data[:5])

    gw.save({"w": make_random_array(20)}, output := PartialWriter(), format="wts")
    assert output.getvalue() == wts_text.encode_wts({"w": make_random_array(20)})


@pytest.mark.parametrize("format", ["wts", "safetensors", "npz"])
def test_save_to_large_buffer_matches_file(format, tmp_path):
    tensors = {"w": np.arange(1 << 20, dtype="f4")}
    gw.save(tensors, path := tmp_path / f"a.{format}")
    gw.save(tensors, output := io.BytesIO(), format=format)
    assert output.tell() == path.stat().st_size
    assert output.getvalue() == path.read_bytes()

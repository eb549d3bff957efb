"""`inspect`, `verify`, `diff` and `convert`."""

import numpy as np
import pytest
from safetensors.numpy import load_file, save, save_file

import gpuweights as gw
from tests.support import wts_text
from tests.support.assertions import assert_tensors_identical
from tests.support.environment import DEMO
from tests.support.inputs import make_random_array

LENET = DEMO / "lenet5.wts"
FLAT_TENSORS = dict(wts_text.decode_wts(LENET.read_bytes()))


def test_inspect_reports_format_tensors_and_architectures():
    result = gw.inspect(LENET)
    assert (result.format, result.dialect, result.element_count) == ("wts", "one-space", 61706)
    assert [(t.name, t.size) for t in result.tensors] == [
        (n, a.size) for n, a in FLAT_TENSORS.items()
    ]
    assert result.network.architectures == ("lenet5-avg", "lenet5-max")
    assert gw.inspect(b"1\nw 1 00000000\n").network is None


def test_verify_counts_special_values():
    assert gw.verify(LENET, arch="lenet5-avg").ok
    result = gw.verify(
        wts_text.encode_wts({"a": [np.nan, 1, np.nan], "b": [-np.inf, 65520, 65519]})
    )
    assert (result.ok, result.nan, result.inf) == (False, {"a": 2}, {"b": 1})
    assert result.float16_overflow == {"b": 1}


def test_verify_of_corrupt_file_reports_error():
    result = gw.verify(LENET.read_bytes()[:-3] + b"zz\n")
    assert not result.ok
    assert "'fc3.bias', line 11" in result.error


def test_verify_with_arch_lists_all_mismatches():
    tensors = {**FLAT_TENSORS, "fc1.bias": make_random_array(3), "unexpected": make_random_array(1)}
    tensors["conv_2.weight"] = tensors.pop("conv2.weight")
    text = wts_text.encode_wts({f"module.{name}": array for name, array in tensors.items()})
    result = gw.verify(text, arch="lenet5-max").mismatch
    assert (result.prefix, result.missing) == ("module.", ("conv2.weight",))
    assert result.extra == ("unexpected", "conv_2.weight")
    assert result.near_matches == {"conv2.weight": "conv_2.weight"}
    assert [(w.name, w.expected, w.actual) for w in result.wrong_size] == [
        ("fc1.bias", (120,), (3,))
    ]


def test_diff_across_formats_reports_names_sizes_and_values():
    a = {"same": [1, np.nan], "off": [1, 2, 3, 4], "size": [1], "left": [1]}
    b = {"same": [1, np.nan], "off": [[1, 2], [3.5, 4.25]], "size": [1, 2], "right": [1]}
    a, b = (
        wts_text.encode_wts(a),
        save({name: np.array(values, "f8") for name, values in b.items()}),
    )
    result = gw.diff(a, b)
    assert (result.same, result.only_in_a, result.only_in_b) == (False, ("left",), ("right",))
    assert [size.name for size in result.sizes] == ["size"]
    assert [(v.name, v.count, v.max_error, v.index) for v in result.values] == [("off", 2, 0.5, 2)]
    assert gw.diff(a, b, atol=0.3).values[0].count == 1
    assert gw.diff(a, a).same


@pytest.mark.parametrize(("a", "b"), [(np.nan, 1.0), (np.inf, -np.inf), (2**60, 2**60 + 1)])
def test_diff_detects_nan_infinity_and_int64_differences(a, b):
    assert not gw.diff(save({"w": np.array([a])}), save({"w": np.array([b])})).same


def test_convert_round_trip_restores_shapes_and_bytes(tmp_path):
    shaped_path, like, restored_path = (
        tmp_path / name for name in ("a.safetensors", "b.npz", "c.wts")
    )
    gw.convert(LENET, shaped_path, arch="lenet5-max")
    assert load_file(shaped_path)["conv2.weight"].shape == (16, 6, 5, 5)
    gw.convert(LENET, like, like=shaped_path)
    assert np.load(like)["fc2.weight"].shape == (84, 120)
    gw.convert(like, restored_path)
    assert restored_path.read_bytes() == LENET.read_bytes()


def test_convert_in_place_replaces_prefix(tmp_path):
    (path := tmp_path / "net.wts").write_bytes(
        wts_text.encode_wts({"module.w": make_random_array(99_999)})
    )
    gw.convert(path, path, strip_prefix="module.", add_prefix="net.")
    assert_tensors_identical(
        dict(wts_text.decode_wts(path.read_bytes())), {"net.w": make_random_array(99_999)}
    )


def test_convert_keeps_metadata_and_rejects_to_merge_names(tmp_path):
    path = tmp_path / "a.safetensors"
    save_file({"m.w": make_random_array(1), "w": make_random_array(2)}, path, {"license": "MIT"})
    with pytest.raises(gw.MismatchError, match="same name"):
        gw.convert(path, path, strip_prefix="m.")
    gw.convert(path, half := tmp_path / "half.safetensors", dtype="float16")
    assert gw.inspect(half).metadata == {"license": "MIT"}
    assert load_file(half)["w"].tolist() == make_random_array(2).astype("f2").tolist()


def test_convert_of_corrupt_file_writes_nothing(tmp_path):
    with pytest.raises(gw.FormatError):
        gw.convert(LENET.read_bytes()[:-3] + b"zz\n", tmp_path / "out.npz")
    assert not list(tmp_path.iterdir())

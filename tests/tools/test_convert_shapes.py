"""The shapes that `convert` writes."""

import io
import json
import lzma

import numpy as np
import pytest
from scipy.io import savemat

import gpuweights as gw
from tests.support import wts_text
from tests.support.environment import DATA, DEMO

LENET = DEMO / "lenet5.wts"
# Tabulated from the models of torchvision and the YOLO training frameworks.
SHAPES = {
    network["name"]: {name: tuple(shape) for name, shape in network["shapes"].items()}
    for network in json.loads(lzma.decompress((DATA / "networks.json.xz").read_bytes()))
}


def make_tensors(arch):
    rng = np.random.default_rng(0)
    return {name: rng.random(shape, "f4") for name, shape in SHAPES[arch].items()}


def convert_to_npz(source, **options):
    result = gw.convert(source, output := io.BytesIO(), format="npz", **options)
    return result, dict(np.load(io.BytesIO(output.getvalue())))


@pytest.mark.parametrize("prefix", ["", "module."])
def test_convert_infers_shapes_of_wts(prefix, tmp_path):
    expected = {prefix + name: array for name, array in make_tensors("mobilenet_v2").items()}
    gw.save(expected, tmp_path / "net.wts")
    result, actual = convert_to_npz(tmp_path / "net.wts")
    assert (result.inferred_arch, result.shapes_unknown) == ("mobilenet_v2", False)
    assert list(actual) == list(expected)
    for name, array in expected.items():
        np.testing.assert_array_equal(actual[name], array, strict=True)


def test_convert_infers_shapes_that_several_architectures_share():
    result, actual = convert_to_npz(LENET)
    assert (result.inferred_arch, actual["conv2.weight"].shape) == ("lenet5", (16, 6, 5, 5))


def test_convert_reports_unknown_shapes():
    result, actual = convert_to_npz(wts_text.encode_wts({"w": np.zeros(6)}))
    assert (result.inferred_arch, result.shapes_unknown, actual["w"].shape) == (None, True, (6,))


def test_convert_to_mat_with_arch_matches_that_arch(tmp_path):
    expected = make_tensors("mobilenet_v2")
    gw.save(expected, tmp_path / "net.wts")
    gw.convert(tmp_path / "net.wts", tmp_path / "net.mat", arch="mobilenet_v2")
    assert gw.verify(tmp_path / "net.mat", arch="mobilenet_v2").ok
    assert gw.inspect(tmp_path / "net.mat").network.family == "mobilenet_v2"
    actual = gw.load(tmp_path / "net.mat", arch="mobilenet_v2")
    for name, array in expected.items():
        np.testing.assert_array_equal(actual[name], array, strict=True)


def test_convert_to_mat_with_arch_gives_runnable_model(tmp_path):
    source = wts_text.encode_wts({"linear.weight": [1, 2, 3, 4, 5, 6], "linear.bias": [10, 20]})
    gw.convert(source, tmp_path / "net.mat", arch="mlp")
    model = gw.load_model(tmp_path / "net.mat", arch="mlp")
    assert model(np.array([[1, 10, 100]], "f4")).tolist() == [[331, 674]]


@pytest.mark.parametrize(
    ("stored", "expected", "is_accepted"),
    [
        ((6, 1), (6,), True),
        ((2, 3), (2, 3, 1, 1), True),
        ((2, 3), (6,), False),
        ((2, 3), (3, 2), False),
        ((2, 3), (2, 1, 3), False),
        ((1, 6), (2, 3), False),
    ],
)
def test_verify_accepts_only_matlab_forms_of_expected_shape(stored, expected, is_accepted):
    savemat(file := io.BytesIO(), {"w": np.zeros(stored)})
    assert gw.verify(file.getvalue(), arch={"w": expected}).ok == is_accepted


def test_load_model_with_prefixed_names_reports_prefix():
    source = wts_text.encode_wts({"module.linear.weight": [2], "module.linear.bias": [1]})
    with pytest.raises(gw.MismatchError, match=r"match mlp only without the prefix 'module\.'"):
        gw.load_model(source)

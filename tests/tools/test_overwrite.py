"""`convert` replaces an input only if the output keeps all of it."""

import os
import shutil
from pathlib import Path

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import load_file, save_file
from scipy.io import savemat

import gpuweights as gw
from gpuweights.formats.onnx import writer
from tests.support.environment import DATA, DEMO
from tests.support.mat_files import make_cell

MATRIX = np.array([[0.1, 0.2, 0.3], [4, 5, 6]], "f4")


@pytest.fixture(autouse=True)
def working_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def read_directory():
    return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}


def assert_convert_rejected(source, target, match="same file as the input", **options):
    before = read_directory()
    with pytest.raises(ValueError, match=match):
        gw.convert(source, target, **options)
    assert read_directory() == before


def write_network(path):
    layer = {"name": "conv", "type": "conv", "weights": make_cell([np.ones((3, 3, 2, 4), "f4")])}
    savemat(path, {"layers": make_cell([layer])})


@pytest.mark.parametrize("make_link", [None, os.symlink, os.link])
def test_convert_rejects_overwriting_mat_through_any_link(make_link):
    write_network("net.mat")
    if make_link:
        make_link("net.mat", "link.mat")
    assert_convert_rejected("net.mat", "link.mat" if make_link else "./net.mat", "the layers")


def test_convert_detects_input_given_as_file_object():
    write_network("net.mat")
    with open("net.mat", "rb") as source:
        assert_convert_rejected(source, "net.mat")


def test_convert_rejects_descriptor_of_its_input_as_output():
    shutil.copy(DEMO / "lenet5.wts", "net.wts")
    with open("net.wts", "ab") as target:
        assert_convert_rejected("net.wts", target)
        assert_convert_rejected("net.wts", f"/dev/fd/{target.fileno()}", format="wts")


@pytest.mark.parametrize(
    ("metadata", "dtype", "options", "loss"),
    [
        (None, "f4", {"dtype": "float16"}, "float32 precision of tensor 'w'"),
        (None, "f2", {"dtype": "bfloat16"}, "float16 precision"),
        (None, ml_dtypes.bfloat16, {"dtype": "float16"}, "bfloat16 precision"),
        (None, "f4", {"format": "wts"}, r"shape \(2, 3\) of tensor 'w'"),
        (None, "i4", {"format": "wts"}, "dtype int32"),
        ({"license": "MIT"}, "f4", {"format": "npz"}, "metadata"),
    ],
)
def test_convert_in_place_with_loss_is_rejected(metadata, dtype, options, loss):
    save_file({"w": MATRIX.astype(dtype)}, "w.safetensors", metadata)
    assert_convert_rejected("w.safetensors", "w.safetensors", loss, **options)


@pytest.mark.parametrize("name", ["typed_mixed.wts", "typed_binary.wts"])
def test_convert_in_place_of_typed_wts_is_rejected(name):
    shutil.copy(DATA / "wts" / name, name)
    assert_convert_rejected(name, name, "would not keep the (dtype|shape)")


def test_convert_in_place_without_loss_succeeds():
    save_file({"module.w": MATRIX}, "w.safetensors", {"license": "MIT"})
    gw.convert("w.safetensors", "w.safetensors", dtype="float64", strip_prefix="module.")
    np.testing.assert_array_equal(load_file("w.safetensors")["w"], MATRIX.astype("f8"), strict=True)
    assert gw.inspect("w.safetensors").metadata == {"license": "MIT"}


def test_convert_rejects_overwriting_shape_template():
    np.savez("template.npz", w=MATRIX)
    np.savez("flat.npz", w=np.zeros(6))
    assert_convert_rejected("flat.npz", "template.npz", like="template.npz")


@pytest.mark.parametrize("format", ["npz", "onnx"])
def test_convert_rejects_overwriting_mindir_graph_or_data(format):
    shutil.copytree(DATA / "mindir" / "dynamic", ".", dirs_exist_ok=True)
    graph = "dynamic_graph.mindir"
    shutil.copy("dynamic_variables/data_0", "copy")
    assert_convert_rejected(graph, graph, format=format)
    assert_convert_rejected(graph, "dynamic_variables/data_0", format=format)
    assert_convert_rejected(graph, "copy", format=format, weights="copy")
    assert_convert_rejected(graph, "copy", format=format, weights={"data_0": "copy"})


def test_onnx_external_data_does_not_replace_input(monkeypatch):
    monkeypatch.setattr(writer, "MAX_EMBEDDED_BYTES", 1000)
    shutil.copy(DEMO / "lenet5.wts", "net.onnx.data")
    assert_convert_rejected("net.onnx.data", "net.onnx", arch="lenet5-max")

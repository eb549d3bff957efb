"""Every array of a `.mat` with layers is loaded, or listed in its metadata."""

import io
import struct

import numpy as np
import pytest

import gpuweights as gw
from gpuweights.errors import InternalError
from gpuweights.formats.mat.matconvnet.importer import MatConvNetImporter
from tests.support.assertions import assert_tensors_identical
from tests.support.environment import import_or_skip
from tests.support.inputs import make_random_array
from tests.support.mat_files import (
    encode_mat,
    make_cell,
    make_dag,
    make_dag_layer,
    make_struct_array,
    to_matlab_filters,
)

WEIGHT, BIAS = make_random_array(2, 1, 3, 3), make_random_array(2)
CONVOLUTION = {
    "name": "conv",
    "type": "conv",
    "weights": make_cell([to_matlab_filters(WEIGHT), BIAS]),
}
PARAMETERS = {"conv.weight": WEIGHT, "conv.bias": BIAS}
MATRIX = make_random_array(4, 5).astype("f8")


@pytest.fixture(params=["v5", "v7", "v7.3"])
def version(request):
    return request.param


def assert_tensors(data, expected):
    """Check `load`, `open` and `inspect`, in any order of names. Return the metadata."""
    expected = dict(sorted(expected.items()))
    assert_tensors_identical(dict(sorted(gw.load(data).items())), expected)
    assert sorted(info.name for info in gw.inspect(data).tensors) == list(expected)
    with gw.open(data) as file:
        assert_tensors_identical(dict(sorted(file.items())), expected)
        return file.metadata


def test_deep_learn_toolbox_kernels_are_loaded(version):
    kernels = [make_random_array(5, 5, seed=seed).astype("f8") for seed in range(2)]
    convolution = {
        "type": "c",
        "outputmaps": 2.0,
        "k": make_cell([make_cell(kernels)]),
        "b": make_cell([0.5, 2.0]),
    }
    network = {"layers": make_cell([{"type": "i"}, convolution]), "ffW": MATRIX, "ffb": 3.0}
    metadata = assert_tensors(
        encode_mat({"cnn": network}, version),
        {
            "layer2.k{1}{1}": kernels[0],
            "layer2.k{1}{2}": kernels[1],
            "layer2.b{1}": np.array([0.5]),
            "layer2.b{2}": np.array([2.0]),
            "cnn.ffW": MATRIX,
            "cnn.ffb": np.array([[3.0]]),
        },
    )
    assert metadata == {"settings": {"layer2.outputmaps": 2}}


def test_arrays_in_custom_layer_are_loaded(version):
    custom = {
        "inner": {"kernel": MATRIX, "momentum": MATRIX},
        "branches": make_struct_array([{"w": MATRIX}, {"w": MATRIX + 1}]),
        "slopes": np.array([0.1, 0.2, 0.3]),
        "gain": np.float32(0.25),
        "param": np.arange(6.0),
        "type": "custom",
        "name": "custom",
    }
    metadata = assert_tensors(
        encode_mat({"layers": make_cell([CONVOLUTION, custom])}, version),
        {
            **PARAMETERS,
            "custom.inner.kernel": MATRIX,
            "custom.branches(1).w": MATRIX,
            "custom.branches(2).w": MATRIX + 1,
            "custom.slopes": np.array([0.1, 0.2, 0.3]),
            "custom.gain": np.array([0.25], "f4"),
            "custom.param": np.arange(6.0),
        },
    )
    assert metadata == {"skipped": {"custom.inner.momentum": "training state"}}


def test_layer_opts_are_settings(version):
    layer = {**CONVOLUTION, "opts": make_cell(["CudnnWorkspaceLimit", 1e9])}
    metadata = assert_tensors(encode_mat({"layers": make_cell([layer])}, version), PARAMETERS)
    assert metadata == {"settings": {"conv.opts{2}": 1e9}}


def test_superseded_filters_are_loaded_and_do_not_run(version):
    data = encode_mat(
        {"layers": make_cell([{"filters": to_matlab_filters(-WEIGHT), **CONVOLUTION}])}, version
    )
    assert_tensors(data, {**PARAMETERS, "conv.filters": -WEIGHT})
    actual = gw.load_model(data)(np.ones((1, 1, 3, 3), "f4"))
    np.testing.assert_allclose(actual.ravel(), WEIGHT.sum((1, 2, 3)) + BIAS, atol=1e-5)


def test_arrays_around_network_are_loaded(version):
    meta = {"pca": {"basis": MATRIX}, "normalization": {"averageImage": 7.0, "border": [8.0, 9]}}
    network = {"layers": make_cell([CONVOLUTION]), "meta": meta, "params": {"value": MATRIX}}
    runs = make_struct_array([{"layers": MATRIX}, {"layers": make_cell([CONVOLUTION])}])
    metadata = assert_tensors(
        encode_mat(
            {"a": MATRIX, "run": {"net": network, "z": make_cell([MATRIX])}, "classes": MATRIX},
            version,
        ),
        PARAMETERS
        | dict.fromkeys(
            ["a", "run.net.meta.pca.basis", "run.net.params.value", "run.z{1}", "classes"], MATRIX
        ),
    )
    assert metadata["mean"].tolist() == [7]
    settings = {name: array.tolist() for name, array in metadata["settings"].items()}
    assert settings == {"run.net.meta.normalization.border": [[8, 9]]}
    assert_tensors(encode_mat({"runs": runs}, version), {"runs(1).layers": MATRIX, **PARAMETERS})


def test_training_state_is_listed_as_skipped(version):
    layers = [
        {
            **CONVOLUTION,
            "momentum": make_cell([MATRIX]),
            "learningRate": [1.0, 2],
            "precious": False,
        },
        {"name": "loss", "type": "softmaxloss", "class": MATRIX, "classWeights": MATRIX},
    ]
    network = {"layers": make_cell(layers), "meta": {"trainOpts": {"schedule": MATRIX}}}
    data = encode_mat({"net": network, "state": {"w": MATRIX}, "stats": {"train": MATRIX}}, version)
    names = ["conv.momentum", "conv.learningRate", "loss.class", "loss.classWeights"]
    names += ["net.meta.trainOpts", "state", "stats"]
    assert assert_tensors(data, PARAMETERS) == {"skipped": dict.fromkeys(names, "training state")}


def test_dag_arrays_outside_params_are_loaded(version):
    layers = [
        make_dag_layer("conv", "dagnn.Conv", ["x"], ["y"], ["w"], hasBias=False),
        make_dag_layer("custom", "dagnn.Custom", ["y"], ["z"], table={"rows": MATRIX}),
    ]
    network = {
        "vars": make_struct_array([{"name": "x", "precious": False, "value": MATRIX}]),
        "params": make_struct_array(
            [{"name": "w", "value": to_matlab_filters(WEIGHT), "mask": MATRIX}]
        ),
        "layers": make_struct_array(layers),
        "anchors": MATRIX,
    }
    data = encode_mat({"net": network}, version)
    extras = dict.fromkeys(["custom.block.table.rows", "net.params(1).mask", "net.anchors"], MATRIX)
    assert assert_tensors(data, {"w": WEIGHT, **extras}) == {
        "skipped": {"net.vars": "training state"}
    }
    assert list(gw.load(data, until="conv")) == ["net.anchors", "w"]


def test_variable_with_parameter_name_does_not_replace_parameter(version):
    layers = [make_dag_layer("conv", "dagnn.Conv", ["x"], ["y"], ["a"], hasBias=False)]
    data = encode_mat({"a": -WEIGHT, "net": make_dag(layers, a=to_matlab_filters(WEIGHT))}, version)
    assert_tensors(data, {"a": -WEIGHT, "a#2": WEIGHT})
    actual = gw.load_model(data)(np.ones((1, 1, 3, 3), "f4"))
    np.testing.assert_allclose(actual.ravel(), WEIGHT.sum((1, 2, 3)), atol=1e-5)


def test_nested_weights_in_standard_layer_are_unsupported():
    data = encode_mat({"layers": make_cell([{**CONVOLUTION, "branch": {"kernel": MATRIX}}])})
    with pytest.raises(gw.UnsupportedError, match=r"also has the weights 'branch\.kernel'"):
        gw.load_model(data)


def test_struct_with_layers_and_params_of_other_kinds_is_plain_arrays(version):
    data = encode_mat({"net": {"layers": MATRIX, "params": {"w": MATRIX}}}, version)
    assert_tensors(data, {"net.layers": MATRIX, "net.params.w": MATRIX})


def append_object(data, class_name):
    """Add a variable `object` of a classdef class, as MATLAB stores one."""
    if data.startswith(b"MATLAB 7.3"):
        with import_or_skip("h5py").File(output := io.BytesIO(data), "r+") as file:
            file["object"] = np.array([[0xDD000000, 2, 1, 1, 1, 1]], "u4")
            file["object"].attrs["MATLAB_class"] = np.bytes_(class_name)
        return output.getvalue()
    body = struct.pack("<4I", 6, 8, 17, 0)
    for text in (b"object", b"MCOS", class_name.encode()):
        body += struct.pack("<2I", 1, len(text)) + text + bytes(-len(text) % 8)
    return data + struct.pack("<2I", 14, len(body)) + body


@pytest.mark.parametrize("variables", [{}, {"note": "text", "empty": []}])
def test_file_with_only_object_is_unsupported(variables, version):
    data = append_object(encode_mat(variables, version), "SeriesNetwork")
    for function in (gw.load, gw.open, gw.inspect, gw.load_model):
        with pytest.raises(gw.UnsupportedError, match="'object' of class 'SeriesNetwork'"):
            function(data)


def test_object_in_file_with_arrays_is_listed_as_skipped(version):
    for variables, expected in (
        ({"w": MATRIX}, {"w": MATRIX}),
        ({"layers": make_cell([CONVOLUTION])}, PARAMETERS),
    ):
        data = append_object(encode_mat(variables, version), "table")
        assert assert_tensors(data, expected) == {"skipped": {"object": "table"}}


@pytest.mark.parametrize(
    ("descriptions", "expected"),
    [
        (["a cat", "a dog"], {"classes": ["a cat", "a dog"], "class_ids": ["cat", "dog"]}),
        (["pets"], {"classes": ["cat", "dog"]}),
        (["x", "y", "z"], {"classes": ["cat", "dog"]}),
    ],
)
def test_class_names_survive_description_of_other_length(descriptions, expected):
    classes = {"name": make_cell(["cat", "dog"]), "description": make_cell(descriptions)}
    data = encode_mat({"layers": make_cell([CONVOLUTION]), "meta": {"classes": classes}})
    assert gw.inspect(data).metadata == expected


@pytest.mark.parametrize(
    ("layer", "message"),
    [
        ({**CONVOLUTION, "stride": "two"}, "stride must hold real numbers"),
        ({**CONVOLUTION, "pad": make_cell([1.0])}, "pad must hold real numbers"),
        ({**CONVOLUTION, "pad": np.ones(6)}, "pad must have 1 or 4 values, not 6"),
        ({"type": "relu", "leak": 1j}, "leak must hold real numbers"),
        ({"type": "relu", "leak": 1e300}, "leak must be finite"),
        ({"type": "pool", "method": [1.0, 2]}, "method must be"),
        ({"type": "lrn", "param": [-1.0, 1, 1, 1]}, "window that is out of range"),
        ({"type": "spnorm", "param": [1e30, 1, 1, 1]}, "window that is out of range"),
        (
            make_dag_layer("a", "dagnn.Concat", ["x", "y"], ["z"], dim=7.0),
            "dim must be 1, 2, 3 or 4",
        ),
        (make_dag_layer("a", "dagnn.Scale", ["x"], ["z"]), "second input or a parameter"),
    ],
)
def test_invalid_layer_option_is_format_error(layer, message):
    data = encode_mat(make_dag([layer]) if "block" in layer else {"layers": make_cell([layer])})
    with pytest.raises(gw.FormatError, match=message):
        gw.load_model(data)


def test_bug_in_layer_conversion_is_internal_error(monkeypatch):
    monkeypatch.setattr(MatConvNetImporter, "_convert_relu", lambda self, x: {}[x])
    with pytest.raises(InternalError, match="KeyError"):
        gw.load_model(encode_mat({"layers": make_cell([{"type": "relu"}])}))

"""MatConvNet networks of every generation: their tensors, metadata and results."""

import io
import json

import numpy as np
import pytest
from PIL import Image

import gpuweights as gw
from tests.support.assertions import assert_close, assert_tensors_identical, to_numpy
from tests.support.environment import get_shared_path, list_shared_names
from tests.support.graphs import run_onnx
from tests.support.inputs import make_random_array
from tests.support.mat_files import (
    encode_mat,
    make_cell,
    make_dag,
    make_dag_layer,
    to_matlab_filters,
)

WEIGHTS = {
    "conv1.weight": make_random_array(4, 3, 3, 2),
    "conv1.bias": make_random_array(4),
    "fc.weight": make_random_array(1, 4, 2, 3),
    "fc.bias": make_random_array(1),
}
MEAN = np.array([123.68, 116.779, 103.939])
CLASSES = {"name": make_cell(["n01"]), "description": make_cell(["tench"])}


def make_network(generation):
    """Return the same small network, with the field order and shapes of `generation`."""
    layers = []
    for name, next_layer in (
        ("conv1", {"name": "relu1", "type": "relu"}),
        ("fc", {"type": "softmaxloss", "class": make_random_array(9, 9)}),
    ):
        w, b = to_matlab_filters(WEIGHTS[f"{name}.weight"]), WEIGHTS[f"{name}.bias"][None]
        options = {"pad": np.array([0.0, 1, 2, 0]), "stride": 1.0}
        layer = {
            "oldest": {
                "type": "conv",
                "filters": w,
                "biases": b,
                "filtersMomentum": w + 1,
                **options,
                "name": name,
            },
            "beta": {
                "weights": make_cell([w, b]),
                "pad": options["pad"],
                "type": "conv",
                "name": name,
                "stride": 1.0,
            },
            "hybrid": {
                "type": "conv",
                "biases": [],
                "weights": make_cell([w, b]),
                "momentum": make_cell([w, b]),
                **options,
                "name": name,
            },
        }.get(
            generation,
            {
                "name": name,
                "type": "conv",
                "weights": make_cell([w, b.T]),
                **options,
                "precious": False,
                "opts": make_cell([]),
            },
        )
        layers += [layer, next_layer]
    image = np.broadcast_to(MEAN, (6, 5, 3)) if generation == "beta" else MEAN.reshape(1, 1, 3)
    meta = {
        "classes": CLASSES,
        "normalization": {"imageSize": np.array([6.0, 5, 3, 10]), "averageImage": image},
    }
    net = {
        "layers": make_cell(layers),
        **(meta if generation in ("oldest", "beta") else {"meta": meta}),
    }
    return (
        {"info": {"loss": make_random_array(9)}, "run": {"best": net}}
        if generation == "hybrid"
        else net
    )


def correlate(x, weight, bias):
    x = np.pad(x, ((0, 0), (0, 0), (0, 1), (2, 0)))
    windows = np.lib.stride_tricks.sliding_window_view(x, weight.shape[2:], (2, 3))
    return np.einsum("nchwij,ocij->nohw", windows, weight) + bias[:, None, None]


@pytest.mark.parametrize("version", ["v5", "v7", "v7.3"])
@pytest.mark.parametrize("generation", ["oldest", "beta", "current", "hybrid"])
def test_every_file_generation_has_same_tensors_and_results(generation, version, device):
    data = encode_mat(make_network(generation), version)
    assert_tensors_identical(gw.load(data, device=device), WEIGHTS)
    hwio = {name: w.transpose(2, 3, 1, 0) if w.ndim == 4 else w for name, w in WEIGHTS.items()}
    assert_tensors_identical(gw.load(data, device=device, layout="hwio"), hwio)
    for options in ({"until": "relu1"}, {"until": "conv1"}, {"names": "conv1.*"}):
        assert list(gw.load(data, device=device, **options)) == ["conv1.weight", "conv1.bias"]
    x = make_random_array(2, 3, 6, 5)
    hidden = np.maximum(correlate(x, *list(WEIGHTS.values())[:2]), 0)
    assert_close(
        gw.load_model(data, device=device)(x), correlate(hidden, *list(WEIGHTS.values())[2:]), 1e-5
    )
    model = gw.load_model(data, device=device, outputs=["relu1"])
    assert_close(model(x), hidden, 1e-5)
    assert_close(model.metadata["mean"], MEAN, 1e-7)
    assert (model.metadata["image_size"], model.metadata["classes"]) == ((6, 5), ["tench"])
    assert ("mean_image" in model.metadata) == (generation == "beta")
    report = gw.inspect(data)
    assert (
        report.dialect == f"{version}, SimpleNN, {generation.replace('hybrid', 'current')} layout"
    )
    assert [layer.name for layer in report.layers] == ["conv1", "relu1", "fc", "layer4"]


@pytest.mark.parametrize("name", list_shared_names("mat/models/*.mat"))
def test_published_model_matches_reference_output(name, device):
    path = get_shared_path(name)
    tensors = gw.load(path, device=device)
    assert_tensors_identical(tensors, gw.load(path.read_bytes()))
    unsupported_models = {
        "ffdnet": "'SubP'.*'concat'",
        "dehaze": "'upsmpl'.*'chnLinComb'",
        "player_stage1": "'dpool'",
    }
    unsupported_models |= {"djf": "weights_depth", "vdsr": "no known architecture"}
    if message := next(
        (message for prefix, message in unsupported_models.items() if path.name.startswith(prefix)),
        "",
    ):
        assert tensors
        with pytest.raises(
            gw.MismatchError if "vdsr" in name else gw.UnsupportedError, match=message
        ):
            gw.load_model(path, device=device)
        return
    expected = np.load(get_shared_path(f"mat/expected/{path.stem}.npz"))
    actual = gw.load_model(path, device=device)(expected["x"])
    assert_close(actual, expected["y_torch" if path.stem == "dcfnet" else "y"])
    if device == "cpu":
        gw.convert(path, output := io.BytesIO(), format="onnx")
        assert_close(run_onnx(output.getvalue(), expected["x"])[0], actual)


def test_single_layer_matches_reference_output(device):
    cases = np.load(get_shared_path("mat/expected/single_ops.npz"))
    for name, options in json.loads(cases["spec"].item()).items():
        weights = [cases[key] for key in sorted(cases) if key.startswith(f"{name}/w")]
        data = encode_mat({"layers": make_cell([{**options, "weights": make_cell(weights)}])}, "v5")
        expected = cases[f"{name}/{'y_torch' if 'lrn' in name else 'y'}"]
        assert_close(gw.load_model(data, device=device)(cases["x"]), expected)
        if device == "cpu":
            gw.convert(data, output := io.BytesIO(), format="onnx", input_shapes=[cases["x"].shape])
            assert_close(run_onnx(output.getvalue(), cases["x"])[0], expected)


def test_dncnn_reaches_published_psnr_on_set12():
    model, psnrs = gw.load_model(get_shared_path("mat/models/dncnn_sigma25.mat")), []
    for path in sorted(get_shared_path("mat/Set12").glob("*.png")):
        clean = np.asarray(Image.open(path), "f8")
        noisy = clean / 255 + np.random.RandomState(0).standard_normal(clean.shape) * 25 / 255
        result = ((noisy - model(noisy[None, None])[0, 0]).clip(0, 1) * 255).round()
        psnrs.append(10 * np.log10(255**2 / ((result - clean) ** 2).mean()))
    assert (len(psnrs), round(np.mean(psnrs), 2)) == (12, 30.43)


@pytest.mark.parametrize("version", ["v5", "v7.3"])
def test_unsorted_dag_with_shared_parameters_matches_numpy(version, device):
    w, scale, shift = (
        make_random_array(2, 2, 1, 1),
        make_random_array(1, 4, 1, 1),
        make_random_array(1, 1, 3, 1),
    )
    layers = [
        make_dag_layer("error", "dagnn.Loss", ["cropped", "label"], ["objective"]),
        make_dag_layer(
            "crop", "dagnn.Crop", ["scaled", "guide"], ["cropped"], crop=np.array([1.0, 9])
        ),
        make_dag_layer("scale", "dagnn.Scale", ["both"], ["scaled"], ["s", "t"], hasBias=True),
        make_dag_layer("join", "dagnn.Concat", ["a", "total"], ["both"], dim=3.0),
        make_dag_layer("add", "dagnn.Sum", ["a", "b", "x"], ["total"]),
        make_dag_layer("second", "dagnn.Conv", ["a"], ["b"], ["w"], hasBias=False),
        make_dag_layer("first", "dagnn.Conv", ["x"], ["a"], ["w"], hasBias=False),
    ]
    data = encode_mat(
        {
            "net": make_dag(
                layers,
                w=to_matlab_filters(w).astype("f8"),
                s=to_matlab_filters(scale),
                t=to_matlab_filters(shift),
            )
        },
        version,
    )
    x, guide = make_random_array(2, 2, 3, 6), make_random_array(1, 1, 2, 4)
    a = np.einsum("oc,nchw->nohw", w[..., 0, 0], x)
    b = np.einsum("oc,nchw->nohw", w[..., 0, 0], a)
    expected = (np.concatenate([a, a + b + x], 1) * scale + shift)[:, :, 1:, 2:]
    model = gw.load_model(data, device=device)
    assert_close(model(x=x, guide=guide), expected, 1e-5)
    with pytest.raises(ValueError, match="layer 'cropped'"):
        model(x=x, guide=make_random_array(1, 1, 4, 4))
    inner = gw.load_model(data, device=device, outputs=["second", "a"])
    assert [spec.name for spec in inner.inputs] == ["x"]
    assert_close(np.stack([to_numpy(y) for y in inner(x)]), [b, a], 1e-5)


X = make_random_array(3, 4, 5, 6)
SQUARES = np.pad(X**2, ((0, 0), (0, 0), (1, 1), (0, 1)), constant_values=np.nan)
LOCAL_MEAN = np.nanmean(np.lib.stride_tricks.sliding_window_view(SQUARES, (3, 2), (2, 3)), (4, 5))
STANDARDIZED = (X - X.mean((0, 2, 3), keepdims=True)) / np.sqrt(
    X.var((0, 2, 3), keepdims=True) + 1e-5
)


@pytest.mark.parametrize(
    ("layer", "expected"),
    [
        ({"type": "sigmoid"}, 1 / (1 + np.exp(-X))),
        ({"type": "spnorm", "param": [3, 2, 0.5, 2]}, X / (1 + 0.5 * LOCAL_MEAN) ** 2),
        ({"type": "noffset", "param": [2, 0.5]}, X - 2 * np.sqrt((X**2).sum(1, keepdims=True))),
        (
            {"type": "conv", "weights": make_cell([[], np.ones(4)]), "stride": 2},
            X[:, :, ::2, ::2] + 1,
        ),
        (
            {
                "type": "bnorm",
                "weights": make_cell([np.full(4, 2.0), np.ones(4), np.zeros((4, 2))]),
            },
            2 * STANDARDIZED + 1,
        ),
    ],
)
def test_uncommon_layer_matches_numpy(layer, expected, device):
    assert_close(
        gw.load_model(encode_mat({"layers": make_cell([layer])}, "v5"), device=device)(X),
        expected,
        1e-5,
    )


def test_layers_before_custom_layer_run():
    layers = [
        {"type": "relu", "name": "r"},
        {"type": "Mine", "weights": make_cell([make_random_array(3)])},
        {"type": "relu", "name": "r"},
    ]
    data = encode_mat({"layers": make_cell(layers)})
    assert_tensors_identical(gw.load(data), {"layer2.weight": make_random_array(3)})
    assert_close(gw.load_model(data, outputs="r")(X), np.maximum(X, 0), 0)
    with pytest.raises(gw.UnsupportedError, match="layer type 'Mine'"):
        gw.load_model(data, outputs="r#2")


def test_file_with_two_networks_loads_but_does_not_run():
    data = encode_mat({"netG": make_network("current"), "netD": make_network("current")})
    assert {"netG.layers{1}.weights{1}", "netD.layers{3}.weights{2}"} <= gw.load(data).keys()
    with pytest.raises(gw.UnsupportedError, match="'netG', 'netD'"):
        gw.load_model(data)


def test_layer_cycle_is_format_error():
    layers = [
        make_dag_layer("a", "dagnn.Sum", ["x", "z"], ["y"]),
        make_dag_layer("b", "dagnn.ReLU", ["y"], ["z"]),
    ]
    with pytest.raises(gw.FormatError, match="cycle"):
        gw.load_model(encode_mat(make_dag(layers)))

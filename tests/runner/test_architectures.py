"""torchvision's networks, and their export to ONNX."""

import importlib.util
import io
import json
import math

import numpy as np
import pytest

import gpuweights as gw
from gpuweights.architectures import registry
from gpuweights.formats.onnx import writer
from tests.support.assertions import assert_close
from tests.support.environment import DEMO, get_shared_path
from tests.support.graphs import run_onnx
from tests.support.inputs import make_random_array

REFERENCE_ARCHITECTURES = [
    *("alexnet", "vgg11", "vgg16", "vgg19", "vgg16_bn", "resnet18", "resnet34", "resnet50"),
    *("resnext50_32x4d", "mobilenet_v2", "squeezenet1_1"),
]


def encode_safetensors(tensors):
    gw.save(tensors, output := io.BytesIO(), format="safetensors")
    return output.getvalue()


def export_onnx(source, **options):
    gw.convert(source, output := io.BytesIO(), format="onnx", **options)
    return output.getvalue()


def make_random_weights(arch, class_count):
    """Return weights that are scaled so that activations neither vanish nor overflow."""
    architecture = registry.get_architecture(arch)
    bias_info = gw.TensorInfo("", (class_count,), np.dtype("f4"))
    weights = {}
    for name, shape in architecture.get_shapes({architecture.classifier_bias: bias_info}).items():
        scale = math.sqrt(2 / math.prod(shape[1:])) if len(shape) > 1 else 0.1
        is_positive = len(shape) == 1 and not name.endswith(("bias", "mean"))
        weights[name] = make_random_array(*shape) * scale + np.float32(0.8 if is_positive else 0)
    return weights


@pytest.mark.parametrize("arch", REFERENCE_ARCHITECTURES)
def test_architecture_matches_torchvision_logits(arch):
    spec = importlib.util.spec_from_file_location("seeded", get_shared_path("seeded.py"))
    exec(spec.loader.get_source("seeded"), seeded := {})
    entry = json.loads(get_shared_path("wts/torchvision.json").read_text())[arch]
    tensors = {
        name: seeded["weight"](name, tuple(shape), entry["seed"], entry["gain"]).ravel()
        for name, shape in entry["shapes"].items()
    }
    x = seeded["noise"]("input", tuple(entry["input_shape"]), entry["seed"])
    expected = np.load(get_shared_path("wts/torchvision_logits.npz"))[arch]
    assert_close(gw.load_model(encode_safetensors(tensors))(x), expected)


@pytest.mark.parametrize("arch", ["resnet18", "mobilenet_v2", "squeezenet1_1"])
def test_custom_class_count_and_input_shape_match_onnx_export(arch, device):
    data = encode_safetensors(make_random_weights(arch, 7))
    exported = export_onnx(data)
    model = gw.load_model(data, device=device)
    assert model.outputs[0].shape == (None, 7)
    for shape in [(1, 3, 33, 38), (3, 3, 101, 70)] if device == "cpu" else [(1, 3, 33, 38)]:
        x = make_random_array(*shape)
        assert_close(model(x), *run_onnx(exported, x))


@pytest.mark.parametrize("image_size", [(224, 224), (100, 300), (400, 400)])
def test_adaptive_pooling_matches_pytorch_definition_and_onnx_export(image_size):
    data = encode_safetensors(make_random_weights("alexnet", 3))
    x = make_random_array(1, 3, *image_size)
    model = gw.load_model(data, outputs=["features.12", "avgpool", "classifier.6"])
    features, pooled, logits = model(x)
    row_windows, column_windows = (
        [slice(index * size // 6, math.ceil((index + 1) * size / 6)) for index in range(6)]
        for size in features.shape[2:]
    )
    means = [
        [features[:, :, rows, columns].mean((2, 3)) for columns in column_windows]
        for rows in row_windows
    ]
    assert_close(pooled, np.transpose(means, (2, 3, 0, 1)), 1e-5)
    shapes = None if image_size == (224, 224) else [(None, 3, *image_size)]
    assert_close(logits, *run_onnx(export_onnx(data, input_shapes=shapes), x))
    with pytest.raises(ValueError, match=r"no adaptive pooling, so layer 'avgpool' .* axis 3"):
        export_onnx(data, input_shapes=[(None, 3, image_size[0], None)])


def test_export_of_large_weights_writes_external_data(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "MAX_EMBEDDED_BYTES", 1000)
    gw.convert(DEMO / "lenet5.wts", path := tmp_path / "net.onnx", arch="lenet5-max")
    assert path.stat().st_size < 9000 < (tmp_path / "net.onnx.data").stat().st_size
    x = make_random_array(2, 1, 32, 32)
    assert_close(gw.load_model(DEMO / "lenet5.wts", arch="lenet5-max")(x), *run_onnx(str(path), x))
    with pytest.raises(ValueError, match="takes data"):
        gw.convert(DEMO / "lenet5.wts", path, arch="lenet5-max", input_shapes=[(1, 3, 32, 32)])

"""The launches and memory of full-size networks on CUDA, which are planned but not run."""

import json
import shutil

import numpy as np
import pytest

import gpuweights as gw
from gpuweights.architectures import registry
from gpuweights.backends import factory
from gpuweights.backends.cuda.launchers.launch import LaunchContext
from gpuweights.backends.cuda.launchers.tensor_core import create_gemm_launch
from gpuweights.plan.primitives import Convolution, Window
from gpuweights.plan.views import Buffer, Storage, View
from gpuweights.runner import weights as runner_weights
from gpuweights.runner.model_source import ModelSource
from tests.support.assertions import assert_close
from tests.support.cuda import H100, list_launches, make_integers
from tests.support.environment import get_shared_path


@pytest.fixture
def skip_weights(monkeypatch, simulator):
    monkeypatch.setattr(runner_weights.ModelWeights, "execute_plan", lambda *arguments: None)


def test_resnet50_takes_at_most_58_launches(skip_weights):
    network = registry.get_architecture("resnet50").build_network({})
    weights = {name: np.ones(shape, "f4") for name, shape in network.shapes.items()}
    source = ModelSource(network.build_graph(), weights, {}, {}, "resnet50")
    model = gw.Model(source, factory.resolve_device("cuda"), precision="fp16")
    assert len(list_launches(model, [(1, 3, 224, 224)])) <= 58


def test_exported_bert_takes_at_most_95_launches(skip_weights, tmp_path):
    directory = get_shared_path("mindir/full_size/bert_base")
    layout = json.loads((directory / "layout.json").read_text())
    (data_path := tmp_path / layout["location"]).parent.mkdir()
    with data_path.open("wb") as file:
        file.write(b"\x01")
        file.truncate(layout["size"])
    path = shutil.copy(directory / "bert_base_graph.mindir", tmp_path)
    model = gw.load_model(path, device="cuda", precision="fp16")
    names = [launch.spec.name for launch in list_launches(model)]
    assert names.count("attend") == 12
    assert len(names) <= 95


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", ["f4", "f2", "f8"])
def test_weights_staged_in_several_groups_match_cpu_result(dtype, monkeypatch, tmp_path):
    monkeypatch.setattr(runner_weights, "_STAGING_BYTES", 1)
    shapes = registry.get_architecture("lenet5-max").get_shapes({})
    tensors = {name: (make_integers(*shape) / 32).astype(dtype) for name, shape in shapes.items()}
    gw.save(tensors, path := tmp_path / "lenet.safetensors")
    if dtype == "f8":
        with pytest.raises(gw.UnsupportedError, match="float64"):
            gw.load_model(path, arch="lenet5-max", device="cuda")
        return
    x = make_integers(2, 1, 32, 32)
    cpu, cuda = (gw.load_model(path, arch="lenet5-max", device=name) for name in ("cpu", "cuda"))
    assert_close(cuda(x), cpu(x), 1e-5)


def create_large_launch(shape, kernel=(3, 3)):
    """Return the launch of a padded convolution from `shape`, (N, H, W, C), to 64 channels."""
    *image, channels = shape
    x, y, filters = (
        View.contiguous(Buffer(0, Storage.FLOAT16), sizes, np.dtype("float32"))
        for sizes in ((1, *shape), (1, np.prod(image).item(), 64), (1, 1, 9 * channels, 64))
    )
    primitive = Convolution(
        x, y, Window(kernel, padding_before=(1, 1), output_size=shape[1:3]), filters
    )
    return create_gemm_launch(primitive, LaunchContext(H100, lambda view: 0, int, int))


@pytest.mark.parametrize("shape", [(1, 8192, 8192, 64), (3, 8192, 8192, 64), (4096, 224, 224, 64)])
def test_tensors_over_2_to_the_31_elements_are_launched(shape):
    assert create_large_launch(shape).arguments["pixels"] == np.prod(shape[:3])


@pytest.mark.parametrize("shape", [(1, 3, 1 << 24, 64), (1 << 15, 256, 256, 64)])
def test_offsets_beyond_32_bits_within_a_tile_are_unsupported(shape):
    with pytest.raises(gw.UnsupportedError, match="exceeds 2,147,483,647"):
        create_large_launch(shape)

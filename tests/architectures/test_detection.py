"""Shapes and recognition, against tables made by the networks' own libraries."""

import gzip
import itertools
import json
import lzma
import math

import numpy as np
import pytest

import gpuweights as gw
from gpuweights.architectures import registry
from gpuweights.architectures.classification import vgg_releases
from gpuweights.architectures.detection import detect_architecture, infer_shapes
from gpuweights.core.tensor_info import TensorInfo
from tests.support.environment import DATA, get_shared_path

NETWORKS = json.loads(lzma.decompress((DATA / "networks.json.xz").read_bytes()))
FACTS = ("family", "size", "task", "p6", "classes")


def flat(counts):
    return {name: gw.TensorInfo(name, (count,), np.dtype("f4")) for name, count in counts}


def tensors_of(network):
    return flat((name, math.prod(shape)) for name, shape in network["shapes"].items())


def named(name):
    return tensors_of(next(network for network in NETWORKS if network["name"] == name))


@pytest.mark.parametrize("network", NETWORKS, ids=lambda network: network["name"])
def test_own_table(network):
    tensors, truth = tensors_of(network), network["truth"]
    found = detect_architecture(tensors)
    assert (found and {fact: getattr(found, fact) for fact in truth or FACTS}) == truth
    if found and found.architectures:
        shapes = registry.get_architecture(found.family).get_shapes(tensors)
        assert {name: list(shape) for name, shape in shapes.items()} == network["shapes"]


@pytest.mark.parametrize("network", NETWORKS, ids=lambda network: network["name"])
def test_inferred_shapes_match_the_training_framework(network):
    inferred = infer_shapes(tensors_of(network))
    if network["truth"] is None:
        assert inferred is None
    else:
        assert {name: list(shape) for name, shape in inferred.shapes.items()} == network["shapes"]


def test_inferred_shapes_include_tensors_that_tensorrtx_adds():
    added = flat([("model.24.anchor_grid", 18), ("model.24.strides", 3)])
    network, shapes = infer_shapes(named("yolov5n-detect") | added)
    assert (network, [shapes[name] for name in added]) == ("yolov5n", [(3, 3, 2), (3,)])


def test_shapes_are_not_inferred_for_inconsistent_yolo_head():
    assert infer_shapes(named("yolov8n") | flat([("model.22.cv2.0.0.conv.weight", 100)])) is None


def test_torchvision_shapes():
    for name, entry in json.loads(get_shared_path("wts/torchvision.json").read_text()).items():
        shapes = registry.get_architecture(name).get_shapes({})
        assert {name: list(shape) for name, shape in shapes.items()} == entry["shapes"]


def test_yolo_table():
    for entry in json.loads(gzip.decompress(get_shared_path("wts/yolo.json.gz").read_bytes())):
        found = detect_architecture(flat(entry["tensors"]))
        assert [getattr(found, fact) for fact in FACTS] == [entry[fact] for fact in FACTS]


def test_what_to_tell_tensorrtx():
    found = detect_architecture(named("yolov8n-pose"))
    assert found.build == "yolov8_pose -s model.wts model.engine n"
    assert found.config["kPoseNumClass"] == 7


@pytest.mark.parametrize("name", ["resnet18", "yolov8n-pose", "yolov5n-detect"])
def test_one_odd_tensor_makes_it_unknown(name):
    tensors = named(name)
    weight = [name for name in tensors if name.endswith("weight")][6]
    assert detect_architecture(tensors | flat([(weight, tensors[weight].size + 1)])) is None
    assert detect_architecture(tensors | flat([("model.3.attention", 5)])) is None


def test_matconvnets_vgg19_and_its_releases():
    widths = [3, 64, 64, 128, 128, *[256] * 4, *[512] * 8]
    shapes = [(new, old, 3, 3) for old, new in itertools.pairwise(widths)]
    shapes += [(4096, 512, 7, 7), (4096, 4096, 1, 1), (1000, 4096, 1, 1)]
    tensors = {f"w{n}": TensorInfo(f"w{n}", x, np.dtype("f4")) for n, x in enumerate(shapes)}
    found = vgg_releases.detect_matconvnet_vgg(tensors)
    assert (found.family, found.classes) == ("vgg19", 1000)
    del tensors["w7"]
    assert vgg_releases.detect_matconvnet_vgg(tensors) is None
    assert "current" in vgg_releases.describe_vgg19_release("106118b7cf60435e6d8e04f6a6dc3657")
    assert "no published" in vgg_releases.describe_vgg19_release("0" * 32)

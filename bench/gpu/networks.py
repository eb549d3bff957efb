"""The networks that the GPU benchmarks run, with seeded weights."""

import math
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, nullcontext
from functools import lru_cache, partial
from typing import NamedTuple

import numpy as np

from gpuweights.architectures import registry
from gpuweights.architectures.builder import NetworkBuilder
from gpuweights.core.array_types import HostArray
from gpuweights.core.tensor_info import Shape, TensorSpec
from gpuweights.graph.builder import GraphBuilder
from gpuweights.graph.ir import Graph
from gpuweights.runner import model_source
from gpuweights.runner.model_source import ModelSource

from ..harness.files import BenchmarkFiles
from ..harness.mindir_models import iter_full_size_models


class GpuNetwork(NamedTuple):
    name: str
    open: Callable[[], AbstractContextManager[ModelSource]]
    inputs: list[list[HostArray]]
    """For each batch size, an array for each input."""
    is_convolutional: bool = True


def _build_bert(
    layer_count: int, head_count: int, width: int, token_count: int, word_count: int
) -> tuple[Graph, dict[str, Shape]]:
    """BERT's encoder, built here because a machine with a GPU may not have the exported one."""
    builder = GraphBuilder()
    shapes: dict[str, Shape] = {"words": (word_count, width), "positions": (token_count, width)}
    add = builder.add

    def add_weights(name: str, *shape: int) -> tuple[str, str]:
        shapes.update({f"{name}.weight": shape, f"{name}.bias": shape[:1]})
        return f"{name}.weight", f"{name}.bias"

    def add_linear(x: str, name: str, out_features: int = width, in_features: int = width) -> str:
        return add("Gemm", x, *add_weights(name, out_features, in_features), transB=1)

    def add_norm(a: str, b: str, name: str) -> str:
        return add("LayerNormalization", add("Add", a, b), *add_weights(name, width))

    x = add_norm(add("Gather", "words", "ids"), "positions", "norm")
    for n in range(layer_count):
        q, k, v = (
            add(
                "Transpose",
                add("Reshape", add_linear(x, f"{n}.{part}"), [0, 0, head_count, -1]),
                perm=order,
            )
            for part, order in zip("qkv", [(0, 2, 1, 3), (0, 2, 3, 1), (0, 2, 1, 3)], strict=True)
        )
        scores = add("Softmax", add("Mul", add("MatMul", q, k), math.sqrt(head_count / width)))
        context = add(
            "Reshape", add("Transpose", add("MatMul", scores, v), perm=(0, 2, 1, 3)), [0, 0, -1]
        )
        x = add_norm(x, add_linear(context, f"{n}.out"), f"{n}.norm1")
        hidden = add("Gelu", add_linear(x, f"{n}.up", 4 * width))
        x = add_norm(x, add_linear(hidden, f"{n}.down", in_features=4 * width), f"{n}.norm2")
    spec = TensorSpec("ids", (None, token_count), np.dtype("int64"))
    return Graph((spec,), tuple(builder.nodes), (x,), builder.constants), shapes


def _build_dncnn(depth: int) -> NetworkBuilder:
    x = (net := NetworkBuilder(1, None, None)).input
    for n in range(depth - 1):
        x = net.relu(f"relu{n}", net.conv(f"conv{n}", x, 64, 3, pad=1))
    net.conv("noise", x, 1, 3, pad=1)
    return net


def _create_network(
    files: BenchmarkFiles,
    name: str,
    graph: Graph,
    shapes: dict[str, Shape],
    inputs: list[HostArray],
) -> GpuNetwork:
    source = ModelSource(graph, files.make_random_weights(shapes), {}, {}, name)
    return GpuNetwork(name, lambda: nullcontext(source), [[x] for x in inputs], inputs[0].ndim == 4)


@lru_cache(maxsize=1)
def list_networks(files: BenchmarkFiles) -> list[GpuNetwork]:
    """Return the networks. They are cached, since seeding their weights takes seconds."""
    return list(_iter_networks(files))


def _iter_networks(files: BenchmarkFiles) -> Iterator[GpuNetwork]:
    rng, image_shape = np.random.default_rng(0), (3, 224, 224)
    batch_sizes, bert_sizes = (1, 32), (12, 12, 768, 128, 30522)
    if files.is_tiny:
        batch_sizes, bert_sizes = (1, 2), (1, 2, 16, 9, 20)
        convolutional = [("DnCNN", _build_dncnn(3), (1, 5, 6))]
    else:
        convolutional = [
            ("ResNet-18", registry.get_architecture("resnet18").build_network({}), image_shape),
            ("ResNet-50", registry.get_architecture("resnet50").build_network({}), image_shape),
            (
                "MobileNetV2",
                registry.get_architecture("mobilenet_v2").build_network({}),
                image_shape,
            ),
            ("VGG-19", registry.get_architecture("vgg19").build_network({}), image_shape),
            ("DnCNN", _build_dncnn(17), (1, 256, 256)),
        ]
    for name, layers, shape in convolutional:
        images = rng.random((max(batch_sizes), *shape), np.float32)
        inputs = [images[:size] for size in batch_sizes]
        yield _create_network(files, name, layers.build_graph(), layers.shapes, inputs)
    *_, token_count, word_count = bert_sizes
    ids = rng.integers(0, word_count, (1, token_count))
    yield _create_network(files, "BERT-base", *_build_bert(*bert_sizes), [ids])
    for name, path, inputs, _ in iter_full_size_models(files):
        if name == "UNet":
            yield GpuNetwork(
                name,
                partial(model_source.open_model_source, path),
                [inputs],
                is_convolutional=False,
            )

"""The networks of the inference benchmarks, with their inputs and their target speedups."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

import gpuweights as gw
from gpuweights.backends import factory
from gpuweights.core.array_types import HostArray
from gpuweights.core.progress import ProgressReporter
from gpuweights.graph.ir import Graph
from gpuweights.runner import model_source
from gpuweights.tools import demo
from gpuweights.tools.export import export_onnx

from ..harness.files import BenchmarkFiles
from ..harness.mindir_models import iter_full_size_models
from .matconvnet import write_dncnn


class CpuNetwork(NamedTuple):
    name: str
    path: Path
    options: dict[str, Any]
    inputs: list[list[HostArray]]
    """For each batch size, an array for each input."""
    target: float = 1
    """The minimum speedup over ONNX Runtime."""
    batch_size: int | None = None
    """If set, it replaces the fixed batch size of 1 in the exported graph."""

    @contextmanager
    def _open_source(self) -> Iterator[model_source.ModelSource]:
        with model_source.open_model_source(self.path, **self.options) as source:
            if self.batch_size:
                source = source._replace(
                    graph=_replace_batch_size(source.graph, self.batch_size), metadata={}
                )
            yield source

    def create_model(self, threads: int) -> gw.Model:
        with self._open_source() as source:
            return gw.Model(source, factory.resolve_device("cpu"), threads=threads)

    def export_onnx(self, files: BenchmarkFiles) -> Path:
        """Export once per run. A file from an earlier run could be of other code or weights."""
        path = files.directory / f"{self.name}{self.batch_size or ''}.onnx"
        if path not in files.exported_paths:
            with self._open_source() as source:
                export_onnx(source, path, None, gw.Limits(), ProgressReporter(None))
            os.sync()
            files.exported_paths.add(path)
        return path


def _replace_batch_size(graph: Graph, batch_size: int) -> Graph:
    constants = dict(graph.constants)
    for node in graph.nodes:
        if node.op_type == "Reshape" and (shape := constants[node.inputs[1]])[0] == 1:
            constants[node.inputs[1]] = np.array([batch_size, *shape[1:]])
    inputs = tuple(
        replace(spec, shape=(batch_size, *spec.shape[1:]), declared_shape=None)
        for spec in graph.inputs
    )
    return replace(graph, inputs=inputs, constants=constants)


def _make_image_batches(
    shape: tuple[int, ...], batch_sizes: tuple[int, ...]
) -> list[list[HostArray]]:
    return [
        [np.random.default_rng(0).random((batch_size, *shape), np.float32)]
        for batch_size in batch_sizes
    ]


def iter_networks(
    files: BenchmarkFiles, batch_sizes: tuple[int, ...] = (1, 8)
) -> Iterator[CpuNetwork]:
    lenet = demo.DEMO_DIRECTORY / "lenet5.wts"
    yield CpuNetwork(
        "LeNet-5", lenet, {"arch": "lenet5-max"}, _make_image_batches((1, 32, 32), batch_sizes)
    )
    yield CpuNetwork(
        "DnCNN",
        write_dncnn(files)[0],
        {},
        _make_image_batches((1, 5, 7) if files.is_tiny else (1, 181, 243), batch_sizes),
        target=2,
    )
    if files.is_tiny:
        return
    images = _make_image_batches((3, 224, 224), batch_sizes)
    for name, arch, options, target in (
        ("VGG-19 to relu5_4", "vgg19", {"outputs": "features.35"}, 2),
        ("VGG-19", "vgg19", {}, 1.6),
        ("ResNet-18", "resnet18", {}, 1.4),
        ("ResNet-50", "resnet50", {}, 1),
        ("MobileNetV2", "mobilenet_v2", {}, 1),
        ("SqueezeNet", "squeezenet1_1", {}, 1),
        ("AlexNet", "alexnet", {}, 1),
    ):
        yield CpuNetwork(name, files.get_wts_path(arch), options, images, target)
    for name, path, inputs, _ in iter_full_size_models(files):
        yield CpuNetwork(name, path, {}, [inputs])


def iter_rebatched_networks(files: BenchmarkFiles, batch_size: int = 8) -> Iterator[CpuNetwork]:
    for name, path, inputs, _ in iter_full_size_models(files):
        yield CpuNetwork(
            name, path, {}, [[x.repeat(batch_size, 0) for x in inputs]], batch_size=batch_size
        )

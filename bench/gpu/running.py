"""Running networks on a GPU, against PyTorch at equal precision. Inputs and results stay there."""

import gc
import statistics
from collections.abc import Callable, Iterator
from functools import cache, partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import numpy as np

import gpuweights as gw
from gpuweights.backends import factory
from gpuweights.core import interop
from gpuweights.core.array_types import HostArray
from gpuweights.tools import demo
from gpuweights.tools.bench import measure_best_times

from ..harness.files import BenchmarkFiles
from ..harness.mindir_models import iter_full_size_models
from ..harness.report import Result, compute_speedup
from ..harness.timing import check_close
from .networks import GpuNetwork, list_networks

_TOLERANCES = {"fp32": 2e-4, "tf32": 2e-2, "fp16": 3e-2, "bf16": 2e-1}
_EAGER, _GRAPH = "eager PyTorch", "PyTorch's graph"
_LATENCY_NETWORKS = ("ResNet-18", "ResNet-50", "MobileNetV2")
_FIRST_RESULT_MILLISECONDS = {"ResNet-50": 45, "VGG-19": 55, "BERT-base": 100, "UNet": 400}


def create_model(network: GpuNetwork, device: str, precision: str = "fp32") -> gw.Model:
    with network.open() as source:
        return gw.Model(source, factory.resolve_device(device), precision=precision)


def _repeat_calls(run: Callable[[], Any], call_count: int) -> None:
    import cupy

    for _ in range(call_count):
        run()
    cupy.cuda.runtime.deviceSynchronize()


@cache
def _compute_reference(files: BenchmarkFiles, network_index: int) -> list[HostArray]:
    """Return the CPU's result for the last item of each batch, which stands for the others."""
    network = list_networks(files)[network_index]
    model = create_model(network, "cpu")
    return [model(*(x[-1:] for x in inputs)) for inputs in network.inputs]


def _create_baselines(
    files: BenchmarkFiles, network: GpuNetwork, precision: str
) -> Callable[[list[HostArray]], dict[str, Callable[[], Any]]]:
    """Return a function from inputs to PyTorch's methods of running them."""
    if not find_spec("torch"):
        return lambda inputs: {}
    from . import pytorch

    device = "cpu" if files.is_tiny else "cuda"
    pytorch.set_precision(precision)
    with network.open() as source:
        function = pytorch.compile_graph(source.graph, source.weights, device, precision)

    def bind_inputs(inputs: list[HostArray]) -> dict[str, Callable[[], Any]]:
        run = partial(function, *(pytorch.convert_tensor(x, device, precision) for x in inputs))
        return {_EAGER: run} if files.is_tiny else {_EAGER: run, _GRAPH: pytorch.capture_graph(run)}

    return bind_inputs


def _get_target(
    network: GpuNetwork, batch_size: int, precision: str, baseline: str
) -> float | None:
    if baseline == _EAGER:
        is_latency = batch_size == 1 and network.name in _LATENCY_NETWORKS
        return 3 if is_latency and precision == "fp16" else None
    if network.is_convolutional:
        return {"fp16": 1.3, "tf32": 1.1, "fp32": 1.1}.get(precision)
    return 1.2 if precision == "fp16" else None


def _compare_networks(files: BenchmarkFiles, precision: str) -> Iterator[Result]:
    import cupy

    ratios = []
    for index, network in enumerate(list_networks(files)):
        model = create_model(network, "cuda", precision)
        bind_inputs = _create_baselines(files, network, precision)
        for inputs, expected in zip(network.inputs, _compute_reference(files, index), strict=True):
            batch_size = len(inputs[0])
            name = f"{network.name}, batch {batch_size}, {precision}"
            run_model: Callable[[], Any] = partial(model, *map(cupy.asarray, inputs))
            runs = {"ours": run_model, **bind_inputs(inputs)}
            errors = {
                method: check_close(
                    f"{name}: {method}",
                    interop.to_numpy(run()[-1:]).astype(np.float32),
                    expected,
                    _TOLERANCES[precision],
                )
                for method, run in runs.items()
            }
            call_count = 1 if files.is_tiny else 20 if batch_size == 1 else 4
            repeated = {
                method: partial(_repeat_calls, run, call_count) for method, run in runs.items()
            }
            times = measure_best_times(repeated, 1 if files.is_tiny else 3)
            model_seconds = times.pop("ours") / call_count
            detail = ", ".join(f"{method} {error:.1e}" for method, error in errors.items())
            yield Result(name, 1e3 * model_seconds, "ms", f"error over peak: {detail}")
            for method, seconds in times.items():
                target = _get_target(network, batch_size, precision, method)
                yield compute_speedup(
                    f"{name}, against {method}", model_seconds, seconds / call_count, target
                )
            if _GRAPH in times and network.is_convolutional:
                ratios.append(times[_GRAPH] / call_count / model_seconds)
    if ratios:
        name = f"convolutional networks, {precision}, geometric mean against {_GRAPH}"
        target = 1.6 if precision == "fp16" else None
        yield Result(name, statistics.geometric_mean(ratios), "x", at_least=target)


def bench_fp16(files: BenchmarkFiles) -> Iterator[Result]:
    return _compare_networks(files, "fp16")


def bench_bf16(files: BenchmarkFiles) -> Iterator[Result]:
    return _compare_networks(files, "bf16")


def bench_tf32(files: BenchmarkFiles) -> Iterator[Result]:
    return _compare_networks(files, "tf32")


def bench_fp32(files: BenchmarkFiles) -> Iterator[Result]:
    return _compare_networks(files, "fp32")


def _load_and_run(
    path: Path, inputs: list[HostArray], **options: Any
) -> tuple[gw.Model, HostArray]:
    """The model is returned too, so that freeing it is not timed."""
    model = gw.load_model(path, **options)
    result = model(*inputs)
    return model, interop.to_numpy(result[0] if isinstance(result, tuple) else result)


def bench_first_result(files: BenchmarkFiles) -> Iterator[Result]:
    """From a file in the page cache to a result on the host, with the kernels already loaded."""
    image = np.random.default_rng(0).random((1, 3, 224, 224), np.float32)
    models = [(name, path, inputs) for name, path, inputs, _ in iter_full_size_models(files)]
    if files.is_tiny:
        models = [("LeNet-5", demo.DEMO_DIRECTORY / "lenet5.wts", [image[:, :1, :32, :32]])]
    else:
        models += [("ResNet-50", files.get_wts_path("resnet50"), [image])]
        models += [("VGG-19", files.get_wts_path("vgg19"), [image])]
    for name, path, inputs in models:
        run = partial(_load_and_run, path, inputs, arch="lenet5-max" if files.is_tiny else None)
        check_close(name, run(device="cuda")[1], run(device="cpu")[1], _TOLERANCES["fp32"])
        seconds = measure_best_times(
            {name: partial(run, device="cuda")}, 1 if files.is_tiny else 3
        )[name]
        target = _FIRST_RESULT_MILLISECONDS.get(name)
        yield Result(f"{name}, file to first result", 1e3 * seconds, "ms", at_most=target)


def bench_device_memory(files: BenchmarkFiles) -> Iterator[Result]:
    """Compare the memory that the driver reports as used, after one call at batch 1."""
    import cupy

    def measure_bytes(network: GpuNetwork, precision: str) -> int:
        inputs = [cupy.asarray(x) for x in network.inputs[0]]
        create_model(network, "cuda", precision)(*inputs)  # Loads the kernels.
        gc.collect()
        free_bytes = cupy.cuda.runtime.memGetInfo()[0]
        (model := create_model(network, "cuda", precision))(*inputs)
        used_bytes = int(free_bytes - cupy.cuda.runtime.memGetInfo()[0])
        del model
        return used_bytes

    for network in list_networks(files):
        if files.is_tiny or network.name in ("ResNet-50", "VGG-19", "BERT-base", "UNet"):
            half, full = (measure_bytes(network, precision) for precision in ("fp16", "fp32"))
            detail = f"{half / 2**20:.0f} against {full / 2**20:.0f} MiB"
            name = f"{network.name}, device memory of fp16 over fp32"
            yield Result(name, half / full, "", detail, at_most=0.55)


CASES = (bench_fp16, bench_tf32, bench_fp32, bench_bf16, bench_first_result, bench_device_memory)

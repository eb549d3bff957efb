"""Loading into NumPy in a warm process."""

import gzip
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import gpuweights as gw
from gpuweights.tools.bench import measure_best_times
from gpuweights.tools.reference_readers import read_with_fromhex

from ..harness.files import BenchmarkFiles
from ..harness.report import Result, compute_overhead, compute_speedup
from ..harness.timing import compare_timings
from . import baselines


def bench_fixed_width(files: BenchmarkFiles) -> Iterator[Result]:
    from safetensors.numpy import load_file

    for network, dialect, rounds in (("resnet50", "one-space", 9), ("vgg11", "two-space", 3)):
        path, expected = files.get_wts_path(network, dialect), files.get_tensors(network)
        load = partial(gw.load, path)
        loaders = {
            "gpuweights": load,
            "fromhex": partial(read_with_fromhex, path),
            "safetensors": partial(load_file, files.get_safetensors_path(network)),
        }
        times = compare_timings(loaders, expected, rounds)
        times["C++"] = baselines.time_stream_reader(path, expected, rounds=2)
        element_count = sum(array.size for array in expected.values())
        read_only = partial(baselines.read_without_decoding, path, element_count)
        seconds, read_seconds = measure_best_times({"load": load, "read": read_only}, 9).values()
        for baseline, description, target in (
            ("C++", "C++ ifstream >> hex", 60),
            ("fromhex", "bytes.fromhex", 7),
            ("safetensors", "safetensors on the binary copy", 1),
        ):
            name = f"{network} .wts, against {description}"
            yield compute_speedup(name, times["gpuweights"], times[baseline], at_least=target)
        yield compute_overhead(
            f"{network} .wts, over the floor", seconds, read_seconds, at_most=1.3
        )


def bench_variable_width(files: BenchmarkFiles) -> Iterator[Result]:
    for network, dialect in (
        ("resnet50", "unpadded"),
        ("resnet50", "prefixed"),
        ("resnet18-pruned", "unpadded"),
    ):
        path, expected = files.get_wts_path(network, dialect), files.get_tensors(network)
        (seconds,) = compare_timings({"gpuweights": partial(gw.load, path)}, expected, 7).values()
        baseline_seconds = baselines.time_stream_reader(path, expected, rounds=2)
        name = f"{network} {dialect}, against C++ ifstream >> hex"
        yield compute_speedup(name, seconds, baseline_seconds, at_least=15)


def bench_binary(files: BenchmarkFiles) -> Iterator[Result]:
    for network in ("resnet50", "vgg11"):
        yield _compare_with_safetensors(files, network, rounds=5, target=1.5)


def bench_load_options(files: BenchmarkFiles) -> Iterator[Result]:
    path, expected = files.get_wts_path("resnet18"), files.get_tensors("resnet18")
    compressed = gzip.compress(path.read_bytes(), 1)

    def load_each_tensor() -> dict[str, object]:
        with gw.open(path) as file:
            return dict(file)

    loaders: dict[str, Callable[[], Any]] = {
        "fromhex": partial(read_with_fromhex, path),
        "on one thread": partial(gw.load, path, threads=1),
        "from gzip": partial(gw.load, compressed),
        "a tensor at a time": load_each_tensor,
    }
    times = compare_timings(loaders, expected)
    expected_float16 = {
        name: array if name.endswith("num_batches_tracked") else array.astype("f2")
        for name, array in expected.items()
    }
    times |= compare_timings(
        {"as float16": partial(gw.load, path, dtype="float16")}, expected_float16
    )
    baseline_seconds = times.pop("fromhex")
    for method, seconds in times.items():
        name = f"resnet18 .wts {method}, against bytes.fromhex"
        yield compute_speedup(name, seconds, baseline_seconds)


def bench_small_tensors(files: BenchmarkFiles) -> Iterator[Result]:
    for network, rounds in (("lenet5-max", 50), ("mobilenet_v2", 9), ("many-small", 3)):
        path = files.get_wts_path(network)
        loaders = {
            "gpuweights": partial(gw.load, path),
            "fromhex": partial(read_with_fromhex, path),
        }
        times = compare_timings(loaders, files.get_tensors(network), rounds)
        name = f"{network} .wts, against bytes.fromhex"
        yield compute_speedup(name, times["gpuweights"], times["fromhex"])


def bench_small_binary(files: BenchmarkFiles) -> Iterator[Result]:
    yield _compare_with_safetensors(files, "lenet5-max", rounds=50, target=0.7)
    yield _compare_with_safetensors(files, "many-small", rounds=3, target=1)


def _compare_with_safetensors(
    files: BenchmarkFiles, network: str, *, rounds: int, target: float
) -> Result:
    from safetensors.numpy import load_file

    path = files.get_safetensors_path(network)
    loaders = {"gpuweights": partial(gw.load, path), "safetensors": partial(load_file, path)}
    times = compare_timings(loaders, files.get_tensors(network), rounds)
    name = f"{network} .safetensors, against the safetensors package"
    return compute_speedup(name, times["gpuweights"], times["safetensors"], at_least=target)


CASES = (
    bench_fixed_width,
    bench_variable_width,
    bench_binary,
    bench_load_options,
    bench_small_tensors,
    bench_small_binary,
)

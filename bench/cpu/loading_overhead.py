"""The time that a load to the GPU spends in Python. The GIL serializes it, so it bounds the rate.

It needs no GPU: a child process replaces the CUDA calls and the native kernels by no-ops.
"""

import json
from collections.abc import Callable, Iterator
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import scipy.io

import gpuweights as gw
from gpuweights.tools.bench import measure_best_times
from gpuweights.transfer import text_index
from tests.support.environment import DATA
from tests.support.mindir_files import encode_checkpoint, encode_mindir

from ..harness.files import BenchmarkFiles
from ..harness.mindir_models import iter_full_size_models
from ..harness.report import Result
from ..harness.subprocesses import run_python
from ..harness.timing import WrongResultError, check_bits
from .null_cuda import install_null_cuda

_SECONDS_PER_BYTE, _SECONDS_PER_TENSOR = 4e-3 / 1e9, 15e-6
_MODEL_MILLISECONDS = {"ResNet-50": 30, "BERT-base": 70}
_ROUND_COUNT = 9


def time_load(path: str) -> tuple[float, dict[str, int]]:
    """Return the seconds of a load, and the element count of each tensor."""
    install_null_cuda()
    split_lines = text_index.split_lines
    arguments: list[Any] = []
    get_fragments = cache(lambda: split_lines(*arguments))

    def replay_split_lines(*first_arguments: Any) -> Any:
        arguments[:] = first_arguments
        return get_fragments()

    vars(text_index)["split_lines"] = replay_split_lines
    load = partial(gw.load, path, device="cuda", route="host", threads=1)
    sizes = {name: int(np.prod(array.shape)) for name, array in load().items()}
    return measure_best_times({"load": load}, _ROUND_COUNT)["load"], sizes


def time_model(path: str) -> tuple[float, list[int]]:
    """Return the seconds of `load_model` and the first call, and the first output's shape."""
    install_null_cuda()
    specs = gw.load_model(path, device="cuda").inputs
    inputs = [np.zeros(_get_input_shape(spec.shape), spec.dtype) for spec in specs]

    def load_and_run() -> tuple[gw.Model, Any]:
        model = gw.load_model(path, device="cuda", threads=1)
        return model, model(*inputs)

    result = load_and_run()[1]
    shape = (result[0] if isinstance(result, tuple) else result).shape
    return measure_best_times({"model": load_and_run}, _ROUND_COUNT)["model"], shape


def _get_input_shape(shape: tuple[int | None, ...]) -> tuple[int, ...]:
    return (1, *(size or 224 for size in shape[1:]))


def _call_in_child(function_name: str, path: Path) -> Any:
    code = f"import json, sys, {__name__} as m; print(json.dumps(m.{function_name}(sys.argv[1])))"
    return json.loads(run_python(code, path))


def _iter_files(files: BenchmarkFiles) -> Iterator[tuple[str, Path]]:
    for network in ("resnet50",) if files.is_tiny else ("resnet50", "vgg11"):
        yield network, files.get_safetensors_path(network)
        yield network, files.get_wts_path(network)
    for dialect in ("unpadded", "prefixed"):
        yield "resnet50", files.get_wts_path("resnet50", dialect)
    tensors = files.get_tensors("resnet50")
    writers: dict[str, Callable[[Path], object]] = {
        "mindir": lambda path: path.write_bytes(encode_mindir(tensors)),
        "ckpt": lambda path: path.write_bytes(encode_checkpoint(tensors)),
        "npz": lambda path: np.savez(path, allow_pickle=False, **tensors),
        "mat": lambda path: scipy.io.savemat(path, tensors),
    }
    for suffix, write in writers.items():
        write(path := files.directory / f"resnet50.{suffix}")
        yield "resnet50", path


def bench_python_time(files: BenchmarkFiles) -> Iterator[Result]:
    for network, path in _iter_files(files):
        tensors = files.get_tensors(network)
        check_bits("gpuweights", gw.load(path), tensors)
        seconds, sizes = _call_in_child("time_load", path)
        if sizes != {name: array.size for name, array in tensors.items()}:
            raise WrongResultError(f"{path.name} returned different names or sizes")
        nbytes = sum(array.nbytes for array in tensors.values())
        budget = nbytes * _SECONDS_PER_BYTE + len(tensors) * _SECONDS_PER_TENSOR
        yield Result(f"{path.name}, time in Python", 1e3 * seconds, "ms", at_most=1e3 * budget)


def bench_model_python_time(files: BenchmarkFiles) -> Iterator[Result]:
    """Time `load_model` and the first call."""
    models = [(x.name, x.path, x.outputs[0].shape) for x in iter_full_size_models(files)]
    if files.is_tiny:
        models = [("a small model", DATA / "mindir/dynamic/dynamic_graph.mindir", (1, 5))]
    else:
        models.insert(0, ("ResNet-50", files.get_wts_path("resnet50"), (1, 1000)))
    for name, path, expected_shape in models:
        seconds, shape = _call_in_child("time_model", path)
        if tuple(shape) != expected_shape:
            raise WrongResultError(f"{name} returned the shape {shape}, expected {expected_shape}")
        label = f"{name}, load_model and first call, time in Python"
        yield Result(label, 1e3 * seconds, "ms", at_most=_MODEL_MILLISECONDS.get(name))


CASES = (bench_python_time, bench_model_python_time)

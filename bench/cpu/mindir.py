"""Separated MindIR at full size: BERT-base and the Stable Diffusion 1.5 UNet."""

import os
import subprocess
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np

import gpuweights as gw
import gpuweights.lite as mslite
from gpuweights.tools.bench import measure_best_times

from ..harness.files import BenchmarkFiles
from ..harness.mindir_models import iter_full_size_models, read_mindir_model
from ..harness.report import Result, compute_speedup
from ..harness.subprocesses import MIB, READ_COUNTER_SOURCE, ROOT, measure_peak_memory, run_python
from ..harness.timing import WrongResultError, check_close

_MINDSPORE_LOAD_SOURCE = """
import sys, time, mindspore
start = time.perf_counter()
graph = mindspore.load(sys.argv[1])
print(time.perf_counter() - start)
"""
_RESIDENT_BYTES_SOURCE = f"""{READ_COUNTER_SOURCE}
import gpuweights
gpuweights.load(sys.argv[1], names=[])
before = read_counter("status", "VmRSS")
model = gpuweights.load_model(sys.argv[1])
print(1024 * (read_counter("status", "VmRSS") - before))
"""


def bench_separated(files: BenchmarkFiles) -> Iterator[Result]:
    directory = ROOT / "tests" / "data" / "mindir" / "dynamic"
    small_model = read_mindir_model("a small model", directory / "dynamic_graph.mindir", directory)
    for name, path, inputs, outputs in (
        [small_model] if files.is_tiny else iter_full_size_models(files)
    ):
        data_path = path.parent / gw.inspect(path).metadata["data_files"][0]
        (model := mslite.Model()).build_from_buffer(
            path.read_bytes(), data_path.read_bytes(), mslite.ModelType.MINDIR
        )
        errors = [
            check_close("gpuweights", tensor.get_data_to_numpy(), expected, 1e-4)
            for tensor, expected in zip(model.predict(inputs), outputs, strict=True)
        ]
        del model
        yield Result(
            f"{name} from two buffers, error per million of the peak",
            1e6 * max(errors),
            "",
            at_most=100,
        )
        views, copies = gw.load(path, copy=False), gw.load(path)
        if not all(np.array_equal(views[key], copies[key]) for key in copies):
            raise WrongResultError("views and copies differ")
        nbytes = sum(array.nbytes for array in copies.values())
        del views, copies
        loaders: dict[str, Any] = {
            "gpuweights": partial(gw.load, path),
            "numpy": partial(np.fromfile, data_path, np.uint8),
        }
        times = measure_best_times({**loaders, "views": partial(gw.load, path, copy=False)})
        yield compute_speedup(
            f"{name} weights, against numpy.fromfile on the data",
            times["gpuweights"],
            times["numpy"],
            at_least=1.4,
        )
        yield Result(f"{name} weights with copy=False", 1e3 * times["views"], "ms")
        if mindspore_python := os.environ.get("MINDSPORE_PYTHON"):
            seconds = min(
                float(
                    subprocess.check_output(
                        [mindspore_python, "-c", _MINDSPORE_LOAD_SOURCE, path]
                    ).split()[-1]
                )
                for _ in range(2)
            )
            yield compute_speedup(
                f"{name} weights, against mindspore.load", times["gpuweights"], seconds, at_least=3
            )
        peak = measure_peak_memory("import gpuweights; w = gpuweights.load(sys.argv[1])", path)
        yield Result(
            f"{name} weights, peak memory over the result", (peak - nbytes) / MIB, "MiB", at_most=64
        )
        excess_bytes = int(run_python(_RESIDENT_BYTES_SOURCE, path)) - nbytes
        yield Result(
            f"{name} built, memory over one copy of its weights",
            excess_bytes / MIB,
            "MiB",
            at_most=512,
        )


CASES = (bench_separated,)

"""Running networks on the CPU, against ONNX Runtime on the same graph."""

import itertools
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import gpuweights as gw
from gpuweights.core.messages import format_count
from gpuweights.tools.bench import measure_best_times

from ..harness.files import BenchmarkFiles
from ..harness.report import Result, compute_speedup
from ..harness.subprocesses import MIB, measure_peak_memory, run_python
from ..harness.timing import check_close
from .matconvnet import write_dncnn
from .networks import CpuNetwork, iter_networks, iter_rebatched_networks

# Each script takes the paths of an `.npz` of inputs and of the model.
_GPUWEIGHTS_SOURCE = """
import sys, numpy
inputs = dict(numpy.load(sys.argv[1]))
import gpuweights as gw
model = gw.load_model(sys.argv[2], **{options})
model(*inputs.values())
"""
_ONNXRUNTIME_SOURCE = """
import sys, numpy
inputs = dict(numpy.load(sys.argv[1]))
import onnxruntime
onnxruntime.InferenceSession(sys.argv[2]).run(None, inputs)
"""
_PRINT_WINOGRAD_BYTES = "print(model._backend._winograd._nbytes)"


def _create_session(path: Path, threads: int) -> Any:
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    # Its threads must not spin after a call, while gpuweights is timed.
    options.add_session_config_entry("session.force_spinning_stop", "1")
    return onnxruntime.InferenceSession(path, options, providers=["CPUExecutionProvider"])


def _time_warm_calls(network: CpuNetwork, threads: int, files: BenchmarkFiles) -> Iterator[Result]:
    model = network.create_model(threads)
    session = _create_session(network.export_onnx(files), threads)
    for inputs in network.inputs:
        feeds = dict(zip((spec.name for spec in model.inputs), inputs, strict=True))
        run, run_baseline = partial(model, *inputs), partial(session.run, None, feeds)
        start = time.perf_counter()
        expected = run_baseline()
        seconds = time.perf_counter() - start
        actual = run()
        for actual_output, expected_output in zip(
            actual if isinstance(actual, tuple) else [actual], expected, strict=True
        ):
            check_close("gpuweights", actual_output, expected_output)
        calls = rounds = 1
        if not files.is_tiny:
            # A round has enough calls to amortize the wake-up of an idle core.
            calls = min(200, 1 + int(0.1 / seconds))
            rounds = 2 if seconds > 0.5 else 5
        times = measure_best_times({"gpuweights": run, "onnxruntime": run_baseline}, rounds, calls)
        name = f"{network.name}, batch {len(inputs[0])}, {format_count(threads, 'thread')}"
        yield compute_speedup(name, times["gpuweights"], times["onnxruntime"], network.target)


def bench_warm(files: BenchmarkFiles) -> Iterator[Result]:
    for network in (*iter_networks(files), *iter_rebatched_networks(files)):
        for threads in (1, 2):
            yield from _time_warm_calls(network, threads, files)


def bench_first_result(files: BenchmarkFiles) -> Iterator[Result]:
    """Time a fresh process from opening the model's file to its first result."""
    for network in iter_networks(files):
        model = gw.load_model(network.path, **network.options)
        model(*network.inputs[0])  # Fill the code cache.
        feeds = dict(zip((spec.name for spec in model.inputs), network.inputs[0], strict=True))
        del model
        np.savez(inputs_path := files.directory / "inputs.npz", allow_pickle=False, **feeds)
        source, onnx_path = (
            _GPUWEIGHTS_SOURCE.format(options=network.options),
            network.export_onnx(files),
        )
        command = (source, inputs_path, network.path)
        baseline_command = (_ONNXRUNTIME_SOURCE, inputs_path, onnx_path)
        if files.is_tiny or network.name == "UNet":
            rounds = 1
        else:  # Start-up, which is noisy, dominates the time of a small model.
            rounds = 21 if onnx_path.stat().st_size < 20 * MIB else 5
        runs = {
            "gpuweights": partial(run_python, *command),
            "onnxruntime": partial(run_python, *baseline_command),
        }
        times = measure_best_times(runs, rounds)
        name = f"{network.name}, file to first result"
        yield compute_speedup(name, times["gpuweights"], times["onnxruntime"], at_least=1)

        winograd_bytes = int(run_python(source + _PRINT_WINOGRAD_BYTES, inputs_path, network.path))
        peak = measure_peak_memory(*command) - winograd_bytes
        baseline_peak = measure_peak_memory(*baseline_command)
        detail = (
            f"{peak // MIB} MiB, and {winograd_bytes // MIB} of Winograd filters, "
            f"against {baseline_peak // MIB}"
        )
        name = f"{network.name}, peak memory over ONNX Runtime's"
        yield Result(name, peak / baseline_peak, "x", detail, at_most=1)


def bench_first_compile(files: BenchmarkFiles) -> Iterator[Result]:
    for network in iter_networks(files):
        if network.name not in ("LeNet-5", "ResNet-50", "MobileNetV2", "BERT-base"):
            continue
        np.savez(path := files.directory / "inputs.npz", *network.inputs[0])
        with tempfile.TemporaryDirectory() as cache:
            start = time.perf_counter()
            set_cache = f"import os\nos.environ['GPUWEIGHTS_CACHE_DIR'] = {cache!r}\n"
            prelude = "" if files.is_tiny else set_cache
            run_python(
                prelude + _GPUWEIGHTS_SOURCE.format(options=network.options), path, network.path
            )
            yield Result(
                f"{network.name}, with no compiled code yet",
                time.perf_counter() - start,
                "s",
                at_most=15,
            )


def bench_changing_shapes(files: BenchmarkFiles) -> Iterator[Result]:
    script = """
import gpuweights, numpy
model, rng = gpuweights.load_model(sys.argv[1]), numpy.random.default_rng(0)
for _ in range(int(sys.argv[2])):
    model(numpy.zeros((1, model.inputs[0].shape[1], *rng.integers(64, 200, 2)), "f4"))
"""
    path = write_dncnn(files)[0] if files.is_tiny else files.get_wts_path("squeezenet1_1")
    peaks = {
        n: measure_peak_memory(script, path, 2 if files.is_tiny else n) for n in (200, 1000, 2000)
    }
    for shape_count, next_shape_count in itertools.pairwise(peaks):
        yield Result(
            f"peak memory after {next_shape_count:,} shapes, over that after {shape_count:,}",
            peaks[next_shape_count] / peaks[shape_count],
            "x",
            f"{peaks[next_shape_count] / MIB:.0f} MiB",
            at_most=1.1,
        )


CASES = (bench_warm, bench_first_result, bench_first_compile, bench_changing_shapes)

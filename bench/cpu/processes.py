"""Measurements that need a fresh process: start-up time, peak memory and bytes read."""

import subprocess
from collections.abc import Iterator
from functools import partial

import gpuweights as gw
from gpuweights.tools.bench import measure_best_times

from ..harness.files import BenchmarkFiles
from ..harness.report import Result, compute_overhead, compute_speedup
from ..harness.subprocesses import MIB, READ_COUNTER_SOURCE, measure_peak_memory, run_python
from ..harness.timing import check_bits
from . import baselines


def bench_fresh_process(files: BenchmarkFiles) -> Iterator[Result]:
    load = "import sys, gpuweights; gpuweights.load(sys.argv[1])"
    resnet, lenet = files.get_wts_path("resnet18"), files.get_wts_path("lenet5-max")
    check_bits("gpuweights", gw.load(resnet), files.get_tensors("resnet18"))
    check_bits("gpuweights", gw.load(lenet), files.get_tensors("lenet5-max"))
    baselines.time_stream_reader(resnet, files.get_tensors("resnet18"), rounds=1)
    program = partial(
        subprocess.check_output, [baselines.build_stream_reader(files.directory), resnet]
    )
    rounds = 1 if files.is_tiny else 15
    seconds, baseline_seconds = measure_best_times(
        {"gpuweights": partial(run_python, load, resnet), "C++": program}, rounds
    ).values()
    yield compute_speedup(
        "import and load resnet18, against the C++ program", seconds, baseline_seconds, 4
    )
    commands = {
        "load": partial(run_python, load, lenet),
        "inspect": partial(run_python, "from gpuweights.cli import main; main()", "inspect", lenet),
        "numpy": partial(run_python, "import numpy"),
    }
    times = measure_best_times(commands, rounds)
    yield compute_overhead(
        "import and load LeNet-5, over import numpy", times["load"], times["numpy"], 2
    )
    yield compute_overhead(
        "gpuweights inspect on LeNet-5, over import numpy", times["inspect"], times["numpy"]
    )


def bench_load_memory(files: BenchmarkFiles) -> Iterator[Result]:
    for network in ("resnet50", "vgg11"):
        path, tensors = files.get_wts_path(network), files.get_tensors(network)
        check_bits("gpuweights", gw.load(path), tensors)
        peak = measure_peak_memory("import gpuweights; w = gpuweights.load(sys.argv[1])", path)
        excess_bytes = peak - sum(array.nbytes for array in tensors.values())
        yield Result(
            f"{network} .wts, peak memory over the result", excess_bytes / MIB, "MiB", at_most=64
        )


def bench_bytes_read(files: BenchmarkFiles) -> Iterator[Result]:
    path, name = files.get_wts_path("vgg11"), "classifier.6.bias"
    check_bits("gpuweights", gw.load(path, names=[name]), {name: files.get_tensors("vgg11")[name]})
    for description, call in (
        ("inspect", "gw.inspect(path)"),
        ("one bias", f"gw.load(path, names='{name}')"),
    ):
        # The first call also reads modules and the code cache.
        script = f"{READ_COUNTER_SOURCE}import gpuweights as gw\npath = sys.argv[1]\n{call}\n"
        script += f"before = read_counter('io', 'rchar')\n{call}\n"
        script += "print(read_counter('io', 'rchar') - before)"
        yield Result(
            f"vgg11 .wts, read for {description}",
            int(run_python(script, path)) / 1024,
            "KiB",
            at_most=256,
        )


CASES = (bench_fresh_process, bench_load_memory, bench_bytes_read)

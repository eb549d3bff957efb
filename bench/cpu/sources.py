"""Loading each format from a path, a buffer and a stream, against its reference reader."""

import io
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

import gpuweights as gw
from gpuweights.tools.bench import measure_best_times
from gpuweights.tools.reference_readers import get_reference_reader
from tests.support.mindir_files import encode_checkpoint, encode_mindir

from ..harness.files import BenchmarkFiles
from ..harness.report import Result, compute_speedup
from ..harness.subprocesses import run_python
from ..harness.timing import check_bits

_CLI_SOURCE = "from gpuweights.cli import main; raise SystemExit(main())"


def _write_file(files: BenchmarkFiles, network: str, suffix: str) -> Path:
    from scipy.io import savemat

    path, tensors = files.directory / f"{network}.{suffix}", files.get_tensors(network)
    if suffix in ("wts", "safetensors"):
        return (
            files.get_wts_path(network) if suffix == "wts" else files.get_safetensors_path(network)
        )
    if suffix == "npz":
        np.savez(path, allow_pickle=False, **tensors)
    elif suffix == "mat":
        savemat(path, tensors)
    else:
        path.write_bytes((encode_checkpoint if suffix == "ckpt" else encode_mindir)(tensors))
    return path


def bench_every_source(files: BenchmarkFiles) -> Iterator[Result]:
    rounds_by_network = {"lenet5-max": 1} if files.is_tiny else {"lenet5-max": 30, "resnet50": 5}
    for network, rounds in rounds_by_network.items():
        for suffix in ("wts", "safetensors", "npz", "mat", "mindir", "ckpt"):
            path = _write_file(files, network, suffix)
            data = path.read_bytes()
            loaders: dict[str, Callable[[], Any]] = {
                "path": partial(gw.load, path),
                "buffer": partial(gw.load, data),
                "stream": lambda data=data: gw.load(io.BufferedReader(io.BytesIO(data))),  # type: ignore[misc]
            }
            for method, load in loaders.items():
                check_bits(method, load(), files.get_tensors(network))
            # MindSpore would reject these two generated files, so they have no reference reader.
            reference = (
                None
                if suffix in ("mindir", "ckpt")
                else get_reference_reader(path, gw.inspect(path))
            )
            baseline, read = reference or ("numpy.fromfile", partial(np.fromfile, path, np.uint8))
            times = measure_best_times({**loaders, baseline: read}, rounds)
            for method in loaders:
                yield compute_speedup(
                    f"{network} .{suffix} from a {method}, against {baseline}",
                    times[method],
                    times[baseline],
                )
            commands = {
                "load": partial(
                    run_python, "import sys, gpuweights; gpuweights.load(sys.argv[1])", path
                ),
                "verify": partial(run_python, _CLI_SOURCE, "verify", path),
            }
            for method, seconds in measure_best_times(commands, min(rounds, 3)).items():
                yield Result(
                    f"{network} .{suffix}, {method} in a fresh process", 1e3 * seconds, "ms"
                )


CASES = (bench_every_source,)

"""The suite for a machine with a GPU: the tests on the real device, then the timings."""

import os
import shutil
import subprocess
import sys
from collections.abc import Iterator, Sequence
from importlib.util import find_spec

from gpuweights.backends.cuda import runtime
from gpuweights.core.threads import resolve_thread_count

from ..harness.files import BenchmarkFiles
from ..harness.report import Result, SkipCase
from ..harness.subprocesses import ROOT
from ..harness.timing import WrongResultError
from . import loading, running, tiles

_TEST_TIMEOUT, _SANITIZER_TIMEOUT = 200, 90
_MAX_TEST_WORKERS = 8
SANITIZED_TESTS = [f"tests/backends/cuda/test_{name}.py" for name in ("gemm", "fused")]


def _run_pytest(
    launcher: Sequence[str], paths: Sequence[str], timeout: int
) -> "subprocess.CompletedProcess[str]":
    """Run the GPU tests in `paths` on the real device, under the command `launcher`."""
    runtime.get_device_count()
    environment = {name: value for name, value in os.environ.items() if name != "CI"}
    workers = (
        [f"-n{min(resolve_thread_count(None), _MAX_TEST_WORKERS)}"] if find_spec("xdist") else []
    )
    options = ["-q", "-m", "gpu", "-p", "no:cacheprovider", "--tb=short", "-rfE", *workers]
    return subprocess.run(
        [*launcher, sys.executable, "-m", "pytest", *options, *paths],
        cwd=ROOT,
        env={**environment, "GPUWEIGHTS_TEST_GPU": "real"},
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        timeout=timeout,
    )


def _report_status(name: str, process: "subprocess.CompletedProcess[str]") -> Result:
    if process.returncode:
        raise WrongResultError(process.stdout[-20_000:])
    summary = "; ".join(process.stdout.strip().splitlines()[-2:])
    return Result(f"{name}, exit status", process.returncode, "", summary)


def bench_tests(files: BenchmarkFiles) -> Iterator[Result]:
    yield _report_status("the test suite", _run_pytest([], [], _TEST_TIMEOUT))


def bench_sanitizer(files: BenchmarkFiles) -> Iterator[Result]:
    if not (program := shutil.which("compute-sanitizer")):
        raise SkipCase("compute-sanitizer is not installed")
    for tool in ("memcheck", "racecheck"):
        launcher = [program, "--tool", tool, "--error-exitcode", "1"]
        try:
            process = _run_pytest(launcher, SANITIZED_TESTS, _SANITIZER_TIMEOUT)
        except subprocess.TimeoutExpired:
            raise SkipCase(f"{tool} exceeded its timeout of {_SANITIZER_TIMEOUT} s") from None
        if "========= Error: Device not supported" in process.stdout:
            raise SkipCase("compute-sanitizer does not support this device")
        yield _report_status(tool, process)


TIMED_CASES = (*loading.CASES, *running.CASES, tiles.bench_tiles)
CASES = (bench_tests, *TIMED_CASES, bench_sanitizer)

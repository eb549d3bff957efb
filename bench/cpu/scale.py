"""Time and memory per byte or tensor, as the input grows tenfold."""

from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

import numpy as np

import gpuweights as gw
from gpuweights.core.array_types import HostArray
from gpuweights.tools.bench import measure_best_times

from ..harness.files import BenchmarkFiles
from ..harness.report import Result
from ..harness.subprocesses import MIB, measure_peak_memory
from ..harness.timing import WrongResultError, check_bits

_LOAD_SOURCE = "import gpuweights; w = gpuweights.load(sys.argv[1])"


def _measure_growth(
    description: str, measure: Callable[[int], tuple[float, int]]
) -> Iterator[Result]:
    """Compare the seconds and the peak bytes that `measure` returns for the scales 1 and 10."""
    (small_seconds, small_peak), (seconds, peak) = measure(1), measure(10)
    detail = f"{seconds:.3g} s against {small_seconds:.3g} s"
    yield Result(
        f"{description}, time over that of a tenth",
        seconds / small_seconds,
        "x",
        detail,
        at_most=15,
    )
    yield Result(
        f"{description}, memory over that of a tenth",
        peak / small_peak,
        "x",
        f"{peak / MIB:.0f} MiB",
        at_most=11,
    )


def _measure_load(path: Path) -> tuple[float, int]:
    """Return the seconds and the peak bytes of loading `path`, and delete the file."""
    try:
        seconds = measure_best_times({"load": partial(gw.load, path)}, 3)["load"]
        return seconds, measure_peak_memory(_LOAD_SOURCE, path)
    finally:
        path.unlink()


def bench_long_line(files: BenchmarkFiles) -> Iterator[Result]:
    block = np.random.default_rng(0).standard_normal(
        101 if files.is_tiny else 1_000_003, np.float32
    )
    text = b" " + block.astype(">f4").tobytes().hex(" ", 4).encode()

    def measure(separator: bytes, scale: int) -> tuple[float, int]:
        with (path := files.directory / "long.wts").open("wb") as file:
            file.write(b"2\nlong %d" % (56 * scale * block.size))
            file.writelines([text + separator] * (56 * scale))
            file.write(b"\nlast 1 3f800000\n")
        actual = gw.load(path)
        if actual["last"] != 1 or not all(
            (row == block).all() for row in actual["long"].reshape(56 * scale, -1)
        ):
            raise WrongResultError("the long line has different values")
        del actual
        return _measure_load(path)

    yield from _measure_growth("a 5 GB line", partial(measure, b""))
    yield from _measure_growth("a 5 GB line of uneven spacing", partial(measure, b" "))


def bench_tenfold(files: BenchmarkFiles) -> Iterator[Result]:
    def measure(
        suffix: str, make_tensors: Callable[[int], dict[str, HostArray]], scale: int
    ) -> tuple[float, int]:
        gw.save(expected := make_tensors(scale), path := files.directory / f"scaled.{suffix}")
        check_bits("gpuweights", gw.load(path), expected)
        return _measure_load(path)

    def make_tiny_tensors(scale: int) -> dict[str, HostArray]:
        tensors = files.get_tensors("many-small")
        return dict(list(tensors.items())[: len(tensors) * scale // 10])

    def make_resnet_copies(scale: int) -> dict[str, HostArray]:
        return {
            f"n{n}.{name}": array
            for n in range(scale)
            for name, array in files.get_tensors("resnet50").items()
        }

    yield from _measure_growth("100,000 tiny tensors", partial(measure, "wts", make_tiny_tensors))
    for suffix in ("wts", "safetensors", "npz", "mat"):
        yield from _measure_growth(
            f"ten ResNet-50s as .{suffix}", partial(measure, suffix, make_resnet_copies)
        )


CASES = (bench_long_line, bench_tenfold)

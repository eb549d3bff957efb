"""`bench`: times loading a user's file on each route, and with the format's reference reader."""

import math
import os
import time
import zlib
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import IO

import numpy as np

from ..core import interop
from ..core.array_types import Array, HostArray
from ..core.limits import Limits
from ..errors import DeviceError
from ..io.external_data import open_external_file
from ..loading import api
from .devices import devices, get_cpu_info
from .inspect import Inspection, inspect
from .reference_readers import ReferenceReader, get_reference_reader, iter_arrays
from .spooling import is_stream


@dataclass(frozen=True)
class Timing:
    method: str
    seconds: float | None
    """The minimum of several runs. None if the method failed or returned different values."""
    note: str = ""


@dataclass(frozen=True, kw_only=True)
class FileBenchmark:
    file: str
    nbytes: int
    """The size on disk, including external data files."""
    devices: tuple[str, ...]
    timings: tuple[Timing, ...]
    """The times of gpuweights. The first is the load into NumPy."""
    baseline_timings: tuple[Timing, ...]


def measure_best_times(
    functions: Mapping[str, Callable[[], object]], rounds: int = 5, calls_per_round: int = 1
) -> dict[str, float]:
    """Return the minimum seconds per call of each function, over `rounds` rounds.

    The functions are interleaved, so that a temporary slowdown of the machine affects all equally.
    """
    best_times = dict.fromkeys(functions, math.inf)
    for _ in range(rounds):
        for name, function in functions.items():
            start = time.perf_counter()
            for _ in range(calls_per_round):
                result = function()
            seconds = (time.perf_counter() - start) / calls_per_round
            best_times[name] = min(best_times[name], seconds)
            del result  # Deallocation is not timed.
    return best_times


def benchmark_file(
    file: str,
    *,
    device: str = "auto",
    threads: int | None = None,
    limits: Limits | None = None,
    rounds: int = 3,
) -> FileBenchmark:
    """Time each method of loading `file`, after checking its result against the CPU's.

    Raises:
        ValueError: `file` is a pipe or a device, which cannot be read repeatedly.
        DeviceError: a load to `device` returned different values than the CPU.
    """
    if is_stream(file):
        raise ValueError(f"{file} is not a regular file, and bench has to read it repeatedly")
    path, inspection = Path(file), inspect(file, threads=threads, limits=limits)
    load = partial(api.load, path, threads=threads, limits=limits)
    expected = load()
    checksums, fingerprints = _compute_checksums(expected), _compute_fingerprints(expected.values())
    del expected

    loaders: dict[str, Callable[[], object]] = {"gpuweights to NumPy": load}
    if device != "cpu":
        for route in ("device", "host") if inspection.format == "wts" else ("host",):
            method = f"gpuweights to {device}, route {route}"
            load_to_device = partial(load, device=device, route=route)
            if _compute_checksums(load_to_device()) != checksums:
                raise DeviceError(f"{method} returned different values than the CPU")
            loaders[method] = load_to_device

    read_bytes = partial(_map_files, partial(np.fromfile, dtype=np.uint8), path, inspection)
    baselines: dict[str, Callable[[], object]] = {
        "numpy.fromfile, which decodes nothing": read_bytes
    }
    failures = []
    if reader := get_reference_reader(path, inspection):
        if failure := _check_reference_reader(reader, fingerprints):
            failures.append(Timing(reader.name, seconds=None, note=failure))
        else:
            baselines[reader.name] = reader.read

    times = measure_best_times(loaders | baselines, rounds)
    device_infos = [get_cpu_info()] if device == "cpu" else devices()
    return FileBenchmark(
        file=inspection.file,
        nbytes=sum(_map_files(lambda opened: opened.seek(0, os.SEEK_END), path, inspection)),
        devices=tuple(f"{info.name}: {info.detail}" for info in device_infos if info.available),
        timings=tuple(Timing(method, times[method]) for method in loaders),
        baseline_timings=(*(Timing(method, times[method]) for method in baselines), *failures),
    )


def _map_files[T](
    function: Callable[[IO[bytes]], T], path: Path, inspection: Inspection
) -> list[T]:
    """Apply `function` to the file at `path` and to each of its external data files."""
    with path.open("rb") as file:
        results = [function(file)]
    if inspection.format == "mindir":
        for location in inspection.metadata.get("data_files", ()):
            with open_external_file(path, inspection.file, location) as data_file:
                results.append(function(data_file))
    return results


def _check_reference_reader(reader: ReferenceReader, expected: set[str]) -> str | None:
    """Return why `reader` cannot be timed, or None if its result has the `expected` arrays."""
    try:
        actual = _compute_fingerprints(iter_arrays(reader.read()))
    except Exception as error:  # A third-party reader may raise any exception.
        return f"it fails on this file: {type(error).__name__}"
    return None if actual >= expected else "it returns different values, or omits tensors"


def _compute_checksums(tensors: Mapping[str, Array]) -> list[int]:
    return [zlib.crc32(interop.to_numpy(x).ravel().view(np.uint8).data) for x in tensors.values()]


def _compute_fingerprints(arrays: Iterable[HostArray]) -> set[str]:
    """Return the size and range of each array, which do not depend on its order or dtype."""
    numeric = (x for x in arrays if x.size and x.dtype.kind in "biuf")
    return {f"{x.size} {float(x.min())} {float(x.max())}" for x in numeric}

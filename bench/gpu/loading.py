"""Loading into GPU memory. The targets are for an H100 with PCIe 5 and 16 cores."""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import gpuweights as gw
from gpuweights.backends.cuda import runtime, upload
from gpuweights.backends.cuda.staging import Slot
from gpuweights.core.array_types import DeviceArray
from gpuweights.core.threads import resolve_thread_count
from gpuweights.loading.loader import index_tensors
from gpuweights.loading.options import LoadOptions
from gpuweights.tools.bench import measure_best_times
from gpuweights.transfer.decode import ScratchBuffer
from gpuweights.transfer.execution import Chunk, execute_transfer

from ..harness.files import BenchmarkFiles
from ..harness.report import Result, compute_overhead, compute_speedup
from ..harness.subprocesses import run_python
from ..harness.timing import WrongResultError, check_bits, compare_timings

# For each file: the targets in GB/s of text, and over `safetensors.torch` on the binary copy.
_TEXT_TARGETS = {
    ("lenet5-max", "two-space"): (None, None),
    ("resnet50", "two-space"): (None, 3),
    ("resnet18", "prefixed"): (15, None),
    ("vgg19", "two-space"): (60, 3.5),
}


def _load_with_cupy(path: Path) -> dict[str, DeviceArray]:
    import cupy
    from safetensors.numpy import load_file

    tensors = {name: cupy.asarray(array) for name, array in load_file(path).items()}
    cupy.cuda.Device().synchronize()
    return tensors


def _load_with_torch(path: Path) -> Any:
    import torch
    from safetensors.torch import load_file

    tensors = load_file(path, device="cuda")
    torch.cuda.synchronize()
    return tensors


def _get_baseline(files: BenchmarkFiles, path: Path) -> tuple[str, Callable[[], Any]]:
    """Return the name and the function of the standard loader of `path` into GPU memory."""
    if find_spec("torch") and not files.is_tiny:
        return "safetensors.torch", partial(_load_with_torch, path)
    return "safetensors and cupy.asarray", partial(_load_with_cupy, path)


def bench_routes(files: BenchmarkFiles) -> Iterator[Result]:
    for (network, dialect), (min_rate, min_speedup) in _TEXT_TARGETS.items():
        path, binary = files.get_wts_path(network, dialect), files.get_safetensors_path(network)
        loaders = {
            f"route {route}": partial(gw.load, path, device="cuda", route=route)
            for route in ("auto", "device", "host")
        }
        loaders["safetensors file"] = partial(gw.load, binary, device="cuda")
        baseline, load_baseline = _get_baseline(files, binary)
        rounds = 1 if files.is_tiny else 7
        times = compare_timings(
            {**loaders, baseline: load_baseline}, files.get_tensors(network), rounds
        )
        for method in loaders:
            nbytes = (path if method.startswith("route") else binary).stat().st_size
            yield Result(
                f"{network} {dialect}, {method}",
                nbytes / times[method] / 1e9,
                "GB/s",
                f"{1e3 * times[method]:.4g} ms",
                at_least=min_rate if method == "route auto" else None,
            )
        label = f"{network} {dialect}, against {baseline}"
        yield compute_speedup(label, times["route auto"], times[baseline], min_speedup)


def _time_on_device(enqueue: Callable[[], None], stream: runtime.Stream, repeats: int) -> float:
    """Return the seconds that the work of one call of `enqueue` takes."""
    start, end = runtime.Event(timed=True), runtime.Event(timed=True)
    enqueue()
    stream.record_event(start)
    for _ in range(repeats):
        enqueue()
    stream.record_event(end)
    end.synchronize()
    return end.get_seconds_since(start) / repeats


def _measure_link_rate(files: BenchmarkFiles) -> float:
    """Return the bytes per second of a large copy from pinned memory."""
    with runtime.select_gpu(None).make_current():
        nbytes, stream = 1 << (16 if files.is_tiny else 28), runtime.Stream()
        host, device = runtime.PinnedBuffer(nbytes), runtime.DeviceSlab(nbytes)
        send = partial(stream.upload, device.address, host.address, nbytes)
        return nbytes / _time_on_device(send, stream, 5)


def bench_large_binary(files: BenchmarkFiles) -> Iterator[Result]:
    path = files.get_safetensors_path("3.4GB")
    baseline, load_baseline = _get_baseline(files, path)
    load = partial(gw.load, path, device="cuda")
    seconds = compare_timings({"ours": load}, files.get_tensors("3.4GB"), 5)["ours"]
    baseline_seconds = measure_best_times({baseline: load_baseline}, 2)[baseline]
    yield compute_speedup(
        f"3.4 GB of safetensors, against {baseline}", seconds, baseline_seconds, 2
    )
    rate, link_rate = path.stat().st_size / seconds, _measure_link_rate(files)
    detail = f"{rate / 1e9:.1f} against {link_rate / 1e9:.1f} GB/s"
    label = "3.4 GB of safetensors, share of the pinned copy rate"
    yield Result(label, rate / link_rate, "", detail, at_least=0.85)


def bench_thread_sweep(files: BenchmarkFiles) -> Iterator[Result]:
    """More threads must not be slower."""
    core_count = max(resolve_thread_count(None), 2)
    counts = sorted({count for count in (1, 2, 4, 8, 12) if count < core_count} | {core_count})
    for label, network, path in (
        ("3.4 GB of safetensors", "3.4GB", files.get_safetensors_path("3.4GB")),
        ("vgg19 .wts", "vgg19", files.get_wts_path("vgg19")),
        ("resnet50 .wts", "resnet50", files.get_wts_path("resnet50")),
        ("resnet18 .wts with 0x", "resnet18", files.get_wts_path("resnet18", "prefixed")),
    ):
        loaders = {str(n): partial(gw.load, path, device="cuda", threads=n) for n in counts}
        check_bits(label, loaders["2"](), files.get_tensors(network))
        times = list(measure_best_times(loaders, 1 if files.is_tiny else 3).values())
        worst = max(times[index] / min(times[:index]) for index in range(1, len(times)))
        rates = (path.stat().st_size / seconds / 1e9 for seconds in times)
        detail = ", ".join(f"{rate:.1f} ({n})" for n, rate in zip(counts, rates, strict=True))
        yield Result(
            f"{label}, worst time over that of fewer threads",
            worst,
            "x",
            f"GB/s: {detail}",
            at_most=1.1,
        )


def bench_fresh_gpu_process(files: BenchmarkFiles) -> Iterator[Result]:
    """The first load of a process, beside importing CuPy and creating a context in sequence."""
    path = files.get_wts_path("resnet50")
    expected = files.get_tensors("resnet50")
    name = next(reversed(expected))
    setup = "import sys, time, numpy\n"
    if files.is_tiny:
        setup += "from tests.simulated_gpu.bindings import install; install()\n"
    setup += "start = time.perf_counter()\n"
    report = "\nprint(time.perf_counter() - start)\n"
    load = "import gpuweights; weights = gpuweights.load(sys.argv[1], device='cuda')"
    download = "print(weights[sys.argv[2]].get().tobytes().hex())"
    load_times, startup_times = [], []
    for _ in range(1 if files.is_tiny else 3):
        seconds, values = run_python(setup + load + report + download, path, name).split()
        if bytes.fromhex(values) != expected[name].tobytes():
            raise WrongResultError(f"the fresh process gave other values for {name}")
        load_times.append(float(seconds))
        startup_times.append(
            float(run_python(setup + "import cupy; cupy.cuda.runtime.free(0)" + report))
        )
    label = "import and load resnet50 .wts, over starting CuPy with a context"
    yield compute_overhead(label, min(load_times), min(startup_times), 1)


class _KernelTimer(upload.DeviceRouteExecutor):
    """Times the decoder on chunks too large for the L2 cache, beside a copy of the same text."""

    min_chunk_bytes = max_chunk_bytes = 1 << 30

    def __init__(self, gpu: runtime.Gpu, repeats: int) -> None:
        super().__init__(gpu)
        self._repeats = repeats
        self.decode_bytes = self.copy_bytes = 0
        self.decode_seconds = self.copy_seconds = 0.0

    def _time_chunk(self, scratch: int, chunk: Chunk) -> int:
        slot = Slot(stream := runtime.Stream())
        nbytes, tile_count = self.stage_text(chunk, slot, scratch)
        stream.upload(slot.device_address, slot.host.address, nbytes)
        duplicate = runtime.DeviceSlab(nbytes)
        copy = partial(stream.copy, duplicate.address, slot.device_address, nbytes)
        decode = partial(self.launch_decoder, chunk, slot, tile_count)
        self.copy_seconds += _time_on_device(copy, stream, self._repeats)
        self.decode_seconds += _time_on_device(decode, stream, self._repeats)
        self.copy_bytes += 2 * nbytes
        self.decode_bytes += nbytes + chunk.nbytes
        return chunk.source_bytes

    @contextlib.contextmanager
    def open_worker(self) -> Iterator[Callable[[Chunk], int]]:
        with ScratchBuffer() as scratch:
            yield partial(self._time_chunk, scratch)


def bench_kernels(files: BenchmarkFiles) -> Iterator[Result]:
    """Time each decoder alone."""
    gpu, options = runtime.select_gpu(None), LoadOptions()
    for network, dialect in (("resnet50", "two-space"), ("resnet18", "prefixed")):
        timer = _KernelTimer(gpu, 1 if files.is_tiny else 20)
        path = files.get_wts_path(network, dialect)
        with options.open_reader(path) as reader, gpu.make_current():
            arrays = execute_transfer(index_tensors(reader, options), timer, 1, lambda _: None)
        check_bits("the kernel", arrays, files.get_tensors(network))
        rate = timer.decode_bytes / timer.decode_seconds
        copy_rate = timer.copy_bytes / timer.copy_seconds
        yield Result(
            f"{dialect} kernel, share of the copy bandwidth",
            rate / copy_rate,
            "",
            f"{rate / 1e9:.0f} against {copy_rate / 1e9:.0f} GB/s, read and written",
            at_least=0.5 if dialect == "two-space" else None,
        )


CASES = (
    bench_routes,
    bench_large_binary,
    bench_thread_sweep,
    bench_fresh_gpu_process,
    bench_kernels,
)

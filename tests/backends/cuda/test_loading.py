"""Scheduling, CUDA call counts and memory use of loads, on the simulated GPU."""

import gc
import io
import subprocess
from collections import Counter

import numpy as np
import pytest

import gpuweights as gw
from tests.support import wts_text
from tests.support.assertions import assert_close, assert_tensors_identical, to_numpy
from tests.support.environment import DEMO, import_or_skip, run_python
from tests.support.inputs import make_random_bits

SMALL_TENSORS = {f"t{n}": make_random_bits(n % 50, n) for n in range(500)}


@pytest.mark.parametrize("order", [0, 1, 3])
@pytest.mark.parametrize("eager", [False, True])
@pytest.mark.parametrize("dialect", ["two-space", "unpadded"])
def test_device_route_is_independent_of_schedule(dialect, eager, order, simulator):
    simulator.eager, simulator.warp_order = eager, order
    tensors = {"a": make_random_bits(9000), "b": make_random_bits(77)}
    assert_tensors_identical(
        gw.load(wts_text.encode_wts(tensors, dialect), device="cuda", route="device"), tensors
    )


def test_device_route_batches_tensors_into_one_launch(simulator):
    assert_tensors_identical(
        gw.load(wts_text.encode_wts(SMALL_TENSORS), device="cuda", route="device"), SMALL_TENSORS
    )
    assert (simulator.counts["launches"], simulator.counts["uploads"]) == (1, 1)


def test_load_sends_small_file_in_one_copy(simulator):
    gw.load(DEMO / "lenet5.wts", device="cuda")
    assert (simulator.counts["launches"], simulator.counts["uploads"]) == (0, 1)
    assert 4 * 61706 <= simulator.counts["uploaded_bytes"] < 4 * 61706 + 10 * 256


def test_load_to_second_device_keeps_current_device(simulator):
    actual = gw.load(wts_text.encode_wts(SMALL_TENSORS), device="cuda:1", route="device")
    assert {array.device.id for array in actual.values()} == {1}
    assert simulator.getDevice() == 0
    assert_tensors_identical(actual, SMALL_TENSORS)


def test_load_frees_memory_after_success_and_after_failure(simulator):
    import cupy

    gc.collect()
    cupy.get_default_memory_pool().free_all_blocks()
    gw.save({f"t{n}": np.zeros(5 << 20, "f4") for n in range(3)}, out := io.BytesIO(), format="npz")
    gw.load(out.getvalue(), device="cuda")  # Allocates the slots.
    gc.collect()
    before = simulator.get_allocated_bytes(0)
    gw.load(out.getvalue(), device="cuda")
    assert simulator.get_allocated_bytes(0) == before
    simulator.capacity = before + (50 << 20)
    with pytest.raises(gw.DeviceError, match="20,971,520 more bytes are needed, and 10,485,760"):
        gw.load(out.getvalue(), device="cuda")
    assert simulator.get_allocated_bytes(0) == before


def test_load_creates_context_only_on_requested_device(simulator):
    code = """
        from tests.simulated_gpu.bindings import install
        simulator = install()
        import io, gpuweights as gw
        text = b"1\\nw 2000000" + b" 3f800000" * 2000000
        for route in ("device", "host"):
            weights = gw.load(text, device="cuda:1", route=route, threads=2)
        strided = weights["w"][::1000]
        gw.save({**weights, "strided": strided}, io.BytesIO(), format="safetensors")
        print(*simulator.contexts, simulator.getDevice())
    """
    assert run_python(code).stdout.split() == ["1", "0"]


def test_large_load_bounds_waits_and_staging_memory(simulator):
    gw.save(
        {f"t{n}": np.ones(100_000, "f4") for n in range(300)},
        out := io.BytesIO(),
        format="safetensors",
    )
    gw.load(DEMO / "lenet5.wts", device="cuda:1")
    before = simulator.get_allocated_bytes(1)
    simulator.counts.clear()
    actual = gw.load(out.getvalue(), device="cuda:1", threads=16)
    assert simulator.counts["uploads"] <= 120_000_000 >> 20  # A chunk is at least 1 MiB.
    assert simulator.counts["waits"] <= simulator.counts["uploads"] + 16
    assert simulator.get_allocated_bytes(1) - before - 120_000_000 < 64 << 20
    assert to_numpy(actual["t299"]).sum() == 100_000


def test_load_does_not_synchronize_current_stream(simulator):
    import cupy

    with cupy.cuda.Stream(non_blocking=True) as stream:
        warm = gw.load(DEMO / "lenet5.wts", device="cuda")
        pending = stream.record()
        actual = gw.load(DEMO / "lenet5.wts", device="cuda")
        assert (pending.done, cupy.cuda.get_current_stream()) == (False, stream)
    assert_close(actual["fc1.weight"], to_numpy(warm["fc1.weight"]), 0)


@pytest.mark.gpu
def test_read_device_overrides_the_device_of_the_open_file():
    with gw.open(wts_text.encode_wts(SMALL_TENSORS), copy=False) as file:
        actual = file.read(["t7", "t3"], device="cuda")
        assert type(file["t7"]) is np.ndarray
    assert type(actual["t7"]).__module__ == "cupy"
    assert_tensors_identical(actual, {name: SMALL_TENSORS[name] for name in ("t7", "t3")})


def test_out_of_memory_frees_cached_cupy_blocks_first(simulator):
    import cupy

    text = wts_text.encode_wts(expected := {"w": make_random_bits(100_000)})
    gw.load(text, device="cuda")
    gc.collect()
    cupy.empty(1 << 20, "u1")  # Dropped at once, and kept by CuPy's pool.
    simulator.capacity = simulator.get_allocated_bytes(0)
    assert_tensors_identical(gw.load(text, device="cuda"), expected)


def test_binary_load_makes_three_cuda_calls_per_chunk(simulator, monkeypatch):
    def count_calls(chunk_count):
        data = save({"w": np.ones(chunk_count << 20, "f4")})  # 4 MiB per chunk.
        gw.load(data, device="cuda", threads=1)
        calls.clear()
        gw.load(data, device="cuda", threads=1)
        return calls.total()

    def wrap(name, method):
        return lambda *arguments: calls.update([name]) or method(*arguments)

    save, calls = import_or_skip("safetensors.numpy").save, Counter()
    for name in dir(simulator):
        if name.startswith(("event", "stream", "memcpy", "malloc", "hostAlloc", "setDevice")):
            monkeypatch.setattr(simulator, name, wrap(name, getattr(simulator, name)))
    assert count_calls(9) - count_calls(5) == 3 * 4


def test_small_load_pins_little_memory(simulator):
    code = """
        from tests.simulated_gpu.bindings import install
        simulator = install()
        import sys, gpuweights as gw
        gw.load(sys.argv[1], device="cuda", threads=16)
        print(simulator.get_allocated_bytes("pinned"))
    """
    assert 4 * 61706 <= int(run_python(code, DEMO / "lenet5.wts").stdout) < 5 * 61706


MOCK_DRIVER = """
#include <cstdio>
#include <cstdlib>
#include <unistd.h>
extern "C" {
int cuCtxGetCurrent(void** context) { *context = getenv("HAS_CONTEXT"); return 0; }
int cuInit(unsigned) { return 0; }
int cuDeviceGet(int* device, int ordinal) { *device = ordinal; return 0; }
int cuDevicePrimaryCtxRetain(void** context, int device) {
  dprintf(1, "retain %d %s,", device, gettid() == getpid() ? "inline" : "concurrently");
  *context = context;
  return 0;
}
int cuDevicePrimaryCtxRelease_v2(int device) { dprintf(1, "release %d,", device); return 0; }
}
"""


@pytest.mark.parametrize(
    ("device", "environment", "expected"),
    [
        ("cuda", {}, "retain 0 concurrently,"),
        ("cuda:1", {}, "retain 1 concurrently,"),
        ("cuda:7", {}, "retain 7 concurrently,release 7,"),
        ("cuda", {"HAS_CONTEXT": 1}, ""),
        ("cpu", {}, ""),
    ],
)
def test_first_load_creates_context_on_another_thread(
    device, environment, expected, simulator, tmp_path
):
    command = ["g++", "-shared", "-fPIC", "-xc++", "-", "-o", tmp_path / "driver.so"]
    subprocess.run(command, input=MOCK_DRIVER, text=True, check=True)
    code = """
        from tests.simulated_gpu.bindings import install
        install()
        import contextlib, sys, threading, gpuweights as gw
        from gpuweights.backends.cuda.runtime import startup
        startup.DRIVER_LIBRARY = sys.argv[1]
        with contextlib.suppress(gw.DeviceError):
            gw.load(b"1\\nw 1 3f800000", device=sys.argv[2])
        print(threading.active_count())
    """
    process = run_python(code, tmp_path / "driver.so", device, **environment)
    assert process.stdout == f"{expected}1\n"


def test_importing_cupy_without_a_home_leaves_no_directory(tmp_path):
    import_or_skip("cupy")
    code = """
        import os, pwd, sys
        from gpuweights.backends.cuda.runtime.device import import_cupy
        os.chdir(sys.argv[1])
        for name in ("HOME", "CUPY_CACHE_DIR"):
            os.environ.pop(name, None)
        pwd.getpwuid = {}.__getitem__
        import_cupy()
    """
    run_python(code, tmp_path, TMPDIR=tmp_path)
    assert list(tmp_path.iterdir()) == []

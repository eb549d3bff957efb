"""Splitting a load into chunks, and running the chunks on threads."""

import contextlib
import gc
import io
import threading
import weakref

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import gpuweights as gw
from gpuweights.backends.cuda import upload
from gpuweights.core.threads import map_in_order
from gpuweights.transfer import layout, planning
from gpuweights.transfer.decode import HostExecutor
from gpuweights.transfer.workers import WorkerPool
from tests.support import wts_text
from tests.support.assertions import assert_tensors_identical
from tests.support.environment import import_or_skip
from tests.support.inputs import Pipe, make_random_bits


@contextlib.contextmanager
def use_tiny_chunks():
    """Make files of a few kilobytes cross many chunks, slabs and windows."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(layout, "SLAB_BYTES", 8192)
        patch.setattr(planning, "_WINDOW_BYTES", 3000)
        for executor in (HostExecutor, upload.HostRouteExecutor, upload.DeviceRouteExecutor):
            patch.setattr(executor, "max_chunk_bytes", 1024)
        yield


SIZES = st.lists(st.sampled_from([0, 1, 255, 256, 257, 2048]) | st.integers(1, 3000), max_size=6)


@given(SIZES, st.sampled_from(["one-space", "prefixed"]), st.sampled_from(["f4", "f8"]))
def test_text_is_exact_wherever_chunks_end(route, sizes, dialect, dtype):
    rng = np.random.default_rng(0)
    tensors = {f"t{n}": rng.standard_normal(size, "f4") for n, size in enumerate([9, *sizes])}
    text = wts_text.encode_wts(tensors, dialect)
    expected = {name: array.astype(dtype) for name, array in tensors.items()}
    options = {"dtype": None if dtype == "f4" else "float64", "threads": 3, **route}
    with use_tiny_chunks():
        for source in (text, Pipe(text)):
            assert_tensors_identical(gw.load(source, **options), expected)


ARRAYS = st.tuples(
    st.lists(st.integers(1, 15), max_size=3),
    st.sampled_from(["u1", "i2", "f4", "c16"]),
    st.booleans(),
)


@given(st.lists(ARRAYS, min_size=1, max_size=6))
def test_mixed_dtypes_and_orders_are_exact_wherever_chunks_end(device, arrays):
    import_or_skip("isal")
    expected = {
        f"t{n}": np.ndarray(
            shape, dtype, make_random_bits(13500, n), order="F" if is_fortran else "C"
        )
        for n, (shape, dtype, is_fortran) in enumerate(arrays)
    }
    np.savez(output := io.BytesIO(), **expected)
    with use_tiny_chunks():
        assert_tensors_identical(gw.load(output.getvalue(), device=device, threads=3), expected)


@pytest.mark.parametrize("dialect", ["one-space", "unpadded"])
def test_first_of_many_errors_is_reported_with_many_threads(dialect, route):
    text = bytearray(wts_text.encode_wts({"w": np.full(20_000, 1.1, "f4")}, dialect))
    for offset in range(90_003, len(text) - 9, 900):
        text[offset] = ord("g")
    with use_tiny_chunks(), pytest.raises(gw.FormatError, match="byte 90003:"):
        gw.load(text, threads=8, **route)


def test_pool_raises_error_of_earlier_task_that_fails_later():
    later_has_failed = threading.Event()

    def run_task(index):
        if index == 0:
            assert later_has_failed.wait(60)
        later_has_failed.set()
        raise ValueError(index)

    pool = WorkerPool(lambda: contextlib.nullcontext(run_task), 2, print)
    with pytest.raises(ValueError, match="0"), pool:
        pool.submit([0, 1])


def test_progress_runs_on_calling_thread_and_its_error_ends_the_load(route):
    text = wts_text.encode_wts({"w": make_random_bits(50_000)})
    thread_ids, thread_count = set(), threading.active_count()

    def cancel(done, total):
        thread_ids.add(threading.get_ident())
        if done > total // 2:
            raise KeyboardInterrupt

    with use_tiny_chunks(), pytest.raises(KeyboardInterrupt):
        gw.load(text, threads=4, progress=cancel, **route)
    assert (thread_ids, threading.active_count()) == ({threading.get_ident()}, thread_count)


@pytest.mark.parametrize("max_started", [0, 1])
def test_failed_thread_start_leaves_the_work_to_other_threads(max_started, monkeypatch):
    start, attempts = threading.Thread.start, []
    has_failed = threading.Event()

    def start_or_fail(thread):
        attempts.append(thread)
        if len(attempts) > max_started:
            has_failed.set()
            raise RuntimeError("can't start new thread")
        start(thread)

    monkeypatch.setattr(threading.Thread, "start", start_or_fail)
    expected = {"w": make_random_bits(50_000)}
    with use_tiny_chunks():
        assert_tensors_identical(gw.load(wts_text.encode_wts(expected), threads=4), expected)
    assert len(attempts) > max_started
    attempts.clear()
    has_failed.clear()

    def negate(value):
        assert has_failed.wait(60)  # A busy thread makes the pool start another.
        return -value

    assert list(map_in_order(negate, range(-50, 0), 4)) == list(range(50, 0, -1))


def test_failed_load_frees_its_memory_without_garbage_collection(monkeypatch):
    allocate, slabs = HostExecutor.allocate, weakref.WeakSet()

    def allocate_and_track(executor, nbytes):
        slabs.add(slab := allocate(executor, nbytes))
        return slab

    text = wts_text.encode_wts({"w": np.full(50_000, 1e6, "f4")})
    with pytest.raises(gw.CastError):
        gw.load(text, dtype="float16")  # Compiling the cast leaves cycles of Numba's.
    monkeypatch.setattr(HostExecutor, "allocate", allocate_and_track)
    gc.disable()
    try:
        with use_tiny_chunks(), contextlib.suppress(gw.CastError):
            gw.load(text, dtype="float16", threads=4)
        assert not slabs
    finally:
        gc.enable()

"""Runs a sequence of kernel calls on several threads, with no Python code between the calls."""

import contextlib
import math
import os
import queue
import threading
from collections.abc import Sequence
from functools import cache

import numpy as np

from ...core.arithmetic import round_up
from ...core.array_types import HostArray
from ...core.host_memory import HostSlab, get_libc
from ...core.structs import fill_struct
from ...jit.loader import get_kernel
from .scheduling import KernelCall
from .structs import COUNTER_BYTES, KERNEL_CALL, KERNEL_SEQUENCE

# Costs are in multiply-adds.
_WAKEUP_COST = 1_000_000
_MIN_CHUNK_COST = 100_000  # Much more than the atomic operations that claim a chunk.
_MAX_CHUNKS_PER_THREAD = 16


class _WorkerPool:
    """Daemon threads that join the thread that runs a `KernelSequence`."""

    def __init__(self) -> None:
        self._requests: queue.SimpleQueue[tuple[KernelSequence, HostArray, int]] = (
            queue.SimpleQueue()
        )
        self._thread_ids: list[int] = []
        self._affinity_key: tuple[int, int] | None = None

    def submit(self, sequence: "KernelSequence", counters: HostArray, worker_count: int) -> None:
        """Request up to `worker_count` workers for `sequence`, without waiting for them."""
        while len(self._thread_ids) < worker_count:
            thread = threading.Thread(target=self._serve_requests, name="gpuweights", daemon=True)
            try:
                thread.start()
            except (RuntimeError, MemoryError):
                break  # The existing threads and the caller steal the missing workers' chunks.
            self._thread_ids.append(thread.native_id or 0)
        self._exclude_cpu_from_affinity(get_libc().sched_getcpu())
        for worker_index in range(1, min(worker_count, len(self._thread_ids)) + 1):
            self._requests.put((sequence, counters, worker_index))

    def _exclude_cpu_from_affinity(self, cpu: int) -> None:
        """Linux often wakes a thread on the waking thread's CPU, and is slow to migrate it."""
        if self._affinity_key != (cpu, len(self._thread_ids)):
            self._affinity_key = cpu, len(self._thread_ids)
            with contextlib.suppress(OSError):  # There is no other CPU, or a sandbox forbids this.
                for thread_id in self._thread_ids:
                    os.sched_setaffinity(thread_id, os.sched_getaffinity(0) - {cpu})

    def _serve_requests(self) -> None:
        while True:
            KernelSequence.run_worker(*self._requests.get())


_get_pool = cache(_WorkerPool)
os.register_at_fork(after_in_child=_get_pool.cache_clear)  # A child has none of the threads.


def _select_chunk_size(call: KernelCall, threads: int) -> int:
    """Return the number of tasks that a thread claims at a time."""
    chunk_size = max(
        1,
        _MIN_CHUNK_COST // max(call.task_cost, 1),
        call.task_count // (_MAX_CHUNKS_PER_THREAD * threads),
    )
    return round_up(chunk_size, call.task_multiple)


class KernelSequence:
    """Kernel calls that run in order, each divided among threads.

    Args:
        calls: The calls.
        threads: The maximum number of threads, including the caller's.
        owner: Keeps the calls' memory alive for a worker that starts after `run` has returned.

    Attributes:
        nbytes: The size of the threads' scratch memory.
    """

    def __init__(self, calls: Sequence[KernelCall], threads: int, owner: object = None) -> None:
        total_cost = sum(call.task_count * call.task_cost for call in calls)
        # Time is `total_cost / n + n * _WAKEUP_COST` for `n` threads, which is minimal at
        # `n = sqrt(total_cost / _WAKEUP_COST)`.
        self._threads = threads = max(1, min(threads, math.isqrt(total_cost // _WAKEUP_COST)))
        table = np.zeros(len(calls), KERNEL_CALL)
        table["kernel"] = [call.kernel for call in calls]
        table["arguments"] = [call.arguments.ctypes.data for call in calls]
        table["task_count"] = [call.task_count for call in calls]
        table["chunk_size"] = [_select_chunk_size(call, threads) for call in calls]
        self._scratch_stride = round_up(max((c.scratch_bytes for c in calls), default=0), 4096)
        self.nbytes = threads * self._scratch_stride
        self._scratch = HostSlab(self.nbytes)
        arguments = fill_struct(
            KERNEL_SEQUENCE, calls=table.ctypes.data, call_count=len(calls), worker_count=threads
        )
        self._arguments_address = arguments.ctypes.data
        self._counter_bytes = len(calls) * (threads + 1) * COUNTER_BYTES
        self._execute_calls = get_kernel("executor.execute_calls").call
        self._owner = arguments, table, calls, owner

    def run(self) -> None:
        """Run all calls, and return when they have finished."""
        if self._threads == 1:
            self._execute_calls(self._arguments_address, 0, 0, self._scratch.address)
            return
        # With new counters for each run, a late worker finds its own run finished and returns.
        counters = np.zeros(self._counter_bytes, np.uint8)
        _get_pool().submit(self, counters, self._threads - 1)
        self.run_worker(counters, 0)

    def run_worker(self, counters: HostArray, worker_index: int) -> None:
        scratch = self._scratch.address + worker_index * self._scratch_stride
        self._execute_calls(self._arguments_address, worker_index, counters.ctypes.data, scratch)

"""Executes a sequence of kernel calls in native code, on any number of threads."""

from collections.abc import Callable
from typing import Any

from ....jit.intrinsics import (
    call_kernel,
    fetch_add,
    jit_function,
    load_acquire,
    make_struct_cast,
    sched_yield,
)
from ..structs import COUNTER_BYTES, KERNEL_CALL, KERNEL_SEQUENCE

_as_sequence, _as_call = map(make_struct_cast, (KERNEL_SEQUENCE, KERNEL_CALL))
_CALL_BYTES = KERNEL_CALL.itemsize
_SPINS_BEFORE_YIELDING = 20_000


@jit_function
def _execute_shared_call(
    call: Any, worker_index: int, worker_count: int, counters: int, scratch: int
) -> None:
    """Execute chunks of `call` until none is left, then wait until all have finished."""
    chunk_count = (call.task_count + call.chunk_size - 1) // call.chunk_size
    finished_count = 0
    for distance in range(worker_count):
        partition = (worker_index + distance) % worker_count
        start = chunk_count * partition // worker_count
        stop = chunk_count * (partition + 1) // worker_count
        claimed_counter = counters + partition * COUNTER_BYTES
        while start + load_acquire(claimed_counter) < stop:
            chunk_index = start + fetch_add(claimed_counter, 1)
            if chunk_index < stop:
                first_task = chunk_index * call.chunk_size
                stop_task = min(first_task + call.chunk_size, call.task_count)
                call_kernel(call.kernel, call.arguments, first_task, stop_task, scratch)
                finished_count += 1
    finished_counter = counters + worker_count * COUNTER_BYTES
    if finished_count:
        fetch_add(finished_counter, finished_count)
    spin_count = 0
    while load_acquire(finished_counter) < chunk_count:
        spin_count += 1
        if spin_count > _SPINS_BEFORE_YIELDING:
            sched_yield()


def execute_calls() -> Callable[..., int]:
    """Return the kernel `(sequence, worker_index, counters, scratch)`, for a KERNEL_SEQUENCE.

    A worker claims chunks from its own partition of each call, which keeps a part of the image in
    one core's cache from layer to layer, and then steals from the other partitions. Workers wait
    for chunks and not for each other, so one that starts late, or never, blocks no other.
    """

    def kernel(arguments: int, worker_index: int, counters: int, scratch: int) -> int:
        sequence = _as_sequence(arguments)
        worker_count = sequence.worker_count
        for index in range(sequence.call_count):
            call = _as_call(sequence.calls + index * _CALL_BYTES)
            if worker_count == 1:
                call_kernel(call.kernel, call.arguments, 0, call.task_count, scratch)
            else:
                _execute_shared_call(call, worker_index, worker_count, counters, scratch)
                counters += (worker_count + 1) * COUNTER_BYTES
        return 0

    return kernel

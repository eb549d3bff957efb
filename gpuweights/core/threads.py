"""The number of threads to use, a group of threads, and a parallel map with bounded lookahead."""

import math
import os
import threading
from collections import deque
from collections.abc import Callable, Generator, Sequence
from functools import cache
from pathlib import Path

_THREAD_NAME = "gpuweights"
_THREAD_START_ERRORS = (RuntimeError, MemoryError)  # A limit on threads or on address space.


def resolve_thread_count(requested: int | None) -> int:
    """Validate the `threads=` argument.

    Returns:
        `requested`; or, if it is None, the cores in the process's affinity mask and cgroup quota.

    Raises:
        TypeError: `requested` is not an integer.
        ValueError: `requested` is below 1.
    """
    if requested is None:
        core_count = len(os.sched_getaffinity(0))
        return min(core_count, get_cgroup_cpu_limit() or core_count)
    if isinstance(requested, bool) or not hasattr(requested, "__index__"):
        raise TypeError(f"threads must be an integer, not {type(requested).__name__}")
    if requested < 1:
        raise ValueError(f"threads must be at least 1, not {requested}")
    return int(requested)


@cache
def get_cgroup_cpu_limit(root: Path = Path("/sys/fs/cgroup")) -> int | None:
    """Return the cgroup v2 or v1 CPU quota under `root` in cores, rounded up, or None if unset."""
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        try:
            quota, period = " ".join((root / name).read_text() for name in names).split()
        except OSError:
            continue
        if quota.isdigit():
            return math.ceil(int(quota) / int(period))
    return None


class ThreadGroup:
    """Threads that each call `target` once. Fewer run if the system fails to start one.

    Starting a thread blocks until it has been scheduled, so each new thread also starts some of
    the remaining ones, and the delay grows with the logarithm of their number.
    """

    def __init__(self, target: Callable[[], None]) -> None:
        self._target = target
        self._threads: list[threading.Thread] = []
        self._lock = threading.Lock()
        self._is_closed = False
        self.size = 0
        """An upper bound on the number of threads."""

    def grow(self, size: int) -> None:
        """Start threads until there are `size`."""
        if size > self.size:
            self.size = size
            self._start_threads()

    def _start_threads(self) -> None:
        while True:
            with self._lock:
                if self._is_closed or len(self._threads) >= self.size:
                    return
                thread = threading.Thread(target=self._run, name=_THREAD_NAME)
                self._threads.append(thread)
            try:
                thread.start()
            except _THREAD_START_ERRORS:
                self._is_closed = True

    def _run(self) -> None:
        self._start_threads()
        self._target()

    def join(self) -> None:
        """Start no more threads, and wait for those that are running."""
        with self._lock:
            self._is_closed = True
        # A thread is listed after the one that starts it, so it has started when it is tested.
        for thread in self._threads:
            if thread.is_alive():
                thread.join()


def map_in_order[Item, Result](
    function: Callable[[Item], Result],
    items: Sequence[Item],
    thread_count: int,
    lookahead: int = 0,
) -> Generator[Result, None, None]:
    """Yield `function(item)` for each of `items` in order, computing on a thread pool.

    No thread outlives the generator, so the process may fork afterwards. If a thread fails to
    start, the calling thread computes the remaining items.

    Args:
        function: must be idempotent, since a failed thread start can repeat one call.
        items: the arguments.
        thread_count: the maximum number of threads.
        lookahead: how many items are computed ahead of the consumer; by default, 4 per thread.

    Raises:
        Exception: the error of the first item, in order, for which `function` fails.
    """
    submitted_count = 0
    if thread_count > 1 and len(items) > 1:
        from concurrent.futures import Future, ThreadPoolExecutor

        pool = ThreadPoolExecutor(thread_count, _THREAD_NAME)
        pending: deque[Future[Result]] = deque()
        try:
            for item in items:
                try:
                    pending.append(pool.submit(function, item))
                except _THREAD_START_ERRORS:
                    break
                submitted_count += 1
                if len(pending) > (lookahead or 4 * thread_count):
                    yield pending.popleft().result()
            while pending:
                yield pending.popleft().result()
        finally:
            pool.shutdown(cancel_futures=True)
    yield from map(function, items[submitted_count:])

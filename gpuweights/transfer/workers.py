"""Runs tasks on several threads, and reports the first error in submission order."""

import contextlib
import itertools
import queue
from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from types import TracebackType
from typing import Self

from ..core.threads import ThreadGroup


class WorkerPool[Task]:
    """A queue of tasks, served by the calling thread and up to `thread_count - 1` others.

    Each thread enters `open_worker()` once, and calls the function that it yields with each task.
    `on_result` receives that function's results, on the calling thread. Leaving the `with` block
    completes the tasks and joins the threads, so the process may fork afterwards.
    """

    def __init__(
        self,
        open_worker: Callable[[], AbstractContextManager[Callable[[Task], int]]],
        thread_count: int,
        on_result: Callable[[int], None],
    ) -> None:
        self._open_worker = open_worker
        self._thread_count = thread_count
        self._on_result = on_result
        self._tasks: queue.SimpleQueue[tuple[int, Task] | None] = queue.SimpleQueue()
        self._task_indices = itertools.count()
        self._results: list[int] = []
        self._errors: dict[float, BaseException] = {}
        self._is_canceled = False
        self._threads = ThreadGroup(self._serve)

    def __enter__(self) -> Self:
        self._worker = self._open_worker()
        self._run_task = self._worker.__enter__()
        return self

    @property
    def has_failed(self) -> bool:
        return bool(self._errors)

    def submit(self, tasks: Iterable[Task], upcoming_count: int = 0) -> None:
        """Queue `tasks`, and start threads for them and for `upcoming_count` more."""
        for task in tasks:
            self._tasks.put((next(self._task_indices), task))
        self._threads.grow(min(self._tasks.qsize() + upcoming_count, self._thread_count) - 1)

    def limit_backlog(self) -> None:
        """Run tasks on the calling thread until each other thread has at most one waiting."""
        with contextlib.suppress(queue.Empty):
            while self._tasks.qsize() >= self._thread_count and (item := self._tasks.get_nowait()):
                self._run(self._run_task, *item)
                self._report_results()
        self._report_results()

    def _run(self, run_task: Callable[[Task], int], index: int, task: Task) -> None:
        # A task that precedes a failed one must still run: its error would be the first.
        if self._is_canceled or (self._errors and index > min(self._errors.copy())):
            return
        try:
            self._results.append(run_task(task))
        except Exception as error:
            self._errors[index] = error

    def _serve(self) -> None:
        try:
            with self._open_worker() as run_task:
                for item in iter(self._tasks.get, None):
                    self._run(run_task, *item)
                    del item  # A stream's task holds its source bytes.
        except BaseException as error:
            self._errors[float("inf")] = error

    def _report_results(self) -> None:
        try:
            while self._results and not (self._errors or self._is_canceled):
                self._on_result(self._results.pop())
        except BaseException:
            self._is_canceled = True
            raise

    def __exit__(
        self,
        error_type: type[BaseException] | None,
        error: BaseException | None,
        traceback: TracebackType | None,
    ) -> None:
        """An `error` of the `with` block counts as later than every task that was submitted."""
        try:
            self._finish(is_interrupted=not isinstance(error, Exception | None))
            if self._errors and not self._is_canceled:
                raise self._errors[min(self._errors)]
            self._report_results()
        finally:
            # Both form reference cycles, which would keep the tasks' memory until a collection.
            self._errors.clear()
            del self._threads

    def _finish(self, *, is_interrupted: bool) -> None:
        self._is_canceled |= is_interrupted
        try:
            for _ in range(self._threads.size + 1):
                self._tasks.put(None)
            for item in iter(self._tasks.get, None):
                self._run(self._run_task, *item)
                self._report_results()
        except BaseException:
            self._is_canceled = True
            raise
        finally:
            try:
                self._threads.join()
            finally:
                self._worker.__exit__(None, None, None)

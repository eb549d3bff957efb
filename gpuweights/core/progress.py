"""Reports completed work to the caller's `progress` callback."""

from collections.abc import Callable

type ProgressCallback = Callable[[int, int], object]
"""Receives the completed bytes and the total bytes."""


class ProgressReporter:
    """Calls `callback` with a count that never decreases, even if a load is retried.

    Raises:
        TypeError: `callback` is neither callable nor None.
    """

    def __init__(self, callback: ProgressCallback | None) -> None:
        if callback is not None and not callable(callback):
            raise TypeError(f"progress must be callable, not {type(callback).__name__}")
        self._callback = callback
        self.has_callback = callback is not None
        self._get_stream_progress: Callable[[], tuple[int, int]] | None = None
        self._completed_bytes = self._total_bytes = self._reported_bytes = 0

    def start(self, total_bytes: int) -> None:
        """Begin an attempt that will process `total_bytes`."""
        self._completed_bytes = 0
        self._total_bytes = max(total_bytes, self._reported_bytes)

    def track_stream(self, get_progress: Callable[[], tuple[int, int]]) -> None:
        """Report the position and size that `get_progress` returns, instead of completed work."""
        self._get_stream_progress = get_progress

    def advance(self, nbytes: int) -> None:
        """Add `nbytes` of completed work."""
        if self._callback is None:
            return
        if self._get_stream_progress:
            self._completed_bytes, self._total_bytes = self._get_stream_progress()
            is_intermediate = self._completed_bytes <= self._total_bytes  # A pipe's total grows.
        else:
            self._completed_bytes += nbytes
            is_intermediate = self._completed_bytes < self._total_bytes
        if is_intermediate and self._completed_bytes > self._reported_bytes:
            self._reported_bytes = self._completed_bytes
            self._callback(self._completed_bytes, self._total_bytes)

    def finish(self) -> None:
        """Report that all the bytes are complete."""
        if self._callback is None:
            return
        if self._get_stream_progress:
            _, self._total_bytes = self._get_stream_progress()
        self._callback(self._total_bytes, self._total_bytes)

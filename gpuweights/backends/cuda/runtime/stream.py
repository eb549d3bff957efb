"""Streams and events."""

from typing import Any

from .device import import_cupy


class Event:
    """A point in a stream. One that was never recorded counts as reached."""

    def __init__(self, *, timed: bool = False) -> None:
        self.handle = import_cupy().cuda.Event(disable_timing=not timed)

    def get_seconds_since(self, start: "Event") -> float:
        return float(import_cupy().cuda.get_elapsed_time(start.handle, self.handle)) / 1e3

    def synchronize(self) -> None:
        self.handle.synchronize()

    def block_foreign_stream(self, stream_handle: int | None) -> None:
        """Delay another library's stream until this event, or the host if the stream is unknown."""
        if stream_handle is None:
            self.synchronize()
        else:
            import_cupy().cuda.runtime.streamWaitEvent(stream_handle, self.handle.ptr)


class Stream:
    """A queue of device work. Copies hold no reference to their memory; the caller must."""

    def __init__(self, handle: Any = None) -> None:
        self.handle = handle or import_cupy().cuda.Stream(non_blocking=True)

    @classmethod
    def get_current(cls) -> "Stream":
        return cls(import_cupy().cuda.get_current_stream())

    def _copy(self, target: int, source: int, nbytes: int, direction: str) -> None:
        runtime = import_cupy().cuda.runtime
        if nbytes:
            runtime.memcpyAsync(
                target, source, nbytes, getattr(runtime, direction), self.handle.ptr
            )

    def upload(self, target: int, source: int, nbytes: int) -> None:
        self._copy(target, source, nbytes, "memcpyHostToDevice")

    def download(self, target: int, source: int, nbytes: int) -> None:
        self._copy(target, source, nbytes, "memcpyDeviceToHost")

    def copy(self, target: int, source: int, nbytes: int) -> None:
        self._copy(target, source, nbytes, "memcpyDeviceToDevice")

    def clear(self, target: int, nbytes: int) -> None:
        import_cupy().cuda.runtime.memsetAsync(target, 0, nbytes, self.handle.ptr)

    def record_event(self, event: Event) -> None:
        event.handle.record(self.handle)

    def wait_event(self, event: Event) -> None:
        """Block later work on this stream until `event` is reached."""
        self.handle.wait_event(event.handle)

    def synchronize(self) -> None:
        self.handle.synchronize()

"""The pinned slots that stage data for a GPU."""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from typing import Any

from ...core.arithmetic import round_up
from .runtime import DeviceSlab, Event, Gpu, PinnedBuffer, Stream

MAX_WORKERS = 16
_MIN_SLOT_BYTES = 64 << 10

# Pinning a megabyte takes longer than sending twenty, so slots are kept for the next load.
_idle_pairs: defaultdict[int, list["SlotPair"]] = defaultdict(list)


class Slot:
    """Pinned memory, and device memory of the same size for the chunks that a kernel processes."""

    def __init__(self, stream: Stream) -> None:
        self.stream = stream
        self.host: PinnedBuffer
        self._capacity = 0
        self._device: DeviceSlab | None = None
        self._event = Event()
        self.unverified_chunk: Any = None
        """The chunk of text whose error flag arrives in `host` with the slot's pending work."""

    def reserve(self, nbytes: int) -> None:
        """Make `host` at least `nbytes` long. The slot must have no pending work."""
        if nbytes > self._capacity:
            # Four sizes per power of two keep both the waste and the number of reallocations low.
            capacity = round_up(nbytes, max(1 << nbytes.bit_length() >> 3, _MIN_SLOT_BYTES))
            self.host = PinnedBuffer(capacity)
            self._capacity, self._device = capacity, None

    @property
    def device_address(self) -> int:
        """Device memory as large as `host`, followed by 1/64 as much for the kernels' own use."""
        if self._device is None:
            self._device = DeviceSlab(self._capacity + self._capacity // 64)
        return self._device.address

    def record_event(self) -> None:
        """Mark the end of the work that `wait` waits for."""
        self.stream.record_event(self._event)

    def wait(self) -> None:
        self._event.synchronize()


class SlotPair:
    """One worker's two slots: it fills one while the other is sent."""

    def __init__(self) -> None:
        self.stream = Stream()
        self.slots = Slot(self.stream), Slot(self.stream)


@contextlib.contextmanager
def borrow_slots(gpu: Gpu) -> Iterator[SlotPair]:
    """Yield slots with no pending work. The caller must return them in that state."""
    idle_pairs = _idle_pairs[gpu.index]
    try:
        pair = idle_pairs.pop()
    except IndexError:
        pair = SlotPair()
    yield pair
    if len(idle_pairs) < MAX_WORKERS:
        idle_pairs.append(pair)

"""A least-recently-used cache of a model's plans and their executables, by input shapes."""

import os
import threading
from collections import OrderedDict
from typing import NamedTuple

from ..compiler.pipeline import Program
from ..core.tensor_info import Shape
from ..errors import InputError
from ..plan.backend import Executable
from ..plan.plan import Plan

# These bound the entries other than the newest one.
_MAX_CACHED_PLANS = 32
_MAX_CACHED_BYTES = 256 << 20
# One lock for all models, so that a fork can hold it.
_lock = threading.Lock()
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)


class CacheEntry(NamedTuple):
    """A plan, and its executables that no call is using. A call appends its own when it ends."""

    plan: Plan
    idle_executables: list[Executable]


class PlanCache:
    """Creates the plans of `program` on demand. Threads may share it."""

    def __init__(self, program: Program) -> None:
        self._program = program
        self._entries: OrderedDict[tuple[Shape, ...], CacheEntry] = OrderedDict()

    def acquire_executable(self, shapes: tuple[Shape, ...]) -> tuple[CacheEntry, Executable | None]:
        """Return the entry for `shapes` as `get_entry` does, and take an idle executable if any."""
        with _lock:
            if entry := self._entries.get(shapes):
                self._entries.move_to_end(shapes)
                return entry, entry.idle_executables.pop() if entry.idle_executables else None
        return self.get_entry(shapes), None

    def get_entry(self, shapes: tuple[Shape, ...]) -> CacheEntry:
        """Return the entry for inputs of `shapes`, compiling its plan if it is not cached.

        Raises:
            InputError: the model does not accept `shapes`.
            UnsupportedError: a layer does not support them.
            LimitError: the plan exceeds the model's limits.
        """
        with _lock:
            if entry := self._entries.get(shapes):
                self._entries.move_to_end(shapes)
                return entry
        for spec, shape in zip(self._program.inputs, shapes, strict=True):
            if not spec.accepts_shape(shape):
                raise InputError(f"the model takes {spec}, but the input has shape {shape}")
        plan = self._program.create_plan(shapes)
        # Freeing an arena can wait for a GPU, so evicted entries are released outside the lock.
        evicted = []
        with _lock:
            while len(self._entries) > _MAX_CACHED_PLANS or self._count_bytes() > _MAX_CACHED_BYTES:
                evicted.append(self._entries.popitem(last=False))
            return self._entries.setdefault(shapes, CacheEntry(plan, []))

    def _count_bytes(self) -> int:
        entries = self._entries.values()
        return sum(executable.nbytes for entry in entries for executable in entry.idle_executables)

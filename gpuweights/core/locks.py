"""A per-object lock that a forked child can acquire."""

import os
import threading
import weakref


class ForkSafeLock:
    """A reentrant lock that is released in a forked child if another thread held it.

    The child sees the guarded state as that thread left it, so each update to the state must be
    published by a single assignment. Acquiring every lock before the fork would instead
    wait for user callbacks, and could deadlock with the module-level locks.
    """

    def __init__(self) -> None:
        self._lock = threading.RLock()
        _live_locks.add(self)

    def __enter__(self) -> bool:
        return self._lock.acquire()

    def __exit__(self, *error: object) -> None:
        self._lock.release()

    def _reset_if_orphaned(self) -> None:
        # The forking thread exists in the child, and still has to release what it acquired.
        if self._lock.acquire(blocking=False):
            self._lock.release()
        else:
            self._lock = threading.RLock()


_live_locks: weakref.WeakSet[ForkSafeLock] = weakref.WeakSet()


def _reset_orphaned_locks() -> None:
    for lock in _live_locks:
        lock._reset_if_orphaned()


os.register_at_fork(after_in_child=_reset_orphaned_locks)

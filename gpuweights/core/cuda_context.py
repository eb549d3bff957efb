"""Makes a GPU current without creating a context, of hundreds of megabytes, on any other."""

import contextlib
from collections.abc import Iterator
from functools import cache
from typing import Any

from ..errors import DeviceError
from .threads import ThreadGroup


@cache
def _get_primary_context(cuda: Any, device_index: int) -> int:
    """Get the context on a new thread, so that the caller's current device does not change."""
    outcomes: list[int | Exception] = []

    def get_context() -> None:
        try:
            cuda.runtime.setDevice(device_index)
            cuda.runtime.free(0)  # Forces the runtime to create the context.
            outcomes.append(int(cuda.driver.ctxGetCurrent()))
        except Exception as error:
            outcomes.append(error)

    thread = ThreadGroup(get_context)
    thread.grow(1)
    thread.join()
    if not outcomes:
        raise DeviceError(f"cannot start a thread to create the context of cuda:{device_index}")
    if isinstance(outcomes[0], Exception):
        raise outcomes[0]
    return outcomes[0]


@contextlib.contextmanager
def use_device(cuda: Any, device_index: int) -> Iterator[None]:
    """Make `device_index` the thread's device. `cuda` is the module `cupy.cuda`.

    It swaps contexts and not devices, because restoring device 0 would create a context on it.
    """
    if cuda.runtime.getDevice() == device_index:
        yield
        return
    previous = cuda.driver.ctxGetCurrent()
    cuda.driver.ctxSetCurrent(_get_primary_context(cuda, device_index))
    try:
        yield
    finally:
        cuda.driver.ctxSetCurrent(previous)

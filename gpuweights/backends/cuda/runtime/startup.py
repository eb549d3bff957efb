"""Creates a GPU's context through the driver while CuPy is imported. Each takes over 200 ms."""

import contextlib
import ctypes
import importlib.util
import sys
from collections.abc import Iterator

from ....core.threads import ThreadGroup

DRIVER_LIBRARY = "libcuda.so.1"


def _load_idle_driver() -> ctypes.CDLL | None:
    """Return the driver if CuPy is about to be imported and this thread has no context yet."""
    if "cupy" in sys.modules or importlib.util.find_spec("cupy") is None:
        return None
    try:
        driver = ctypes.CDLL(DRIVER_LIBRARY)
    except OSError:
        return None
    context = ctypes.c_void_p()
    driver.cuCtxGetCurrent(ctypes.byref(context))  # Before cuInit it fails, and leaves NULL.
    return None if context else driver


@contextlib.contextmanager
def create_context_concurrently(device_index: int | None) -> Iterator[None]:
    """Create the primary context of `device_index` while the block runs. None means the default.

    CuPy then finds the context in place. A failure is ignored, since CuPy repeats the call and
    reports it. The context is released if the block raises.
    """
    driver = _load_idle_driver()
    if driver is None:
        yield
        return
    device, context = ctypes.c_int(), ctypes.c_void_p()

    def retain_context() -> None:
        if not (driver.cuInit(0) or driver.cuDeviceGet(ctypes.byref(device), device_index or 0)):
            driver.cuDevicePrimaryCtxRetain(ctypes.byref(context), device)

    thread = ThreadGroup(retain_context)
    thread.grow(1)
    try:
        try:
            yield
        finally:
            thread.join()
    except Exception:
        if context:
            driver.cuDevicePrimaryCtxRelease_v2(device)
        raise

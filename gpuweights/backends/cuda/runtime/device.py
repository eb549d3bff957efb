"""Finds GPUs and makes one current. CuPy is imported on first use."""

import contextlib
import os
from collections.abc import Iterator
from functools import cache
from typing import Any

from ....core.cuda_context import use_device
from ....errors import DeviceError

_AFTER_FORK, _OLD_DRIVER, _NO_DEVICE = 3, 35, 100
_ERROR_HINTS = {
    _AFTER_FORK: "CUDA cannot be used after a fork from a process that had started it; "
    "start workers with 'spawn'",
    _OLD_DRIVER: "the NVIDIA driver is missing or too old for this CuPy; install a driver, "
    "or the cuda12 extra for an older one",
    _NO_DEVICE: "no GPU is visible; check nvidia-smi and CUDA_VISIBLE_DEVICES",
}


@contextlib.contextmanager
def _provide_cache_directory() -> Iterator[None]:
    """With no home directory, importing CuPy would create `./~/.cupy`. Give it a temporary one."""
    if "CUPY_CACHE_DIR" in os.environ or os.path.expanduser("~") != "~":
        yield
        return
    import atexit
    import shutil
    import tempfile

    directory = tempfile.mkdtemp(prefix="gpuweights-cupy-")
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    os.environ["CUPY_CACHE_DIR"] = directory
    try:
        yield
    finally:
        os.environ.pop("CUPY_CACHE_DIR", None)


@cache
def import_cupy() -> Any:
    try:
        with _provide_cache_directory():
            import cupy
    except ImportError as error:
        missing = isinstance(error, ModuleNotFoundError) and error.name == "cupy"
        cause = "CuPy is not installed" if missing else f"CuPy does not load ({error})"
        raise DeviceError(
            f"CUDA is unavailable: {cause}; install gpuweights with the cuda13 or cuda12 extra"
        ) from error
    return cupy


def get_device_count() -> int:
    """Return the number of GPUs. If there is none, raise a `DeviceError` with the cause."""
    runtime = import_cupy().cuda.runtime
    try:
        count = int(runtime.getDeviceCount())
    except runtime.CUDARuntimeError as error:
        raise DeviceError(
            f"CUDA is unavailable: {_ERROR_HINTS.get(error.status, error)}"
        ) from error
    if not count:
        raise DeviceError(f"CUDA is unavailable: {_ERROR_HINTS[_NO_DEVICE]}")
    return count


def select_gpu(index: int | None) -> "Gpu":
    """Return the GPU at `index`, or the current one if that is None."""
    count = get_device_count()
    if index is None:
        index = import_cupy().cuda.runtime.getDevice()
    elif index >= count:
        raise DeviceError(f"there is no cuda:{index}; the last GPU here is cuda:{count - 1}")
    return get_gpu(index)


@cache
def get_gpu(index: int) -> "Gpu":
    return Gpu(index)


class Gpu:
    """One device. Allocations and launches must be inside `make_current`."""

    def __init__(self, index: int) -> None:
        properties = import_cupy().cuda.runtime.getDeviceProperties(index)
        self.index = index
        self.name: str = properties["name"].decode()
        self.capability: int = 10 * properties["major"] + properties["minor"]
        self.memory_bytes: int = properties["totalGlobalMem"]
        self.processor_count: int = properties["multiProcessorCount"]
        self.shared_memory_bytes: int = properties["sharedMemPerBlockOptin"]

    def check_compiler_support(self) -> None:
        """Raise a `DeviceError` unless NVRTC loads and can generate code for this GPU."""
        try:
            oldest = min(import_cupy().cuda.nvrtc.getSupportedArchs())
        except Exception as error:  # CuPy has no single exception type for a missing library.
            raise DeviceError(
                f"NVRTC does not load ({error}); install the cuda13 or cuda12 extra"
            ) from error
        if self.capability < oldest:  # A GPU newer than NVRTC runs its PTX.
            raise DeviceError(
                f"{self.name} is sm_{self.capability}, but the installed NVRTC targets "
                f"sm_{oldest} and later; install the cuda12 extra"
            )

    @contextlib.contextmanager
    def make_current(self) -> Iterator[None]:
        """Make this the thread's device, and translate CuPy's errors to `DeviceError`."""
        cuda = import_cupy().cuda
        try:
            with use_device(cuda, self.index):
                yield
        except (
            cuda.runtime.CUDARuntimeError,
            cuda.driver.CUDADriverError,
            cuda.memory.OutOfMemoryError,
        ) as error:
            raise DeviceError(f"cuda:{self.index} failed: {error}") from error

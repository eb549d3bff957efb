"""Replaces CuPy, the CUDA driver and upload decoding by no-ops, to time the Python alone."""

import itertools
import sys
from types import SimpleNamespace
from typing import Any

import numpy as np

from gpuweights.backends.cuda import upload
from gpuweights.backends.cuda.runtime import graph

_H100_PROPERTIES = {
    "name": b"no-op",
    "major": 9,
    "minor": 0,
    "totalGlobalMem": 80 << 30,
    "multiProcessorCount": 132,
    "sharedMemPerBlockOptin": 227 << 10,
}


def _do_nothing(*arguments: object, **options: object) -> int:
    return 0


class _NullObject(SimpleNamespace):
    """An object whose undefined methods do nothing."""

    ptr = 0

    def __getattr__(self, name: str) -> Any:
        setattr(self, name, _do_nothing)
        return _do_nothing

    def __call__(self, *arguments: object, **options: object) -> None:
        pass


class _NullArray:
    """A `cupy.ndarray` with no elements in memory."""

    data = _NullObject()

    def __init__(self, shape: tuple[int, ...], dtype: Any, pointer: object = None) -> None:
        self.shape, self.dtype = shape, dtype


def _allocate_pinned(nbytes: int, flags: int) -> SimpleNamespace:
    memory = np.zeros(nbytes, np.uint8)
    return SimpleNamespace(ptr=memory.ctypes.data, memory=memory)


def install_null_cuda() -> None:
    """Replace CUDA for the rest of this process, which must not have imported CuPy."""
    handle, addresses = _NullObject(), itertools.count(1 << 40, 1 << 32)
    handle.kernel = handle
    runtime = _NullObject(
        getDeviceCount=lambda: 1,
        getDeviceProperties=lambda index: _H100_PROPERTIES,
        driverGetVersion=lambda: 13000,
        malloc=lambda nbytes: next(addresses),
        CUDARuntimeError=OSError,
    )
    cuda = _NullObject(
        runtime=runtime,
        driver=SimpleNamespace(CUDADriverError=OSError),
        memory=SimpleNamespace(OutOfMemoryError=OSError),
        PinnedMemory=_allocate_pinned,
        **dict.fromkeys(("Stream", "Event", "get_current_stream"), lambda **options: handle),
    )
    cupy: Any = SimpleNamespace(
        cuda=cuda, ndarray=_NullArray, empty=_NullArray, RawKernel=lambda *arguments: handle
    )
    sys.modules["cupy"] = cupy
    driver = _NullObject()
    vars(graph)["load_driver"] = lambda: driver
    vars(upload)["decode"] = SimpleNamespace(
        **{**vars(vars(upload)["decode"]), "decode_chunk": _do_nothing}
    )

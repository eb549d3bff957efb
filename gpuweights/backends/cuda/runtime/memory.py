"""Device memory, pinned host memory and CuPy arrays."""

import contextlib
import ctypes
import weakref

import numpy as np

from ....core.array_types import DeviceArray, HostArray
from ....core.dtypes import ONE_BYTE_FLOAT_NAMES, DType
from ....errors import DeviceError, UnsupportedError
from .device import get_gpu, import_cupy

ALIGNMENT = 256
_OUT_OF_MEMORY = 2
_PORTABLE = 1  # cudaHostAllocPortable


class _Allocation:
    """The owner of device memory, which is freed with the last reference to this object."""

    def __init__(self, nbytes: int) -> None:
        cupy = import_cupy()
        self.device_index: int = cupy.cuda.runtime.getDevice()
        address = _try_allocate(nbytes)
        if address is None:
            cupy.get_default_memory_pool().free_all_blocks()
            address = _try_allocate(nbytes)
        if address is None:
            free, total = cupy.cuda.runtime.memGetInfo()
            raise DeviceError(
                f"cuda:{self.device_index} is out of memory: {nbytes:,} more bytes are "
                f"needed, and {free:,} of {total:,} are free"
            )
        self.address = address
        weakref.finalize(self, _free_memory, self.device_index, address).atexit = False


def _try_allocate(nbytes: int) -> int | None:
    """Return the address of `nbytes` of device memory, or None if there is not enough."""
    runtime = import_cupy().cuda.runtime
    try:
        return int(runtime.malloc(nbytes))
    except runtime.CUDARuntimeError as error:
        if error.status != _OUT_OF_MEMORY:
            raise
    return None


class DeviceSlab:
    """Device memory outside CuPy's pool, which is freed with its last array."""

    def __init__(self, nbytes: int) -> None:
        cupy, nbytes = import_cupy(), max(nbytes, 1)
        owner = _Allocation(nbytes)
        self.address = owner.address
        self._memory = cupy.cuda.UnownedMemory(self.address, nbytes, owner, owner.device_index)

    def create_array(self, offset: int, shape: tuple[int, ...], dtype: DType) -> DeviceArray:
        cupy = import_cupy()
        if dtype.type.__name__ in ONE_BYTE_FLOAT_NAMES or dtype.char in "gG":
            raise UnsupportedError(f"CuPy has no {dtype} arrays; pass a dtype to cast to")
        array: DeviceArray = cupy.ndarray(
            shape, dtype, cupy.cuda.MemoryPointer(self._memory, offset)
        )
        return array


def _free_memory(index: int, address: int) -> None:
    """Ignore errors: they occur in a forked child or after a fault, when the memory is gone."""
    with contextlib.suppress(DeviceError), get_gpu(index).make_current():
        import_cupy().cuda.runtime.free(address)


class PinnedBuffer:
    """Page-locked host memory of an exact size; CuPy's pool would round it up to a power of two."""

    def __init__(self, nbytes: int) -> None:
        self._memory = import_cupy().cuda.PinnedMemory(nbytes, _PORTABLE)
        self.address: int = self._memory.ptr
        self.nbytes = nbytes
        self._buffer = memoryview((ctypes.c_uint8 * nbytes).from_address(self.address))

    def create_array(self, offset: int, shape: tuple[int, ...], dtype: DType) -> HostArray:
        """Return a NumPy view, valid for the lifetime of this object."""
        return np.ndarray(shape, dtype, self._buffer, offset)


def allocate_array(shape: tuple[int, ...], dtype: DType) -> DeviceArray:
    """Return an array from CuPy's pool, for use on the current stream."""
    array: DeviceArray = import_cupy().empty(shape, dtype)
    return array


def from_dlpack(array: object) -> DeviceArray:
    """Return a CuPy view of another library's device array, ordered before the current stream."""
    cupy = import_cupy()
    view: DeviceArray = array if isinstance(array, cupy.ndarray) else cupy.from_dlpack(array)
    return view

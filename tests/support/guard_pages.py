"""Puts each CPU kernel's buffers before a guard page, so that an overrun crashes."""

import ctypes

import numpy as np

from gpuweights.backends.cpu import backend, executable
from gpuweights.core.host_memory import HostSlab
from gpuweights.plan.addresses import make_address_resolver
from gpuweights.plan.views import DeviceConstant, get_storage
from tests.simulated_gpu.memory import Guarded


def _allocate_slab(slab, nbytes):
    slab.memory = Guarded(nbytes, alignment=4)
    slab.address = slab.memory.address


def _create_array(slab, offset, shape, dtype):
    memory = (ctypes.c_uint8 * (int(np.prod(shape)) * dtype.itemsize)).from_address(
        slab.address + offset
    )
    memory.owner = slab
    return np.ndarray(shape, dtype, memory)


def _create_arrays(slab, offsets, shapes, dtypes, origin):
    return map(slab.create_array, [offset - origin for offset in offsets], shapes, dtypes)


def _upload_constant(self, values):
    copy = HostSlab(values.nbytes).create_array(0, values.shape, values.dtype)
    copy[...] = values
    return DeviceConstant(copy.ctypes.data, copy, get_storage(copy.dtype))


def _make_guarded_resolver(offsets, arena):
    """Give each buffer its own allocation outside the arena, which the buffer keeps alive."""
    allocations = {
        buffer: Guarded(buffer.storage.itemsize * buffer.size, alignment=buffer.storage.itemsize)
        for buffer in offsets
    }
    for buffer, memory in allocations.items():
        buffer.allocations = [*getattr(buffer, "allocations", ()), memory]
    return make_address_resolver(
        {buffer: memory.address - arena for buffer, memory in allocations.items()}, arena
    )


def install_guard_pages(patch):
    """Replace the CPU back end's allocators, using `patch`, which works like `setattr`."""
    patch(HostSlab, "__init__", _allocate_slab)
    patch(HostSlab, "create_array", _create_array)
    patch(HostSlab, "create_arrays", _create_arrays)
    patch(backend.CpuBackend, "upload_constant", _upload_constant)
    patch(executable, "make_address_resolver", _make_guarded_resolver)

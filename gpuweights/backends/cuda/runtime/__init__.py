"""The only package that calls CuPy. Importing it imports no CuPy and starts nothing."""

from .compiler import Kernel, get_kernel, load_kernel, load_kernels
from .device import Gpu, get_device_count, select_gpu
from .graph import KernelGraph
from .kernel_cache import share_new_entries
from .memory import ALIGNMENT, DeviceSlab, PinnedBuffer, allocate_array, from_dlpack
from .stream import Event, Stream

__all__ = [
    "ALIGNMENT",
    "DeviceSlab",
    "Event",
    "Gpu",
    "Kernel",
    "KernelGraph",
    "PinnedBuffer",
    "Stream",
    "allocate_array",
    "from_dlpack",
    "get_device_count",
    "get_kernel",
    "load_kernel",
    "load_kernels",
    "select_gpu",
    "share_new_entries",
]

"""CUDA graphs of kernel launches, built node by node through the driver API.

CuPy can only capture a stream. A capture fails if another thread synchronizes the device, and
gives no way to overlap kernels or to change a node's arguments.
"""

import ctypes
import weakref
from collections.abc import Sequence
from ctypes import byref, c_size_t, c_uint, c_void_p
from functools import cache
from typing import Any

from ....core.array_types import HostArray
from ....errors import DeviceError
from .compiler import Kernel
from .device import Gpu, import_cupy
from .stream import Stream

_MIN_OVERLAP_CAPABILITY = 90
_MIN_OVERLAP_DRIVER = 12030
# A CUgraphEdgeData from the programmatic port, of the programmatic type.
_PROGRAMMATIC_EDGE = bytes([1, 0, 1, 0, 0, 0, 0, 0])


class NodeParameters(ctypes.Structure):
    """CUDA_KERNEL_NODE_PARAMS_v1."""

    _fields_ = (
        ("function", c_void_p),
        ("grid", c_uint * 3),
        ("block", c_uint * 3),
        ("shared_bytes", c_uint),
        ("arguments", ctypes.POINTER(c_void_p)),
        ("extra", c_void_p),
    )


@cache
def load_driver() -> Any:
    return ctypes.CDLL("libcuda.so.1")


def _call_driver(name: str, *arguments: Any) -> None:
    if status := getattr(load_driver(), name)(*arguments):
        raise DeviceError(f"{name} failed: {import_cupy().cuda.driver.CUDADriverError(status)}")


class KernelGraph:
    """Launches that run in order. From sm_90 each may start early: see `dependencies.cuh`."""

    def __init__(self, gpu: Gpu, launches: Sequence[tuple[Kernel, int, HostArray]]) -> None:
        """Each launch is a kernel, a positive block count, and an array of one argument struct."""
        self._launches = launches  # The nodes' parameters point into the arrays.
        self._parameters = [
            NodeParameters(
                function=kernel.handle,
                grid=(block_count, 1, 1),
                block=(kernel.spec.threads, 1, 1),
                shared_bytes=kernel.spec.shared_bytes,
                arguments=ctypes.pointer(c_void_p(arguments.ctypes.data)),
            )
            for kernel, block_count, arguments in launches
        ]
        graph, self._executable = c_void_p(), c_void_p()
        _call_driver("cuGraphCreate", byref(graph), 0)
        weakref.finalize(self, load_driver().cuGraphDestroy, graph).atexit = False
        overlaps = (
            gpu.capability >= _MIN_OVERLAP_CAPABILITY
            and import_cupy().cuda.runtime.driverGetVersion() >= _MIN_OVERLAP_DRIVER
        )
        self._nodes: list[c_void_p] = []
        for parameters in self._parameters:
            self._append_node(graph, parameters, overlaps)
        flags = ctypes.c_ulonglong(0)
        _call_driver("cuGraphInstantiateWithFlags", byref(self._executable), graph, flags)
        weakref.finalize(self, load_driver().cuGraphExecDestroy, self._executable).atexit = False

    def _append_node(self, graph: c_void_p, parameters: NodeParameters, overlaps: bool) -> None:
        node, previous = c_void_p(), byref(self._nodes[-1]) if self._nodes else None
        count = c_size_t(1 if previous and not overlaps else 0)
        _call_driver("cuGraphAddKernelNode", byref(node), graph, previous, count, byref(parameters))
        if previous and overlaps:
            edge = previous, byref(node), _PROGRAMMATIC_EDGE
            _call_driver("cuGraphAddDependencies_v2", graph, *edge, c_size_t(1))
        self._nodes.append(node)

    def update_arguments(self, index: int) -> None:
        """Read launch `index`'s argument array again. Earlier launches of the graph keep theirs."""
        node, parameters = self._nodes[index], byref(self._parameters[index])
        _call_driver("cuGraphExecKernelNodeSetParams", self._executable, node, parameters)

    def launch(self, stream: Stream) -> None:
        _call_driver("cuGraphLaunch", self._executable, c_void_p(stream.handle.ptr))

"""The driver's functions for explicit CUDA graphs, in place of `libcuda.so.1`."""

import ctypes
from dataclasses import dataclass, field

from tests.simulated_gpu.device import InvalidCallError

_PROGRAMMATIC_EDGE = bytes([1, 0, 1]) + bytes(5)


@dataclass
class Graph:
    launches: dict = field(default_factory=dict)
    """By node, in the order of their chain."""
    dependencies: dict = field(default_factory=dict)
    overlapping: set = field(default_factory=set)


class GraphDriver:
    """Handles are passed as `c_void_p`, and results through `byref`."""

    def __init__(self, simulator):
        self._simulator = simulator
        self._graphs = {}

    def _add_graph(self, result, graph):
        result._obj.value = self._simulator.create_handle(None)
        self._graphs[result._obj.value] = graph

    def _read_launch(self, reference):
        node = reference._obj
        arguments = ctypes.cast(node.arguments, ctypes.c_void_p).value
        shape = (*node.grid, *node.block)
        return self._simulator.prepare_launch(node.function, shape, node.shared_bytes, arguments)

    def cuGraphCreate(self, result, flags):
        self._add_graph(result, Graph())

    def cuGraphAddKernelNode(self, result, handle, dependencies, count, parameters):
        graph = self._graphs[handle.value]
        node = result._obj.value = len(graph.launches) + 1
        graph.launches[node] = self._read_launch(parameters)
        if count.value:
            graph.dependencies[node] = dependencies._obj.value

    def cuGraphAddDependencies_v2(self, handle, source, target, edge, count):
        if edge != _PROGRAMMATIC_EDGE:
            raise InvalidCallError(f"edge data {edge!r} is not simulated")
        graph = self._graphs[handle.value]
        graph.dependencies[target._obj.value] = source._obj.value
        graph.overlapping.add(target._obj.value)

    def cuGraphInstantiateWithFlags(self, result, handle, flags):
        graph = self._graphs[handle.value]
        if graph.dependencies != {node: node - 1 for node in graph.launches if node > 1}:
            raise InvalidCallError("each node of a graph must depend on the one before it")
        self._add_graph(result, Graph(dict(graph.launches), overlapping=graph.overlapping))

    def cuGraphExecKernelNodeSetParams(self, handle, node, parameters):
        self._graphs[handle.value].launches[node.value] = self._read_launch(parameters)

    def cuGraphLaunch(self, handle, stream):
        graph = self._graphs[handle.value]
        with self._simulator.lock:
            self._simulator.counts["graph_launches"] += 1
            for node, launch in graph.launches.items():
                self._simulator.enqueue_launch(launch, stream.value or 0, node in graph.overlapping)

    def cuGraphDestroy(self, handle):
        del self._graphs[handle.value]

    cuGraphExecDestroy = cuGraphDestroy

"""Finds the values of a graph that are constant, and evaluates them on demand."""

import enum
from collections import defaultdict
from typing import Protocol

import numpy as np

from ..core import dtypes
from ..core.array_types import HostArray
from ..graph.ir import Graph, Node
from ..plan.plan import DeferredConstant
from ..plan.views import View
from .graph_lowering import lower_node
from .lowering.operators import OPERATORS
from .lowering.plan_builder import PlanBuilder

MAX_SMALL_CONSTANT_SIZE = 4096
"""A constant of up to this many elements stays on the host, where it may serve as a shape."""
_DEFERRED_CAST_TYPES = ("float16", "bfloat16", "float32")


class BindingTime(enum.IntEnum):
    """The earliest time at which a value is known."""

    LOAD = 0
    """It depends only on weights and constants."""
    PLAN = 1
    """It also depends on the shapes of the inputs."""
    RUN = 2


def compute_binding_times(graph: Graph) -> defaultdict[str, BindingTime]:
    """Return the binding time of each value. A name that no node or input defines is `LOAD`."""
    times: defaultdict[str, BindingTime] = defaultdict(lambda: BindingTime.LOAD)
    times.update((spec.name, BindingTime.RUN) for spec in graph.inputs)
    for node in graph.nodes:
        operator = OPERATORS.get(node.op_type)
        time = BindingTime.RUN
        if operator and operator.is_foldable:
            time = max([times[name] for name in node.inputs], default=BindingTime.LOAD)
        if node.op_type == "Shape":
            time = min(time, BindingTime.PLAN)
        for name in filter(None, node.outputs):
            times[name] = time
    return times


class WeightViews(Protocol):
    """The weights of a model, as host views."""

    def __contains__(self, name: object, /) -> bool: ...

    def get_view(self, name: str) -> View:
        """Return the weight `name`. Its buffer may be a `DeferredConstant`."""


class ConstantEvaluator:
    """Gives the weights, constants and folded values of a graph as host views, by name.

    Large values are evaluated on each access and are not retained, which bounds the peak memory.

    Attributes:
        builder: evaluates folded nodes. Errors name its `layer`, which callers keep current.
    """

    def __init__(self, graph: Graph, weights: WeightViews, builder: PlanBuilder) -> None:
        self.builder = builder
        self._weights = weights
        self._small_values: dict[str, View] = {}
        self.set_graph(graph)

    def set_graph(self, graph: Graph) -> None:
        """Switch to `graph`, the result of a pass. Each name must keep its value."""
        self._constants = graph.constants
        self._nodes = graph.constant_nodes
        self._node_indices = {
            name: index for index, node in enumerate(self._nodes) for name in node.outputs if name
        }

    def __contains__(self, name: object) -> bool:
        return name in self._node_indices or name in self._constants or name in self._weights

    def __getitem__(self, name: str) -> View:
        values: dict[str, View] = {}
        node_indices: set[int] = set()
        pending = [name]
        while pending:
            dependency = pending.pop()
            if not dependency or dependency in values:
                continue
            if dependency in self._small_values:
                values[dependency] = self._small_values[dependency]
            elif (index := self._node_indices.get(dependency)) is None:
                values[dependency] = self._get_source(dependency)
            elif index not in node_indices:
                node_indices.add(index)
                pending += self._nodes[index].inputs
        for index in sorted(node_indices):
            values.update(self._evaluate_node(self._nodes[index], values))
        return values[name]

    def _get_source(self, name: str) -> View:
        if name not in self._constants:
            return self._weights.get_view(name)
        self._small_values[name] = View.from_array(self._constants[name])
        return self._small_values[name]

    def _evaluate_node(self, node: Node, values: dict[str, View]) -> dict[str, View]:
        arguments = [values.get(name) for name in node.inputs]
        if deferred := _defer_cast(node, arguments):
            return {node.output: deferred}
        results = lower_node(self.builder, node, arguments)
        for name, view in results.items():
            if view.size <= MAX_SMALL_CONSTANT_SIZE:
                # A copy, so that a slice does not retain all of a large weight.
                results[name] = self._small_values[name] = View.from_array(view.to_numpy().copy())
        return results


def _defer_cast(node: Node, arguments: list[View | None]) -> View | None:
    """Return the result of a floating-point cast of a deferred weight, without reading it."""
    if node.op_type != "Cast" or not (x := arguments[0]):
        return None
    source, dtype = x.buffer, node.attributes.get("to", dtypes.FLOAT32)
    if not isinstance(source, DeferredConstant) or dtype == x.dtype:
        return None
    if not dtypes.is_floating(x.dtype) or dtype.type.__name__ not in _DEFERRED_CAST_TYPES:
        return None

    def read_and_cast() -> HostArray:
        with np.errstate(all="ignore"):
            return source.read().astype(dtype)

    nbytes = source.nbytes // x.dtype.itemsize * dtype.itemsize
    return x._replace(buffer=DeferredConstant(read_and_cast, nbytes), dtype=dtype)

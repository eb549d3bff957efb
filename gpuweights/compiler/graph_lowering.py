"""Lowers a graph node by node, for one set of input shapes."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from ..core.tensor_info import Shape
from ..graph.ir import Graph, Node
from ..plan.views import View
from .layer_context import add_layer_context
from .lowering.filters import Filters
from .lowering.operators import OPERATORS
from .lowering.plan_builder import PlanBuilder


class PreparedGraph(NamedTuple):
    """An optimized graph, with its weights in the form that lowering uses."""

    graph: Graph
    constants: Mapping[str, View]
    """Each constant that a node reads or that the graph returns."""
    filters: Mapping[str, Filters]
    """Packed filters, by the output of their node. They are its argument after its one input."""


class LoweredGraph(NamedTuple):
    """The views of a graph whose primitives have been emitted."""

    inputs: list[View]
    values: dict[str, View]


def lower_node(
    builder: PlanBuilder, node: Node, arguments: Sequence[View | Filters | None]
) -> dict[str, View]:
    """Emit the primitives of `node`, and return its results by name.

    Args:
        builder: receives the primitives.
        node: a node that `check_support` has accepted.
        arguments: a view for each input, or None for an omitted one.

    Raises:
        ValueError: the arguments are invalid for the operator.
        NotImplementedError: they are valid, but unsupported.
    """
    operator, attributes = OPERATORS[node.op_type], node.attributes
    if operator.max_outputs is None:
        count = len(node.outputs)
        attributes = {"num_outputs": count, **attributes}
        if attributes["num_outputs"] != count:
            raise ValueError(f"num_outputs={attributes['num_outputs']}, but the node has {count}")
    results = operator.lower(builder, *arguments, **attributes)
    if isinstance(results, View):
        return {node.output: results}
    return {name: view for name, view in zip(node.outputs, results, strict=False) if name}


def lower_graph(
    builder: PlanBuilder, prepared: PreparedGraph, shapes: Sequence[Shape]
) -> LoweredGraph:
    """Emit the primitives of `prepared` into `builder`, for inputs of `shapes`.

    Raises:
        InputError: a layer does not accept the shape of its input.
        UnsupportedError: a layer does not support the shape or the dtype of its input.
        LimitError: a tensor exceeds the builder's limits.
    """
    inputs, values = [], dict(prepared.constants)
    with add_layer_context(builder):
        for spec, shape in zip(prepared.graph.inputs, shapes, strict=True):
            builder.layer = spec.name
            values[spec.name] = builder.create_tensor(shape, dtype=spec.dtype)
            inputs.append(values[spec.name])
        for node in prepared.graph.nodes:
            builder.layer = node.layer
            arguments: list[View | Filters | None] = [
                values[name] if name else None for name in node.inputs
            ]
            if filters := prepared.filters.get(node.output):
                arguments.append(filters)
            values.update(lower_node(builder, node, arguments))
    return LoweredGraph(inputs, values)

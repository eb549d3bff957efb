"""Checks that each node of a graph has a lowering that implements it exactly."""

from collections.abc import Iterator, Mapping

from ...core.messages import escape_unprintable, quote
from ...errors import UnsupportedError
from ...graph.ir import UNSUPPORTED, Graph, Node, UseDefIndex, get_domain
from ..constants import BindingTime, compute_binding_times
from ..lowering.operators import OPERATORS
from ..lowering.plan_builder import PlanBuilder

# ONNX's names of the outputs after the first, which are not computed.
_OPTIONAL_OUTPUT_NAMES = {
    "BatchNormalization": {1: "running_mean", 2: "running_var"},
    "LayerNormalization": {1: "Mean", 2: "InvStdDev"},
    "MaxPool": {1: "Indices"},
}


def check_support(graph: Graph, builder: PlanBuilder) -> Graph:
    """Return `graph` if all its nodes can be lowered. No attribute or used output is ignored.

    Args:
        graph: the graph to check.
        builder: its `layer` is set to that of each node as it is validated.

    Raises:
        UnsupportedError: lists each unsupported feature, with the first layer that uses it.
        ValueError: a node has an invalid number of inputs, or an attribute of the wrong type.
    """
    index, times = UseDefIndex(graph), compute_binding_times(graph)
    first_layers: dict[str, str] = {}
    for node in graph.nodes:
        for feature in _iter_unsupported_features(node, index, times):
            first_layers.setdefault(feature, node.layer)
    if first_layers:
        entries = [
            f"{escape_unprintable(feature)} (layer {quote(layer)})"
            for feature, layer in first_layers.items()
        ]
        raise UnsupportedError(f"unsupported operators: {'; '.join(entries)}")
    for node in graph.nodes:
        builder.layer = node.layer
        OPERATORS[node.op_type].validate(node)
    return graph


def _iter_unsupported_features(
    node: Node, index: UseDefIndex, times: Mapping[str, BindingTime]
) -> Iterator[str]:
    op_type = node.op_type
    if node.domain != get_domain(op_type):
        yield f"{op_type} of the domain {quote(node.domain)}"
    elif op_type == UNSUPPORTED:
        yield node.attributes["description"]
    elif not (operator := OPERATORS.get(op_type)):
        yield op_type
    else:
        for name, value in node.attributes.items():
            supported = operator.attributes.get(name, ())
            if supported is not None and value not in supported:
                yield f"{op_type} with {name}={value}"
        for position, name in enumerate(node.inputs):
            if position in operator.static_inputs and times[name] is BindingTime.RUN:
                yield f"{op_type} with input {position} computed at run time"
        output_names = _OPTIONAL_OUTPUT_NAMES.get(op_type, {})
        for position in range(operator.max_outputs or len(node.outputs), len(node.outputs)):
            if index.is_used(node.outputs[position]):
                yield f"{op_type} with the output {output_names.get(position, position)}"

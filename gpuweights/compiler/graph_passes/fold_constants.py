"""Moves the nodes that depend only on weights and constants to load time."""

from dataclasses import replace

from ...graph.ir import Graph
from ..constants import BindingTime, compute_binding_times


def fold_constants(graph: Graph) -> Graph:
    """Return `graph` with its constant nodes in `constant_nodes`.

    They are evaluated only when a later stage asks `ConstantEvaluator` for their values.
    """
    times = compute_binding_times(graph)
    folded = [node for node in graph.nodes if times[node.output] is BindingTime.LOAD]
    remaining = [node for node in graph.nodes if times[node.output] is not BindingTime.LOAD]
    return replace(graph, nodes=tuple(remaining), constant_nodes=(*graph.constant_nodes, *folded))

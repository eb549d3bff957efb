"""Removes the nodes that a graph's outputs do not depend on."""

import fnmatch
from collections.abc import Sequence
from dataclasses import replace

from ...core.messages import format_suggestions, quote
from ...graph.ir import Graph, UseDefIndex


def eliminate_dead_nodes(graph: Graph) -> Graph:
    """Return `graph` with only the nodes that its outputs depend on."""
    live_values = set(graph.outputs)
    live_nodes = []
    for node in reversed(graph.nodes):
        if not live_values.isdisjoint(node.outputs):
            live_nodes.append(node)
            live_values.update(filter(None, node.inputs))
    return replace(graph, nodes=tuple(reversed(live_nodes)))


def select_outputs(graph: Graph, patterns: Sequence[str] | None) -> Graph:
    """Return the part of `graph` that computes the selected values.

    Args:
        graph: the whole network.
        patterns: value names, or glob patterns over layer names. Inputs that they do not depend
            on are removed. None selects the graph's own outputs, and keeps all inputs.

    Raises:
        TypeError: a pattern is not a string.
        KeyError: a pattern matches nothing.
        ValueError: no output is selected.
    """
    outputs = graph.outputs if patterns is None else _match_patterns(graph, patterns)
    if not outputs:
        raise ValueError("outputs must name at least one layer")
    graph = eliminate_dead_nodes(replace(graph, outputs=outputs))
    if patterns is None:
        return graph
    index = UseDefIndex(graph)
    return replace(graph, inputs=tuple(spec for spec in graph.inputs if index.is_used(spec.name)))


def _match_patterns(graph: Graph, patterns: Sequence[str]) -> tuple[str, ...]:
    names = {name for node in graph.nodes for name in node.outputs if name}
    names.update(spec.name for spec in graph.inputs)
    layers = graph.list_layers()
    outputs = []
    for pattern in patterns:
        if not isinstance(pattern, str):
            raise TypeError(f"outputs must be names, not {type(pattern).__name__}")
        matches = [pattern] if pattern in names else fnmatch.filter(layers, pattern)
        if not matches:
            suggestions = format_suggestions(pattern, layers)
            raise KeyError(f"the network has no layer {quote(pattern)}{suggestions}")
        outputs += matches
    return tuple(outputs)

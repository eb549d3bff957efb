"""Checks the structure of a graph."""

from collections.abc import Container, Iterable

from ..core.messages import quote
from ..errors import FormatError
from .ir import Graph


def validate_graph(graph: Graph, weight_names: Container[str], source_name: str) -> None:
    """Check that each value has one definition, which precedes its uses. This rules out cycles.

    Args:
        graph: the graph to check.
        weight_names: the values that the graph's file defines.
        source_name: the prefix of error messages.

    Raises:
        FormatError: a value is undefined where it is used, or is defined twice.
    """
    defined = set(graph.constants)

    def check_uses(names: Iterable[str]) -> None:
        for name in names:
            if name and name not in defined and name not in weight_names:
                raise FormatError(
                    f"{source_name}: the graph uses the undefined value {quote(name)}"
                )

    def add_definitions(names: Iterable[str]) -> None:
        for name in names:
            if not name or name in defined or name in weight_names:
                problem = f"two values named {quote(name)}" if name else "a value with no name"
                raise FormatError(f"{source_name}: the graph has {problem}")
            defined.add(name)

    add_definitions(spec.name for spec in graph.inputs)
    for node in (*graph.constant_nodes, *graph.nodes):
        check_uses(node.inputs)
        add_definitions([node.output, *filter(None, node.outputs[1:])])
    check_uses(graph.outputs)

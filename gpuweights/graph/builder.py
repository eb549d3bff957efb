"""Builds a graph node by node, for importers, architectures and graph passes."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from ..core.array_types import HostArray
from .ir import UNSUPPORTED, Graph, Node, get_domain


class GraphBuilder:
    """Collects nodes and constants, and generates unique names for unnamed values.

    Args:
        reserved_names: names that must not be generated, because other values have them.

    Attributes:
        nodes: the nodes so far.
        constants: the constants so far, by name.
        scope: the layer that nodes with unnamed outputs belong to.
    """

    def __init__(self, reserved_names: Collection[str] = ()) -> None:
        self.nodes: list[Node] = []
        self.constants: dict[str, HostArray] = {}
        self.scope = ""
        self._reserved_names = reserved_names
        self._generated_names: set[str] = set()

    def _generate_name(self, stem: str) -> str:
        name = f"{self.scope}//{stem}:{len(self.nodes) + len(self.constants)}"
        while name in self._reserved_names:
            name += "_"
        self._generated_names.add(name)
        return name

    def add_constant(self, values: Any) -> str:
        """Add `values` as a constant, and return its name.

        Python integers become int64, and Python floats float32. NumPy values keep their dtype.
        """
        array = np.asarray(values)
        if array.dtype.kind == "f" and not isinstance(values, np.ndarray | np.generic):
            array = array.astype(np.float32 if array.size else np.int64)
        name = self._generate_name("constant")
        self.constants[name] = array
        return name

    def add(self, op: str, *inputs: Any, output: str | None = None, **attributes: Any) -> str:
        """Add a node with one output.

        Args:
            op: the operator's type.
            inputs: value names. Anything else is added as a constant.
            output: the name of the result, which is then a layer of its own. By default the name
                is generated, and the node belongs to the layer `scope`.
            attributes: the operator's attributes.

        Returns:
            The name of the result.
        """
        return self.add_with_outputs(op, *inputs, outputs=[output], **attributes)[0]

    def add_with_outputs(
        self, op: str, *inputs: Any, outputs: Sequence[str | None], **attributes: Any
    ) -> tuple[str, ...]:
        """Add a node with several outputs, as `add` does, and return their names.

        `outputs` has a name for each, or None to generate one.
        """
        input_names = tuple([x if isinstance(x, str) else self.add_constant(x) for x in inputs])
        output_names = tuple(
            [
                name or self._generate_name(f"{op}.{index}" if index else op)
                for index, name in enumerate(outputs)
            ]
        )
        layer = outputs[0] or self.scope
        self.nodes.append(Node(op, input_names, output_names, attributes, get_domain(op), layer))
        return output_names

    def add_unsupported(self, description: str, *inputs: Any, output: str | None = None) -> str:
        """Add a node for an operation that no operator expresses, and return its output's name.

        `description` is a noun phrase for the error message, such as "the indices of a MaxPool".
        """
        return self.add(UNSUPPORTED, *inputs, output=output, description=description)

    def name_value(self, value: str, name: str) -> str:
        """Make `value` the result of the layer `name`, and return `name`.

        The last node's output is renamed if it is `value` and unnamed. Otherwise an Identity node
        is added.
        """
        last = self.nodes[-1] if self.nodes else None
        is_in_scope = last is not None and last.layer == (self.scope or value)
        if last and is_in_scope and last.outputs == (value,) and value in self._generated_names:
            self.nodes[-1] = Node(
                last.op_type, last.inputs, (name,), last.attributes, last.domain, name
            )
            return name
        return self.add("Identity", value, output=name)


class GraphRewriter(GraphBuilder):
    """Builds a replacement for the nodes of `graph`. Generated names differ from all of its own."""

    def __init__(self, graph: Graph) -> None:
        nodes = (*graph.constant_nodes, *graph.nodes)
        names = {name for node in nodes for name in (*node.inputs, *node.outputs)}
        super().__init__(names.union(graph.constants, (spec.name for spec in graph.inputs)))
        self._graph = graph

    def replace_output(self, node: Node, value: str) -> None:
        """Give `value` the name and the layer of the output of `node`, which it replaces."""
        self.name_value(value, node.output)
        self.nodes[-1] = replace(self.nodes[-1], layer=node.layer)

    def build_graph(self) -> Graph:
        """Return the original graph with the new nodes, and with the new constants added."""
        constants = {**self._graph.constants, **self.constants}
        return replace(self._graph, nodes=tuple(self.nodes), constants=constants)

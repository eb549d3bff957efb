"""Nodes, graphs, their use-def index and their text form. Operators are ONNX's, of opset 21."""

from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

from ..core.array_types import HostArray
from ..core.tensor_info import TensorSpec

ONNX_DOMAIN = ""
PRIVATE_DOMAIN = "gpuweights"
UNSUPPORTED = "Unsupported"
"""An operation that an importer cannot express, with a `description` attribute. It is an error
only if an output of the graph depends on it."""
PRIVATE_OPERATORS = frozenset(
    {
        "AdaptiveAveragePool",
        "FusedAttention",
        "FusedConv",
        "FusedGroupNorm",
        "FusedMatMul",
        "FusedNormalization",
        "MatrixTranspose",
        UNSUPPORTED,
    }
)
_MAX_PRINTED_ELEMENTS = 8


def get_domain(op_type: str) -> str:
    """Return the domain in which this package defines `op_type`."""
    return PRIVATE_DOMAIN if op_type in PRIVATE_OPERATORS else ONNX_DOMAIN


@dataclass(frozen=True)
class Node:
    """One application of an operator.

    Attributes:
        op_type: the operator's name within `domain`.
        inputs: names of graph inputs, weights, constants or outputs of earlier nodes. An empty
            name omits an optional input.
        outputs: names of the results. An empty name omits an optional output.
        attributes: the operator's static arguments.
        domain: `ONNX_DOMAIN` or `PRIVATE_DOMAIN`.
        layer: the layer of the source network that the node belongs to, which errors and profiles
            name. The default is the first output's name.
        output: the first output, which is the only one of most operators.
    """

    op_type: str
    inputs: tuple[str, ...]
    outputs: tuple[str, ...]
    attributes: Mapping[str, Any] = field(default_factory=dict)
    domain: str = ONNX_DOMAIN
    layer: str = ""
    output: str = field(init=False, repr=False, compare=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "output", self.outputs[0])
        if not self.layer:
            object.__setattr__(self, "layer", self.output)

    @property
    def qualified_type(self) -> str:
        """`op_type`, prefixed with the domain unless that is ONNX's."""
        return f"{self.domain}.{self.op_type}" if self.domain else self.op_type


@dataclass(frozen=True)
class Graph:
    """A network. A value that the graph uses and does not define is a weight of its file.

    Attributes:
        inputs: the values that the caller supplies.
        nodes: the operations, in topological order.
        outputs: the names of the values that are returned.
        constants: small arrays that are not weights of the file, such as shapes and axes.
        layers: the values that are the results of layers. If None, those are the outputs of each
            node that has an output named after its layer.
        constant_nodes: nodes that depend only on weights and constants, and are evaluated when
            the model is loaded. They precede `nodes`, from which constant folding moves them.
    """

    inputs: tuple[TensorSpec, ...]
    nodes: tuple[Node, ...]
    outputs: tuple[str, ...]
    constants: Mapping[str, HostArray] = field(default_factory=dict)
    layers: tuple[str, ...] | None = None
    constant_nodes: tuple[Node, ...] = ()

    def list_layers(self) -> tuple[str, ...]:
        """Return the names of the values that are the results of layers."""
        if self.layers is not None:
            return self.layers
        results = (node.outputs for node in self.nodes if node.layer in node.outputs)
        return tuple(name for outputs in results for name in outputs if name)


class UseDefIndex:
    """The producer and the consumers of each value, among the `nodes` of one graph."""

    def __init__(self, graph: Graph) -> None:
        self._graph_outputs = frozenset(graph.outputs)
        self._producers = {name: node for node in graph.nodes for name in node.outputs if name}
        self._consumers: defaultdict[str, list[Node]] = defaultdict(list)
        for node in graph.nodes:
            for name in filter(None, node.inputs):
                self._consumers[name].append(node)

    def get_producer(self, name: str) -> Node | None:
        """Return the node that computes `name`, or None for an input, a weight or a constant."""
        return self._producers.get(name)

    def get_consumers(self, name: str) -> list[Node]:
        """Return the nodes that read `name`, in order, once for each of their uses."""
        return self._consumers.get(name, [])

    def get_sole_consumer(self, name: str) -> Node | None:
        """Return the node that reads `name`, if that is its only use. A graph output is a use."""
        consumers = self.get_consumers(name)
        return consumers[0] if len(consumers) == 1 and name not in self._graph_outputs else None

    def is_used(self, name: str) -> bool:
        """Return whether `name` is an input of a node or an output of the graph."""
        return name in self._consumers or name in self._graph_outputs


def format_graph(graph: Graph) -> str:
    """Return `graph` as text, with one line for each input and node, and one for the outputs."""

    def format_value(name: str) -> str:
        if name not in graph.constants:
            return name or "None"
        array = graph.constants[name]
        if array.size <= _MAX_PRINTED_ELEMENTS:
            return str(array.tolist())
        return f"{array.dtype}{list(array.shape)}"

    def format_node(node: Node) -> str:
        attributes = [f"{name}={value!r}" for name, value in node.attributes.items()]
        arguments = ", ".join([*map(format_value, node.inputs), *attributes])
        comment = "" if node.layer == node.output else f"  # {node.layer}"
        outputs = ", ".join(name or "_" for name in node.outputs)
        return f"{outputs} = {node.qualified_type}({arguments}){comment}"

    return "\n".join(
        [
            *(f"input {spec}: {spec.dtype}" for spec in graph.inputs),
            *(f"constant {format_node(node)}" for node in graph.constant_nodes),
            *map(format_node, graph.nodes),
            f"return {', '.join(graph.outputs)}",
        ]
    )

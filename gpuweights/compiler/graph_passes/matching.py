"""The queries that the pattern-matching passes share."""

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace

from ...core import dtypes
from ...graph.ir import Graph, Node, UseDefIndex
from ...plan.views import View
from ..constants import ConstantEvaluator
from .eliminate_dead_nodes import eliminate_dead_nodes

_FLOAT32_TOLERANCE = 2e-7


def replace_nodes(graph: Graph, replacements: Sequence[Node]) -> Graph:
    """Replace the producer of each output of `replacements`, and remove dead nodes."""
    if not replacements:
        return graph
    by_output = {node.output: node for node in replacements}
    nodes = tuple(by_output.get(node.output, node) for node in graph.nodes)
    return eliminate_dead_nodes(replace(graph, nodes=nodes))


class PatternMatcher(UseDefIndex):
    """A use-def index that also knows the values of constants."""

    def __init__(self, graph: Graph, constants: ConstantEvaluator) -> None:
        super().__init__(graph)
        self._constants = constants

    def get_constant(self, name: str) -> View | None:
        """Return the value `name` if it is known at load time."""
        return self._constants[name] if name in self._constants else None

    def get_scalar(self, name: str) -> float | None:
        """Return the value `name` if it is a floating-point constant of shape () or (1,)."""
        view = self.get_constant(name)
        if not view or view.shape not in ((), (1,)) or not dtypes.is_floating(view.dtype):
            return None
        return float(view.to_numpy().item())

    def is_float32_scalar(self, name: str, expected: float) -> bool:
        """Return whether `name` is a float32 scalar that is `expected`, up to rounding."""
        value = self.get_scalar(name)
        is_close = value is not None and math.isclose(value, expected, rel_tol=_FLOAT32_TOLERANCE)
        return is_close and self._constants[name].dtype == dtypes.FLOAT32

    def is_power(self, node: Node, exponent: int) -> bool:
        """Return whether `node` is a Pow with the constant `exponent`, of any dtype."""
        view = self.get_constant(node.inputs[1]) if node.op_type == "Pow" else None
        return bool(view and view.shape in ((), (1,)) and view.to_numpy().item() == exponent)

    def get_exclusive_producer(self, name: str, *op_types: str) -> Node | None:
        """Return the producer of `name`, if it has one of `op_types` and `name` has one use."""
        node = self.get_producer(name)
        return node if node and node.op_type in op_types and self.get_sole_consumer(name) else None

    def match_consumer(self, name: str, op_type: str) -> tuple[Node, str] | None:
        """Return the sole consumer of `name` and its other operand, if it is a binary `op_type`."""
        node = self.get_sole_consumer(name)
        if not node or node.op_type != op_type or len(node.inputs) != 2:
            return None
        return node, node.inputs[1] if node.inputs[0] == name else node.inputs[0]

    def iter_operand_orders(self, name: str, op_type: str) -> Iterator[tuple[str, ...]]:
        """Yield both orders of the operands of an exclusive, commutative producer of `name`."""
        node = self.get_exclusive_producer(name, op_type)
        if node and len(node.inputs) == 2:
            yield node.inputs
            yield node.inputs[::-1]

    def has_use_count(self, name: str, count: int) -> bool:
        """Return whether `name` has exactly `count` uses, and is not an output of the graph."""
        return len(self.get_consumers(name)) == count and name not in self._graph_outputs

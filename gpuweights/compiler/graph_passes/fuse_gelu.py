"""Recognizes GELU, which exporters decompose below opset 20."""

import math

from ...core.dtypes import FLOAT32
from ...graph.builder import GraphRewriter
from ...graph.ir import Graph, Node
from ..constants import ConstantEvaluator
from .eliminate_dead_nodes import eliminate_dead_nodes
from .matching import PatternMatcher

_CUBIC_COEFFICIENT = 0.044715


def fuse_gelu(graph: Graph, constants: ConstantEvaluator) -> Graph:
    """Replace `0.5 * x * (1 + erf(x / sqrt(2)))` and its tanh approximation by Gelu nodes.

    The three factors may be multiplied in any order. The constants must be float32, and no
    intermediate value may have another use.
    """
    matcher = PatternMatcher(graph, constants)
    matches: dict[str, tuple[str, str]] = {}
    for node in graph.nodes:
        if node.op_type in ("Erf", "Tanh"):
            is_exact = node.op_type == "Erf"
            x = (_match_erf_argument if is_exact else _match_tanh_argument)(matcher, node.inputs[0])
            if x and (product := _match_product(matcher, node.output, x)):
                matches[product.output] = x, "none" if is_exact else "tanh"
    if not matches:
        return graph
    rewriter = GraphRewriter(graph)
    for node in graph.nodes:
        if node.output not in matches:
            rewriter.nodes.append(node)
            continue
        rewriter.scope, (x, approximate) = node.layer, matches[node.output]
        promoted = rewriter.add("Cast", x, to=FLOAT32)  # As the float32 constants did.
        rewriter.replace_output(node, rewriter.add("Gelu", promoted, approximate=approximate))
    return eliminate_dead_nodes(rewriter.build_graph())


def _match_scaling(matcher: PatternMatcher, name: str, factor: float) -> str | None:
    """Return x if `name` is `x * factor` or `x / (1 / factor)`."""
    if division := matcher.get_exclusive_producer(name, "Div"):
        x, *divisors = division.inputs
        is_match = len(divisors) == 1 and matcher.is_float32_scalar(divisors[0], 1 / factor)
        return x if is_match else None
    orders = matcher.iter_operand_orders(name, "Mul")
    return next((x for x, scalar in orders if matcher.is_float32_scalar(scalar, factor)), None)


def _match_erf_argument(matcher: PatternMatcher, name: str) -> str | None:
    return _match_scaling(matcher, name, math.sqrt(0.5))


def _match_tanh_argument(matcher: PatternMatcher, name: str) -> str | None:
    """Return x if `name` is `sqrt(2 / pi) * (x + 0.044715 * x**3)`."""
    polynomial = _match_scaling(matcher, name, math.sqrt(2 / math.pi))
    for x, term in matcher.iter_operand_orders(polynomial or "", "Add"):
        cube = _match_scaling(matcher, term, _CUBIC_COEFFICIENT) or ""
        power = matcher.get_exclusive_producer(cube, "Pow")
        if power and power.inputs[0] == x and matcher.is_power(power, 3):
            return x
        for factor, square in matcher.iter_operand_orders(cube, "Mul"):
            if factor == x and (x, x) in matcher.iter_operand_orders(square, "Mul"):
                return x
    return None


def _match_product(matcher: PatternMatcher, name: str, x: str) -> Node | None:
    """Return the node that computes `0.5 * x * (1 + name)`."""
    addition = matcher.match_consumer(name, "Add")
    if not addition or not matcher.is_float32_scalar(addition[1], 1):
        return None
    if not (first := matcher.match_consumer(addition[0].output, "Mul")):
        return None
    if _match_scaling(matcher, first[1], 0.5) == x:
        return first[0]
    if not (second := matcher.match_consumer(first[0].output, "Mul")):
        return None
    orders = (first[1], second[1]), (second[1], first[1])
    is_match = any(a == x and matcher.is_float32_scalar(b, 0.5) for a, b in orders)
    return second[0] if is_match else None

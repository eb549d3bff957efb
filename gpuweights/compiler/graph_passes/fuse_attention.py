"""Recognizes scaled dot-product attention."""

from collections.abc import Mapping
from dataclasses import replace
from functools import cached_property
from typing import Any

from ...core.dtypes import FLOAT32
from ...graph.ir import PRIVATE_DOMAIN, Graph, Node
from ..constants import BindingTime, ConstantEvaluator, compute_binding_times
from .matching import PatternMatcher, replace_nodes

_PROBABILITY_TYPES = ("float16", "bfloat16", "float32")


def fuse_attention(graph: Graph, constants: ConstantEvaluator) -> Graph:
    """Replace each chain of MatMul, Softmax and MatMul by a FusedAttention node.

    The chain may also have, in this order: a factor on the queries and on the keys; scalings of the
    scores; a Where that fills scores with a constant; an additive mask; a Where that replaces NaN
    probabilities by 0; and casts. No intermediate value may have another use, and neither MatMul
    may have a constant as its second operand.
    """
    matcher = _AttentionMatcher(graph, constants)
    replacements: dict[str, Node] = {}
    for node in filter(matcher.is_dynamic_matmul, graph.nodes):
        constants.builder.layer = node.layer
        if match := matcher.match_attention(node):
            first_matmul, fused = match
            # In a chain of attentions, the first MatMul of one may be the last of another.
            if first_matmul.output not in replacements:
                replacements[node.output] = fused
    return replace_nodes(graph, list(replacements.values()))


class _AttentionMatcher(PatternMatcher):
    """Each `_skip` method matches backward from a value, and returns the value before the match."""

    def __init__(self, graph: Graph, constants: ConstantEvaluator) -> None:
        super().__init__(graph, constants)
        self._graph = graph

    @cached_property
    def _binding_times(self) -> Mapping[str, BindingTime]:
        return compute_binding_times(self._graph)

    def is_dynamic_matmul(self, node: Node) -> bool:
        return node.op_type == "MatMul" and node.inputs[1] not in self._constants

    def match_attention(self, last_matmul: Node) -> tuple[Node, Node] | None:
        """Return the MatMul that computes the scores, and the replacement of `last_matmul`."""
        attributes: dict[str, Any] = {}
        name = last_matmul.inputs[0]
        name = self._skip_casts(name, attributes, _PROBABILITY_TYPES)
        if guarded := self._match_nan_guard(name):
            softmax, attributes["zeroes_nan"] = self.get_producer(guarded), 1
        else:
            softmax = self.get_exclusive_producer(name, "Softmax")
        if not softmax or softmax.op_type != "Softmax":
            return None
        attributes["axis"] = softmax.attributes.get("axis", -1)
        name = self._skip_casts(softmax.inputs[0], attributes)
        for scores, mask in [*self.iter_operand_orders(name, "Add"), (name, "")]:
            options = dict(attributes)
            scores, condition = self._skip_fill(scores, options)
            scores = self._skip_scalings(scores, options)
            matmul = self.get_exclusive_producer(scores, "MatMul")
            if matmul and self.is_dynamic_matmul(matmul):
                (q, q_factor), (k, k_factor) = map(self._split_factor, matmul.inputs)
                return matmul, replace(
                    last_matmul,
                    op_type="FusedAttention",
                    domain=PRIVATE_DOMAIN,
                    inputs=(q, k, last_matmul.inputs[1], mask, condition, q_factor, k_factor),
                    attributes=options,
                )
        return None

    def _skip_casts(
        self, name: str, attributes: dict[str, Any], last_types: tuple[str, ...] = ("float32",)
    ) -> str:
        """Skip Identity (dropout) and casts to float32. The last cast may be to `last_types`."""
        while node := self.get_exclusive_producer(name, "Cast", "Identity"):
            if node.op_type == "Cast":
                dtype = node.attributes.get("to", FLOAT32)
                if dtype.name not in last_types:
                    break
                attributes.setdefault("probability_dtype", dtype)
                last_types = ("float32",)
            name = node.inputs[0]
        return name

    def _match_nan_guard(self, name: str) -> str | None:
        """Return x if `name` is `Where(IsNaN(x), 0, x)`, PyTorch's guard for masked rows."""
        if not (where := self.get_exclusive_producer(name, "Where")):
            return None
        condition, zero, x = where.inputs
        test = self.get_exclusive_producer(condition, "IsNaN")
        is_match = test and test.inputs == (x,) and self.get_scalar(zero) == 0
        return x if is_match and self.has_use_count(x, 2) else None

    def _skip_fill(self, name: str, attributes: dict[str, Any]) -> tuple[str, str]:
        """Skip a Where with one scalar branch. Also return its condition, or "" without one."""
        if where := self.get_exclusive_producer(name, "Where"):
            condition, if_true, if_false = where.inputs
            for fills_if, scalar, scores in ((1, if_true, if_false), (0, if_false, if_true)):
                if (fill_value := self.get_scalar(scalar)) is not None:
                    attributes.update(fill_value=fill_value, fills_if=fills_if)
                    return scores, condition
        return name, ""

    def _skip_scalings(self, name: str, attributes: dict[str, Any]) -> str:
        attributes["scale"] = 1.0
        while True:
            name = self._skip_casts(name, attributes)
            node = self.get_exclusive_producer(name, "Mul", "Div")
            if not node or len(node.inputs) != 2:
                return name
            scores, scalar = node.inputs
            if node.op_type == "Mul" and scores in self._constants:
                scores, scalar = scalar, scores
            if not (factor := self.get_scalar(scalar)):
                return name
            attributes["scale"] *= factor if node.op_type == "Mul" else 1 / factor
            name = scores

    def _split_factor(self, name: str) -> tuple[str, str]:
        """Return (x, factor) if `name` is x times a value that planning knows, else (name, "")."""
        for x, factor in self.iter_operand_orders(name, "Mul"):
            is_scalar = self.get_scalar(factor) is not None
            if is_scalar or self._binding_times[factor] is BindingTime.PLAN:
                return x, factor
        return name, ""

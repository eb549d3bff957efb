"""Folds batch normalization, and any other per-channel scale or shift, into constant filters."""

from typing import NamedTuple

import numpy as np

from ...core.array_types import HostArray
from ...graph.builder import GraphRewriter
from ...graph.ir import PRIVATE_DOMAIN, Graph, Node, UseDefIndex
from ..constants import ConstantEvaluator
from ..filter_sources import FilterSource, get_filter_sources, has_constant_filters
from ..lowering.plan_builder import check_dtype

_AFFINE_OPERATORS = ("Add", "BatchNormalization", "Mul")


class _Affine(NamedTuple):
    """`x * scale + bias`, with float64 vectors over the channels. None omits the operation."""

    scale: HostArray | None
    bias: HostArray | None

    def compose(self, outer: "_Affine") -> "_Affine":
        """Return the transform that applies this one, and then `outer`."""
        scale, bias = self
        if outer.scale is not None:
            scale = outer.scale if scale is None else scale * outer.scale
            bias = None if bias is None else bias * outer.scale
        if outer.bias is not None:
            bias = outer.bias if bias is None else bias + outer.bias
        return _Affine(scale, bias)


def fold_batch_norm(graph: Graph, constants: ConstantEvaluator) -> Graph:
    """Fuse each Conv or MatMul that has constant weights with the affine nodes that follow it.

    The result is a FusedConv or FusedMatMul node, as `filter_sources` defines them. It has the
    layer of the first node and the output of the last.
    """
    index, rewriter = UseDefIndex(graph), GraphRewriter(graph)
    absorbed: set[str] = set()
    for node in graph.nodes:
        if node.output in absorbed:
            continue
        constants.builder.layer = rewriter.scope = node.layer
        if match := _match_affine_chain(node, index, constants):
            affine, outputs = match
            absorbed.update(outputs)
            bias, scale = (
                "" if values is None else rewriter.add_constant(values)
                for values in (affine.bias, affine.scale)
            )
            node = Node(
                op_type=f"Fused{node.op_type}",
                inputs=(*node.inputs[:2], bias, scale),
                outputs=(outputs[-1],),
                attributes=node.attributes,
                domain=PRIVATE_DOMAIN,
                layer=node.layer,
            )
        rewriter.nodes.append(node)
    return rewriter.build_graph()


def _match_affine_chain(
    node: Node, index: UseDefIndex, constants: ConstantEvaluator
) -> tuple[_Affine, list[str]] | None:
    """Return the composition of the bias of `node` and its affine successors, and their outputs."""

    def get_candidate(value: str) -> Node | None:
        consumer = index.get_sole_consumer(value)
        if not consumer or consumer.op_type not in _AFFINE_OPERATORS:
            return None
        operands = [name for name in consumer.inputs if name != value]
        return consumer if operands and all(name in constants for name in operands) else None

    if node.op_type not in ("Conv", "MatMul") or not has_constant_filters(node, constants):
        return None
    value = node.output
    if not get_candidate(value) or not (sources := get_filter_sources(node, constants)):
        return None
    result, outputs = _Affine(None, sources[0].bias), []
    while (consumer := get_candidate(value)) and (
        affine := _get_affine(consumer, value, sources[0], constants)
    ):
        result, value = result.compose(affine), consumer.output
        outputs.append(value)
    return (result, outputs) if outputs else None


def _get_affine(
    node: Node, value: str, source: FilterSource, constants: ConstantEvaluator
) -> _Affine | None:
    """Return what `node` applies to `value`, the result of `source`, if that is per channel."""
    operands = [constants[name] for name in node.inputs if name != value]
    channel_shape = (source.out_channels, *[1] * source.spatial_rank)
    is_norm = node.op_type == "BatchNormalization"
    if is_norm:
        is_valid = source.spatial_rank > 0 and node.inputs[0] == value
        valid_shapes = [channel_shape[:1]]
    else:
        is_valid = len(operands) == 1
        valid_shapes = [(), (1,), channel_shape]
        if source.spatial_rank:
            valid_shapes.append((1, *channel_shape))
    if not is_valid or any(view.shape not in valid_shapes for view in operands):
        return None
    vectors = []
    for view in operands:
        check_dtype(view.dtype)
        values = view.to_numpy().astype(np.float64).ravel()
        vectors.append(values if view.size > 1 else values.repeat(source.out_channels))
    if not is_norm:
        return _Affine(vectors[0], None) if node.op_type == "Mul" else _Affine(None, vectors[0])
    gamma, beta, mean, variance = vectors
    scale = gamma / np.sqrt(variance + node.attributes.get("epsilon", 1e-5))
    return _Affine(scale, beta - mean * scale)

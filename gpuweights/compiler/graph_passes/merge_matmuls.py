"""Merges the matrix products that have a common input, such as attention's Q, K and V."""

from collections.abc import Sequence

from ...graph.builder import GraphRewriter
from ...graph.ir import Graph, Node, UseDefIndex
from ..constants import ConstantEvaluator
from ..filter_sources import get_filter_sources, has_constant_filters

# Each result starts at a multiple of this many columns, so that its readers can load vectors.
_COLUMN_ALIGNMENT = 8


def merge_matmuls(graph: Graph, constants: ConstantEvaluator) -> Graph:
    """Replace products of one input by constant matrices with one FusedMatMul and a Split.

    The new nodes take the position and the layer of the first product.
    """
    index, rewriter = UseDefIndex(graph), GraphRewriter(graph)
    visited_inputs: set[str] = set()
    merged: dict[str, list[tuple[Node, int]]] = {}
    for node in graph.nodes:
        if _is_candidate(node, constants) and (x := node.inputs[0]) not in visited_inputs:
            visited_inputs.add(x)
            siblings = _select_siblings(x, index.get_consumers(x), constants)
            merged.update((sibling.output, siblings) for sibling, _ in siblings)
        if node.output not in merged:
            rewriter.nodes.append(node)
        elif node is merged[node.output][0][0]:
            _add_merged_product(rewriter, merged[node.output])
    return rewriter.build_graph()


def _is_candidate(node: Node, constants: ConstantEvaluator) -> bool:
    return node.op_type in ("MatMul", "FusedMatMul") and has_constant_filters(node, constants)


def _select_siblings(
    x: str, consumers: Sequence[Node], constants: ConstantEvaluator
) -> list[tuple[Node, int]]:
    """Return the products of `x` that can be merged, each with its column count."""
    # A node that reads `x` twice is listed twice.
    candidates = {
        node.output: node
        for node in consumers
        if node.inputs[0] == x and _is_candidate(node, constants)
    }
    if len(candidates) < 2:
        return []
    siblings, depths = [], set()
    for node in candidates.values():
        constants.builder.layer = node.layer
        sources = get_filter_sources(node, constants)
        if len(sources) == 1 and not sources[0].out_channels % _COLUMN_ALIGNMENT:
            siblings.append((node, sources[0].out_channels))
            depths.add(sources[0].view.shape[4])
    return siblings if len(siblings) > 1 and len(depths) == 1 else []


def _add_merged_product(rewriter: GraphRewriter, siblings: Sequence[tuple[Node, int]]) -> None:
    nodes, column_counts = zip(*siblings, strict=True)
    rewriter.scope = layer = nodes[0].layer
    operands = [name for node in nodes for name in (*node.inputs, "", "")[1:4]]
    product = rewriter.add("FusedMatMul", nodes[0].inputs[0], *operands)
    inputs = (product, rewriter.add_constant(column_counts))
    outputs = tuple(node.output for node in nodes)
    rewriter.nodes.append(Node("Split", inputs, outputs, {"axis": -1}, layer=layer))

"""Recognizes layer, RMS and group normalization in the forms that exporters decompose them to."""

from typing import Any

from ...core.dtypes import FLOAT32
from ...graph.ir import PRIVATE_DOMAIN, Graph, Node
from ..constants import ConstantEvaluator
from .matching import PatternMatcher, replace_nodes


def fuse_normalization(graph: Graph, constants: ConstantEvaluator) -> Graph:
    """Replace decomposed normalizations by FusedNormalization and FusedGroupNorm nodes.

    A constant scale and bias that follow are included. No intermediate value may have another use.
    Ranks and shapes are unknown here, so lowering checks those, and decomposes the node again if
    they do not fit.
    """
    matcher, replacements = PatternMatcher(graph, constants), []
    for node in graph.nodes:
        if node.op_type in ("ReduceMean", "InstanceNormalization"):
            constants.builder.layer = node.layer
            match_node = _match_row_norm if node.op_type == "ReduceMean" else _match_group_norm
            if fused := match_node(matcher, node):
                replacements.append(fused)
    return replace_nodes(graph, replacements)


def _match_row_norm(matcher: PatternMatcher, mean_square: Node) -> Node | None:
    """Match `x / sqrt(mean(x**2) + epsilon)`, where x may be `input - mean(input)`."""
    axes = _get_mean_axes(matcher, mean_square)
    square = matcher.get_exclusive_producer(mean_square.inputs[0], "Mul", "Pow")
    addition = matcher.match_consumer(mean_square.output, "Add")
    if not (axes and square and addition) or matcher.get_scalar(epsilon := addition[1]) is None:
        return None
    x = square.inputs[0]
    if not (matcher.is_power(square, 2) or (square.op_type == "Mul" and square.inputs == (x, x))):
        return None
    if not (quotient := _match_division_by_root(matcher, addition[0].output, epsilon)):
        return None
    last, numerator = quotient
    uses = [*(name for name in square.inputs if name == x), numerator]
    source = _match_centering(matcher, uses, axes)
    if not source and numerator != x:
        return None
    cast, epsilon_view = matcher.get_sole_consumer(last.output), matcher.get_constant(epsilon)
    is_float32 = epsilon_view and epsilon_view.dtype == FLOAT32  # Then so is the quotient.
    if is_float32 and cast and cast.op_type == "Cast" and cast.attributes.get("to") == FLOAT32:
        last = cast
    attributes = {"axes": axes, "subtracts_mean": int(bool(source))}
    return _create_affine_node(
        matcher, last, "FusedNormalization", (source or x, epsilon), attributes
    )


def _get_mean_axes(matcher: PatternMatcher, node: Node) -> tuple[int, ...] | None:
    """Return the constant axes of the ReduceMean `node`, if it keeps them."""
    axes = matcher.get_constant(node.inputs[1]) if len(node.inputs) > 1 else None
    if not axes or axes.dtype.kind != "i" or not node.attributes.get("keepdims", 1):
        return None
    return tuple(sorted(axes.to_numpy().ravel().tolist()))


def _match_division_by_root(
    matcher: PatternMatcher, name: str, epsilon: str
) -> tuple[Node, str] | None:
    """Return the node that computes `numerator / sqrt(name)`, and its numerator."""
    root = matcher.get_sole_consumer(name)
    if root and root.op_type == "Pow" and matcher.get_scalar(root.inputs[1]) == -0.5:
        return matcher.match_consumer(root.output, "Mul")
    if not root or root.op_type != "Sqrt" or not (node := matcher.get_sole_consumer(root.output)):
        return None
    if node.op_type == "Reciprocal":
        return matcher.match_consumer(node.output, "Mul")
    if node.op_type != "Div" or node.inputs[1:] != (root.output,):
        return None
    if matcher.get_scalar(numerator := node.inputs[0]) != 1:
        return node, numerator
    # The dtype of the 1 must not promote the result any further than that of `epsilon` does.
    dtypes = {view.dtype for view in map(matcher.get_constant, (numerator, epsilon)) if view}
    return matcher.match_consumer(node.output, "Mul") if len(dtypes) == 1 else None


def _match_centering(matcher: PatternMatcher, uses: list[str], axes: tuple[int, ...]) -> str | None:
    """Return x if each of `uses` is `x - mean(x)`, and they and the mean have no other use."""
    operands = set()
    for name in uses:
        node = matcher.get_producer(name)
        if not node or node.op_type != "Sub" or not matcher.has_use_count(name, uses.count(name)):
            return None
        operands.add(node.inputs)
    x, *means = operands.pop()
    mean = matcher.get_producer(means[0]) if len(means) == 1 and not operands else None
    if not mean or mean.op_type != "ReduceMean" or mean.inputs[0] != x:
        return None
    is_exclusive = matcher.has_use_count(mean.output, len(set(uses)))
    return x if is_exclusive and _get_mean_axes(matcher, mean) == axes else None


def _match_group_norm(matcher: PatternMatcher, norm: Node) -> Node | None:
    """Match a Reshape to groups, an InstanceNormalization without affine, and a Reshape back."""
    grouping = matcher.get_exclusive_producer(norm.inputs[0], "Reshape")
    ungrouping = matcher.get_sole_consumer(norm.output)
    if not grouping or not ungrouping or ungrouping.op_type != "Reshape":
        return None
    if grouping.attributes.get("allowzero") or ungrouping.attributes.get("allowzero"):
        return None
    ones, zeros = map(matcher.get_constant, norm.inputs[1:])
    if not ones or not zeros or ones.shape != zeros.shape or ones.rank != 1:
        return None
    if (ones.to_numpy() != 1).any() or zeros.to_numpy().any():
        return None
    (x, grouped_shape), output_shape = grouping.inputs, ungrouping.inputs[1]
    # A 0 in the output shape would refer to an axis of the grouped tensor.
    if sizes := matcher.get_constant(output_shape):
        is_explicit = bool(sizes.to_numpy().all())
    else:
        producer = matcher.get_producer(output_shape)
        is_explicit = producer is not None and producer.op_type == "Shape"
    if not is_explicit:
        return None
    attributes = {"num_groups": ones.size, **norm.attributes}
    inputs = x, output_shape, grouped_shape
    return _create_affine_node(matcher, ungrouping, "FusedGroupNorm", inputs, attributes)


def _create_affine_node(
    matcher: PatternMatcher,
    last: Node,
    op_type: str,
    inputs: tuple[str, ...],
    attributes: dict[str, Any],
) -> Node:
    """Return a node that replaces `last` and any constant Mul and Add after it, in that order."""
    for affine_type in ("Mul", "Add"):
        match = matcher.match_consumer(last.output, affine_type)
        operand = match and matcher.get_constant(match[1])
        # Only a vector, in any rank, is a parameter. A position embedding, for example, is not.
        is_parameter = operand and operand.size == max(operand.shape, default=1)
        last, name = match if match and is_parameter else (last, "")
        inputs += (name,)
    return Node(op_type, inputs, last.outputs, attributes, PRIVATE_DOMAIN, last.layer)

"""Rewrites of operators as simpler ones, for the compiler and for ONNX export."""

from collections.abc import Sequence

import numpy as np

from ..core.arithmetic import ceil_div
from ..core.array_types import HostArray
from .builder import GraphBuilder, GraphRewriter
from .ir import Graph, Node

_GEMM_ATTRIBUTES = frozenset({"transA", "transB", "alpha", "beta"})
_SLICE_END = 1 << 62


def decompose_gemm(graph: Graph) -> Graph:
    """Return `graph` with each Gemm replaced by transposes, MatMul, Mul and Add.

    A Gemm with an unknown attribute is kept, so that it is reported as unsupported.
    """
    rewriter = GraphRewriter(graph)
    for node in graph.nodes:
        if node.qualified_type == "Gemm" and node.attributes.keys() <= _GEMM_ATTRIBUTES:
            rewriter.scope = node.layer
            rewriter.replace_output(node, _add_gemm(rewriter, node))
        else:
            rewriter.nodes.append(node)
    return rewriter.build_graph()


def _add_gemm(builder: GraphBuilder, node: Node) -> str:
    def add_scaling(value: str, attribute: str) -> str:
        factor = node.attributes.get(attribute, 1)
        return value if factor == 1 else builder.add("Mul", value, float(factor))

    def add_transpose(value: str, attribute: str) -> str:
        return builder.add("MatrixTranspose", value) if node.attributes.get(attribute) else value

    a, b, c = (*node.inputs, "")[:3]
    product = builder.add("MatMul", add_transpose(a, "transA"), add_transpose(b, "transB"))
    product = add_scaling(product, "alpha")
    return builder.add("Add", product, add_scaling(c, "beta")) if c else product


def add_lrn(builder: GraphBuilder, node: Node) -> str:
    """Add the float32 LRN `node` as elementwise nodes and one Slice for each channel of its window.

    Returns:
        The name of the result.
    """
    (x,), attributes = node.inputs, node.attributes
    size = attributes["size"]
    squares = builder.add("Pad", builder.add("Mul", x, x), [(size - 1) // 2, size // 2], "", [1])
    shifted = [
        builder.add("Slice", squares, [shift], [shift + 1 - size or _SLICE_END], [1])
        for shift in range(size)
    ]
    scaled = builder.add("Mul", builder.add("Sum", *shifted), attributes.get("alpha", 1e-4) / size)
    base = builder.add("Add", scaled, float(attributes.get("bias", 1.0)))
    return builder.add("Div", x, builder.add("Pow", base, float(attributes.get("beta", 0.75))))


def add_rms_norm(builder: GraphBuilder, node: Node, rank: int) -> str:
    """Add the RMSNormalization `node`, of opset 23, for an input of `rank` axes.

    Returns:
        The name of the result.
    """
    (x, scale), attributes = node.inputs, node.attributes
    x = builder.add("Cast", x, to=np.dtype("float32"))
    axes = list(range(attributes.get("axis", -1) % rank, rank))
    mean_square = builder.add("ReduceMean", builder.add("Mul", x, x), axes)
    total = builder.add("Add", mean_square, float(attributes.get("epsilon", 1e-5)))
    normalized = builder.add("Div", x, builder.add("Sqrt", total))
    return builder.add("Mul", builder.add("CastLike", normalized, scale), scale)


def can_drop_last_window(node: Node) -> bool:
    """Return whether `node` pools with `ceil_mode`, and a window can start after the input's end.

    Runtimes drop that window, but the shape inference of opset 21 counts it.
    """
    if node.op_type not in ("AveragePool", "MaxPool") or not node.attributes.get("ceil_mode"):
        return False
    return any(after < size < after + stride for size, stride, after in _list_window_axes(node))


def _list_window_axes(node: Node) -> list[tuple[int, int, int]]:
    """Return the dilated kernel size, the stride and the trailing padding of each spatial axis."""
    kernel_shape = node.attributes["kernel_shape"]
    rank = len(kernel_shape)
    strides, dilations = (node.attributes.get(x) or [1] * rank for x in ("strides", "dilations"))
    pads = node.attributes.get("pads") or [0] * 2 * rank
    sizes = [(size - 1) * step + 1 for size, step in zip(kernel_shape, dilations, strict=True)]
    return list(zip(sizes, strides, pads[rank:], strict=True))


def add_floor_mode_pooling(builder: GraphBuilder, node: Node) -> str:
    """Add a pooling `node` that has `ceil_mode` as one without it, for inputs of any size.

    Returns:
        The name of the result.
    """
    (x,), attributes = node.inputs, {**node.attributes, "ceil_mode": 0}
    if attributes.get("auto_pad", "").startswith("SAME"):
        return builder.add(node.op_type, x, **attributes)
    axes = _list_window_axes(node)
    rank = len(axes)
    pads = list(attributes.get("pads") or [0] * 2 * rank)
    # A padding of `stride - 1` rounds up. One below `size` starts no window after the input.
    new_pads = pads[:rank] + [min(after + stride, size) - 1 for size, stride, after in axes]
    if attributes.pop("count_include_pad", 0) and any(pads):
        # The original padding counts toward the divisor, and the added padding does not.
        x = builder.add("Pad", x, [0, 0, *pads[:rank], 0, 0, *pads[rank:]])
        new_pads = [new - old for new, old in zip(new_pads, pads, strict=True)]
    return builder.add(node.op_type, x, **{**attributes, "auto_pad": "NOTSET", "pads": new_pads})


def create_averaging_matrix(input_size: int, output_size: int) -> HostArray:
    """Return the float32 (input_size, output_size) matrix of adaptive average pooling on one axis.

    Column `j` averages the inputs from `floor(j * ratio)` up to `ceil((j + 1) * ratio)`, where
    `ratio` is `input_size / output_size`.
    """
    starts = [index * input_size // output_size for index in range(output_size)]
    ends = [ceil_div((index + 1) * input_size, output_size) for index in range(output_size)]
    rows = np.arange(input_size)[:, None]
    is_in_window = (rows >= np.array(starts)) & (rows < np.array(ends))
    matrix: HostArray = (is_in_window / is_in_window.sum(0)).astype(np.float32)
    return matrix


def add_adaptive_average_pool(
    builder: GraphBuilder, x: str, input_size: Sequence[int], output_size: Sequence[int]
) -> str:
    """Add AdaptiveAveragePool as at most two MatMul nodes.

    Args:
        builder: receives the nodes.
        x: the name of an NCHW value.
        input_size: the height and width of `x`.
        output_size: the height and width of the result.

    Returns:
        The name of the result.
    """
    (input_height, input_width), (output_height, output_width) = input_size, output_size
    if input_height != output_height:
        x = builder.add("MatMul", create_averaging_matrix(input_height, output_height).T, x)
    if input_width != output_width:
        x = builder.add("MatMul", x, create_averaging_matrix(input_width, output_width))
    return x

"""Converters of tuples, reshapes, transposes and concatenations."""

from typing import Any

from .context import ConversionContext, Tensor, format_value, normalize_axis, register_converter
from .spatial import require_channels_first


@register_converter(
    "Load",
    "Depend",
    "Identity",
    "TensorMove",
    "StopGradient",
    "Contiguous",
    "TensorToTuple",
    "TensorToScalar",
)
def convert_identity(context: ConversionContext, x: Any, *state: Any) -> Any:
    return x


@register_converter("UpdateState")
def convert_update_state(context: ConversionContext, *state: Any) -> None:
    return None


@register_converter("MakeTuple", "make_tuple", "make_list", "MakeList", "RealMakeTuple")
def convert_make_tuple(context: ConversionContext, *members: Any) -> tuple[Any, ...]:
    return members


@register_converter("TupleGetItem", "tuple_getitem", "ListGetItem", "RealTupleGetItem")
def convert_tuple_get_item(context: ConversionContext, values: Any, index: Any) -> Any:
    """Index a tuple, or a shape: that is a tuple in MindIR, but a vector in the graph."""
    if isinstance(values, Tensor):
        return context.add("Gather", values, context.get_int(index))
    position = context.get_int(index)
    if not (isinstance(values, tuple) and -len(values) <= position < len(values)):
        raise NotImplementedError(f"index={position} into {format_value(values)}")
    return values[position]


@register_converter("Shape", "TensorShape", "DynamicShape")
def convert_shape(context: ConversionContext, x: Tensor) -> Tensor:
    return context.add("Shape", x)


@register_converter("Reshape", "View")
def convert_reshape(context: ConversionContext, x: Tensor, shape: Any) -> Tensor:
    return context.add("Reshape", x, context.to_int64_vector(shape))


@register_converter("Flatten")
def convert_flatten(context: ConversionContext, x: Tensor, *, axis: int = 1) -> Tensor:
    return context.add("Flatten", x, axis=axis)


@register_converter("FlattenExt")
def convert_flatten_ext(
    context: ConversionContext, x: Tensor, start_dim: int = 0, end_dim: int = -1
) -> Tensor:
    rank = context.get_rank(x)
    leading_sizes = context.add("Shape", x, end=normalize_axis(start_dim, rank))
    trailing_sizes = context.add("Shape", x, start=normalize_axis(end_dim, rank) + 1)
    shape = context.add("Concat", leading_sizes, [-1], trailing_sizes, axis=0)
    return context.add("Reshape", x, shape)


@register_converter("Transpose", "TransposeView")
def convert_transpose(context: ConversionContext, x: Tensor, perm: Any) -> Tensor:
    order = context.get_ints(perm)
    return context.add("Transpose", x, perm=[normalize_axis(axis, len(order)) for axis in order])


@register_converter("TransposeExt", "TransposeExtView")
def convert_transpose_ext(context: ConversionContext, x: Tensor, dim0: int, dim1: int) -> Tensor:
    order = list(range(context.get_rank(x)))
    dim0, dim1 = normalize_axis(dim0, len(order)), normalize_axis(dim1, len(order))
    order[dim0], order[dim1] = order[dim1], order[dim0]
    return context.add("Transpose", x, perm=order)


@register_converter("ExpandDims", "ExpandDimsView", "Unsqueeze")
def convert_expand_dims(context: ConversionContext, x: Tensor, axis: Any) -> Tensor:
    return context.add("Unsqueeze", x, context.to_int64_vector(axis))


@register_converter("Squeeze")
def convert_squeeze(context: ConversionContext, x: Tensor, axis: Any = ()) -> Tensor:
    if not context.get_ints(axis):
        return context.add("Squeeze", x)
    return context.add("Squeeze", x, context.to_int64_vector(axis))


@register_converter("Tile", "TileFusion")
def convert_tile(context: ConversionContext, x: Tensor, dims: Any) -> Tensor:
    repeats, rank = context.get_ints(dims), context.get_rank(x)
    if len(repeats) > rank:
        x = context.add("Unsqueeze", x, list(range(len(repeats) - rank)))
    return context.add("Tile", x, [1] * (rank - len(repeats)) + repeats)


@register_converter("BroadcastTo", "BroadcastToView")
def convert_broadcast_to(context: ConversionContext, x: Tensor, shape: Any) -> Tensor:
    """A size of -1 keeps the input's size, as a size of 1 does in ONNX."""
    return context.add("Expand", x, context.add("Abs", context.to_int64_vector(shape)))


def _get_tensors_and_axis(
    context: ConversionContext, inputs: tuple[Any, ...], axis: Any
) -> tuple[tuple[Tensor, ...], int]:
    """Accept a tuple of tensors and an optional axis, or ONNX-style variadic tensors."""
    if inputs and isinstance(inputs[0], tuple):
        return inputs[0], context.get_int((*inputs, axis)[1])
    return inputs, axis


@register_converter("Concat")
def convert_concat(context: ConversionContext, *inputs: Any, axis: int = 0) -> Tensor:
    tensors, axis = _get_tensors_and_axis(context, inputs, axis)
    return context.add("Concat", *context.promote_operands(*tensors), axis=axis)


@register_converter("Stack", "StackExt", "Pack")
def convert_stack(context: ConversionContext, *inputs: Any, axis: int = 0, num: int = 0) -> Tensor:
    tensors, axis = _get_tensors_and_axis(context, inputs, axis)
    return context.add(
        "Concat",
        *(context.add("Unsqueeze", x, [axis]) for x in context.promote_operands(*tensors)),
        axis=axis,
    )


@register_converter("DepthToSpace")
def convert_depth_to_space(
    context: ConversionContext,
    x: Tensor,
    *,
    block_size: int,
    format: Any = None,
    data_format: Any = None,
) -> Tensor:
    """Use ONNX's DCR order: the input channels are (block row, block column, output channel)."""
    require_channels_first(format, data_format)
    output_size = context.add("Mul", context.add("Shape", x, start=2), block_size)
    input_size = context.add("Shape", x, start=2)
    blocked_shape = context.add("Concat", [0, block_size, block_size, -1], input_size, axis=0)
    y = context.add("Reshape", x, blocked_shape)
    y = context.add("Transpose", y, perm=[0, 3, 4, 1, 5, 2])
    return context.add("Reshape", y, context.add("Concat", [0, 0], output_size, axis=0))

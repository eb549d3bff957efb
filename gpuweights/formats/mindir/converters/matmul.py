"""Converters of matrix multiplications, biases and scales."""

from typing import Any

from ....core.limits import MAX_RANK
from .activations import convert_activation
from .codes import ActivationType, DataFormat
from .context import (
    ConversionContext,
    Tensor,
    lookup_option,
    register_converter,
    require_supported,
)

_IS_CHANNELS_LAST = {
    DataFormat.NCHW: False,
    "nchw": False,
    "ncdhw": False,
    DataFormat.NHWC: True,
    "nhwc": True,
}


@register_converter("BiasAdd")
def convert_bias_add(
    context: ConversionContext,
    x: Tensor,
    bias: Tensor,
    format: Any = None,
    *,
    data_format: Any = None,
) -> Tensor:
    layout = next((x for x in (format, data_format) if x is not None), DataFormat.NCHW)
    is_channels_last = lookup_option(_IS_CHANNELS_LAST, format=layout)
    trailing_axis_count = 0 if is_channels_last else max(context.get_rank(x) - 2, 0)
    return context.add("Add", x, context.reshape_for_broadcast(bias, trailing_axis_count))


def _transpose_matrices(context: ConversionContext, x: Tensor) -> Tensor:
    rank = context.get_rank(x)
    return context.add("Transpose", x, perm=[*range(rank - 2), rank - 1, rank - 2])


@register_converter("MatMul", "BatchMatMul", "MatMulExt", "BatchMatMulExt")
def convert_matmul(
    context: ConversionContext,
    a: Tensor,
    b: Tensor,
    transpose_a: bool = False,
    transpose_b: bool = False,
) -> Tensor:
    a = _transpose_matrices(context, a) if transpose_a else a
    b = _transpose_matrices(context, b) if transpose_b else b
    return context.add("MatMul", a, b)


@register_converter("MatMulFusion")
def convert_matmul_fusion(
    context: ConversionContext,
    a: Tensor,
    b: Tensor,
    bias: Any = None,
    *,
    transpose_a: bool = False,
    transpose_b: bool = False,
    activation_type: int = ActivationType.NONE,
) -> Tensor:
    y = convert_matmul(context, a, b, transpose_a, transpose_b)
    return convert_activation(context, context.add("Add", y, bias) if bias else y, activation_type)


@register_converter("Dense")
def convert_dense(
    context: ConversionContext, x: Tensor, w: Tensor, bias: Any = None, *, has_bias: bool = False
) -> Tensor:
    return convert_matmul_fusion(context, x, w, bias, transpose_b=context.get_rank(w) > 1)


@register_converter("ScaleFusion")
def convert_scale_fusion(
    context: ConversionContext,
    x: Tensor,
    factor: Tensor,
    bias: Any = None,
    *,
    axis: int = -1,
    activation_type: int = ActivationType.NONE,
) -> Tensor:
    """Return `x * factor + bias`, with the first axis of `factor` aligned to `axis`."""
    require_supported(range(-MAX_RANK, MAX_RANK), axis=axis)
    remaining_rank = -axis if axis < 0 else context.get_rank(x) - axis
    trailing_axes = list(range(context.get_rank(factor) - remaining_rank, 0))
    y = x
    for op_type, values in (("Mul", factor), ("Add", bias)):
        if values:
            operand = context.add("Unsqueeze", values, trailing_axes) if trailing_axes else values
            y = context.add(op_type, y, operand)
    return convert_activation(context, y, activation_type)

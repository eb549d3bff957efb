"""Converters of convolutions and transposed convolutions."""

from typing import Any

from .activations import convert_activation
from .codes import ActivationType, PadMode
from .context import (
    ConversionContext,
    Tensor,
    register_converter,
    reject_option,
    require_count,
    require_supported,
)
from .spatial import get_height_and_width, get_pad_attributes, require_channels_first

_CROSS_CORRELATION = 1
"""The only value of the attribute `mode` that MindSpore implements."""


def _get_conv_attributes(
    context: ConversionContext, stride: Any, dilation: Any, group: int
) -> dict[str, Any]:
    return {
        "strides": get_height_and_width(context, stride),
        "dilations": get_height_and_width(context, dilation),
        "group": group,
    }


@register_converter("Conv2D", "Conv2DFusion")
def convert_conv2d(
    context: ConversionContext,
    x: Tensor,
    w: Tensor,
    bias: Any = "",
    *,
    stride: Any = 1,
    dilation: Any = 1,
    group: int | None = None,
    groups: int = 1,
    pad_mode: Any = PadMode.PAD,
    pad: Any = None,
    pad_list: Any = None,
    mode: int = _CROSS_CORRELATION,
    activation_type: int = ActivationType.NONE,
    format: Any = None,
    data_format: Any = None,
) -> Tensor:
    require_channels_first(format, data_format)
    require_supported((_CROSS_CORRELATION,), mode=mode)
    attributes = _get_conv_attributes(context, stride, dilation, group or groups)
    y = context.add(
        "Conv", x, w, bias, **attributes, **get_pad_attributes(context, pad_mode, pad_list or pad)
    )
    return convert_activation(context, y, activation_type)


@register_converter("Conv2DExt")
def convert_conv2d_ext(
    context: ConversionContext,
    x: Tensor,
    w: Tensor,
    bias: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
) -> Tensor:
    require_supported((4,), rank=context.get_rank(x))
    height, width = get_height_and_width(context, padding)
    pads = height, height, width, width
    return convert_conv2d(
        context, x, w, bias or "", stride=stride, dilation=dilation, group=groups, pad=pads
    )


@register_converter("Conv2DTranspose", "Conv2DBackpropInput")
def convert_conv2d_transpose(
    context: ConversionContext,
    x: Tensor,
    w: Tensor,
    size: Any,
    *,
    pad_list: Any,
    stride: Any = 1,
    dilation: Any = 1,
    group: int | None = None,
    groups: int = 1,
    pad_mode: Any = PadMode.PAD,
    pad: Any = None,
    mode: int = _CROSS_CORRELATION,
    format: Any = None,
    data_format: Any = None,
) -> Tensor:
    """`pad_list` is the resolved `pad_mode` and `pad`. The result is cropped to `size`."""
    require_channels_first(format, data_format)
    require_supported((_CROSS_CORRELATION,), mode=mode)
    require_count("pad_list", pads := context.get_ints(pad_list), 4)
    top, _, left, _ = pads
    if min(top, left) < 0:
        reject_option("pad_list", pads, "static, non-negative padding")
    attributes = _get_conv_attributes(context, stride, dilation, group or groups)
    y = context.add(
        "ConvTranspose",
        x,
        w,
        pads=[top, left, 0, 0],
        output_padding=[n - 1 for n in attributes["strides"]],
        **attributes,
    )
    output_size = context.add("Slice", context.to_int64_vector(size), [2], [4])
    return context.add("Slice", y, [0, 0], output_size, [2, 3])

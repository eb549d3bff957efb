"""Converters of max, average and adaptive pooling."""

from typing import Any

from .activations import convert_activation
from .codes import ActivationType, PadMode, RoundMode
from .context import (
    ConversionContext,
    Tensor,
    lookup_option,
    register_converter,
    reject_option,
    require_count,
    require_supported,
)
from .spatial import get_height_and_width, get_pad_attributes, require_channels_first


def _register_pooling(op_type: str, name: str) -> None:
    @register_converter(name, f"{name}Fusion")
    def convert(
        context: ConversionContext,
        x: Tensor,
        kernel_size: Any = 1,
        strides: Any = 1,
        pad_mode: Any = PadMode.PAD,
        format: Any = None,
        *,
        data_format: Any = None,
        pad: Any = None,
        round_mode: int = RoundMode.FLOOR,
        global_: bool = False,
        activation_type: int = ActivationType.NONE,
    ) -> Tensor:
        require_channels_first(format, data_format)
        if global_:
            return convert_activation(context, context.add(f"Global{op_type}", x), activation_type)
        y = context.add(
            op_type,
            x,
            kernel_shape=get_height_and_width(context, kernel_size),
            strides=get_height_and_width(context, strides),
            ceil_mode=lookup_option({RoundMode.FLOOR: 0, RoundMode.CEIL: 1}, round_mode=round_mode),
            **get_pad_attributes(context, pad_mode, pad),
        )
        return convert_activation(context, y, activation_type)


_register_pooling("MaxPool", "MaxPool")
_register_pooling("AveragePool", "AvgPool")


def _add_unit_depth_pooling(
    context: ConversionContext,
    op_type: str,
    x: Tensor,
    kernel_size: Any,
    strides: Any,
    **attributes: Any,
) -> Tensor:
    """Convert a 3-D pooling over a depth of 1, which is how MindSpore exports padded 2-D ones."""
    require_supported((1,), depth=context.get_declared_size(x, 2))
    y = context.add(
        op_type,
        context.add("Squeeze", x, [2]),
        kernel_shape=get_height_and_width(context, kernel_size),
        strides=get_height_and_width(context, strides),
        **attributes,
    )
    return context.add("Unsqueeze", y, [2])


@register_converter("MaxPool3DWithArgmax")
def convert_max_pool_3d(
    context: ConversionContext,
    x: Tensor,
    *,
    ksize: Any,
    strides: Any,
    pads: Any,
    dilation: Any = 1,
    ceil_mode: bool = False,
    argmax_type: Any = None,
) -> tuple[Tensor, Tensor]:
    require_count("pads", all_pads := context.get_ints(pads), 3)
    depth, *spatial_pads = all_pads
    require_supported((0,), depth_padding=depth)
    attributes: dict[str, Any] = {
        "pads": spatial_pads * 2,
        "dilations": get_height_and_width(context, dilation),
        "ceil_mode": int(ceil_mode),
    }
    y = _add_unit_depth_pooling(context, "MaxPool", x, ksize, strides, **attributes)
    return y, context.add_unsupported("the indices of a MaxPool", x)


@register_converter("AvgPool3D")
def convert_avg_pool_3d(
    context: ConversionContext,
    x: Tensor,
    *,
    kernel_size: Any,
    strides: Any,
    pad_list: Any,
    pad: Any = None,
    pad_mode: Any = PadMode.PAD,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int = 0,
) -> Tensor:
    require_count("pad_list", all_pads := context.get_ints(pad_list), 6)
    front, back, *spatial_pads = all_pads
    require_supported((0,), depth_padding=front + back, divisor_override=divisor_override)
    attributes: dict[str, Any] = {
        "ceil_mode": int(ceil_mode),
        "count_include_pad": int(count_include_pad),
    }
    return _add_unit_depth_pooling(
        context,
        "AveragePool",
        x,
        kernel_size,
        strides,
        **attributes,
        **get_pad_attributes(context, pad_mode, tuple(spatial_pads)),
    )


def _get_window_attributes(
    context: ConversionContext,
    x: Tensor,
    kernel_size: Any,
    strides: Any,
    pads: Any,
    ceil_mode: bool,
) -> dict[str, Any]:
    """Return ONNX's attributes for PyTorch-style arguments: `strides` defaults to the kernel."""
    require_supported((4,), rank=context.get_rank(x))
    return {
        "kernel_shape": get_height_and_width(context, kernel_size),
        "strides": get_height_and_width(context, strides or kernel_size),
        "pads": get_height_and_width(context, tuple(context.get_ints(pads)[-2:])) * 2,
        "ceil_mode": int(ceil_mode),
    }


@register_converter("MaxPoolWithArgmaxV2", "MaxPoolWithIndices", "MaxPoolWithMask")
def convert_max_pool_with_indices(
    context: ConversionContext,
    x: Tensor,
    kernel_size: Any,
    strides: Any = None,
    pads: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    argmax_type: Any = None,
) -> tuple[Tensor, Tensor]:
    window = _get_window_attributes(context, x, kernel_size, strides, pads, ceil_mode)
    y = context.add("MaxPool", x, dilations=get_height_and_width(context, dilation), **window)
    return y, context.add_unsupported("the indices of a MaxPool", x)


@register_converter("AvgPool2D")
def convert_avg_pool_2d(
    context: ConversionContext,
    x: Tensor,
    kernel_size: Any,
    stride: Any,
    pads: Any,
    ceil_mode: bool,
    count_include_pad: bool,
    divisor_override: Any,
) -> Tensor:
    require_supported((None,), divisor_override=divisor_override)
    window = _get_window_attributes(context, x, kernel_size, stride, pads, ceil_mode)
    return context.add("AveragePool", x, count_include_pad=int(count_include_pad), **window)


@register_converter("AdaptiveMaxPool2D")
def convert_adaptive_max_pool(
    context: ConversionContext, x: Tensor, output_size: Any
) -> tuple[Tensor, Tensor]:
    require_supported(([1, 1],), output_size=get_height_and_width(context, output_size))
    return context.add("ReduceMax", x, [-2, -1]), context.add_unsupported(
        "the indices of a MaxPool", x
    )


@register_converter("AdaptiveAvgPool2D", "AdaptiveAvgPool2DExt")
def convert_adaptive_avg_pool(context: ConversionContext, x: Tensor, output_size: Any) -> Tensor:
    size = get_height_and_width(context, output_size)
    if not all(isinstance(length, int) and length > 0 for length in size):
        reject_option("output_size", size, "positive integers")
    if size == [1, 1]:
        return context.add("GlobalAveragePool", x)
    return context.add("AdaptiveAveragePool", x, size=size)

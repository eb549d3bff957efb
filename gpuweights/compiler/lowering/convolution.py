"""Conv and ConvTranspose. Constant weights arrive as `Filters`, which were packed at load time."""

import math

from ...core.arithmetic import ceil_div
from ...core.tensor_info import Shape
from ...plan.opcodes import Op, PoolingMode
from ...plan.primitives import Pooling, Window
from ...plan.views import View
from .filters import Filters, as_filters, emit_filter_packing
from .matmul import emit_gemm, validate_gemm_input
from .normalization import reshape_per_channel
from .plan_builder import PlanBuilder
from .registry import register_operator
from .windows import (
    AUTO_PADS,
    Sizes,
    compute_window,
    expand_to_2d,
    from_nhwc,
    materialize_padding,
    split_pads,
    to_nhwc,
)

# With fewer channels than this, the kernel's columns are merged into the channel axis.
_MIN_UNMERGED_CHANNELS = 16


def _emit_convolution(
    builder: PlanBuilder, image: View, window: Window, padding_after: Shape, filters: Filters
) -> View:
    """Return the convolution of `image`. Both are NHWC."""
    group_count, group_outputs, kernel_height, kernel_width, channels = filters.shape
    out_channels = group_count * group_outputs
    validate_gemm_input(image, group_count * channels)
    output_shape = (image.shape[0], *window.output_size, out_channels)
    y = builder.create_tensor(output_shape, dtype=image.dtype)
    if filters.is_depthwise:
        mode = PoolingMode.DEPTHWISE
        return builder.emit(Pooling(image, y, window, mode, filters.packed, filters.bias))
    has_few_channels = group_count == 1 and channels < _MIN_UNMERGED_CHANNELS
    if has_few_channels and not filters.is_tiled and kernel_width > 1 and window.dilations[1] == 1:
        # With explicit padding, the pixels of one kernel row are contiguous.
        image, window = materialize_padding(builder, image, window, padding_after)
        channels *= kernel_width
        shape = (*image.shape[:2], image.shape[2] - kernel_width + 1, channels)
        image = image.as_strided(shape, image.strides)
        window = window._replace(kernel_size=(kernel_height, 1))
    grouped_x = image.as_strided(
        (group_count, *image.shape[:3], channels), (channels * image.strides[3], *image.strides)
    )
    grouped_y = y.as_strided(
        (group_count, math.prod(y.shape[:3]), group_outputs), (group_outputs, out_channels, 1)
    )
    emit_gemm(builder, grouped_x, grouped_y, window, filters)
    return y


@register_operator("Conv", auto_pad=AUTO_PADS, kernel_shape=None)
def lower_conv(
    builder: PlanBuilder,
    x: View,
    weights: View | Filters,
    bias: View | None = None,
    *,
    group: int = 1,
    strides: Sizes = None,
    dilations: Sizes = None,
    pads: Sizes = None,
    auto_pad: str = "NOTSET",
) -> View:
    """Lower ONNX's Conv. As an extension, `group=0` infers the count from the channels of `x`."""
    # For tensor cores, a later copy both pads the channels and makes them adjacent.
    image = to_nhwc(builder, x, allow_strided=isinstance(weights, Filters) and weights.is_tiled)
    if isinstance(weights, Filters):
        filters = weights
    else:
        group = group or x.shape[1] // as_filters(weights, 1).shape[4]
        filters = emit_filter_packing(builder, as_filters(weights, group))
    if x.rank == 3 and filters.shape[2] != 1:
        raise ValueError(f"expected an NCHW image, found shape {x.shape}")
    kernel_shape = filters.shape[2:4] if x.rank == 4 else filters.shape[3:4]
    window, padding_after = compute_window(x, kernel_shape, strides, dilations, pads, auto_pad)
    y = from_nhwc(_emit_convolution(builder, image, window, padding_after, filters), x.rank)
    if not bias:
        return y
    return builder.emit_elementwise(y, (Op.ADD, reshape_per_channel(builder, bias, y)))


@register_operator("ConvTranspose", static=[1, 2], auto_pad=["NOTSET"], kernel_shape=None)
def lower_conv_transpose(
    builder: PlanBuilder,
    x: View,
    filters: Filters | View,
    bias: View | None = None,
    *,
    group: int = 1,
    strides: Sizes = None,
    dilations: Sizes = None,
    pads: Sizes = None,
    output_padding: Sizes = None,
) -> View:
    """Compute each phase of the stride as channels of one convolution, and interleave the phases.

    Weight planning has applied `bias`, `group` and `dilations` to `filters`.
    """
    if group < 1:
        raise ValueError(f"group={group} must be positive")
    if not isinstance(filters, Filters):
        raise NotImplementedError("ConvTranspose with weights that depend on an input's shape")
    image, spatial_rank = to_nhwc(builder, x), x.rank - 2
    strides = expand_to_2d("strides", strides, 1, spatial_rank)
    output_padding = expand_to_2d("output_padding", output_padding, 0, spatial_rank)
    crop_before, crop_after = split_pads(pads, spatial_rank)
    input_size, kernel_size = image.shape[1:3], filters.shape[2:4]
    uncropped_size = [
        (size - 1) * strides[axis] + filters.effective_kernel_size[axis] + output_padding[axis]
        for axis, size in enumerate(input_size)
    ]
    phase_size = tuple(map(ceil_div, uncropped_size, strides))
    window = Window(
        kernel_size=kernel_size,
        padding_before=tuple(size - 1 for size in kernel_size),
        output_size=phase_size,
    )
    padding_after = tuple(max(phase_size[axis] - input_size[axis], 0) for axis in (0, 1))
    y = _emit_convolution(builder, image, window, padding_after, filters)
    group_count, group_outputs = filters.shape[0], filters.shape[1] // math.prod(strides)
    y = builder.reshape(y, (*y.shape[:3], group_count, *strides, group_outputs))
    height, width = (phase_size[axis] * strides[axis] for axis in (0, 1))
    y = builder.reshape(
        y.transpose((0, 1, 4, 2, 5, 3, 6)), (x.shape[0], height, width, group_count * group_outputs)
    )
    for axis in (0, 1):
        size = uncropped_size[axis] - crop_before[axis] - crop_after[axis]
        if size < 1:
            raise ValueError(f"pads={pads} leaves no output for an image of {x.shape[2:]}")
        y = y.slice_axis(axis + 1, crop_before[axis], size)
    return from_nhwc(y, x.rank)

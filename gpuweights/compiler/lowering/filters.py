"""Packed filters, and the packing of those that are computed at run time."""

import math
from typing import NamedTuple

from ...core.dtypes import FLOAT32
from ...core.tensor_info import Shape
from ...plan.panels import iter_panel_copies
from ...plan.primitives import PackFilters
from ...plan.views import Buffer, View
from .plan_builder import PlanBuilder


class Filters(NamedTuple):
    """The filters of a convolution or a matrix product, in the layout that its kernel reads."""

    packed: View
    bias: View | None
    shape: Shape
    """(group, output, H, W, channel), with the outputs and channels of one group."""
    is_depthwise: bool = False
    is_tiled: bool = False
    """Whether the layout is that of tensor cores."""
    effective_kernel_size: Shape = ()
    """For a transposed convolution, the height and width of its dilated kernel."""


def as_filters(weights: View, group_count: int) -> View:
    """Return OIHW or OIW `weights` as a view with the axes of `Filters.shape`.

    Raises:
        ValueError: `weights` is empty, has too few axes, or does not divide into the groups.
        NotImplementedError: it has more than two spatial axes.
    """
    if weights.rank > 4:
        raise NotImplementedError(f"a kernel with {weights.rank - 2} spatial axes")
    if weights.rank < 3 or group_count < 1 or weights.shape[0] % group_count or not weights.size:
        raise ValueError(f"weights of shape {weights.shape} are invalid for group={group_count}")
    out_channels, channels, *kernel_size = weights.shape
    output_stride, channel_stride, *kernel_strides = weights.strides
    group_outputs = out_channels // group_count
    return weights.as_strided(
        (group_count, group_outputs, *[1, *kernel_size][-2:], channels),
        (group_outputs * output_stride, output_stride, *[0, *kernel_strides][-2:], channel_stride),
    )


def emit_filter_packing(builder: PlanBuilder, source: View) -> Filters:
    """Emit the packing of `source`, which has the axes of `Filters.shape`.

    The unused outputs of the last panel are left undefined, since no result depends on them.
    """
    layout = builder.backend.select_filter_layout(source.shape)
    shape = builder.check_shape_limit(layout.get_packed_shape(source.shape))
    buffer = Buffer(math.prod(shape) + layout.overrun, layout.storage)
    source = builder.to_device(builder.to_floating(source))
    packed = View.contiguous(buffer, shape, FLOAT32)
    if builder.backend.supports(primitive := PackFilters(source, packed, layout)):
        builder.emit(primitive)
    else:
        for target, part in iter_panel_copies(packed, source):
            builder.emit_copy(part, target)
    return Filters(packed, None, source.shape, is_tiled=layout.is_tiled)

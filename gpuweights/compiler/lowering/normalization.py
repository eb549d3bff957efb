"""Lowers softmax and the normalizations."""

import math
from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from ...core.tensor_info import Shape
from ...plan.opcodes import Op
from ...plan.primitives import GroupNorm, Normalization, Softmax
from ...plan.views import View, get_contiguous_strides
from .arguments import make_scalar, normalize_axis, require_floating
from .plan_builder import PlanBuilder
from .registry import register_operator


def _emit_row_primitive(
    builder: PlanBuilder,
    x: View,
    axes: Sequence[int],
    create_primitive: Callable[[View, View], Softmax | Normalization],
) -> View:
    """Emit a primitive over `x` as a matrix in which `axes` make up one row."""
    order = [*(axis for axis in x.memory_order if axis not in axes), *axes]
    y = builder.create_tensor(x.shape, order, dtype=x.dtype)
    if length := math.prod(x.shape[axis] for axis in axes):
        shape, strides = (x.size // length, length), (length, 1)
        source = builder.make_contiguous(x, order).as_strided(shape, strides)
        builder.emit(create_primitive(source, y.as_strided(shape, strides)))
    return y


@register_operator("Softmax")
def lower_softmax(builder: PlanBuilder, x: View, *, axis: int = -1) -> View:
    require_floating("Softmax", x)
    axes = [normalize_axis(axis, x.rank)]
    return _emit_row_primitive(builder, x, axes, partial(Softmax, is_logarithmic=False))


@register_operator("LogSoftmax")
def lower_log_softmax(builder: PlanBuilder, x: View, *, axis: int = -1) -> View:
    require_floating("LogSoftmax", x)
    axes = [normalize_axis(axis, x.rank)]
    return _emit_row_primitive(builder, x, axes, partial(Softmax, is_logarithmic=True))


@register_operator("LayerNormalization", stash_type=[1])
def lower_layer_norm(
    builder: PlanBuilder,
    x: View,
    scale: View,
    bias: View | None = None,
    *,
    axis: int = -1,
    epsilon: float = 1e-5,
) -> View:
    require_floating("LayerNormalization", x)
    return emit_row_normalization(builder, x, scale, bias, axis, epsilon, subtracts_mean=True)


@register_operator("RMSNormalization", stash_type=[1])
def lower_rms_norm(
    builder: PlanBuilder, x: View, scale: View, *, axis: int = -1, epsilon: float = 1e-5
) -> View:
    """Lower the operator of opset 23, whose result has the dtype of `scale`."""
    require_floating("RMSNormalization", x)
    require_floating("RMSNormalization", scale)
    y = emit_row_normalization(builder, x, scale, None, axis, epsilon, subtracts_mean=False)
    return y._replace(dtype=scale.dtype)


def emit_row_normalization(
    builder: PlanBuilder,
    x: View,
    scale: View | None,
    bias: View | None,
    axis: int,
    epsilon: float,
    *,
    subtracts_mean: bool,
) -> View:
    """Normalize `x` over the axes from `axis` on: by layer if `subtracts_mean`, else by RMS."""
    axes = range(normalize_axis(axis, x.rank), x.rank)
    scale, bias = (
        _squeeze_leading_axes(view, x.rank, len(axes))
        for view in (scale or make_scalar(1), bias or make_scalar(0))
    )
    row_shape = x.shape[axes.start :]
    is_same_for_all_rows = np.broadcast_shapes(row_shape, scale.shape, bias.shape) == row_shape
    row_scale, row_bias = (
        _materialize_parameter(builder, view, row_shape)
        for view in ((scale, bias) if is_same_for_all_rows else (make_scalar(1), make_scalar(0)))
    )
    create = partial(
        Normalization,
        scale=row_scale,
        bias=row_bias,
        epsilon=float(epsilon),
        subtracts_mean=subtracts_mean,
    )
    y = _emit_row_primitive(builder, x, axes, create)
    if is_same_for_all_rows:
        return y
    return builder.emit_elementwise(y, (Op.MUL, scale), (Op.ADD, bias))


def _materialize_parameter(builder: PlanBuilder, view: View, shape: Shape) -> View:
    """Return `view` as contiguous floats of `shape`. A host constant is broadcast on the host."""
    view = builder.to_floating(view).broadcast_to(shape)
    if view.is_host_constant and not view.is_contiguous:
        builder.check_shape_limit(shape)
        view = View.from_array(view.to_numpy())
    return builder.make_contiguous(view)


def _squeeze_leading_axes(view: View, max_rank: int, rank: int) -> View:
    """Return `view` with `rank` axes, if it has at most `max_rank` and the others have size 1."""
    if rank < view.rank <= max_rank and math.prod(view.shape[:-rank]) == 1:
        return view.transpose(range(view.rank - rank, view.rank))
    return view


def _get_channel_count(x: View) -> int:
    if x.rank < 2:
        raise ValueError(f"expected batch and channel axes, found shape {x.shape}")
    return x.shape[1]


def reshape_per_channel(builder: PlanBuilder, values: View, x: View) -> View:
    """Return `values`, one for each channel of `x`, in a shape that broadcasts against `x`."""
    return builder.reshape(values, (_get_channel_count(x), *[1] * (x.rank - 2)))


@register_operator("BatchNormalization", momentum=None, training_mode=[0])
def lower_batch_norm(
    builder: PlanBuilder,
    x: View,
    scale: View,
    bias: View,
    mean: View,
    variance: View,
    *,
    epsilon: float = 1e-5,
) -> View:
    require_floating("BatchNormalization", x)
    scale, bias, mean, variance = (
        reshape_per_channel(builder, view, x) for view in (scale, bias, mean, variance)
    )
    factor = builder.emit_elementwise(
        variance, (Op.ADD, epsilon), (Op.SQRT,), (Op.RDIV, scale), dtype=x.dtype
    )
    return builder.emit_elementwise(x, (Op.SUB, mean), (Op.MUL, factor), (Op.ADD, bias))


@register_operator("GroupNormalization", stash_type=[1])
def lower_group_norm(
    builder: PlanBuilder,
    x: View,
    scale: View,
    bias: View,
    *,
    num_groups: int = 1,
    epsilon: float = 1e-5,
) -> View:
    require_floating("GroupNormalization", x)
    channels, images = _get_channel_count(x), x.shape[0]
    if num_groups < 1 or channels % num_groups:
        raise ValueError(f"cannot split {channels} channels into {num_groups} groups")
    scale, bias = (reshape_per_channel(builder, view, x) for view in (scale, bias))

    channels_last = (0, *range(2, x.rank), 1)
    if x.size and x.transpose(channels_last).is_contiguous and not x.is_host_constant:
        y = builder.create_tensor(x.shape, channels_last, dtype=x.dtype)
        shape = images, math.prod(x.shape[2:]), num_groups, channels // num_groups
        source, target = (view.as_strided(shape, get_contiguous_strides(shape)) for view in (x, y))
        if builder.backend.supports(primitive := GroupNorm(source, target, scale, bias, epsilon)):
            scale, bias = (_materialize_parameter(builder, v, v.shape) for v in (scale, bias))
            builder.emit(primitive._replace(scale=scale, bias=bias))
            return y

    def emit_group_mean(values: View) -> View:
        # Reducing the pixels first works in any memory order, and leaves only a small array.
        means = builder.emit_reduction(values, range(2, x.rank), Op.ADD, mean=True)
        grouped = builder.reshape(means, (images, num_groups, channels // num_groups))
        group_means = builder.emit_reduction(grouped, [2], Op.ADD, mean=True)
        return builder.reshape(group_means.broadcast_to(grouped.shape), means.shape)

    centered = builder.emit_elementwise(x, (Op.SUB, emit_group_mean(x)))
    variance = emit_group_mean(builder.emit_elementwise(centered, (Op.MUL, centered)))
    factor = builder.emit_elementwise(variance, (Op.ADD, epsilon), (Op.SQRT,), (Op.RDIV, scale))
    return builder.emit_elementwise(centered, (Op.MUL, factor), (Op.ADD, bias))


@register_operator("InstanceNormalization")
def lower_instance_norm(
    builder: PlanBuilder, x: View, scale: View, bias: View, *, epsilon: float = 1e-5
) -> View:
    require_floating("InstanceNormalization", x)
    channels = _get_channel_count(x)
    return lower_group_norm(builder, x, scale, bias, num_groups=channels, epsilon=epsilon)


@register_operator("LRN")
def lower_lrn(
    builder: PlanBuilder,
    x: View,
    *,
    size: int = 1,
    alpha: float = 1e-4,
    beta: float = 0.75,
    bias: float = 1.0,
) -> View:
    require_floating("LRN", x)
    channels, spatial_padding = _get_channel_count(x), (0,) * (x.rank - 2)
    if size < 1:
        raise ValueError(f"size={size} must be positive")
    before, after = min((size - 1) // 2, channels), min(size // 2, channels)
    squares = builder.emit_elementwise(x, (Op.MUL, x))
    padding = (0, before, *spatial_padding), (0, after, *spatial_padding)
    padded = builder.emit_padding(squares, *padding, make_scalar(0), squares.memory_order)
    total = padded.slice_axis(1, 0, channels)
    for shift in range(1, before + after + 1):
        total = builder.emit_elementwise(total, (Op.ADD, padded.slice_axis(1, shift, channels)))
    base = builder.emit_elementwise(total, (Op.MUL, alpha / size), (Op.ADD, bias))
    if beta == 0.75:  # For this default, two square roots are much faster than a power.
        return builder.emit_elementwise(base, (Op.SQRT,), (Op.MUL, base), (Op.SQRT,), (Op.RDIV, x))
    return builder.emit_elementwise(base, (Op.POW, beta), (Op.RDIV, x))

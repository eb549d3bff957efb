"""Converters of normalizations and softmax."""

from typing import Any

from .context import ConversionContext, Tensor, register_converter, reject_option, require_supported
from .spatial import require_channels_first


def _append_statistics(context: ConversionContext, y: Tensor, count: int) -> tuple[Tensor, ...]:
    """Return `y` and `count` unsupported results: the statistics, which only training reads."""
    return y, *[context.add_unsupported("the statistics output of a normalization", y)] * count


@register_converter("BatchNorm")
def convert_batch_norm(
    context: ConversionContext,
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    mean: Tensor,
    variance: Tensor,
    is_training: bool = False,
    epsilon: float = 1e-5,
    momentum: float = 0.1,
    format: Any = None,
    *,
    data_format: Any = None,
) -> tuple[Tensor, ...]:
    require_channels_first(format, data_format)
    require_supported((False,), is_training=is_training)
    statistics = (context.cast_like(values, x) for values in (gamma, beta, mean, variance))
    y = context.add("BatchNormalization", x, *statistics, epsilon=epsilon)
    return _append_statistics(context, y, 4)


@register_converter("BatchNormExt")
def convert_batch_norm_ext(
    context: ConversionContext,
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    mean: Tensor,
    variance: Tensor,
    training: bool,
    momentum: float,
    epsilon: float,
) -> tuple[Tensor, ...]:
    """Unlike BatchNorm, this operator takes `momentum` before `epsilon`."""
    return convert_batch_norm(context, x, gamma, beta, mean, variance, training, epsilon)


@register_converter("LayerNorm", "LayerNormFusion")
def convert_layer_norm(
    context: ConversionContext,
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    begin_norm_axis: int = 1,
    begin_params_axis: int = 1,
    epsilon: float = 1e-7,
    *,
    elementwise_affine: bool = True,
) -> tuple[Tensor, ...]:
    """`begin_params_axis` is ignored, since the shape of `gamma` implies it."""
    require_supported((True,), elementwise_affine=elementwise_affine)
    y = context.add(
        "LayerNormalization",
        x,
        context.cast_like(gamma, x),
        context.cast_like(beta, x),
        axis=begin_norm_axis,
        epsilon=epsilon,
    )
    return _append_statistics(context, y, 2)


@register_converter("LayerNormExt")
def convert_layer_norm_ext(
    context: ConversionContext,
    x: Tensor,
    shape: Any,
    gamma: Tensor,
    beta: Tensor,
    eps: float = 1e-5,
) -> tuple[Tensor, ...]:
    return convert_layer_norm(context, x, gamma, beta, -len(context.get_ints(shape)), epsilon=eps)


@register_converter("RmsNorm")
def convert_rms_norm(
    context: ConversionContext, x: Tensor, gamma: Tensor, epsilon: float = 1e-6
) -> tuple[Tensor, ...]:
    """The normalized axes are the last ones, as many as `gamma` has."""
    if not (rank := context.get_rank(gamma)):
        raise NotImplementedError("a scalar gamma")
    y = context.add("RMSNormalization", x, context.cast_like(gamma, x), axis=-rank, epsilon=epsilon)
    return _append_statistics(context, y, 1)


@register_converter("GroupNorm")
def convert_group_norm(
    context: ConversionContext,
    x: Tensor,
    num_groups: int,
    gamma: Tensor,
    beta: Tensor,
    eps: float = 1e-5,
) -> tuple[Tensor, ...]:
    affine = (context.cast_like(values, x) for values in (gamma, beta))
    y = context.add("GroupNormalization", x, *affine, num_groups=num_groups, epsilon=eps)
    return _append_statistics(context, y, 2)


@register_converter("GroupNormFusion")
def convert_group_norm_fusion(
    context: ConversionContext,
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    *,
    num_groups: int,
    epsilon: float = 1e-5,
    affine: bool = True,
) -> tuple[Tensor, ...]:
    require_supported((True,), affine=affine)
    gamma, beta = (context.add("Reshape", values, [-1]) for values in (gamma, beta))
    return convert_group_norm(context, x, num_groups, gamma, beta, epsilon)


@register_converter("InstanceNorm")
def convert_instance_norm(
    context: ConversionContext,
    x: Tensor,
    gamma: Tensor,
    beta: Tensor,
    *,
    epsilon: float = 1e-5,
    format: Any = None,
) -> Tensor:
    require_channels_first(format)
    return context.add("InstanceNormalization", x, gamma, beta, epsilon=epsilon)


def _register_softmax(op_type: str) -> None:
    register_converter(op_type)(
        lambda context, x, axis=-1: context.add(op_type, x, axis=context.get_int(axis))
    )


_register_softmax("Softmax")
_register_softmax("LogSoftmax")


@register_converter("LogSoftmaxExt")
def convert_log_softmax_ext(
    context: ConversionContext, x: Tensor, dim: Any, dtype: Any = None
) -> Tensor:
    if dim is None:
        reject_option("dim", dim, "an axis")
    return context.add("LogSoftmax", *context.promote_operands(x), axis=context.get_int(dim))


@register_converter("L2Normalize")
def convert_l2_normalize(
    context: ConversionContext, x: Tensor, *, axis: Any = 0, epsilon: float = 1e-4
) -> Tensor:
    sum_of_squares = context.add("ReduceSumSquare", x, context.get_ints(axis))
    clamped = context.add("Max", sum_of_squares, context.cast_like(epsilon, x))
    return context.add("Div", x, context.add("Sqrt", clamped))

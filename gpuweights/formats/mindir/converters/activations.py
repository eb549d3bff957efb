"""Converters of activation functions."""

from typing import Any

from .codes import ActivationType
from .context import (
    CONVERTERS,
    ConversionContext,
    Tensor,
    lookup_option,
    register_converter,
    reject_option,
)

_ACTIVATION_OPERATORS = {
    ActivationType.RELU: "ReLU",
    ActivationType.SIGMOID: "Sigmoid",
    ActivationType.RELU6: "ReLU6",
    ActivationType.TANH: "Tanh",
    ActivationType.HSWISH: "HSwish",
    ActivationType.HSIGMOID: "HSigmoid",
    ActivationType.SWISH: "SiLU",
}
_GELU_APPROXIMATIONS = {0: "none", "none": "none", 1: "tanh", "tanh": "tanh"}
_SELU_ALPHA = 1.6732632423543772
_SELU_SCALE = 1.0507009873554805


@register_converter("Activation")
def convert_activation(
    context: ConversionContext,
    x: Tensor,
    activation_type: int = ActivationType.NONE,
    alpha: float | None = None,
    approximate: bool = False,
    min_val: float = -1,
    max_val: float = 1,
) -> Tensor:
    """Convert Lite's Activation operator, or the activation of one of its fused operators."""
    if activation_type == ActivationType.NONE:
        return x
    # `min_val` and `max_val` are saved with every type, but apply only to this one.
    if activation_type == ActivationType.HARD_TANH:
        return convert_hard_tanh(context, x, min_val, max_val)
    if activation_type == ActivationType.GELU:
        return context.add("Gelu", x, approximate="tanh" if approximate else "none")
    if activation_type == ActivationType.ELU and alpha is not None:
        return convert_elu(context, x, alpha)
    if activation_type == ActivationType.LEAKY_RELU and alpha is not None:
        return convert_leaky_relu(context, x, alpha)
    operator = lookup_option(_ACTIVATION_OPERATORS, activation_type=activation_type)
    return Tensor(CONVERTERS[operator](context, x))


@register_converter("ReLU6")
def convert_relu6(context: ConversionContext, x: Tensor) -> Tensor:
    return convert_hard_tanh(context, x, 0, 6)


@register_converter("Hardtanh")
def convert_hard_tanh(
    context: ConversionContext, x: Tensor, min_val: float = -1, max_val: float = 1
) -> Tensor:
    return context.add("Clip", x, context.cast_like(min_val, x), context.cast_like(max_val, x))


@register_converter("HSigmoid")
def convert_hard_sigmoid(context: ConversionContext, x: Tensor) -> Tensor:
    return context.add("HardSigmoid", x, alpha=1 / 6)


@register_converter("GeLU", "Gelu")
def convert_gelu(context: ConversionContext, x: Tensor) -> Tensor:
    return context.add("Gelu", x, approximate="tanh")


@register_converter("GeluExt")
def convert_gelu_ext(context: ConversionContext, x: Tensor, approximate: Any = 0) -> Tensor:
    approximation = lookup_option(_GELU_APPROXIMATIONS, approximate=approximate)
    return context.add("Gelu", x, approximate=approximation)


@register_converter("SiLU")
def convert_silu(context: ConversionContext, x: Tensor) -> Tensor:
    return context.add("Mul", x, context.add("Sigmoid", x))


@register_converter("FastGeLU")
def convert_fast_gelu(context: ConversionContext, x: Tensor) -> Tensor:
    return context.add("Mul", x, context.add("Sigmoid", context.add_affine(x, 1.702)))


@register_converter("Elu", "EluExt")
def convert_elu(context: ConversionContext, x: Tensor, alpha: float = 1) -> Tensor:
    return context.add("Elu", x, alpha=float(alpha))


@register_converter("SeLU")
def convert_selu(context: ConversionContext, x: Tensor) -> Tensor:
    return context.add_affine(convert_elu(context, x, _SELU_ALPHA), _SELU_SCALE)


@register_converter("LeakyReLUExt", "LeakyRelu")
def convert_leaky_relu(
    context: ConversionContext, x: Tensor, negative_slope: float = 0.01
) -> Tensor:
    return context.add("LeakyRelu", x, alpha=float(negative_slope))


@register_converter("PReLU")
def convert_prelu(context: ConversionContext, x: Tensor, slope: Tensor) -> Tensor:
    return context.add(
        "PRelu", x, context.reshape_for_broadcast(slope, max(context.get_rank(x) - 2, 0))
    )


@register_converter("Mish", "MishExt")
def convert_mish(context: ConversionContext, x: Tensor) -> Tensor:
    return context.add("Mul", x, context.add("Tanh", context.add("Softplus", x)))


@register_converter("Softsign")
def convert_softsign(context: ConversionContext, x: Tensor) -> Tensor:
    return context.add("Div", x, context.add_affine(context.add("Abs", x), 1, 1))


@register_converter("CeLU")
def convert_celu(context: ConversionContext, x: Tensor, alpha: float = 1) -> Tensor:
    if not alpha > 0:
        reject_option("alpha", alpha, "a positive number")
    return context.add_affine(convert_elu(context, context.add_affine(x, 1 / alpha)), alpha)


@register_converter("SoftplusExt")
def convert_softplus_ext(
    context: ConversionContext, x: Tensor, beta: float = 1, threshold: float = 20
) -> Tensor:
    if beta == 0:
        reject_option("beta", beta, "a nonzero number")
    scaled = context.add_affine(x, beta)
    is_linear = context.add("Greater", scaled, context.cast_like(threshold, x))
    return context.add(
        "Where", is_linear, x, context.add_affine(context.add("Softplus", scaled), 1 / beta)
    )


@register_converter("LogSigmoid")
def convert_log_sigmoid(context: ConversionContext, x: Tensor) -> tuple[Tensor, Tensor]:
    y = context.add("Neg", context.add("Softplus", context.add("Neg", x)))
    return y, context.add_unsupported("the buffer of a LogSigmoid", x)

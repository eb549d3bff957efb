"""Converters of arithmetic, comparisons, selection and casts."""

from typing import Any

import numpy as np

from ....core import dtypes
from ....core.dtypes import DType
from .activations import convert_activation
from .codes import ActivationType, TypeId
from .context import (
    ConversionContext,
    Tensor,
    lookup_option,
    register_converter,
    reject_option,
    require_supported,
)

_DTYPE_NAMES = {type_id: type_id.name.lower() for type_id in TypeId}
_MAX_TRIANGULAR_SIZE = 1 << 16
_SAME_NAME_OPERATORS = "Abs Ceil Cos Erf Floor Neg Reciprocal Sigmoid Sign Sin Softplus Sqrt Tanh"
_UNARY_OPERATORS = {name: name for name in _SAME_NAME_OPERATORS.split()} | {
    "ReLU": "Relu",
    "HSwish": "HardSwish",
    "LogicalNot": "Not",
}
_BINARY_OPERATORS = {
    "Add": "Add TensorAdd AddFusion ScalarAdd",
    "Sub": "Sub SubFusion ScalarSub",
    "Mul": "Mul Muls MulFusion ScalarMul",
    "Div": "Div Divs RealDiv DivFusion ScalarDiv",
    "Max": "Maximum",
    "Min": "Minimum",
    "Pow": "Pow PowTensorScalar PowScalarTensor",
    "Equal": "Equal",
    "Less": "Less",
    "Greater": "Greater",
    "LessOrEqual": "LessEqual",
    "GreaterOrEqual": "GreaterEqual",
    "And": "LogicalAnd",
    "Or": "LogicalOr",
}


def resolve_dtype(context: ConversionContext, value: Any) -> DType:
    """Return the dtype for `value`, which is a dtype or a `TypeId`."""
    if isinstance(value, np.dtype):
        return value
    return dtypes.get_dtype(lookup_option(_DTYPE_NAMES, type=context.get_number(value)))


def _register_unary(name: str, op_type: str) -> None:
    register_converter(name)(lambda context, x: context.add(op_type, *context.promote_operands(x)))


def _register_binary(op_type: str, names: str) -> None:
    @register_converter(*names.split())
    def convert(
        context: ConversionContext, a: Any, b: Any, *, activation_type: int = ActivationType.NONE
    ) -> Tensor:
        y = context.add(op_type, *context.promote_operands(a, b))
        return convert_activation(context, y, activation_type)


for _name, _op_type in _UNARY_OPERATORS.items():
    _register_unary(_name, _op_type)
for _op_type, _names in _BINARY_OPERATORS.items():
    _register_binary(_op_type, _names)


def _register_scaled_sum(op_type: str) -> None:
    @register_converter(f"{op_type}Ext", f"{op_type}Scalar")
    def convert(context: ConversionContext, a: Any, b: Any, alpha: Any = 1) -> Tensor:
        a, b, factor = context.promote_operands(a, b, alpha)
        return context.add(op_type, a, b if alpha == 1 else context.add("Mul", b, factor))


_register_scaled_sum("Add")
_register_scaled_sum("Sub")


@register_converter("AddN")
def convert_add_n(context: ConversionContext, inputs: tuple[Tensor, ...]) -> Tensor:
    return context.add("Sum", *context.promote_operands(*inputs))


@register_converter("FloorDiv", "ScalarFloorDiv")
def convert_floor_div(context: ConversionContext, a: Any, b: Any) -> Tensor:
    dtype = context.result_dtype
    if dtype is not None and dtypes.is_floating(dtype):
        return context.add("Floor", context.add("Div", *context.promote_operands(a, b)))
    a, b = context.promote_operands(a, b)
    # Integer division truncates, which is one too high where the remainder and b differ in sign.
    quotient = context.add("Div", a, b)
    remainder = context.add("Sub", a, context.add("Mul", quotient, b))
    sign_product = context.add("Mul", context.add("Sign", remainder), context.add("Sign", b))
    correction = context.add("Min", sign_product, *context.promote_operands(0))
    return context.add("Add", quotient, correction)


@register_converter("FloorMod", "RemainderTensorScalar", "RemainderTensorTensor")
def convert_floor_mod(context: ConversionContext, a: Any, b: Any) -> Tensor:
    """Support integers only: `a - floor(a / b) * b` loses precision in floating point."""
    if context.result_dtype is None or context.result_dtype.kind not in "iu":
        reject_option("dtype", str(context.result_dtype), "an integer dtype")
    left, right = context.promote_operands(a, b)
    return context.add("Sub", left, context.add("Mul", convert_floor_div(context, a, b), right))


@register_converter("SquaredDifference")
def convert_squared_difference(context: ConversionContext, a: Any, b: Any) -> Tensor:
    return convert_square(context, context.add("Sub", *context.promote_operands(a, b)))


@register_converter("Addcmul")
def convert_addcmul(
    context: ConversionContext, x: Tensor, a: Tensor, b: Tensor, value: Any
) -> Tensor:
    x, a, b, value = context.promote_operands(x, a, b, value)
    return context.add("Add", x, context.add("Mul", context.add("Mul", a, b), value))


@register_converter("Lerp")
def convert_lerp(context: ConversionContext, start: Tensor, end: Tensor, weight: Any) -> Tensor:
    start, end, weight = context.promote_operands(start, end, weight)
    return context.add("Add", start, context.add("Mul", context.add("Sub", end, start), weight))


@register_converter("Trunc")
def convert_trunc(context: ConversionContext, x: Tensor) -> Tensor:
    return context.add("Mul", context.add("Floor", context.add("Abs", x)), context.add("Sign", x))


@register_converter("IsNan")
def convert_is_nan(context: ConversionContext, x: Tensor) -> Tensor:
    return convert_not_equal(context, x, x)


@register_converter("NotEqual", "LogicalXor")
def convert_not_equal(context: ConversionContext, a: Any, b: Any) -> Tensor:
    return context.add("Not", context.add("Equal", *context.promote_operands(a, b)))


@register_converter("Select")
def convert_select(context: ConversionContext, condition: Tensor, a: Any, b: Any) -> Tensor:
    return context.add("Where", condition, *context.promote_operands(a, b))


@register_converter("MaskedFill", "MaskedFillScalar")
def convert_masked_fill(context: ConversionContext, x: Tensor, mask: Tensor, value: Any) -> Tensor:
    return convert_select(context, mask, value, x)


@register_converter("Cast", "ScalarToTensor", "TupleToTensor")
def convert_cast(
    context: ConversionContext,
    x: Any,
    dtype: Any = None,
    *,
    to: Any = None,
    DstT: Any = None,
    SrcT: Any = None,
    dst_type: Any = None,
) -> Tensor:
    """Releases name the target dtype by the argument `dtype`, by an attribute, or by both."""
    candidates = [value for value in (dtype, to, DstT, dst_type) if value is not None]
    if not candidates:
        reject_option("dtype", None, "a dtype")
    target_dtype = resolve_dtype(context, candidates[0])
    if isinstance(x, tuple) and not context.is_static(x):
        x = context.to_int64_vector(x)
    return context.add("Cast", x, to=target_dtype)


@register_converter("Square")
def convert_square(context: ConversionContext, x: Tensor) -> Tensor:
    return context.add("Mul", x, x)


@register_converter("Rsqrt")
def convert_rsqrt(context: ConversionContext, x: Tensor) -> Tensor:
    return context.add("Reciprocal", context.add("Sqrt", x))


def _register_exponential(op_type: str, *names: str) -> None:
    @register_converter(*names)
    def convert(
        context: ConversionContext,
        x: Tensor,
        *,
        base: float = -1,
        scale: float = 1,
        shift: float = 0,
    ) -> Tensor:
        require_supported((-1,), base=base)
        return context.add(
            op_type, context.add_affine(context.promote_operands(x)[0], scale, shift)
        )


_register_exponential("Exp", "Exp", "ExpFusion")
_register_exponential("Log", "Log")


@register_converter("Log1p")
def convert_log1p(context: ConversionContext, x: Tensor) -> Tensor:
    """ONNX has no Log1p, so correct `log(1 + x)` for the rounding error of the sum.

    The correction is negligible outside [-0.5, 1], and clipping makes it 0 there instead of NaN.
    """
    (x,) = context.promote_operands(x)
    one = context.cast_like(1, x)
    clipped = context.add("Clip", x, context.cast_like(-0.5, x), one)
    rounded_sum = context.add("Add", clipped, one)
    rounding_error = context.add("Sub", clipped, context.add("Sub", rounded_sum, one))
    correction = context.add("Div", rounding_error, rounded_sum)
    return context.add("Add", context.add("Log", context.add("Add", x, one)), correction)


@register_converter("PowFusion")
def convert_pow_fusion(
    context: ConversionContext, x: Tensor, exponent: Any, *, scale: float = 1, shift: float = 0
) -> Tensor:
    return context.add("Pow", context.add_affine(x, scale, shift), context.cast_like(exponent, x))


@register_converter("Round")
def convert_round(context: ConversionContext, x: Tensor, decimals: int = 0) -> Tensor:
    require_supported((0,), decimals=decimals)
    return context.add("Round", x)


@register_converter("ClampScalar", "ClipByValue", "Clip")
def convert_clamp(
    context: ConversionContext, x: Tensor, min: Any = None, max: Any = None
) -> Tensor:
    for op_type, bound in (("Max", min), ("Min", max)):
        x = x if bound is None else context.add(op_type, *context.promote_operands(x, bound))
    return x


def _register_fill_like(name: str, value: int) -> None:
    register_converter(name)(
        lambda context, x: context.add(
            "Expand", context.cast_like(value, x), context.add("Shape", x)
        )
    )


_register_fill_like("ZerosLike", 0)
_register_fill_like("OnesLike", 1)


@register_converter("FillV2")
def convert_fill(context: ConversionContext, shape: Any, value: Any) -> Tensor:
    return context.add("Expand", value, context.to_int64_vector(shape))


def _register_triangular(name: str, comparison: str) -> None:
    @register_converter(name, f"{name}Ext")
    def convert(context: ConversionContext, x: Tensor, diagonal: int = 0) -> Tensor:
        sizes = context.get_static_sizes(x, -2, -1)
        if max(sizes) > _MAX_TRIANGULAR_SIZE:
            reject_option("matrix_shape", sizes, f"sizes of at most {_MAX_TRIANGULAR_SIZE}")
        rows, columns = (np.arange(size) for size in sizes)
        matrix_mask = context.add(comparison, columns, rows[:, None] + diagonal)
        mask = context.add("Expand", matrix_mask, context.add("Shape", x))
        return context.add("Where", mask, x, context.cast_like(0, x))


_register_triangular("Tril", "LessOrEqual")
_register_triangular("Triu", "GreaterOrEqual")

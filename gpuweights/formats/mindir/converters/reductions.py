"""Converters of reductions, ArgMax and ArgMin."""

from typing import Any

from ....core.dtypes import FLOAT32, INT64, DType
from .codes import ReduceMode, TypeId
from .context import (
    ConversionContext,
    Tensor,
    lookup_option,
    register_converter,
    require_supported,
)
from .elementwise import resolve_dtype

_REDUCE_OPERATORS = {
    ReduceMode.MEAN: "ReduceMean",
    ReduceMode.MAX: "ReduceMax",
    ReduceMode.MIN: "ReduceMin",
    ReduceMode.PROD: "ReduceProd",
    ReduceMode.SUM: "ReduceSum",
    ReduceMode.SUM_SQUARE: "ReduceSumSquare",
}


def _register_reduction(op_type: str, *names: str) -> None:
    @register_converter(*names)
    def convert(
        context: ConversionContext,
        x: Tensor,
        axis: Any = (),
        keep_dims: bool = False,
        skip_mode: Any = None,
    ) -> Tensor:
        """Newer operators pass a dtype as `skip_mode`; the declared result dtype repeats it."""
        if skip_mode is True and (axis is None or not context.get_ints(axis)):
            return x
        is_logical = context.result_dtype is not None and context.result_dtype.kind == "b"
        operand = context.cast_to(x, FLOAT32) if is_logical else context.promote_operands(x)[0]
        y = _add_reduction(context, op_type, operand, axis, keep_dims)
        return context.add("Cast", y, to=context.result_dtype) if is_logical else y


_register_reduction("ReduceSum", "ReduceSum", "SumExt")
_register_reduction("ReduceMean", "ReduceMean", "MeanExt")
_register_reduction("ReduceProd", "ReduceProd", "ProdExt")
_register_reduction("ReduceMax", "ReduceMax", "ReduceAny", "Max")
_register_reduction("ReduceMin", "ReduceMin", "ReduceAll", "Min")


@register_converter("ReduceFusion")
def convert_reduce_fusion(
    context: ConversionContext,
    x: Tensor,
    axes: Any = (),
    *,
    mode: int = ReduceMode.MEAN,
    keep_dims: bool = False,
    coeff: float = 1,
    reduce_to_end: bool = False,
    skip_mode: bool = False,
) -> Tensor:
    require_supported((0, 1), coeff=coeff)
    require_supported((False,), reduce_to_end=reduce_to_end, skip_mode=skip_mode)
    return _add_reduction(context, lookup_option(_REDUCE_OPERATORS, mode=mode), x, axes, keep_dims)


def _add_reduction(
    context: ConversionContext, op_type: str, x: Tensor, axis: Any, keep_dims: bool
) -> Tensor:
    """Reduce `x` over `axis`; over all axes if `axis` is None or empty."""
    axes = [] if axis is None else context.get_ints(axis)
    inputs = (x, axes) if axes else (x,)
    return context.add(op_type, *inputs, keepdims=int(keep_dims))


@register_converter("LinalgVectorNorm")
def convert_vector_norm(
    context: ConversionContext,
    x: Tensor,
    ord: float = 2,
    dim: Any = None,
    keepdim: bool = False,
    dtype: Any = None,
) -> Tensor:
    op_type = lookup_option({1: "ReduceL1", 2: "ReduceL2"}, ord=ord)
    return _add_reduction(context, op_type, context.promote_operands(x)[0], dim, keepdim)


@register_converter("Var")
def convert_var(
    context: ConversionContext,
    x: Tensor,
    dim: Any = None,
    correction: int = 1,
    keepdim: bool = False,
) -> Tensor:
    axes = ([] if dim is None else context.get_ints(dim)) or list(range(context.get_rank(x)))
    sizes = context.add("Gather", context.add("Shape", x), axes)
    element_count = context.add("ReduceProd", sizes, keepdims=0)
    degrees_of_freedom = context.add("Max", context.add("Sub", element_count, int(correction)), 0)
    divisor = context.add("CastLike", degrees_of_freedom, x)
    centered = context.add("Sub", x, _add_reduction(context, "ReduceMean", x, dim, keep_dims=True))
    sum_of_squares = _add_reduction(context, "ReduceSumSquare", centered, dim, keepdim)
    return context.add("Div", sum_of_squares, divisor)


@register_converter("Std")
def convert_std(
    context: ConversionContext,
    x: Tensor,
    dim: Any = None,
    correction: int = 1,
    keepdim: bool = False,
) -> Tensor:
    return context.add("Sqrt", convert_var(context, x, dim, correction, keepdim))


@register_converter("ReduceStd")
def convert_reduce_std(
    context: ConversionContext,
    x: Tensor,
    axis: Any = (),
    unbiased: bool = True,
    keep_dims: bool = False,
) -> tuple[Tensor, Tensor]:
    deviation = convert_std(context, x, axis, int(unbiased), keep_dims)
    return deviation, _add_reduction(context, "ReduceMean", x, axis, keep_dims)


def _register_arg_reductions(extremum: str) -> None:
    """Register the operators that return the index of the "Max" or "Min" `extremum`."""

    def add_index(
        context: ConversionContext, x: Tensor, axis: int | None, keep_dims: bool, dtype: DType
    ) -> Tensor:
        if axis is None:
            require_supported((False,), keepdim=keep_dims)
            x, axis = context.add("Reshape", x, [-1]), 0
        index = context.add(f"Arg{extremum}", x, axis=axis, keepdims=int(keep_dims))
        return context.add("Cast", index, to=dtype)

    @register_converter(f"Arg{extremum.lower()}")
    def convert_arg(
        context: ConversionContext,
        x: Tensor,
        axis: int | None = -1,
        output_type: Any = TypeId.INT32,
    ) -> Tensor:
        return add_index(context, x, axis, False, resolve_dtype(context, output_type))

    @register_converter(f"Arg{extremum}Ext")
    def convert_arg_ext(
        context: ConversionContext, x: Tensor, dim: int | None = None, keepdim: bool = False
    ) -> Tensor:
        return add_index(context, x, dim, keepdim, INT64)

    @register_converter(f"Arg{extremum}WithValue")
    def convert_index_and_value(
        context: ConversionContext, x: Tensor, axis: int = 0, keep_dims: bool = False
    ) -> tuple[Tensor, Tensor]:
        dtype = INT64 if context.first_result_dtype is None else context.first_result_dtype
        index = add_index(context, x, axis, keep_dims, dtype)
        return index, context.add(f"Reduce{extremum}", x, [axis], keepdims=int(keep_dims))

    @register_converter(f"{extremum}Dim")
    def convert_value_and_index(
        context: ConversionContext, x: Tensor, dim: int, keepdim: bool = False
    ) -> tuple[Tensor, Tensor]:
        value = context.add(f"Reduce{extremum}", x, [dim], keepdims=int(keepdim))
        return value, add_index(context, x, dim, keepdim, INT64)


_register_arg_reductions("Max")
_register_arg_reductions("Min")

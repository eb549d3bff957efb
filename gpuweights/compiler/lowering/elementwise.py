"""Lowers arithmetic, comparisons, activations, selection and casts."""

import functools

import numpy as np

from ...core.dtypes import FLOAT32, INT64, DType, is_floating
from ...plan.opcodes import COMPARISON_OPCODES, SWAPPED_OPCODES, Op
from ...plan.views import Storage, View
from .arguments import require_floating
from .folding import HostFunction, divide, fold_elementwise
from .plan_builder import BOOL, InstructionFields, PlanBuilder
from .registry import register_operator

_NEGATE: InstructionFields = (Op.MUL, -1)


def get_common_dtype(*views: View) -> DType:
    """Return the dtype of a result: NumPy's promotion, but with integers yielding to floats."""
    dtypes = {view.dtype for view in views}
    floats = set(filter(is_floating, dtypes))
    if len(floats or dtypes) == 1:
        return (floats or dtypes).pop()
    if floats:
        return np.result_type(FLOAT32, *(dtype for dtype in floats if dtype.kind == "f"))
    return np.result_type(*dtypes)


def _has_mixed_signedness(a: View, b: View) -> bool:
    """Return whether neither integer compute type holds the values of both `a` and `b`."""
    storages = a.storage, b.storage
    return Storage.UINT64 in storages and any(x.is_signed_integer for x in storages)


def _coerce_operand(builder: PlanBuilder, op_type: str, x: View, operand: View) -> View:
    """Return `operand` in a type with which an integer `x` is computed exactly, or refuse it."""
    if x.storage.is_floating:
        return operand
    if not operand.storage.is_floating and not _has_mixed_signedness(x, operand):
        return operand
    if operand.is_host_constant and (is_floating(operand.dtype) or operand.dtype.kind == "i"):
        values, is_unsigned = operand.to_numpy().astype(np.float64), x.storage is Storage.UINT64
        if (values == np.floor(values)).all() and not (is_unsigned and (values < 0).any()):
            return lower_cast(builder, operand, to=x.dtype if is_unsigned else INT64)
    raise NotImplementedError(f"{op_type} of {x.dtype} with an operand of {operand.dtype}")


def _register_binary(op_type: str, opcode: Op, function: HostFunction) -> None:
    is_comparison = opcode in COMPARISON_OPCODES

    def lower_pair(builder: PlanBuilder, a: View, b: View) -> View:
        if op_type in ("And", "Or"):
            a, b = lower_cast(builder, a, to=BOOL), lower_cast(builder, b, to=BOOL)
        dtype = BOOL if is_comparison else get_common_dtype(a, b)
        if opcode == Op.SUB and dtype == BOOL:
            raise NotImplementedError(f"{op_type} of {dtype}")
        if opcode == Op.DIV and dtype.kind in "biu" and b.is_host_constant:
            builder.check_shape_limit(b.shape)
            if not b.to_numpy().all():
                raise ValueError(f"Div of {dtype} has a constant divisor of 0")
        if a.is_host_constant and b.is_host_constant:
            return fold_elementwise(builder, function, dtype, a, b)
        if a.is_host_constant:
            y = builder.emit_elementwise(b, (SWAPPED_OPCODES[opcode], a), dtype=dtype)
        else:
            y = builder.emit_elementwise(a, (opcode, b), dtype=dtype)
        if is_comparison and _has_mixed_signedness(a, b):
            # They were compared as uint64, which is wrong only where the signed one is negative.
            signed, example = (a, (-1, 0)) if a.storage.is_signed_integer else (b, (0, -1))
            is_negative = builder.emit_elementwise(signed, (Op.LESS, 0), dtype=BOOL)
            result = View.from_array(function(*example))
            y = builder.emit_elementwise(y, (Op.RSELECT, result, is_negative))
        return y

    @register_operator(op_type, folds=True)
    def lower_binary(builder: PlanBuilder, *inputs: View) -> View:
        return functools.reduce(functools.partial(lower_pair, builder), inputs)


_register_binary("Add", Op.ADD, np.add)
_register_binary("Sum", Op.ADD, np.add)
_register_binary("Sub", Op.SUB, np.subtract)
_register_binary("Mul", Op.MUL, np.multiply)
_register_binary("Div", Op.DIV, divide)
_register_binary("Max", Op.MAXIMUM, np.maximum)
_register_binary("Min", Op.MINIMUM, np.minimum)
_register_binary("Equal", Op.EQUAL, np.equal)
_register_binary("Less", Op.LESS, np.less)
_register_binary("Greater", Op.GREATER, np.greater)
_register_binary("LessOrEqual", Op.LESS_EQUAL, np.less_equal)
_register_binary("GreaterOrEqual", Op.GREATER_EQUAL, np.greater_equal)
_register_binary("And", Op.MINIMUM, np.logical_and)
_register_binary("Or", Op.MAXIMUM, np.logical_or)


def _register_unary(
    op_type: str,
    *instructions: InstructionFields,
    function: HostFunction | None = None,
    exact_kinds: str = "",
    identity_kinds: str = "",
) -> None:
    """Register an operator of one input, which `function` folds if it is given.

    Beside floats, it accepts the dtype kinds in `exact_kinds`, and returns those in
    `identity_kinds` unchanged.
    """

    @register_operator(op_type, folds=function is not None)
    def lower_unary(builder: PlanBuilder, x: View) -> View:
        if x.dtype.kind in identity_kinds:
            return x
        if x.dtype.kind not in exact_kinds:
            require_floating(op_type, x)
        if function and x.is_host_constant:
            return fold_elementwise(builder, function, x.dtype, x)
        return builder.emit_elementwise(x, *instructions)


_register_unary("Relu", (Op.MAXIMUM, 0), exact_kinds="i", identity_kinds="bu")
_register_unary("Neg", _NEGATE, function=np.negative, exact_kinds="iu")
_register_unary("Not", (Op.EQUAL, 0), function=np.logical_not, exact_kinds="biu")
_register_unary("Abs", (Op.ABS,), function=np.abs, exact_kinds="i", identity_kinds="bu")
_register_unary("Floor", (Op.FLOOR,), function=np.floor, identity_kinds="biu")
_register_unary("Ceil", _NEGATE, (Op.FLOOR,), _NEGATE, function=np.ceil, identity_kinds="biu")
_register_unary("Round", (Op.ROUND,), function=np.rint, identity_kinds="biu")
_register_unary("Sqrt", (Op.SQRT,), function=np.sqrt)
_register_unary("Reciprocal", (Op.RDIV, 1), function=np.reciprocal)
for _op_type in ("Exp", "Log", "Sin", "Cos", "Tanh", "Sigmoid", "Erf"):
    _register_unary(_op_type, (Op[_op_type.upper()],))


@register_operator("Pow")
def lower_pow(builder: PlanBuilder, x: View, exponent: View) -> View:
    """An integer to a negative power is truncated toward zero, as a quotient is."""
    if x.dtype.kind not in "iu":
        require_floating("Pow", x)
    exponent = _coerce_operand(builder, "Pow", x, exponent)
    special_cases: dict[float, list[InstructionFields]] = {
        2: [(Op.MUL, x)],
        3: [(Op.MUL, x), (Op.MUL, x)],
        0.5: [(Op.SQRT,)],
        -0.5: [(Op.SQRT,), (Op.RDIV, 1)],
    }
    is_scalar = exponent.is_host_constant and exponent.size == 1 and exponent.rank <= x.rank
    if is_scalar and (instructions := special_cases.get(exponent.to_numpy().item())):
        return builder.emit_elementwise(x, *instructions)
    return builder.emit_elementwise(x, (Op.POW, exponent))


@register_operator("Sign")
def lower_sign(builder: PlanBuilder, x: View) -> View:
    is_negative = builder.emit_elementwise(x, (Op.LESS, 0))
    zero_or_nan = builder.emit_elementwise(x, (Op.MAXIMUM, 0), (Op.MINIMUM, 0))
    return builder.emit_elementwise(
        x, (Op.GREATER, 0), (Op.SUB, is_negative), (Op.ADD, zero_or_nan)
    )


@register_operator("IsNaN")
def lower_is_nan(builder: PlanBuilder, x: View) -> View:
    return builder.emit_elementwise(x, (Op.EQUAL, x), (Op.EQUAL, 0), dtype=BOOL)


@register_operator("Clip")
def lower_clip(
    builder: PlanBuilder, x: View, low: View | None = None, high: View | None = None
) -> View:
    bounds = ((Op.MAXIMUM, low), (Op.MINIMUM, high))
    return builder.emit_elementwise(
        x, *((op, _coerce_operand(builder, "Clip", x, bound)) for op, bound in bounds if bound)
    )


@register_operator("LeakyRelu")
def lower_leaky_relu(builder: PlanBuilder, x: View, *, alpha: float = 0.01) -> View:
    require_floating("LeakyRelu", x)
    return builder.emit_elementwise(x, (Op.PRELU, alpha))


@register_operator("PRelu")
def lower_prelu(builder: PlanBuilder, x: View, slope: View) -> View:
    return builder.emit_elementwise(x, (Op.PRELU, _coerce_operand(builder, "PRelu", x, slope)))


@register_operator("Elu")
def lower_elu(builder: PlanBuilder, x: View, *, alpha: float = 1.0) -> View:
    require_floating("Elu", x)
    return builder.emit_elementwise(x, (Op.ELU, alpha))


@register_operator("Gelu", approximate=("none", "tanh"))
def lower_gelu(builder: PlanBuilder, x: View, *, approximate: str = "none") -> View:
    require_floating("Gelu", x)
    return builder.emit_elementwise(x, (Op.GELU_TANH if approximate == "tanh" else Op.GELU,))


@register_operator("HardSigmoid")
def lower_hard_sigmoid(
    builder: PlanBuilder, x: View, *, alpha: float = 0.2, beta: float = 0.5
) -> View:
    require_floating("HardSigmoid", x)
    return builder.emit_elementwise(
        x, (Op.MUL, alpha), (Op.ADD, beta), (Op.MAXIMUM, 0), (Op.MINIMUM, 1)
    )


@register_operator("HardSwish")
def lower_hard_swish(builder: PlanBuilder, x: View) -> View:
    require_floating("HardSwish", x)
    return builder.emit_elementwise(lower_hard_sigmoid(builder, x, alpha=1 / 6), (Op.MUL, x))


@register_operator("Softplus")
def lower_softplus(builder: PlanBuilder, x: View) -> View:
    require_floating("Softplus", x)
    positive_part = builder.emit_elementwise(x, (Op.MAXIMUM, 0))
    return builder.emit_elementwise(
        x, (Op.ABS,), _NEGATE, (Op.EXP,), (Op.LOG1P,), (Op.ADD, positive_part)
    )


@register_operator("Where", folds=True)
def lower_where(builder: PlanBuilder, condition: View, a: View, b: View) -> View:
    dtype, condition = get_common_dtype(a, b), lower_cast(builder, condition, to=BOOL)
    if condition.is_host_constant and a.is_host_constant and b.is_host_constant:
        return fold_elementwise(builder, np.where, dtype, condition, a, b)
    if a.is_host_constant:
        return builder.emit_elementwise(b, (Op.RSELECT, a, condition), dtype=dtype)
    return builder.emit_elementwise(a, (Op.SELECT, b, condition), dtype=dtype)


# `saturate` applies only to casts to float8, which are unsupported.
@register_operator("Cast", folds=True, saturate=None)
def lower_cast(builder: PlanBuilder, x: View, *, to: DType = FLOAT32) -> View:
    """`to` is a NumPy dtype, and not ONNX's code for it."""
    if to == x.dtype:
        return x
    if (to.kind not in "biuf" and to.name != "bfloat16") or to.name.startswith("float8"):
        raise NotImplementedError(f"a cast to {to}")
    if x.is_host_constant:
        return fold_elementwise(builder, np.asarray, to, x)
    if to == FLOAT32 and x.storage.is_floating:
        return x._replace(dtype=to)
    if to.name in ("float16", "bfloat16"):
        # The result may be stored as float32, so the store would not round it.
        return builder.emit_elementwise(x, (Op.CAST, Storage[to.name.upper()]), dtype=to)
    return builder.emit_elementwise(x, dtype=to)


@register_operator("CastLike", folds=True)
def lower_cast_like(builder: PlanBuilder, x: View, reference: View) -> View:
    return lower_cast(builder, x, to=reference.dtype)

"""Scaled dot-product attention, which the pass `fuse_attention` recognizes."""

import math

import numpy as np

from ...core import dtypes
from ...core.dtypes import DType
from ...plan.opcodes import Op
from ...plan.primitives import Attention
from ...plan.views import View
from .arguments import make_scalar
from .elementwise import get_common_dtype, lower_cast, lower_is_nan
from .matmul import lower_matmul
from .normalization import lower_softmax
from .plan_builder import BOOL, InstructionFields, PlanBuilder
from .registry import register_operator


@register_operator("FusedAttention")
def lower_attention(
    builder: PlanBuilder,
    queries: View,
    transposed_keys: View,
    values: View,
    mask: View | None = None,
    condition: View | None = None,
    query_factor: View | None = None,
    key_factor: View | None = None,
    *,
    scale: float = 1.0,
    axis: int = -1,
    fills_if: int = 1,
    fill_value: float = 0.0,
    zeroes_nan: int = 0,
    probability_dtype: DType | None = None,
) -> View:
    """Emit one primitive if the back end supports these shapes, or else its decomposition.

    `plan.primitives.Attention` defines the arguments. The queries and the keys are first multiplied
    by their factors, and the probabilities are cast to `probability_dtype`.
    """
    queries, query_scale = _apply_factor(builder, queries, query_factor)
    transposed_keys, key_scale = _apply_factor(builder, transposed_keys, key_factor)
    scale *= query_scale * key_scale
    mask = mask and builder.to_floating(mask)
    condition = condition and lower_cast(builder, condition, to=BOOL)
    dtype = queries.dtype if probability_dtype is None else probability_dtype
    if axis in (-1, queries.rank - 1) and 0 < scale < math.inf:
        primitive = _create_primitive(builder, queries, transposed_keys, values, mask, condition)
        if primitive and builder.backend.supports(primitive):
            primitive = primitive._replace(
                scale=scale,
                fills_if=bool(fills_if),
                fill_value=fill_value,
                zeroes_nan=bool(zeroes_nan),
            )
            return builder.reshape(builder.emit(primitive), queries.shape)._replace(dtype=dtype)
    instructions: list[InstructionFields] = [(Op.MUL, scale)]
    if condition:
        opcode = Op.RSELECT if fills_if else Op.SELECT
        instructions.append((opcode, make_scalar(fill_value), condition))
    if mask:
        instructions.append((Op.ADD, mask))
    scores = lower_matmul(builder, queries, transposed_keys)
    weights = lower_softmax(builder, builder.emit_elementwise(scores, *instructions), axis=axis)
    if zeroes_nan:
        is_nan = lower_is_nan(builder, weights)
        weights = builder.emit_elementwise(weights, (Op.RSELECT, make_scalar(0), is_nan))
    return lower_matmul(builder, lower_cast(builder, weights, to=dtype), values)


def _apply_factor(builder: PlanBuilder, x: View, factor: View | None) -> tuple[View, float]:
    """Return a view and a scalar whose product is `x * factor`."""
    if not factor:
        return x, 1.0
    dtype = get_common_dtype(x, factor)
    is_scalar = factor.is_host_constant and factor.size == 1 and factor.rank <= x.rank
    if is_scalar and dtypes.is_floating(factor.dtype):
        value = float(factor.to_numpy().item())
        if dtypes.is_floating(x.dtype) and dtype == x.dtype and 0 < value < math.inf:
            return x, value
    return builder.emit_elementwise(x, (Op.MUL, factor), dtype=dtype), 1.0


def _create_primitive(
    builder: PlanBuilder,
    q: View,
    transposed_keys: View,
    v: View,
    mask: View | None,
    condition: View | None,
) -> Attention | None:
    """Return None unless the operands have one batch shape, one head size and at most 4 axes."""
    views = q, transposed_keys, v
    if not all(2 <= x.rank <= 4 and x.size and dtypes.is_floating(x.dtype) for x in views):
        return None
    q, k, v = (builder.to_device(x).broadcast_to((1, 1, *x.shape)[-4:]) for x in views)
    k = k.transpose((0, 1, 3, 2))
    if k.shape != v.shape or (*q.shape[:2], k.shape[2], q.shape[3]) != k.shape:
        return None
    scores_shape = (*q.shape[:3], k.shape[2])
    masks = [x for x in (mask, condition) if x]
    if np.broadcast_shapes(scores_shape, *(x.shape for x in masks)) != scores_shape:
        return None
    if max(x.rank for x in (*views, *masks)) > views[0].rank:
        return None
    # Tokens before heads: the order in which the output projection reads the result.
    y = builder.create_tensor(q.shape, (0, 2, 1, 3), dtype=q.dtype)
    mask, condition = (
        x and builder.to_device(x).broadcast_to(scores_shape) for x in (mask, condition)
    )
    return Attention(q, k, v, y, scale=1.0, mask=mask, condition=condition)

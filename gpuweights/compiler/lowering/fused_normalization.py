"""Lowers the normalizations that the pass `fuse_normalization` recognizes."""

from collections.abc import Sequence

from ...core.dtypes import is_floating
from ...core.tensor_info import Shape
from ...plan.opcodes import Op
from ...plan.views import View, get_contiguous_strides
from .arguments import make_scalar, normalize_axes, require_floating, require_length
from .elementwise import get_common_dtype
from .movement import lower_reshape
from .normalization import emit_row_normalization, lower_group_norm, lower_instance_norm
from .plan_builder import PlanBuilder
from .registry import register_operator


def _emit_affine(builder: PlanBuilder, x: View, scale: View | None, bias: View | None) -> View:
    for opcode, operand in ((Op.MUL, scale), (Op.ADD, bias)):
        if operand:
            x = builder.emit_elementwise(x, (opcode, operand), dtype=get_common_dtype(x, operand))
    return x


@register_operator("FusedNormalization", static=[1])
def lower_fused_normalization(
    builder: PlanBuilder,
    x: View,
    epsilon: View,
    scale: View | None = None,
    bias: View | None = None,
    *,
    axes: Sequence[int] = (-1,),
    subtracts_mean: int = 0,
) -> View:
    """Emit one primitive if `axes` are the last ones, or else the decomposition."""
    require_floating("ReduceMean", x)
    require_floating("FusedNormalization", epsilon)
    require_length("epsilon", epsilon, 1)
    if not axes:
        raise ValueError("axes must not be empty")
    axes, epsilon_value = sorted(normalize_axes(axes, x.rank)), float(epsilon.to_numpy().item())
    if axes == list(range(axes[0], x.rank)):
        y = emit_row_normalization(
            builder, x, scale, bias, axes[0], epsilon_value, subtracts_mean=bool(subtracts_mean)
        )
        return y._replace(dtype=get_common_dtype(x, epsilon, *filter(None, (scale, bias))))
    if subtracts_mean:
        mean = builder.emit_reduction(x, axes, Op.ADD, mean=True)
        x = builder.emit_elementwise(x, (Op.SUB, mean))
    squares = builder.emit_elementwise(x, (Op.MUL, x))
    mean_square = builder.emit_reduction(squares, axes, Op.ADD, mean=True)
    root = builder.emit_elementwise(mean_square, (Op.ADD, epsilon_value), (Op.SQRT,))
    y = builder.emit_elementwise(x, (Op.DIV, root), dtype=get_common_dtype(x, epsilon))
    return _emit_affine(builder, y, scale, bias)


@register_operator("FusedGroupNorm", static=[1, 2])
def lower_fused_group_norm(
    builder: PlanBuilder,
    x: View,
    output_shape: View,
    grouped_shape: View,
    scale: View | None = None,
    bias: View | None = None,
    *,
    num_groups: int = 1,
    epsilon: float = 1e-5,
) -> View:
    """Emit a group normalization if the shapes describe one, or else the original nodes."""
    if num_groups < 1:
        raise ValueError(f"num_groups={num_groups} must be positive")

    def resolve_shape(shape: View) -> Shape:
        # Reshaping a contiguous view emits nothing.
        contiguous = x.as_strided(x.shape, get_contiguous_strides(x.shape))
        return lower_reshape(builder, contiguous, shape).shape

    if (
        x.rank > 2
        and x.size
        and not x.shape[1] % num_groups
        and resolve_shape(grouped_shape)[:2] == (x.shape[0], num_groups)
        and resolve_shape(output_shape) == x.shape
    ):
        channel_shape = (x.shape[1], *[1] * (x.rank - 2))
        parameters = [view for view in (scale, bias) if view]
        is_per_channel = all(
            view.shape in (channel_shape, (1, *channel_shape)) and is_floating(view.dtype)
            for view in parameters
        )
        affine = [
            view if view and is_per_channel else make_scalar(default).broadcast_to(channel_shape)
            for view, default in ((scale, 1), (bias, 0))
        ]
        y = lower_group_norm(builder, x, *affine, num_groups=num_groups, epsilon=epsilon)
        if is_per_channel:
            return y._replace(dtype=get_common_dtype(x, *parameters))
    else:
        grouped = lower_reshape(builder, x, grouped_shape)
        ones, zeros = (make_scalar(value).broadcast_to((num_groups,)) for value in (1, 0))
        normalized = lower_instance_norm(builder, grouped, ones, zeros, epsilon=epsilon)
        y = lower_reshape(builder, normalized, output_shape)
    return _emit_affine(builder, y, scale, bias)

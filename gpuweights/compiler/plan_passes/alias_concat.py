"""The plan pass that lets a convolution write directly into its slice of a concatenation."""

from collections.abc import Sequence

from ...plan.primitives import Convolution, Elementwise, Primitive, Step
from ...plan.views import View, covers_buffer, merge_axes
from .fusion import apply_fusion_rule


def alias_concat(steps: Sequence[Step], outputs: Sequence[View]) -> list[Step]:
    """Return `steps` without the copies from a convolution's result to a slice of channels."""
    fused = apply_fusion_rule(steps, outputs, _redirect_output)
    return [(step.layer, step.primitive) for step in fused]


def _redirect_output(producer: Primitive, copy: Elementwise) -> Convolution | None:
    # A residual must have the strides of the result.
    if not isinstance(producer, Convolution) or producer.residual:
        return None
    if copy.instructions or not covers_buffer(copy.x) or not copy.y.storage.is_floating:
        return None
    groups, pixels, out_channels = producer.y.shape
    match merge_axes((copy.x, copy.y)):
        case [[rows, source_stride, target_stride], [columns, 1, 1]] if (
            groups == 1 and rows == pixels and source_stride == columns == out_channels
        ):
            return producer._replace(y=copy.y.as_strided(producer.y.shape, (0, target_stride, 1)))
    return None

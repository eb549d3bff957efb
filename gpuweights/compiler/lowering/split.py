"""Split, whose results are views of its input."""

import itertools

from ...core.arithmetic import ceil_div
from ...plan.views import View
from .arguments import normalize_axis, require_length
from .plan_builder import PlanBuilder
from .registry import register_operator


@register_operator("Split", static=[1], folds=True, max_outputs=None)
def lower_split(
    builder: PlanBuilder, x: View, split: View | None = None, *, axis: int = 0, num_outputs: int = 1
) -> tuple[View, ...]:
    """Return `num_outputs` consecutive slices of `x` along `axis`.

    `split` gives their sizes. By default the sizes are equal, and the last may be smaller.
    """
    axis = normalize_axis(axis, x.rank)
    length = x.shape[axis]
    if split:
        require_length("split", split, num_outputs)
        if split.dtype.kind not in "iu":
            raise ValueError(f"split must hold integers, not {split.dtype}")
        sizes = split.to_numpy().ravel().tolist()
    else:
        sizes = [ceil_div(length, num_outputs)] * (num_outputs - 1)
        sizes.append(length - sum(sizes))
    if min(sizes) < 0 or sum(sizes) != length:
        raise ValueError(f"cannot split axis {axis} of shape {x.shape} into the sizes {sizes}")
    starts = itertools.accumulate(sizes[:-1], initial=0)
    return tuple(x.slice_axis(axis, start, size) for start, size in zip(starts, sizes, strict=True))

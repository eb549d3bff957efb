"""Lowers the operators that move elements without changing them. Most result in views."""

import math
from collections.abc import Sequence
from typing import Literal

import numpy as np

from ...core.dtypes import INT64
from ...plan.views import View, get_storage
from .arguments import get_integers, normalize_axes, normalize_axis, require_length
from .elementwise import get_common_dtype
from .plan_builder import PlanBuilder
from .registry import register_operator

_NUMPY_PAD_MODES: dict[str, Literal["reflect", "edge", "wrap"]] = {
    "reflect": "reflect",
    "edge": "edge",
    "wrap": "wrap",
}


@register_operator("Identity", folds=True)
def lower_identity(builder: PlanBuilder, x: View) -> View:
    return x


@register_operator("Shape", folds=True)
def lower_shape(builder: PlanBuilder, x: View, *, start: int = 0, end: int | None = None) -> View:
    return View.from_array(np.array(x.shape[start:end], INT64))


@register_operator("Reshape", static=[1], folds=True)
def lower_reshape(builder: PlanBuilder, x: View, shape: View, *, allowzero: int = 0) -> View:
    sizes = get_integers(shape)
    if not allowzero:
        if 0 in sizes[x.rank :]:
            raise ValueError(f"shape={sizes} copies an axis that the input shape {x.shape} lacks")
        sizes = [size or x.shape[axis] for axis, size in enumerate(sizes)]
    if -1 in sizes:
        sizes[sizes.index(-1)] = x.size // (abs(math.prod(sizes)) or 1)
    return builder.reshape(x, tuple(sizes))


@register_operator("Flatten", folds=True)
def lower_flatten(builder: PlanBuilder, x: View, *, axis: int = 1) -> View:
    split = axis if axis == x.rank else normalize_axis(axis, x.rank)
    return builder.reshape(x, (math.prod(x.shape[:split]), math.prod(x.shape[split:])))


@register_operator("Squeeze", static=[1], folds=True)
def lower_squeeze(builder: PlanBuilder, x: View, axes: View | None = None) -> View:
    unit_axes = [axis for axis, size in enumerate(x.shape) if size == 1]
    removed_axes = normalize_axes(get_integers(axes), x.rank) if axes else unit_axes
    if not set(removed_axes) <= set(unit_axes):
        raise ValueError(f"axes={removed_axes} must all have size 1 in the shape {x.shape}")
    return x.transpose([axis for axis in range(x.rank) if axis not in removed_axes])


@register_operator("Unsqueeze", static=[1], folds=True)
def lower_unsqueeze(builder: PlanBuilder, x: View, axes: View) -> View:
    rank = x.rank + axes.size
    new_axes, sizes = normalize_axes(get_integers(axes), rank), iter(x.shape)
    return builder.reshape(x, tuple(1 if n in new_axes else next(sizes) for n in range(rank)))


@register_operator("Transpose", folds=True)
def lower_transpose(builder: PlanBuilder, x: View, *, perm: Sequence[int] | None = None) -> View:
    order = range(x.rank)[::-1] if perm is None else normalize_axes(perm, x.rank)
    if len(order) != x.rank:
        raise ValueError(f"perm={perm} must list all {x.rank} axes of the shape {x.shape}")
    return x.transpose(order)


@register_operator("MatrixTranspose", folds=True)
def lower_matrix_transpose(builder: PlanBuilder, x: View) -> View:
    """Exchange the last two axes at any rank, as Gemm needs. ONNX has no such operator."""
    if x.rank < 2:
        raise ValueError(f"expected a matrix, found shape {x.shape}")
    return x.transpose([*range(x.rank - 2), -1, -2])


@register_operator("Expand", static=[1], folds=True)
def lower_expand(builder: PlanBuilder, x: View, shape: View) -> View:
    sizes = builder.check_shape_limit(tuple(get_integers(shape)))
    return x.broadcast_to(builder.check_shape_limit(np.broadcast_shapes(x.shape, sizes)))


@register_operator("Tile", static=[1], folds=True)
def lower_tile(builder: PlanBuilder, x: View, repeats: View) -> View:
    require_length("repeats", repeats, x.rank)
    for axis, (size, count) in enumerate(zip(x.shape, get_integers(repeats), strict=True)):
        if count != 1:
            before, after = x.shape[:axis], x.shape[axis + 1 :]
            shape = builder.check_shape_limit((*before, count, size, *after))
            repeated = x.as_strided(shape, (*x.strides[:axis], 0, *x.strides[axis:]))
            x = builder.reshape(repeated, (*before, count * size, *after))
    return x


@register_operator("Slice", static=[1, 2, 3, 4], folds=True)
def lower_slice(
    builder: PlanBuilder,
    x: View,
    starts: View,
    ends: View,
    axes: View | None = None,
    steps: View | None = None,
) -> View:
    for name, values in (("ends", ends), ("axes", axes), ("steps", steps)):
        if values:
            require_length(name, values, starts.size)
    if steps and 0 in get_integers(steps):
        raise ValueError(f"steps={get_integers(steps)} contains 0")
    for axis, start, end, step in zip(
        normalize_axes(get_integers(axes) if axes else range(starts.size), x.rank),
        get_integers(starts),
        get_integers(ends),
        get_integers(steps) if steps else [1] * starts.size,
        strict=True,
    ):
        # For a negative step from before the first element, ONNX starts there; Python takes none.
        indices = range(x.shape[axis])[max(start, -x.shape[axis]) : end : step]
        x = x.slice_axis(axis, indices.start, len(indices), step)
    return x


@register_operator("Concat", folds=True)
def lower_concat(builder: PlanBuilder, *inputs: View, axis: int = 0) -> View:
    first, dtype = inputs[0], get_common_dtype(*inputs)
    axis = normalize_axis(axis, first.rank)
    if len({(x.rank, *x.shape[:axis], *x.shape[axis + 1 :]) for x in inputs}) > 1:
        shapes = [x.shape for x in inputs]
        raise ValueError(f"cannot concatenate the shapes {shapes} along axis {axis}")
    shape = (*first.shape[:axis], sum(x.shape[axis] for x in inputs), *first.shape[axis + 1 :])
    if all(x.is_host_constant for x in inputs):
        builder.check_shape_limit(shape, dtype.itemsize)
        arrays = [x.to_numpy() for x in inputs]
        return View.from_array(np.concatenate(arrays, axis, dtype=dtype, casting="unsafe"))
    y = builder.create_tensor(shape, max(inputs, key=lambda x: x.size).memory_order, dtype=dtype)
    start = 0
    for x in inputs:
        builder.emit_copy(x, y.slice_axis(axis, start, x.shape[axis]))
        start += x.shape[axis]
    return y


@register_operator("Gather", folds=True)
def lower_gather(builder: PlanBuilder, x: View, indices: View, *, axis: int = 0) -> View:
    axis = normalize_axis(axis, x.rank)
    shape, length = (*x.shape[:axis], *indices.shape, *x.shape[axis + 1 :]), x.shape[axis]
    if indices.dtype.kind not in "iu":
        raise ValueError(f"indices must be integers, not {indices.dtype}")
    builder.check_shape_limit(shape, x.storage.itemsize)
    if indices.is_host_constant and indices.size:
        values = indices.to_numpy()
        for index in int(values.min()), int(values.max()):
            if not -length <= index < length:
                raise ValueError(f"index {index} is out of range for axis {axis} of {x.shape}")
        # A slice would expose an embedding table in 16 bits to kernels that read only float32.
        if indices.size == 1 and x.storage is get_storage(x.dtype):
            return builder.reshape(x.slice_axis(axis, values.item() % length, 1), shape)
    if x.is_host_constant and indices.is_host_constant:
        return View.from_array(np.take(x.to_numpy(), indices.to_numpy().astype(INT64), axis))
    return builder.reshape(builder.emit_gather(x, indices, axis), shape)


@register_operator("Pad", static=[1, 3], mode=("constant", *_NUMPY_PAD_MODES))
def lower_pad(
    builder: PlanBuilder,
    x: View,
    pads: View,
    value: View | None = None,
    axes: View | None = None,
    *,
    mode: str = "constant",
) -> View:
    padded_axes = normalize_axes(get_integers(axes), x.rank) if axes else range(x.rank)
    amounts = get_integers(pads)
    require_length("pads", pads, 2 * len(padded_axes))
    before, after = [0] * x.rank, [0] * x.rank
    for index, axis in enumerate(padded_axes):
        before[axis], after[axis] = amounts[index], amounts[len(padded_axes) + index]

    def apply_negative_pads(y: View) -> View:
        for axis in range(y.rank):
            size = y.shape[axis] + min(before[axis], 0) + min(after[axis], 0)
            builder.check_shape_limit((size,))
            y = y.slice_axis(axis, max(-before[axis], 0), size)
        return y

    leading, trailing = (tuple(max(amount, 0) for amount in side) for side in (before, after))
    if mode == "constant":
        value = builder.reshape(value, ()) if value else View.from_array(np.zeros((), x.dtype))
        return apply_negative_pads(
            builder.emit_padding(x, leading, trailing, value, x.memory_order)
        )
    x = apply_negative_pads(x)
    for axis, widths in enumerate(zip(leading, trailing, strict=True)):
        if any(widths):
            if not x.shape[axis]:
                raise ValueError(f"mode={mode!r} cannot pad the empty axis {axis} of {x.shape}")
            builder.check_shape_limit((x.shape[axis] + sum(widths),), INT64.itemsize)
            indices = np.pad(np.arange(x.shape[axis]), widths, _NUMPY_PAD_MODES[mode])
            x = builder.emit_gather(x, View.from_array(indices), axis)
    return x

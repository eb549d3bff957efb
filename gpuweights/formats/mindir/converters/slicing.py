"""Converters of splits, slices and gathers."""

import itertools
from typing import Any

from ....core.arithmetic import ceil_div
from .codes import FRAMEWORK_ONNX
from .context import (
    SLICE_END,
    ConversionContext,
    Tensor,
    register_converter,
    reject_option,
    require_supported,
)
from .movement import convert_tuple_get_item

_MAX_OUTPUTS = 4096


@register_converter("Unstack")
def convert_unstack(
    context: ConversionContext, x: Tensor, *, axis: int = 0, num: int | None = None
) -> tuple[Tensor, ...]:
    count = context.get_declared_size(x, axis) if num is None else num
    require_supported(range(1, _MAX_OUTPUTS), num=count)
    return tuple(context.add("Gather", x, index, axis=axis) for index in range(count))


@register_converter("Split")
def convert_split(
    context: ConversionContext,
    x: Tensor,
    axis: int = 0,
    output_num: int = 1,
    *,
    num_split: int = 0,
    size_splits: Any = (),
) -> tuple[Tensor, ...]:
    require_supported(range(1, _MAX_OUTPUTS), output_num=output_num)
    if len(set(context.get_ints(size_splits))) > 1:
        return convert_split_with_size(context, x, size_splits, axis)
    part_size = context.add(
        "Div", context.add("Gather", context.add("Shape", x), [axis]), output_num
    )
    bounds = [context.add("Mul", part_size, index) for index in range(output_num + 1)]
    return tuple(
        context.add("Slice", x, bounds[n], bounds[n + 1], [axis]) for n in range(output_num)
    )


@register_converter("SplitWithSize", "SplitWithSizeView")
def convert_split_with_size(
    context: ConversionContext, x: Tensor, split_size: Any, dim: int = 0
) -> tuple[Tensor, ...]:
    sizes = context.get_ints(split_size)
    if min(sizes, default=-1) < 0:
        reject_option("split_size", sizes, "one or more non-negative sizes")
    ends = list(itertools.accumulate(sizes))
    return tuple(
        context.add("Slice", x, [end - size], [end], [dim])
        for size, end in zip(sizes, ends, strict=True)
    )


@register_converter("Gather", "GatherV2")
def convert_gather(
    context: ConversionContext, x: Tensor, indices: Any, axis: Any = 0, batch_dims: int = 0
) -> Tensor:
    require_supported((0,), batch_dims=batch_dims)
    return context.add("Gather", x, indices, axis=context.get_int(axis))


@register_converter("Slice")
def convert_slice(context: ConversionContext, x: Tensor, begin: Any, size: Any) -> Tensor:
    starts, sizes = context.to_int64_vector(begin), context.to_int64_vector(size)
    is_unbounded = context.add("Less", sizes, 0)
    ends = context.add("Where", is_unbounded, SLICE_END, context.add("Add", starts, sizes))
    return context.add("Slice", x, starts, ends)


@register_converter("StridedSlice")
def convert_strided_slice(
    context: ConversionContext,
    x: Tensor,
    begin: Any,
    end: Any,
    strides: Any,
    begin_mask: Any = 0,
    end_mask: int = 0,
    ellipsis_mask: int = 0,
    new_axis_mask: int = 0,
    shrink_axis_mask: int = 0,
    *,
    fmk_type: int = 0,
) -> Tensor:
    """Follow TensorFlow's rules. Bit `n` of each mask applies to entry `n` of the vectors."""
    if fmk_type == FRAMEWORK_ONNX:  # `strides` and `begin_mask` are then ONNX's axes and steps.
        inputs = (begin, end, strides, begin_mask) if begin_mask else (begin, end, strides)
        return context.add("Slice", x, *map(context.to_int64_vector, inputs))
    steps, begin_mask = context.get_ints(strides), context.get_int(begin_mask)
    require_supported((0, 1), ellipsis_count=ellipsis_mask.bit_count())
    entry_count = len(steps)
    ellipsis = min(ellipsis_mask.bit_length() - 1, entry_count) if ellipsis_mask else entry_count

    def get_axes(absent_mask: int, selected_mask: int) -> list[int]:
        """Return the axes of the selected entries, in a tensor that lacks the absent entries."""
        before = [n for n in range(ellipsis) if not absent_mask >> n & 1]
        after = [n for n in range(ellipsis + 1, entry_count) if not absent_mask >> n & 1]
        # Axes after the ellipsis are negative, so the rank need not be known.
        axes = zip(before + after, [*range(len(before)), *range(-len(after), 0)], strict=True)
        return [axis for n, axis in axes if selected_mask >> n & 1]

    def get_bounds(vector: Any) -> list[Any]:
        if not isinstance(vector, tuple) and context.is_static(vector):
            vector = tuple(context.get_ints(vector))
        return [convert_tuple_get_item(context, vector, n) for n in entries]

    squeeze_mask = shrink_axis_mask & ~int(new_axis_mask)
    entries = [n for n in range(entry_count) if n != ellipsis and not new_axis_mask >> n & 1]
    starts, ends = get_bounds(begin), get_bounds(end)
    for index, n in enumerate(entries):
        if squeeze_mask >> n & 1:
            steps[n] = 1
            ends[index] = context.get_int(starts[index]) + 1 or SLICE_END
            continue
        if begin_mask >> n & 1:
            starts[index] = 0 if steps[n] > 0 else -1
        if end_mask >> n & 1:
            ends[index] = SLICE_END if steps[n] > 0 else -SLICE_END
    if entries:
        bounds = context.to_int64_vector(tuple(starts)), context.to_int64_vector(tuple(ends))
        axes = get_axes(new_axis_mask, selected_mask=-1)
        x = context.add("Slice", x, *bounds, axes, [steps[n] for n in entries])
    if axes := get_axes(new_axis_mask, squeeze_mask):
        x = context.add("Squeeze", x, axes)
    if axes := get_axes(squeeze_mask, new_axis_mask):
        x = context.add("Unsqueeze", x, axes)
    return x


@register_converter("SplitTensor", "SplitTensorView")
def convert_split_tensor(
    context: ConversionContext, x: Tensor, split_size: int, dim: int = 0
) -> tuple[Tensor, ...]:
    """The last part may be shorter."""
    require_supported(range(1, SLICE_END), split_size=split_size)
    starts = range(0, context.get_static_sizes(x, dim)[0], split_size)
    require_supported(range(1, _MAX_OUTPUTS), part_count=len(starts))
    return tuple(context.add("Slice", x, [start], [start + split_size], [dim]) for start in starts)


@register_converter("Chunk", "ChunkView")
def convert_chunk(
    context: ConversionContext, x: Tensor, chunks: int, dim: int = 0
) -> tuple[Tensor, ...]:
    require_supported(range(1, SLICE_END), chunks=chunks)
    (size,) = context.get_static_sizes(x, dim)
    return convert_split_tensor(context, x, ceil_div(size, chunks), dim)


@register_converter("Narrow", "NarrowView")
def convert_narrow(
    context: ConversionContext, x: Tensor, dim: int, start: Any, length: Any
) -> Tensor:
    begin = context.get_int(start)
    end = begin + context.get_int(length)
    return context.add("Slice", x, [begin], [SLICE_END if begin < 0 and end == 0 else end], [dim])


@register_converter("ReverseV2")
def convert_reverse(context: ConversionContext, x: Tensor, axis: Any) -> Tensor:
    axes = context.get_ints(axis)
    if not axes:
        return x
    count = len(axes)
    return context.add("Slice", x, [-1] * count, [-SLICE_END] * count, axes, [-1] * count)


@register_converter("IndexSelect")
def convert_index_select(context: ConversionContext, x: Tensor, dim: int, index: Any) -> Tensor:
    return convert_gather(context, x, context.add("Reshape", index, [-1]), dim)


@register_converter("Embedding")
def convert_embedding(
    context: ConversionContext,
    indices: Tensor,
    weight: Tensor,
    padding_idx: Any = None,
    max_norm: Any = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
) -> Tensor:
    """Without `max_norm`, the other options change only gradients."""
    require_supported((None,), max_norm=max_norm)
    return convert_gather(context, weight, indices)

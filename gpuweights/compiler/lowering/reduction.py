"""Lowers reductions, ArgMax and ArgMin, global pooling, and max pooling of integers."""

from collections.abc import Sequence

import numpy as np

from ...core.dtypes import FLOAT32, INT64
from ...plan.opcodes import Op
from ...plan.primitives import Window
from ...plan.views import View
from .arguments import get_integers, normalize_axes, normalize_axis, require_floating
from .plan_builder import BOOL, PlanBuilder, get_integer_identity
from .registry import register_operator

_FLOAT32_INDEX_COUNT = 2**24  # Float32 holds every smaller index exactly.


def _apply_keepdims(y: View, axes: Sequence[int], keepdims: int) -> View:
    return y if keepdims else y.transpose([axis for axis in range(y.rank) if axis not in axes])


def _register_reduction(op_type: str, opcode: Op) -> None:
    @register_operator(op_type, static=[1])
    def lower_reduction(
        builder: PlanBuilder,
        x: View,
        axes: View | None = None,
        *,
        keepdims: int = 1,
        noop_with_empty_axes: int = 0,
    ) -> View:
        reduced_axes = normalize_axes(get_integers(axes), x.rank) if axes else []
        if not reduced_axes and not noop_with_empty_axes:
            reduced_axes = list(range(x.rank))
        if op_type in ("ReduceMean", "ReduceL2"):
            require_floating(op_type, x)
        if op_type in ("ReduceSumSquare", "ReduceL2"):
            x = builder.emit_elementwise(x, (Op.MUL, x))
        elif op_type == "ReduceL1":
            x = builder.emit_elementwise(x, (Op.ABS,))
        y = builder.emit_reduction(x, reduced_axes, opcode, mean=op_type == "ReduceMean")
        if op_type == "ReduceL2":
            y = builder.emit_elementwise(y, (Op.SQRT,))
        return _apply_keepdims(y, reduced_axes, keepdims)


for _op_type in ("ReduceSum", "ReduceMean", "ReduceSumSquare", "ReduceL1", "ReduceL2"):
    _register_reduction(_op_type, Op.ADD)
_register_reduction("ReduceProd", Op.MUL)
_register_reduction("ReduceMax", Op.MAXIMUM)
_register_reduction("ReduceMin", Op.MINIMUM)


def _register_arg_reduction(op_type: str, opcode: Op) -> None:
    @register_operator(op_type)
    def lower_arg_reduction(
        builder: PlanBuilder,
        x: View,
        *,
        axis: int = 0,
        keepdims: int = 1,
        select_last_index: int = 0,
    ) -> View:
        """Take the highest priority among the elements that equal the extremum, or are NaN."""
        axis = normalize_axis(axis, x.rank)
        length = x.shape[axis]
        if not length:
            raise ValueError(f"{op_type} cannot reduce the empty axis {axis} of {x.shape}")
        is_floating = x.storage.is_floating
        # Float32 priorities fuse with the comparison of floats, and take half the memory.
        dtype = FLOAT32 if is_floating and length <= _FLOAT32_INDEX_COUNT else INT64
        builder.check_shape_limit((length,), dtype.itemsize)
        indices = np.arange(length).astype(dtype).reshape(-1, *[1] * (x.rank - 1 - axis))
        priorities = View.from_array(indices if select_last_index else indices[::-1])

        mask_dtype = FLOAT32 if dtype == FLOAT32 else BOOL
        extremum = builder.emit_reduction(x, [axis], opcode)
        mask = builder.emit_elementwise(x, (Op.EQUAL, extremum), dtype=mask_dtype)
        if is_floating:
            mask = builder.emit_elementwise(
                x, (Op.EQUAL, x), (Op.EQUAL, 0), (Op.MAXIMUM, mask), dtype=mask_dtype
            )
        candidates = builder.emit_elementwise(mask, (Op.MUL, priorities), dtype=dtype)
        y = builder.emit_reduction(candidates, [axis], Op.MAXIMUM)
        if not select_last_index:
            y = builder.emit_elementwise(y, (Op.RSUB, length - 1))
        return _apply_keepdims(builder.emit_elementwise(y, dtype=INT64), [axis], keepdims)


_register_arg_reduction("ArgMax", Op.MAXIMUM)
_register_arg_reduction("ArgMin", Op.MINIMUM)


@register_operator("GlobalAveragePool")
def lower_global_average_pool(builder: PlanBuilder, x: View) -> View:
    require_floating("GlobalAveragePool", x)
    return builder.emit_reduction(x, range(2, x.rank), Op.ADD, mean=True)


@register_operator("GlobalMaxPool")
def lower_global_max_pool(builder: PlanBuilder, x: View) -> View:
    return builder.emit_reduction(x, range(2, x.rank), Op.MAXIMUM)


def emit_integer_max_pool(builder: PlanBuilder, image: View, window: Window) -> View:
    """Return the max pooling of an NHWC `image` of integers or bool, as a reduction per axis."""
    padding_value = View.from_array(get_integer_identity(Op.MAXIMUM, image.dtype))
    for axis, (kernel_size, stride, dilation, padding, output_size) in enumerate(
        zip(*window, strict=True), start=1
    ):
        extent = (output_size - 1) * stride + (kernel_size - 1) * dilation + 1
        before, after = [0] * image.rank, [0] * image.rank
        before[axis], after[axis] = padding, max(extent - padding - image.shape[axis], 0)
        if before[axis] or after[axis]:
            image = builder.emit_padding(
                image, tuple(before), tuple(after), padding_value, range(image.rank)
            )
        starts = image.slice_axis(axis, 0, output_size, stride)
        windows = starts.as_strided(
            (kernel_size, *starts.shape), (dilation * image.strides[axis], *starts.strides)
        )
        image = _apply_keepdims(builder.emit_reduction(windows, [0], Op.MAXIMUM), [0], keepdims=0)
    return image

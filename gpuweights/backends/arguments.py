"""Serializes primitives into the argument structs that both back ends share."""

import math
from collections.abc import Sequence

import numpy as np

from ..core.array_types import HostArray
from ..core.structs import fill_struct
from ..plan import structs
from ..plan.addresses import ERROR_FLAG, AddressResolver
from ..plan.primitives import (
    Convolution,
    Elementwise,
    Gather,
    Instruction,
    Normalization,
    Pooling,
    Reduction,
    Softmax,
)
from ..plan.structs import MAX_AXES, MAX_INSTRUCTIONS, MAX_TENSORS
from ..plan.views import Storage, View


def _get_window_fields(
    primitive: Convolution | Pooling, resolve_address: AddressResolver
) -> dict[str, float]:
    x, window = primitive.x, primitive.window
    images, in_h, in_w, channels = x.shape[-4:]
    return {
        "x": resolve_address(x),
        "y": resolve_address(primitive.y),
        "pixels": images * math.prod(window.output_size),
        "out_h": window.output_size[0],
        "out_w": window.output_size[1],
        "in_h": in_h,
        "in_w": in_w,
        "channels": channels,
        "kernel_h": window.kernel_size[0],
        "kernel_w": window.kernel_size[1],
        "stride_h": window.strides[0],
        "stride_w": window.strides[1],
        "dilation_h": window.dilations[0],
        "dilation_w": window.dilations[1],
        "pad_top": window.padding_before[0],
        "pad_left": window.padding_before[1],
        "x_image": x.strides[-4],
        "x_row": x.strides[-3],
        "x_column": x.strides[-2],
        "filters": resolve_address(primitive.filters),
        "bias": resolve_address(primitive.bias),
        "low": primitive.clamp[0],
        "high": primitive.clamp[1],
    }


def pack_convolution(
    primitive: Convolution, resolve_address: AddressResolver, *, splits: int = 1, partials: int = 0
) -> HostArray:
    """Return a CONVOLUTION. With `splits` for split-K, `partials` is the address of the sums."""
    x, y = primitive.x, primitive.y
    return fill_struct(
        structs.CONVOLUTION,
        **_get_window_fields(primitive, resolve_address),
        groups=x.shape[0],
        x_group=x.strides[0],
        y_group=y.strides[0],
        y_pixel=y.strides[1],
        out_channels=y.shape[2],
        panels=primitive.filters.shape[1],
        residual=resolve_address(primitive.residual),
        splits=splits,
        partials=partials,
    )


def pack_pooling(primitive: Pooling, resolve_address: AddressResolver) -> HostArray:
    """Return a POOLING."""
    window_fields = _get_window_fields(primitive, resolve_address)
    return fill_struct(
        structs.POOLING,
        **window_fields,
        mode=primitive.mode,
        y_pixel=primitive.y.strides[2],
        negative_slope=primitive.negative_slope,
    )


def pack_softmax(primitive: Softmax, resolve_address: AddressResolver) -> HostArray:
    """Return a SOFTMAX."""
    row_count, length = primitive.y.shape
    x, y = resolve_address(primitive.x), resolve_address(primitive.y)
    return fill_struct(structs.SOFTMAX, x=x, y=y, row_count=row_count, length=length)


def pack_normalization(primitive: Normalization, resolve_address: AddressResolver) -> HostArray:
    """Return a NORMALIZATION."""
    row_count, length = primitive.y.shape
    return fill_struct(
        structs.NORMALIZATION,
        x=resolve_address(primitive.x),
        y=resolve_address(primitive.y),
        row_count=row_count,
        length=length,
        scale=resolve_address(primitive.scale),
        bias=resolve_address(primitive.bias),
        epsilon=primitive.epsilon,
        subtracts_mean=primitive.subtracts_mean,
    )


def pack_reduction(primitive: Reduction, resolve_address: AddressResolver) -> HostArray:
    """Return a REDUCTION."""
    outer, length, inner = primitive.x.shape
    return fill_struct(
        structs.REDUCTION,
        x=resolve_address(primitive.x),
        y=resolve_address(primitive.y),
        outer=outer,
        length=length,
        inner=inner,
        opcode=primitive.opcode,
        is_unsigned=primitive.x.storage is Storage.UINT64,
        scale=primitive.scale,
    )


def pack_gather(
    primitive: Gather, resolve_address: AddressResolver, *, as_bytes: bool
) -> HostArray:
    """Return a GATHER. With `as_bytes`, its `inner` counts bytes instead of elements."""
    outer, length, inner = primitive.x.shape
    return fill_struct(
        structs.GATHER,
        x=resolve_address(primitive.x),
        y=resolve_address(primitive.y),
        outer=outer,
        length=length,
        inner=inner * primitive.x.storage.itemsize if as_bytes else inner,
        indices=resolve_address(primitive.indices),
        index_type=primitive.indices.storage.value,
        index_count=primitive.indices.size,
        error_flag=resolve_address(ERROR_FLAG),
    )


def pack_elementwise(
    primitive: Elementwise, resolve_address: AddressResolver, axes: Sequence[Sequence[int]]
) -> HostArray:
    """Return an ELEMENTWISE. `axes` are those of `get_merged_axes`, in any order."""
    instructions, tensors = primitive.instructions, (primitive.y, *primitive.reads)
    shape, *strides = zip(*axes, strict=True)
    tensor_indices = iter(range(2, MAX_TENSORS))
    operands, conditions = [], []
    for _, operand, condition in instructions:
        operands.append(next(tensor_indices) if isinstance(operand, View) else 0)
        conditions.append(next(tensor_indices) if condition else 0)
    scalars = [_encode_scalar(instruction, primitive.compute_type) for instruction in instructions]
    return fill_struct(
        structs.ELEMENTWISE,
        size=primitive.y.size,
        instruction_count=len(instructions),
        is_unsigned=primitive.compute_type is Storage.UINT64,
        shape=shape,
        addresses=pad_with_zeros([resolve_address(view) for view in tensors], MAX_TENSORS),
        types=pad_with_zeros([view.storage.value for view in tensors], MAX_TENSORS),
        strides=pad_with_zeros([n for row in strides for n in row], MAX_TENSORS * MAX_AXES),
        opcodes=pad_with_zeros([x.opcode for x in instructions], MAX_INSTRUCTIONS),
        operands=pad_with_zeros(operands, MAX_INSTRUCTIONS),
        conditions=pad_with_zeros(conditions, MAX_INSTRUCTIONS),
        scalars=pad_with_zeros(scalars, MAX_INSTRUCTIONS),
    )


def _encode_scalar(instruction: Instruction, compute_type: Storage) -> int:
    """Return the bits of the scalar operand, as a signed 64-bit integer."""
    operand = instruction.operand
    if isinstance(operand, View):
        return 0
    if isinstance(operand, Storage):
        return operand.value
    if compute_type.is_floating:
        return int(np.float32(operand).view(np.uint32))
    return int(operand) - (1 << 64) if operand >= 1 << 63 else int(operand)


def pad_with_zeros(values: Sequence[int], length: int) -> list[int]:
    """Return `values` as an array field of `length` elements."""
    return [*values, *[0] * (length - len(values))]

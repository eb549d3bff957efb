"""MatMul, as a convolution with a 1x1 window and a group for each matrix of the batch."""

import math

import numpy as np

from ...core import dtypes
from ...plan.primitives import Convolution, Window
from ...plan.views import View
from .arguments import make_scalar
from .filters import Filters, emit_filter_packing
from .plan_builder import PlanBuilder
from .registry import register_operator


def validate_gemm_input(x: View, expected_channels: int) -> None:
    """Check the input of a convolution or a matrix product, whose last axis is its channels.

    Raises:
        NotImplementedError: `x` is not floating-point.
        ValueError: it has no channels, or not `expected_channels`.
    """
    if not dtypes.is_floating(x.dtype):
        raise NotImplementedError(f"Conv, ConvTranspose, Gemm or MatMul of {x.dtype}")
    if (channels := x.shape[-1]) != expected_channels or not channels:
        raise ValueError(
            f"expected {expected_channels} input channels or features, found {channels}"
        )


def emit_gemm(builder: PlanBuilder, x: View, y: View, window: Window, filters: Filters) -> View:
    """Emit a `Convolution` from `x` to `y`, which have the axes that it defines, and return `y`."""
    return builder.emit(
        Convolution(x, y, window, filters.packed, filters.bias, uses_tensor_cores=filters.is_tiled)
    )


@register_operator("MatMul")
def lower_matmul(builder: PlanBuilder, a: View, b: View | Filters) -> View:
    """Multiply as `numpy.matmul` does. A constant matrix `b` has been packed at load time."""
    if not a.rank or (isinstance(b, View) and not b.rank):
        raise ValueError("expected a matrix, found a scalar")
    row_shape = a.shape[:-1]
    if isinstance(b, Filters):
        filters, result_shape = b, (*row_shape, b.shape[1])
    else:
        column_shape = b.shape[-1:] if b.rank > 1 else ()
        if b.rank == 1:
            b = builder.reshape(b, (b.size, 1))
        batch_shape = np.broadcast_shapes(a.shape[:-2], b.shape[:-2])
        result_shape = (*batch_shape, *a.shape[-2:-1], *column_shape)
        matrix_count = 1
        if b.rank > 2:
            matrix_count, row_shape = math.prod(batch_shape), a.shape[-2:-1]
            a = a.broadcast_to(batch_shape + a.shape[-2:])
            b = b.broadcast_to(batch_shape + b.shape[-2:])
        gemm_k, gemm_n = b.shape[-2:]
        if gemm_k == a.shape[-1] == 0:
            zeros = builder.create_tensor(result_shape, dtype=a.dtype)
            return builder.emit_copy(make_scalar(0), zeros)
        matrices = builder.reshape(b, (matrix_count, gemm_k, 1, 1, gemm_n))
        filters = emit_filter_packing(builder, matrices.transpose((0, 4, 2, 3, 1)))
    matrix_count, gemm_n, _, _, gemm_k = filters.shape
    gemm_m = math.prod(row_shape)
    validate_gemm_input(a, gemm_k)
    x = builder.reshape(a, (matrix_count, gemm_m, 1, 1, gemm_k))
    x = builder.to_device(x) if x.strides[-1] == 1 else builder.make_contiguous(x)
    y = builder.create_tensor((matrix_count, gemm_m, gemm_n), dtype=a.dtype)
    return builder.reshape(emit_gemm(builder, x, y, Window(), filters), result_shape)

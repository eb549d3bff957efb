"""Launches the kernels that pack filters, and that repack activations for tensor cores."""

import math

from ....core.structs import fill_struct
from ....plan.primitives import PackFilters, Repack
from ....plan.views import Storage
from ..sources import KernelSpec
from ..structs import FILTER_PACKING, REPACKING
from .launch import Launch, LaunchContext, create_launch, create_spec


def create_repack_spec(x: Storage, y: Storage) -> KernelSpec:
    return create_spec("gemm/repack.cu", "repack", x, y)


def create_repack_launch(primitive: Repack, context: LaunchContext) -> Launch:
    row_count = math.prod(primitive.y.shape[:4])
    vector_count = primitive.y.shape[4] * primitive.y.storage.itemsize // 16
    arguments = fill_struct(
        REPACKING,
        x=context.resolve_address(primitive.x),
        y=context.resolve_address(primitive.y),
        rows=row_count,
        chunks=vector_count,
        shape=primitive.x.shape,
        strides=primitive.x.strides,
    )
    return create_launch(
        create_repack_spec(primitive.x.storage, primitive.y.storage),
        row_count * vector_count,
        arguments,
    )


def _get_packing_width(storage: Storage, is_tiled: bool) -> int:
    return 16 // storage.itemsize if is_tiled else 1


def create_packing_spec(x: Storage, y: Storage, is_tiled: bool) -> KernelSpec:
    vector_width = _get_packing_width(y, is_tiled)
    return create_spec("gemm/pack_filters.cu", "pack_filters", x, y, VECTOR_WIDTH=vector_width)


def create_packing_launch(primitive: PackFilters, context: LaunchContext) -> Launch:
    layout, (group_count, out_channels, *_) = primitive.layout, primitive.x.shape
    _, panel_count, padded_depth, panel_width = primitive.y.shape
    arguments = fill_struct(
        FILTER_PACKING,
        x=context.resolve_address(primitive.x),
        y=context.resolve_address(primitive.y),
        scale=context.resolve_address(primitive.scale),
        first_output=primitive.first_output,
        panels=panel_count,
        panel_width=panel_width,
        tile_depth=layout.tile_depth,
        padded_channels=layout.padded_channels,
        padded_depth=padded_depth,
        shape=primitive.x.shape,
        strides=primitive.x.strides,
    )
    spec = create_packing_spec(primitive.x.storage, layout.storage, layout.is_tiled)
    vector_width = _get_packing_width(layout.storage, layout.is_tiled)
    return create_launch(spec, group_count * out_channels * padded_depth // vector_width, arguments)

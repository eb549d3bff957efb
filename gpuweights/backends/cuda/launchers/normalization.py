"""Launches softmax, layer normalization and group normalization."""

import math

from ....core.arithmetic import ceil_div
from ....core.structs import fill_struct
from ....plan.addresses import AddressResolver
from ....plan.primitives import GroupNorm, Normalization, Softmax
from ....plan.views import Storage
from ...arguments import pack_normalization, pack_softmax
from ..sources import KernelSpec
from ..structs import GROUP_NORMALIZATION
from .launch import MAX_WARP_ROW, WARP_SIZE, Launch, create_launch, create_spec

_ROW_THREADS = 128
GROUP_NORM_THREADS = 1024


def _get_row_vector_count(primitive: Softmax | Normalization) -> int:
    """Return VECTORS of `rows.cuh`: a lane's vectors of 8, or 0 if a row stays in memory."""
    length = primitive.y.shape[1]
    is_aligned = not length % 8 and not any(view.offset % 8 for view in primitive.reads)
    return ceil_div(length, WARP_SIZE * 8) if is_aligned and length <= MAX_WARP_ROW else 0


def create_softmax_spec(
    x: Storage, y: Storage, *, vector_count: int, is_logarithmic: bool
) -> KernelSpec:
    constants = {"VECTORS": vector_count, "IS_LOGARITHMIC": is_logarithmic}
    return create_spec("softmax.cu", "compute_softmax", x, y, _ROW_THREADS, **constants)


def create_normalization_spec(x: Storage, y: Storage, *, vector_count: int) -> KernelSpec:
    return create_spec(
        "normalization.cu", "normalize_rows", x, y, _ROW_THREADS, VECTORS=vector_count
    )


def create_softmax_launch(primitive: Softmax, resolve_address: AddressResolver) -> Launch:
    x, y, is_logarithmic = primitive
    vector_count = _get_row_vector_count(primitive)
    spec = create_softmax_spec(
        x.storage, y.storage, vector_count=vector_count, is_logarithmic=is_logarithmic
    )
    return create_launch(spec, WARP_SIZE * y.shape[0], pack_softmax(primitive, resolve_address))


def create_normalization_launch(
    primitive: Normalization, resolve_address: AddressResolver
) -> Launch:
    x, y, vector_count = primitive.x, primitive.y, _get_row_vector_count(primitive)
    spec = create_normalization_spec(x.storage, y.storage, vector_count=vector_count)
    arguments = pack_normalization(primitive, resolve_address)
    return create_launch(spec, WARP_SIZE * y.shape[0], arguments)


def create_group_norm_launch(primitive: GroupNorm, resolve_address: AddressResolver) -> Launch:
    images, pixels, groups, group_channels = primitive.x.shape
    vector_width = math.gcd(
        16 // primitive.x.storage.itemsize,
        group_channels,
        primitive.x.strides[1],
        *(view.offset for view in primitive.reads),
    )
    types = primitive.x.storage, primitive.y.storage
    spec = create_spec(
        "group_norm.cu", "normalize_groups", *types, GROUP_NORM_THREADS, VECTOR_WIDTH=vector_width
    )
    arguments = fill_struct(
        GROUP_NORMALIZATION,
        x=resolve_address(primitive.x),
        x_pixel=primitive.x.strides[1],
        y=resolve_address(primitive.y),
        scale=resolve_address(primitive.scale),
        bias=resolve_address(primitive.bias),
        pixels=pixels,
        groups=groups,
        group_channels=group_channels,
        epsilon=primitive.epsilon,
        activation=primitive.activation,
        negative_slope=primitive.negative_slope,
    )
    return Launch(spec, images * groups, arguments)

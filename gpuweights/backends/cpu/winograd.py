"""Selects Winograd's convolution by a cost model, and caches the transformed filters."""

import math
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from ...core.arithmetic import ceil_div, round_up
from ...core.array_types import HostArray
from ...core.host_memory import ALIGNMENT, HostSlab
from ...core.locks import ForkSafeLock
from ...core.structs import fill_struct
from ...jit.loader import get_kernel
from ...jit.target import get_target
from ...plan.addresses import AddressResolver
from ...plan.primitives import Convolution
from ...plan.views import DeviceConstant
from ..arguments import pack_convolution
from .scheduling import KernelCall, get_block_size, get_gemm_kernel_address
from .structs import (
    WINOGRAD,
    WINOGRAD_FILTER_TRANSFORM,
    WINOGRAD_MATRIX_PADDING,
    WINOGRAD_OVERFLOW_MARGIN,
    WINOGRAD_TILE_STATUS,
)
from .thread_pool import KernelSequence

MAX_FILTER_BYTES = 512 << 20
"""The limit on one model's transformed filters."""
# Streaming a weight from memory takes as long as multiplying this many rows by it.
_ROWS_PER_WEIGHT = 14
# The input and output transforms of a value take as long as this many multiply-adds.
_TRANSFORM_COST = 24
_WINOGRAD_OVERHEAD = 1.1
_CACHED_FILTER_BYTES = 1 << 20
_MIN_BLOCKS_PER_THREAD = 6
_MIN_CHANNEL_SCALE = 2.0**-50  # Its square is a normal float32.


class _TransformedFilters(NamedTuple):
    slab: HostSlab
    filter_scales: HostArray
    channel_weights: HostArray


def _factor_kernel_norms(norms: HostArray) -> tuple[HostArray, HostArray]:
    """Return scales such that `norm <= filter_scale * channel_scale` for each 3x3 kernel.

    `norms` is (panel, channel, output), and is overwritten. The channel scales are finite and at
    most 1. A filter with a non-finite weight gets a non-finite scale.
    """
    filter_scales = norms.max(axis=1, keepdims=True)
    norms /= filter_scales
    # `fmax` skips the NaNs of zero and non-finite filters.
    channel_scales = np.fmax.reduce(norms, axis=(0, 2), initial=_MIN_CHANNEL_SCALE)
    return filter_scales.ravel(), channel_scales


def _get_max_error_ratio(channel_count: int) -> float:
    """Return the limit on E / S, which `kernels.winograd_transforms` defines and enforces.

    By the Cauchy-Schwarz inequality, the channels' error terms sum to at most
    `sqrt(channel_count) * E`, and so to at most `2**15 * S`. A smaller limit costs time: with 64
    channels, Gaussian filters and no bias, 1 output in 200 needs terms of S to be summed.
    """
    return 2**15 / math.sqrt(max(channel_count, 64))


def _count_tiles(convolution: Convolution, tile_size: int) -> tuple[int, int, int]:
    """Return the number of tiles in the batch, in an image's height, and in its width."""
    tiles_h, tiles_w = (ceil_div(length, tile_size) for length in convolution.window.output_size)
    return convolution.x.shape[1] * tiles_h * tiles_w, tiles_h, tiles_w


def _select_tile_size(convolution: Convolution) -> int:
    """Return the fastest output tile's height and width, where 1 is direct convolution."""
    window, lanes = convolution.window, get_target().lanes
    groups, _, *input_size, in_channels = convolution.x.shape
    out_channels = convolution.y.shape[2]
    if (window.kernel_size, window.strides, window.dilations) != ((3, 3), (1, 1), (1, 1)):
        return 1
    # The outlier check needs a pixel of the image in every receptive field.
    axes = zip(window.padding_before, input_size, window.output_size, strict=True)
    if any(padding > 2 or out_length > padding + length for padding, length, out_length in axes):
        return 1
    if groups > 1 or in_channels % lanes or out_channels % lanes:
        return 1

    def estimate_cost(tile_size: int) -> float:
        tile_count, _, _ = _count_tiles(convolution, tile_size)
        point_count, gemm_cost = (tile_size + 2) ** 2, max(tile_count, _ROWS_PER_WEIGHT)
        if tile_size == 1:
            return point_count * gemm_cost
        transform_cost = tile_count * _TRANSFORM_COST * (1 / in_channels + 1 / out_channels)
        return point_count * (gemm_cost + transform_cost) * _WINOGRAD_OVERHEAD

    return min((1, 2, 4), key=estimate_cost)


class WinogradScheduler:
    """Schedules one model's convolutions. Filters are transformed when a plan first needs them."""

    def __init__(self, threads: int) -> None:
        self._threads = threads
        self._filters: dict[tuple[object, int], _TransformedFilters] = {}
        self._nbytes = 0
        self._lock = ForkSafeLock()

    def schedule(
        self,
        convolution: Convolution,
        resolve_address: AddressResolver,
        reserve_zeros: Callable[[int], int],
        reserve_workspace: Callable[[int], int],
    ) -> list[KernelCall]:
        """Return the kernel calls for `convolution`, or none if it should be computed directly.

        Args:
            convolution: The primitive.
            resolve_address: Returns the address of a view.
            reserve_zeros: Returns the address of at least the given number of zero bytes.
            reserve_workspace: Likewise, for memory that the threads of one layer may overwrite.
        """
        if not isinstance(convolution.filters.buffer, DeviceConstant):
            return []
        if (tile_size := _select_tile_size(convolution)) == 1:
            return []
        if (filters := self._get_filters(convolution, resolve_address, tile_size)) is None:
            return []
        channel_count = convolution.x.shape[-1]
        _, panel_count, _, panel_width = convolution.filters.shape
        point_count = (tile_size + 2) ** 2
        tile_count, tiles_h, tiles_w = _count_tiles(convolution, tile_size)
        # If the filters stay in the cache, small blocks keep the inputs and products there too.
        filter_bytes = 4 * point_count * channel_count * panel_count * panel_width
        block_size = get_block_size(tile_count, 12 if filter_bytes <= _CACHED_FILTER_BYTES else 48)
        block_count = ceil_div(tile_count, block_size)
        block_bytes = point_count * (4 * block_size * channel_count + WINOGRAD_MATRIX_PADDING)
        block_bytes += round_up(block_size * WINOGRAD_TILE_STATUS.itemsize, ALIGNMENT)
        product_bytes = point_count * (4 * block_size * panel_width + WINOGRAD_MATRIX_PADDING)
        # With few blocks, the threads transform the inputs together and then divide the panels.
        is_input_shared = (
            self._threads > 1
            and block_count < _MIN_BLOCKS_PER_THREAD * self._threads
            and panel_count > 1
        )
        convolution_arguments = pack_convolution(convolution, resolve_address)
        arguments = fill_struct(
            WINOGRAD,
            convolution=convolution_arguments.ctypes.data,
            gemm_kernel=get_gemm_kernel_address(panel_width),
            panel_width=panel_width,
            block_size=block_size,
            zeros=reserve_zeros(4 * max(channel_count, panel_width)),
            tile_size=tile_size,
            point_count=point_count,
            tile_count=tile_count,
            tiles_h=tiles_h,
            tiles_w=tiles_w,
            input_kernel=_get_transform_address("transform_input", tile_size),
            output_kernel=_get_transform_address("transform_output", tile_size),
            filters=filters.slab.address,
            filter_scales=filters.filter_scales.ctypes.data,
            channel_weights=filters.channel_weights.ctypes.data,
            block_bytes=block_bytes,
            is_input_shared=is_input_shared,
            shared_inputs=reserve_workspace(block_count * block_bytes) if is_input_shared else 0,
        )
        convolve_call = KernelCall(
            kernel=get_kernel("winograd.convolve_tiles").address,
            arguments=arguments,
            task_count=block_count * panel_count,
            task_cost=point_count * block_size * channel_count * panel_width,
            task_multiple=1 if is_input_shared else panel_count,
            scratch_bytes=product_bytes + (0 if is_input_shared else block_bytes) + 8 * block_size,
            owner=convolution_arguments,
        )
        if not is_input_shared:
            return [convolve_call]
        transform_call = KernelCall(
            kernel=get_kernel("winograd.transform_shared_inputs").address,
            arguments=arguments,
            task_count=tile_count,
            task_cost=point_count * channel_count * _TRANSFORM_COST,
        )
        return [transform_call, convolve_call]

    def _get_filters(
        self, convolution: Convolution, resolve_address: AddressResolver, tile_size: int
    ) -> _TransformedFilters | None:
        """Return the filters for `tile_size`, or None if they would exceed `MAX_FILTER_BYTES`."""
        key, point_count = (convolution.filters.buffer, tile_size), (tile_size + 2) ** 2
        _, panel_count, _, panel_width = convolution.filters.shape
        channel_count = convolution.x.shape[-1]
        nbytes = 4 * panel_count * point_count * channel_count * panel_width
        with self._lock:
            if key in self._filters:
                return self._filters[key]
            if self._nbytes + nbytes > MAX_FILTER_BYTES:
                return None
            slab = HostSlab(nbytes)
            norms = np.empty((panel_count, channel_count, panel_width), np.float32)
            call = KernelCall(
                kernel=_get_transform_address("transform_filters", tile_size),
                arguments=fill_struct(
                    WINOGRAD_FILTER_TRANSFORM,
                    source=resolve_address(convolution.filters),
                    destination=slab.address,
                    norms=norms.ctypes.data,
                    channel_count=channel_count,
                    panel_width=panel_width,
                ),
                task_count=panel_count * channel_count,
                task_cost=64 * point_count * panel_width,
            )
            KernelSequence([call], self._threads, (slab, norms)).run()
            with np.errstate(all="ignore"):
                filter_scales, channel_scales = _factor_kernel_norms(norms)
                filter_scales *= WINOGRAD_OVERFLOW_MARGIN / _get_max_error_ratio(channel_count)
            self._filters[key] = _TransformedFilters(slab, filter_scales, channel_scales**2)
            self._nbytes += nbytes
            return self._filters[key]


def _get_transform_address(name: str, tile_size: int) -> int:
    return get_kernel(f"winograd_transforms.{name}", get_target().lanes, tile_size).address

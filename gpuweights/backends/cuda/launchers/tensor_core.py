"""Launches convolutions and matrix products on tensor cores."""

from functools import cache

from ....core.arithmetic import ceil_div
from ....core.structs import fill_struct
from ....errors import UnsupportedError
from ....plan.primitives import Convolution
from ....plan.views import DeviceConstant, Storage, View
from .. import tile_table
from ..header import format_wgmma
from ..sources import KernelSpec
from ..structs import GEMM, GEMM_DIVISORS, K_TILE_BYTES, make_divisor
from ..tile_table import GemmProblem, TileConfig
from .launch import TYPE_NAMES, Launch, LaunchContext

_MAX_OFFSET = (1 << 31) - 1


@cache
def create_gemm_spec(operand: Storage, tile: TileConfig) -> KernelSpec:
    definitions: dict[str, object] = {
        "OPERAND": TYPE_NAMES[operand],
        "TILE_M": tile.pixels,
        "TILE_N": tile.channels,
        "WARPS_N": tile.warps_n,
        "STAGES": tile.stages,
        "MIN_BLOCKS": tile.min_blocks,
        "WGMMA_DEPTH": tile.wgmma_depth,
    }
    if tile.wgmma_depth:
        definitions["WGMMA_STATEMENT"] = format_wgmma(operand, tile.channels)
    return KernelSpec(
        "gemm/tensor_core.cu",
        "multiply",
        tuple(definitions.items()),
        threads=tile.threads,
        shared_bytes=tile.shared_bytes,
        architecture="sm_90a" if tile.wgmma_depth else "",
    )


def get_problem(primitive: Convolution) -> GemmProblem:
    operand = primitive.filters.storage
    k_tiles = primitive.filters.shape[2] * operand.itemsize // K_TILE_BYTES
    groups, pixels, out_channels = primitive.y.shape
    return GemmProblem(operand, groups, pixels, out_channels, k_tiles)


def _get_strides(view: View) -> list[int]:
    """Return the strides, with 0 for an axis of one element, whose stride may be anything."""
    axes = zip(view.shape, view.strides, strict=True)
    return [stride if size > 1 else 0 for size, stride in axes]


def _check_offsets(primitive: Convolution, tile: TileConfig) -> None:
    """Check that the pixel indices, and the offsets within a tile, fit the kernel's 32 bits."""
    window, (_, x_image, x_row, x_column, _) = primitive.window, _get_strides(primitive.x)
    (out_h, out_w), (stride_h, stride_w) = window.output_size, window.strides
    # The largest change of offset between two pixels of a tile, and between two taps.
    spans = (
        ceil_div(tile.pixels, out_h * out_w)
        * abs(x_image - (out_h - 1) * stride_h * x_row)
        * min(primitive.x.shape[1] - 1, 1),
        (min(ceil_div(tile.pixels, out_w), primitive.y.shape[1] // out_w) * stride_h) * abs(x_row),
        (out_w * stride_w + window.kernel_size[1] * window.dilations[1]) * abs(x_column),
        window.kernel_size[0] * window.dilations[0] * abs(x_row),
    )
    max_offset = max(sum(spans), primitive.y.shape[1] + tile.pixels)
    if max_offset > _MAX_OFFSET:
        raise UnsupportedError(
            f"on a GPU, a product with input shape {primitive.x.shape[1:]} needs offsets up to "
            f"{max_offset:,} within one tile, which exceeds {_MAX_OFFSET:,}"
        )


def create_gemm_launch(
    primitive: Convolution,
    context: LaunchContext,
    tile_override: tuple[TileConfig, int] | None = None,
) -> Launch:
    """`tile_override` is a tile and a split-K count, which replace those of the cost model."""
    problem, window, resolve_address = (
        get_problem(primitive),
        primitive.window,
        context.resolve_address,
    )
    tile, splits = tile_override or tile_table.select_tile(problem, context.device)
    _check_offsets(primitive, tile)
    tile_count, operand = problem.count_tiles(tile), problem.operand
    partials = counters = 0
    if splits > 1:
        partials = context.get_partials(4 * tile_count * splits * tile.pixels * tile.channels)
        counters = context.get_counters(4 * tile_count)
    *_, in_h, in_w, channels = primitive.x.shape
    x_group, x_image, x_row, x_column, _ = _get_strides(primitive.x)
    tap_step, channel_step = divmod(K_TILE_BYTES // operand.itemsize, channels)
    row_step, column_step = divmod(tap_step, window.kernel_size[1])
    result_views = [primitive.y, *filter(None, [primitive.residual])]
    fields = {
        "x": resolve_address(primitive.x),
        "x_group": x_group,
        "x_image": x_image,
        "x_row": x_row,
        "x_column": x_column,
        "in_h": in_h,
        "in_w": in_w,
        "channels": channels,
        "tap_row_stride": window.dilations[0] * x_row,
        "tap_column_stride": window.dilations[1] * x_column,
        "channel_step": channel_step,
        "column_step": column_step,
        "row_step": row_step,
        "pad_top": window.padding_before[0],
        "pad_left": window.padding_before[1],
        "filters": resolve_address(primitive.filters),
        "has_constant_filters": isinstance(primitive.filters.buffer, DeviceConstant),
        "bias": resolve_address(primitive.bias),
        "bias_group": primitive.bias.strides[0] if primitive.bias else 0,
        "y": resolve_address(primitive.y),
        "y_group": primitive.y.strides[0],
        "y_pixel": primitive.y.strides[1],
        "y_is_operand": primitive.y.storage is operand,
        "pixels": problem.pixels,
        "out_channels": problem.out_channels,
        "is_aligned": all(view.is_aligned(16 // operand.itemsize) for view in result_views),
        "residual": resolve_address(primitive.residual),
        "residual_pixel": result_views[-1].strides[1],
        "residual_is_operand": result_views[-1].storage is operand,
        "adds_residual_last": primitive.adds_residual_last,
        "activation": primitive.activation,
        "negative_slope": primitive.negative_slope,
        "low": primitive.clamp[0],
        "high": primitive.clamp[1],
        "k_tiles": problem.k_tiles,
        "splits": splits,
        "tiles_m": ceil_div(problem.pixels, tile.pixels),
        "tiles_n": ceil_div(problem.out_channels, tile.channels),
        "partials": partials,
        "counters": counters,
    }
    for name, (vertical, horizontal) in (
        ("out", window.output_size),
        ("kernel", window.kernel_size),
        ("stride", window.strides),
        ("dilation", window.dilations),
    ):
        fields[f"{name}_h"], fields[f"{name}_w"] = vertical, horizontal
    divisors = {f"by_{name}": make_divisor(int(fields[name])) for name in GEMM_DIVISORS}
    arguments = fill_struct(GEMM, **fields, **divisors)
    return Launch(create_gemm_spec(operand, tile), tile_count * splits, arguments)

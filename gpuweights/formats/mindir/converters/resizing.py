"""Converters of nearest-neighbor and bilinear resizing."""

from typing import Any

import numpy as np

from ....core.dtypes import FLOAT32
from .codes import CoordinateTransformMode, NearestMode, ResizeMethod
from .context import (
    ConversionContext,
    Tensor,
    lookup_option,
    register_converter,
    require_count,
)
from .spatial import get_height_and_width, require_channels_first

_RESIZE_MODES = {ResizeMethod.LINEAR: "linear", ResizeMethod.NEAREST: "nearest"}
_COORDINATE_MODES = {mode: mode.name.lower() for mode in CoordinateTransformMode}
_NEAREST_MODES = {
    NearestMode.NORMAL: None,
    NearestMode.ROUND_HALF_DOWN: "round_prefer_floor",
    NearestMode.ROUND_HALF_UP: "round_prefer_ceil",
    NearestMode.FLOOR: "floor",
    NearestMode.CEIL: "ceil",
}


def _add_resize(
    context: ConversionContext,
    x: Tensor,
    size_or_scales: Any,
    mode: str,
    coordinate_mode: str,
    nearest_mode: str | None = None,
) -> Tensor:
    """Add a Resize node. `size_or_scales` is (height, width), or an array of four scales."""
    if isinstance(size_or_scales, np.ndarray):
        inputs: tuple[Any, ...] = (size_or_scales,)
    else:
        batch_and_channels = context.add("Shape", x, end=2)
        size = context.to_int64_vector(size_or_scales)
        inputs = "", context.add("Concat", batch_and_channels, size, axis=0)
    if nearest_mode is None:
        nearest_mode = "floor" if coordinate_mode == "asymmetric" else "round_prefer_ceil"
    return context.add(
        "Resize",
        x,
        "",
        *inputs,
        mode=mode,
        coordinate_transformation_mode=coordinate_mode,
        nearest_mode=nearest_mode,
    )


def _get_scales(context: ConversionContext, scales: Any) -> Any:
    return context.cast_to((1, 1, *get_height_and_width(context, scales)), FLOAT32)


@register_converter("UpsampleNearest2D")
def convert_upsample_nearest(
    context: ConversionContext, x: Tensor, output_size: Any = None, scales: Any = None
) -> Tensor:
    size_or_scales = output_size or _get_scales(context, scales)
    return _add_resize(context, x, size_or_scales, "nearest", "asymmetric", "floor")


@register_converter("UpsampleBilinear2D")
def convert_upsample_bilinear(
    context: ConversionContext,
    x: Tensor,
    output_size: Any = None,
    scales: Any = None,
    align_corners: bool = False,
) -> Tensor:
    size_or_scales = output_size or _get_scales(context, scales)
    coordinate_mode = "align_corners" if align_corners else "half_pixel"
    return _add_resize(context, x, size_or_scales, "linear", coordinate_mode, "floor")


def _register_resize(mode: str, *names: str) -> None:
    @register_converter(*names)
    def convert(
        context: ConversionContext,
        x: Tensor,
        size: Any,
        align_corners: bool = False,
        half_pixel_centers: bool = False,
        *,
        data_format: Any = None,
    ) -> Tensor:
        require_channels_first(data_format)
        if align_corners:
            return _add_resize(context, x, size, mode, "align_corners")
        return _add_resize(
            context, x, size, mode, "half_pixel" if half_pixel_centers else "asymmetric"
        )


_register_resize("nearest", "ResizeNearestNeighbor", "ResizeNearestNeighborV2")
_register_resize("linear", "ResizeBilinear", "ResizeBilinearV2")


@register_converter("Resize")
def convert_lite_resize(
    context: ConversionContext,
    x: Tensor,
    size_or_scales: Any = None,
    *,
    method: int,
    new_height: int = 0,
    new_width: int = 0,
    coordinate_transform_mode: int = CoordinateTransformMode.ASYMMETRIC,
    nearest_mode: int = NearestMode.NORMAL,
    format: Any = None,
) -> Tensor:
    require_channels_first(format)
    mode = lookup_option(_RESIZE_MODES, method=method)
    coordinate_mode = lookup_option(
        _COORDINATE_MODES, coordinate_transform_mode=coordinate_transform_mode
    )
    rounding_mode = lookup_option(_NEAREST_MODES, nearest_mode=nearest_mode)
    numbers = (
        [new_height, new_width] if size_or_scales is None else context.get_numbers(size_or_scales)
    )
    require_count("the size", numbers, 1, 2, 4)
    if isinstance(numbers[0], float):
        size_or_scales = _get_scales(context, size_or_scales)
    else:
        size_or_scales = tuple(numbers[-2:])
    return _add_resize(context, x, size_or_scales, mode, coordinate_mode, rounding_mode)

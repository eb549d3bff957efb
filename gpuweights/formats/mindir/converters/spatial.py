"""The attributes that convolution, pooling and resizing share."""

from typing import Any

from .codes import DataFormat, PadMode
from .context import (
    ConversionContext,
    lookup_option,
    reject_option,
    require_count,
    require_supported,
)

_PAD_MODES = {key: mode for mode in PadMode for key in (mode, mode.name.lower())}


def require_channels_first(*formats: Any) -> None:
    """Reject any of `formats` that is neither NCHW nor absent."""
    for format in formats:
        require_supported((None, DataFormat.NCHW, "NCHW"), format=format)


def get_height_and_width(context: ConversionContext, value: Any) -> list[int]:
    """Return [height, width] from one number for both, or from the last two of up to five."""
    require_count("a height and width", numbers := context.get_numbers(value), 1, 2, 3, 4, 5)
    *leading, height, width = numbers * 2 if len(numbers) == 1 else numbers
    if any(number != 1 for number in leading):
        reject_option("window", numbers, "1 on every axis before the height and width")
    return [height, width]


def get_pad_attributes(context: ConversionContext, pad_mode: Any, pads: Any) -> dict[str, Any]:
    """Return ONNX's padding attributes. `pads` is (top, bottom, left, right), or None."""
    mode = lookup_option(_PAD_MODES, pad_mode=pad_mode)
    if mode is PadMode.SAME:
        return {"auto_pad": "SAME_UPPER"}
    sizes = context.get_ints(pads) if mode is PadMode.PAD and pads is not None else [0] * 4
    require_count("the padding", sizes, 4)
    top, bottom, left, right = sizes
    return {"pads": [top, left, bottom, right]}

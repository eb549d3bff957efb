"""Encodes an array of pixels as an image file, with Pillow."""

import os

import numpy as np

from ..core.array_types import HostArray
from ..core.messages import format_count
from ..io.output import open_atomic
from .errors import BitDepthError

FORMATS_BY_SUFFIX = {
    "png": "PNG",
    "jpg": "JPEG",
    "jpeg": "JPEG",
    "bmp": "BMP",
    "tif": "TIFF",
    "tiff": "TIFF",
}
_16_BIT_FORMATS = ("PNG", "TIFF")


def get_image_format(target: object) -> str | None:
    """Return Pillow's name for the format that the suffix of `target` selects, or None."""
    if not isinstance(target, str):
        return None
    return FORMATS_BY_SUFFIX.get(os.path.splitext(target)[1][1:].lower())


def write_image(pixels: HostArray, path: str, bit_depth: int) -> list[str]:
    """Write `pixels`, a CHW array in which white is 1, with `bit_depth` (8 or 16) bits per sample.

    Returns:
        A description of each conversion that was made.

    Raises:
        BitDepthError: the format cannot be written with this bit depth and channel count.
    """
    from PIL import Image

    format, is_gray = get_image_format(path), len(pixels) == 1
    description = f"{bit_depth}-bit {'gray' if is_gray else 'RGB'} {format}"
    if bit_depth == 16 and not (is_gray and format in _16_BIT_FORMATS):
        raise BitDepthError(f"{path}: cannot write {description}: 16 bits need a gray .png or .tif")
    white = (1 << bit_depth) - 1
    samples = np.rint(pixels * white)
    conversions = [f"scale pixels to 0..{white} and round"]
    if clipped_count := int(np.count_nonzero((samples < 0) | (samples > white))):
        conversions.append(f"clip {format_count(clipped_count, 'sample')}")
    samples = samples.clip(0, white).astype(f"uint{bit_depth}")
    image = Image.fromarray(samples[0] if is_gray else samples.transpose(1, 2, 0))
    with open_atomic(path) as file:
        image.save(file, format)
    return [*conversions, f"write {description}{' (lossy)' if format == 'JPEG' else ''}"]

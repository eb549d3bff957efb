"""Decodes an image file with Pillow, and rejects the variants that Pillow would misread."""

import io
import re
import struct
from typing import Any, NamedTuple

import numpy as np
from PIL import ExifTags, Image, ImageOps, UnidentifiedImageError

from ..core.array_types import HostArray
from ..core.messages import quote
from ..errors import Error, FormatError, LimitError, UnsupportedError
from .errors import TransparencyError

type Color = tuple[int, int, int]

# Pillow passes some other formats to external programs.
_FORMATS = ("PNG", "JPEG", "BMP", "PPM", "TIFF", "GIF", "WEBP")
_DECODE_ERRORS = (OSError, ValueError, SyntaxError, EOFError, TypeError, LookupError, struct.error)
_TAG = ExifTags.Base
_TIFF_WHITE_IS_ZERO = 0
_TIFF_UNSIGNED = 1
_TIFF_UNSPECIFIED_SAMPLE = 0
_TIFF_REDUCED_RESOLUTION = 1
_MAX_8_BIT, _MAX_16_BIT = 255, 65535


class DecodedImage(NamedTuple):
    image: Image.Image
    """Upright and opaque, in mode L or RGB, or in mode F if it has over 8 bits per sample."""
    white: int
    """The sample value of white."""
    conversions: list[str]
    """A description of each change that was made to the stored pixels."""

    @property
    def bit_depth(self) -> int:
        """The bits per sample, 8 or 16, that an output needs to keep this image's precision."""
        return 8 if self.white == _MAX_8_BIT else 16


def read_image(
    source_name: str, data: bytes, channel_count: int, background: Color | None = None
) -> DecodedImage:
    """Decode the image file `data` for a model that takes `channel_count` (1 or 3) channels.

    Transparent pixels are composited over `background`.

    Raises:
        FormatError: `data` is corrupt, or is not an image.
        UnsupportedError: the exact pixels cannot be decoded, or there are several pages.
        TransparencyError: there are transparent pixels, and `background` is None.
        LimitError: the image exceeds Pillow's limit on the pixel count.
    """
    try:
        with _open_image(source_name, data) as image:
            return _decode_image(source_name, data, image, channel_count, background)
    except Error:
        raise
    except Image.DecompressionBombError as error:
        raise LimitError(f"{source_name}: {error}") from error
    except _DECODE_ERRORS as error:
        raise FormatError(f"{source_name}: corrupt image: {quote(str(error))}") from error


def _open_image(source_name: str, data: bytes) -> Any:
    try:
        return Image.open(io.BytesIO(data), formats=_FORMATS)
    except UnidentifiedImageError:
        pass
    # Image.open discards the reason for which a plugin rejected a file with its signature.
    for format in _FORMATS:
        open_plugin, has_signature = Image.OPEN[format]
        try:
            if has_signature and has_signature(data[:16]) is True:
                open_plugin(io.BytesIO(data), "")
        except _DECODE_ERRORS as error:
            raise FormatError(
                f"{source_name}: corrupt or unsupported {format} image: {quote(str(error))}"
            ) from error
    raise FormatError(
        f"{source_name}: not a .npy or .npz file, or an image in one of {', '.join(_FORMATS)}"
    )


def _decode_image(
    source_name: str, data: bytes, original: Any, channel_count: int, background: Color | None
) -> DecodedImage:
    conversions: list[str] = []
    _check_single_page(source_name, data, original, conversions)
    # Loading clears the tile descriptors, and removes the orientation tag of a TIFF file.
    white = _get_white_level(source_name, original, conversions)
    orientation = original.getexif().get(_TAG.Orientation)
    tags = original.tag_v2 if original.format == "TIFF" else {}
    if extra_count := tags.get(_TAG.ExtraSamples, ()).count(_TIFF_UNSPECIFIED_SAMPLE):
        conversions.append(f"drop {extra_count} of the channels, which are not color or alpha")
    image = ImageOps.exif_transpose(original)
    if orientation in range(2, 9):
        conversions.append(f"apply EXIF orientation {orientation}")
    if original.info.get("icc_profile"):
        conversions.append("ignore the ICC profile")
    is_inverted = tags.get(_TAG.PhotometricInterpretation) == _TIFF_WHITE_IS_ZERO
    if is_inverted:
        conversions.append("invert WhiteIsZero samples")
    if white == _MAX_8_BIT:
        image = _convert_8_bit(source_name, image, channel_count, background, conversions)
    else:
        # Converting to mode L would clip, and Pillow inverts only samples of up to 8 bits.
        samples = np.array(image, np.float32)
        if "transparency" in image.info:
            is_transparent = samples == image.info["transparency"]
            if color := _select_background(source_name, is_transparent, background, conversions):
                gray = np.asarray(Image.new("RGB", (1, 1), color).convert("L")).item()
                samples[is_transparent] = gray * white / _MAX_8_BIT
        image = Image.fromarray(white - samples if is_inverted else samples)
    if image.mode != "RGB" and channel_count == 3:
        conversions.append("replicate gray to RGB")
    return DecodedImage(image, white, conversions)


def _check_single_page(source_name: str, data: bytes, image: Any, conversions: list[str]) -> None:
    """Raise `UnsupportedError` if the file has further images, other than previews of the first."""
    page_count = getattr(image, "n_frames", 1)
    if page_count > 1 and (image.format == "MPO" or _has_only_previews(image)):
        conversions.append(f"use the primary image of {page_count}")
    elif page_count > 1:
        raise UnsupportedError(
            f"{source_name} has {page_count} pages or frames; save each as a separate image"
        )
    elif image.format == "PPM" and _has_second_netpbm_image(data, image):
        raise UnsupportedError(f"{source_name} has several images; save each as a separate file")


def _has_only_previews(image: Any) -> bool:
    """Return whether every TIFF page but the first is marked as a reduced-resolution copy."""
    if image.format != "TIFF":
        return False
    is_preview = []
    for index in reversed(range(image.n_frames)):  # This order ends on the first page.
        image.seek(index)
        is_preview.append(image.tag_v2.get(_TAG.NewSubfileType, 0) & _TIFF_REDUCED_RESOLUTION)
    return all(is_preview[:-1]) and not is_preview[-1]


def _has_second_netpbm_image(data: bytes, image: Any) -> bool:
    """Return whether another header follows the raster, as the binary Netpbm formats allow."""
    if image.mode == "1":
        row_bytes = (image.width + 7) // 8
    else:
        row_bytes = image.width * len(image.getbands()) * (2 if image.mode == "I" else 1)
    raster_end = image.tile[0].offset + row_bytes * image.height
    is_binary = data[:2] in (b"P4", b"P5", b"P6")
    return is_binary and bool(re.compile(rb"\s*P[1-7]\s").match(data, raster_end))


def _get_white_level(source_name: str, image: Any, conversions: list[str]) -> int:
    """Return the value of white in Pillow's samples, or raise if those would be inexact."""
    is_16_bit_mode = image.mode.startswith("I")
    white = _MAX_16_BIT if is_16_bit_mode else _MAX_8_BIT
    bit_depth = 8
    decoder_arguments = image.tile[0].args if image.tile else None
    if image.mode == "F":
        raise UnsupportedError(
            f"{source_name} has floating-point samples, for which white is undefined; "
            "save them as .npy"
        )
    if image.format == "TIFF":
        bit_depth = max(image.tag_v2.get(_TAG.BitsPerSample, (1,)))
        is_signed = set(image.tag_v2.get(_TAG.SampleFormat, ())) - {_TIFF_UNSIGNED}
        if is_signed or bit_depth > 16:
            raise UnsupportedError(
                f"{source_name} has {'signed ' if is_signed else ''}{bit_depth}-bit samples, "
                "for which white is undefined; save them as .npy"
            )
        if _TAG.PhotometricInterpretation not in image.tag_v2:
            raise FormatError(
                f"{source_name} has no PhotometricInterpretation tag, so 0 may be black or white"
            )
        if is_16_bit_mode:
            white = (1 << bit_depth) - 1
    elif image.format == "PNG" and str(decoder_arguments).endswith(";16B"):
        bit_depth = 16
    elif image.format == "PPM" and isinstance(decoder_arguments, tuple):
        max_value = decoder_arguments[-1]
        bit_depth = max_value.bit_length()
        if max_value != white:
            conversions.append(f"rescale samples from 0..{max_value} to 0..{white}")
    if bit_depth > 8 and not is_16_bit_mode:
        raise UnsupportedError(
            f"{source_name} has {bit_depth}-bit samples in several channels, of which Pillow "
            "decodes only 8 bits; save them as .npy, or convert the image to 8 bits"
        )
    return white


def _convert_8_bit(
    source_name: str,
    image: Image.Image,
    channel_count: int,
    background: Color | None,
    conversions: list[str],
) -> Image.Image:
    """Return `image` without alpha, in mode L or RGB."""
    is_gray = image.mode in ("1", "L", "LA", "La")
    if image.mode in ("P", "PA"):
        conversions.append("expand the palette")
    elif not is_gray and not image.mode.startswith("RGB"):
        conversions.append(f"convert {image.mode} to RGB")
    if image.has_transparency_data:
        image = image.convert("RGBA")
        is_transparent = np.asarray(image.getchannel("A")) < _MAX_8_BIT
        if color := _select_background(source_name, is_transparent, background, conversions):
            image = Image.alpha_composite(Image.new("RGBA", image.size, color), image)
            is_gray = is_gray and len(set(color)) == 1
    if is_gray:
        return image.convert("L")
    image = image.convert("RGB")
    if channel_count == 3:
        return image
    conversions.append("convert RGB to gray (ITU-R 601 luma)")
    return image.convert("L")


def _select_background(
    source_name: str, is_transparent: HostArray, background: Color | None, conversions: list[str]
) -> Color | None:
    """Return the color to composite over, or None if no element of `is_transparent` is true."""
    if not is_transparent.any():
        conversions.append("drop the alpha channel, which is opaque")
        return None
    if background is None:
        raise TransparencyError(
            f"{source_name}: {np.count_nonzero(is_transparent):,} of {is_transparent.size:,} "
            "pixels are transparent, the model takes no alpha channel, and no background is set"
        )
    conversions.append(f"composite alpha over #{bytes(background).hex()}")
    return background

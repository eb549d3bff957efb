"""Converts between pixels and a model's values. The size and the scale are never guessed."""

import math
from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Self

import numpy as np

from ..core.array_types import HostArray
from ..core.tensor_info import TensorSpec
from ..errors import LimitError, UnsupportedError
from .errors import ImageSizeError, MissingPixelScaleError

if TYPE_CHECKING:
    from PIL.Image import Image as PillowImage

_MAX_DIMENSION = 1 << 16


@dataclass(frozen=True, kw_only=True)
class ImageOptions:
    """The user's settings for image inputs. None selects the model's own."""

    pixel_max: float | None = None
    mean: tuple[float, ...] | None = None
    std: tuple[float, ...] | None = None
    resize_mode: str | None = None
    """One of "crop", "resize", "pad" and "none"."""
    background: tuple[int, int, int] | None = None

    def __post_init__(self) -> None:
        if self.pixel_max is not None and not 0 < self.pixel_max < math.inf:
            raise ValueError(f"pixel_max must be positive and finite, not {self.pixel_max}")
        for name, values in (("mean", self.mean), ("std", self.std)):
            if not all(map(math.isfinite, values or ())):
                raise ValueError(f"{name} must be finite, not {values}")


@dataclass(frozen=True, kw_only=True)
class Preprocessing:
    """`(pixel / white * pixel_max - mean) / std`, after resizing the image to `size`."""

    spec: TensorSpec
    pixel_max: float
    size: tuple[int | None, ...]
    """The height and width. None leaves a dimension as the image has it."""
    resize_mode: str
    short_side: int | None
    """The length of the shorter side before a crop; by default, the minimum that covers `size`."""
    mean: tuple[float, ...]
    std: tuple[float, ...]
    mean_image: HostArray | None = field(compare=False)
    background: tuple[int, int, int] | None

    @classmethod
    def from_model(
        cls, source_name: str, spec: TensorSpec, metadata: Mapping[str, Any], options: ImageOptions
    ) -> Self:
        """Combine the `metadata` of the model whose input is `spec` with the user's `options`.

        Raises:
            UnsupportedError: `spec` is not a floating-point gray or RGB batch in NCHW order.
            ValueError: neither gives the pixel scale, or an option cannot be applied.
        """
        if len(spec.shape) != 4 or spec.shape[1] not in (1, 3) or spec.dtype.kind in "biu":
            raise UnsupportedError(
                f"{source_name} is an image, but the model takes {spec} of {spec.dtype}, and not "
                "floating-point NCHW with 1 or 3 channels"
            )
        defaults = {key: value for key, value in metadata.items() if not isinstance(value, str)}
        pixel_max = options.pixel_max or defaults.get("pixel_max")
        if pixel_max is None:
            raise MissingPixelScaleError(
                f"{source_name}: the model's metadata has no pixel_max, the value of a white pixel"
            )
        size = tuple(defaults.get("image_size", spec.shape[2:]))
        resize_mode = options.resize_mode or _get_default_resize_mode(defaults)
        if resize_mode != "none" and not any(size):
            raise ValueError(
                f"resize mode {resize_mode!r} does not apply: the model has no image size"
            )
        mean_image = defaults.get("mean_image") if options.mean is None else None
        if mean_image is not None and (resize_mode == "none" or mean_image.shape[1:] != size):
            mean_image = None
        return cls(
            spec=spec,
            pixel_max=pixel_max,
            size=size,
            resize_mode=resize_mode,
            short_side=defaults.get("short_side"),
            mean=tuple(map(float, options.mean or defaults.get("mean", [0]))),
            std=tuple(map(float, options.std or defaults.get("std", [1]))),
            mean_image=mean_image,
            background=options.background,
        )

    def prepare_image(self, source_name: str, data: bytes) -> tuple[HostArray, int, list[str]]:
        """Convert the image file `data` to a float32 NCHW batch of one.

        Returns:
            The batch, the image's bit depth, and a description of each conversion that was made.
        """
        from .image_reader import read_image

        channel_count = self.spec.shape[1] or 3
        mean, std = self._get_mean_and_std(channel_count)
        decoded = read_image(source_name, data, channel_count, self.background)
        conversions = list(decoded.conversions)
        image = self._resize_image(source_name, decoded.image, conversions)
        # Bicubic interpolation overshoots, and Pillow clips only 8-bit samples.
        samples = np.atleast_3d(np.asarray(image, np.float64)).clip(0, decoded.white)
        shape = (channel_count, image.height, image.width)
        if not self.spec.accepts_shape((self.spec.shape[0] or 1, *shape)):
            raise ImageSizeError(
                f"{source_name} is {image.width}x{image.height}, but the model takes {self.spec}"
            )
        pixels = np.broadcast_to(samples.transpose(2, 0, 1) / decoded.white, shape)
        conversions.append(f"scale pixels from 0..{decoded.white} to 0..{self.pixel_max:g}")
        conversions += self._describe_mean("subtract") + self._describe_std("divide by")
        batch = ((pixels * self.pixel_max - mean) / std).astype(np.float32)[None]
        return batch, decoded.bit_depth, conversions

    def restore_pixels(self, batch: HostArray) -> tuple[HostArray, list[str]]:
        """Invert the normalization of an output `batch` that holds one image.

        Returns:
            CHW pixels in which white is 1, and a description of each conversion that was made.
        """
        if batch.ndim != 4 or batch.shape[:2] not in ((1, 1), (1, 3)):
            raise ValueError(
                f"an output of shape {batch.shape} is not one gray or RGB image; write a .npz"
            )
        if not np.isfinite(batch).all():
            raise ValueError("an image cannot hold the output's infinite values; write a .npz")
        if self.mean_image is not None and self.mean_image.shape != batch.shape[1:]:
            raise ValueError(
                f"the mean image of shape {self.mean_image.shape} cannot be added to an output of "
                f"shape {batch.shape[1:]}; write a .npz"
            )
        mean, std = self._get_mean_and_std(batch.shape[1])
        pixels = (batch[0].astype(np.float64) * std + mean) / self.pixel_max
        return pixels, self._describe_std("multiply by") + self._describe_mean("add")

    def _get_mean_and_std(self, channel_count: int) -> tuple[HostArray, HostArray]:
        for name, values in (("mean", self.mean), ("std", self.std)):
            if len(values) not in (1, channel_count):
                raise ValueError(
                    f"{name} has {len(values)} values, but the channel count is {channel_count}"
                )
        if 0 in self.std:
            raise ValueError(f"std must not contain 0, but is {self.std}")
        mean, std = (np.reshape(values, (-1, 1, 1)) for values in (self.mean, self.std))
        return mean if self.mean_image is None else self.mean_image, std

    def _describe_mean(self, verb: str) -> list[str]:
        if self.mean_image is not None:
            return [f"{verb} the mean image, which averages {_format_numbers(self.mean)}"]
        return [f"{verb} {_format_numbers(self.mean)}"] if any(self.mean) else []

    def _describe_std(self, verb: str) -> list[str]:
        return [] if set(self.std) == {1} else [f"{verb} {_format_numbers(self.std)}"]

    def _resize_image(
        self, source_name: str, image: "PillowImage", conversions: list[str]
    ) -> "PillowImage":
        """Apply `resize_mode` to `image`, and append what was done to `conversions`."""
        from PIL import Image

        height, width = self.size[0] or image.height, self.size[1] or image.width
        if self.resize_mode == "none":
            return image
        if self.resize_mode == "resize":
            conversions.append(f"resize to {width}x{height} (bicubic)")
            return image.resize((width, height), Image.Resampling.BICUBIC)
        if self.resize_mode == "crop":
            shorter = min(image.size)
            short_side = self.short_side or math.ceil(
                max(width * shorter / image.width, height * shorter / image.height)
            )
            scaled = (short_side * image.width // shorter, short_side * image.height // shorter)
            if max(scaled) > _MAX_DIMENSION:
                raise LimitError(
                    f"{source_name}: resizing {image.width}x{image.height} to "
                    f"short_side={short_side} gives {scaled[0]}x{scaled[1]}, which exceeds the "
                    f"maximum dimension {_MAX_DIMENSION}"
                )
            image = image.resize(scaled, Image.Resampling.BILINEAR)
            conversions.append(f"resize the short side to {short_side} (bilinear)")
            conversions.append(f"crop the center {width}x{height}")
        elif image.width > width or image.height > height:
            raise ImageSizeError(
                f"{source_name} is {image.width}x{image.height}, which is too large to pad to "
                f"{width}x{height}"
            )
        else:
            conversions.append(f"pad with black to {width}x{height}")
        left, top = round((image.width - width) / 2), round((image.height - height) / 2)
        return image.crop((left, top, left + width, top + height))


def _get_default_resize_mode(metadata: Mapping[str, Any]) -> str:
    if "short_side" in metadata:
        return "crop"
    # An image size without a mean is only the size of the training patches.
    return "resize" if {"image_size", "mean"} <= metadata.keys() else "none"


def _format_numbers(values: tuple[float, ...]) -> str:
    return " ".join(f"{value:g}" for value in values)

"""Image errors that a setting resolves. Each has its own class, so that a caller can name it."""

from ..errors import UnsupportedError


class MissingPixelScaleError(ValueError):
    """Neither the model's metadata nor `ImageOptions.pixel_max` gives the value of white."""


class ImageSizeError(ValueError):
    """`ImageOptions.resize_mode` does not bring an image to the model's size."""


class TransparencyError(UnsupportedError):
    """An image has transparent pixels, and `ImageOptions.background` is None."""


class BitDepthError(ValueError):
    """An image format cannot be written with the requested `bit_depth`."""

"""The table of all converters. Importing a converter module registers its functions."""

from . import (  # noqa: F401
    activations,
    convolution,
    elementwise,
    matmul,
    movement,
    normalization,
    padding,
    pooling,
    reductions,
    resizing,
    slicing,
)
from .context import CONVERTERS

__all__ = ["CONVERTERS"]

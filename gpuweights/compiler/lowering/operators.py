"""Imports every lowering, so that `OPERATORS` is complete."""

from . import (  # noqa: F401
    attention,
    convolution,
    elementwise,
    fused_normalization,
    matmul,
    movement,
    normalization,
    pooling,
    reduction,
    resize,
    split,
)
from .registry import OPERATORS

__all__ = ["OPERATORS"]

"""The names, shapes and dtypes of tensors, without their values."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from .dtypes import DType
from .messages import escape_unprintable

Shape = tuple[int, ...]


@dataclass(frozen=True)
class TensorSpec:
    """An input or output of a model.

    Attributes:
        name: the value's name in the graph.
        shape: the size of each axis, or None for a dynamic axis.
        dtype: the element type.
        size_multiples: empty, or an entry for each axis. Where it is not None, the size in `shape`
            is only the default, and any multiple of the entry is accepted.
        declared_shape: the shape that the model's file declares, if it does. `shape` may have
            more dynamic axes.
    """

    name: str
    shape: tuple[int | None, ...]
    dtype: DType = field(default_factory=lambda: np.dtype("float32"))
    size_multiples: tuple[int | None, ...] = field(default=(), repr=False)
    declared_shape: tuple[int | None, ...] | None = field(default=None, repr=False, compare=False)

    def accepts_shape(self, shape: Sequence[int | None]) -> bool:
        """Check the rank, the static sizes and the size multiples.

        Args:
            shape: a tensor's shape, in which None stands for any size.

        Returns:
            Whether such a tensor is valid.
        """
        if len(shape) != len(self.shape):
            return False
        multiples = self.size_multiples or (None,) * len(shape)
        return all(
            expected in (None, size) or multiple == 1 or (size and multiple and not size % multiple)
            for size, expected, multiple in zip(shape, self.shape, multiples, strict=True)
        )

    def __str__(self) -> str:
        axes = ", ".join("any" if size is None else str(size) for size in self.shape)
        return f"{escape_unprintable(self.name)} ({axes})"


@dataclass(frozen=True, slots=True)
class TensorInfo:
    """The name, shape and dtype of a stored tensor, which are known without decoding it."""

    name: str
    shape: Shape
    dtype: DType

    @property
    def size(self) -> int:
        return math.prod(self.shape)

    @property
    def nbytes(self) -> int:
        return self.size * self.dtype.itemsize

    def is_reshapable_to(self, shape: Shape) -> bool:
        """Check that a shape can be applied without reordering the elements.

        Args:
            shape: the requested shape.

        Returns:
            Whether the tensor has `shape`, or is flat and has as many elements.
        """
        return self.shape == shape or (len(self.shape) <= 1 and self.size == math.prod(shape))

"""Compares a file's tensors with expected shapes."""

import math
import operator
from collections.abc import Mapping
from typing import TYPE_CHECKING, Any, Self

from ..core.messages import quote
from ..core.names import is_step_counter
from ..core.tensor_info import Shape, TensorInfo
from ..errors import MismatchError

type TensorInfos = Mapping[str, TensorInfo]
if TYPE_CHECKING:
    from .mismatch import Mismatch

_MAX_PREFIX_LENGTH = 64


class PrefixMismatchError(MismatchError):
    """The tensor names have a prefix, such as `module.`, that the expected names lack."""

    @classmethod
    def from_cause(cls, cause: str) -> Self:
        return cls(f"{cause}; remove the prefix with gpuweights.convert(strip_prefix=PREFIX)")


class ShapeSchema:
    """The tensor names and shapes that a file is expected to have."""

    name: str

    def get_shapes(self, tensors: TensorInfos) -> Mapping[str, Shape]:
        """Return the expected shapes. Sizes such as the class count may depend on `tensors`."""
        raise NotImplementedError

    def find_mismatch(self, tensors: TensorInfos) -> "Mismatch":
        """Return every difference between `tensors` and this schema."""
        from .mismatch import find_mismatch

        return find_mismatch(self.get_shapes, tensors)

    def resolve_shapes(
        self, source_name: str, tensors: TensorInfos, selected: TensorInfos | None = None
    ) -> dict[str, Shape]:
        """Return the expected shape of each tensor.

        Args:
            source_name: the name of the file, for error messages.
            tensors: all tensors of the file.
            selected: the subset of `tensors` to check and return; by default, all of them.

        Raises:
            MismatchError: a tensor is missing, extra or wrongly sized.
        """
        shapes = self.get_shapes(tensors)
        is_subset = selected is not None
        if selected is None:
            selected = tensors
        else:
            shapes = {name: shapes[name] for name in selected if name in shapes}
        if not matches_shapes(shapes, selected):
            from .mismatch import find_mismatch

            mismatch = find_mismatch((lambda _: shapes) if is_subset else self.get_shapes, selected)
            cause = f"{source_name} does not match {self.name}: {mismatch}"
            raise PrefixMismatchError.from_cause(cause) if mismatch.prefix else MismatchError(cause)
        return {name: shapes.get(name, info.shape) for name, info in selected.items()}


class UserShapeSchema(ShapeSchema):
    """A caller's mapping from name to a shape, a length, or an object with a `shape`."""

    name = "the given shapes"

    def __init__(self, template: Mapping[str, Any]) -> None:
        self._shapes: dict[str, Shape] = {}
        # `WeightFile.info` has the shapes, whereas indexing the file would decode each tensor.
        for name, value in getattr(template, "info", template).items():
            dimensions = getattr(value, "shape", (value,) if isinstance(value, int) else value)
            try:
                shape = tuple(map(operator.index, dimensions))
            except TypeError:
                raise TypeError(
                    f"arch[{quote(name)}] must be an array or a shape of integers, "
                    f"not {quote(repr(value))}"
                ) from None
            if min(shape, default=0) < 0:
                raise ValueError(f"arch[{quote(name)}] has a negative dimension: {shape}")
            self._shapes[name] = shape

    def get_shapes(self, tensors: TensorInfos) -> Mapping[str, Shape]:
        return self._shapes


def get_element_count(tensors: TensorInfos, name: str, default: int) -> int:
    """Return the element count of tensor `name`, or `default` if it is absent or empty."""
    return (tensors[name].size if name in tensors else 0) or default


def matches_shapes(shapes: Mapping[str, Shape], tensors: TensorInfos) -> bool:
    """Return whether `tensors` has exactly the names of `shapes`, with compatible shapes."""
    return all(map(is_step_counter, shapes.keys() ^ tensors.keys())) and not any(
        list_differences(shapes, tensors)
    )  # The first test is redundant, but rejects most candidates much sooner.


def remove_prefix(tensors: TensorInfos, prefix: str) -> TensorInfos:
    return {name.removeprefix(prefix): info for name, info in tensors.items()}


def list_common_prefixes(tensors: TensorInfos) -> list[str]:
    """List the prefixes that end in a dot and that every name starts with, shortest first."""
    prefixes = list_prefixes(next(iter(tensors), ""))
    return [prefix for prefix in prefixes if all(name.startswith(prefix) for name in tensors)]


def list_prefixes(name: str) -> list[str]:
    characters = enumerate(name[:_MAX_PREFIX_LENGTH], 1)
    return [name[:length] for length, character in characters if character == "."]


def is_compatible(info: TensorInfo, expected: Shape) -> bool:
    """Return whether the tensor is flat, has the `expected` shape, or has MATLAB's form of it."""
    if info.is_reshapable_to(expected):
        return True
    # MATLAB arrays have at least two axes, and no trailing axis of size 1 after the second.
    if len(expected) <= 1:
        size = math.prod(expected)
        return info.shape in ((1, size), (size, 1))
    rank = len(info.shape)
    return rank >= 2 and info.shape + (1,) * (len(expected) - rank) == expected


def list_differences(
    shapes: Mapping[str, Shape], tensors: TensorInfos
) -> tuple[list[str], list[str], list[str]]:
    """Return the missing names, the extra names and the names of wrongly sized tensors."""
    # Some exporters drop the step counters, and inference does not use them.
    missing = [name for name in shapes if name not in tensors and not is_step_counter(name)]
    extra = [name for name in tensors if name not in shapes and not is_step_counter(name)]
    wrong_size = [
        name
        for name, info in tensors.items()
        if name in shapes and not is_compatible(info, shapes[name])
    ]
    return missing, extra, wrong_size

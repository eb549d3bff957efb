"""The MATLAB value types that both containers produce, and the limits on reading them.

A compressed variable can be read only sequentially, so its values expire as the container advances.
`NumericArray.materialize` copies an array out of the stream.
"""

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

from ...core.array_types import HostArray
from ...core.dtypes import DType
from ...core.limits import MAX_ELEMENT_COUNT, MAX_RANK, Limits
from ...core.tensor_info import Shape
from ...errors import FormatError
from ...transfer.records import Encoding, ScatterAxes, Span, TensorRecord, compute_scatter_axes

type FieldFilter = Callable[[str], bool]
"""Selects struct fields or variables by name."""

_CUMULATIVE_LIMITS = ("items", "structure_bytes", "stream_bytes", "total_bytes")


def accept_any_field(name: str) -> bool:
    return True


class NumericArray:
    """A dense numeric or logical array whose elements have not been read yet."""

    def __init__(self, shape: Shape, dtype: DType) -> None:
        self.shape = shape
        self.dtype = dtype
        self.size = math.prod(shape)

    def get_spans(self) -> Iterable[Span]:
        """Return the elements in column-major order."""
        raise NotImplementedError

    def get_stored_offset(self) -> int | None:
        """Return the file offset of the elements, if the file stores them just as `dtype` does."""
        return None

    def materialize(self, *, single_use: bool) -> "NumericArray":
        """Return an equal array that does not expire.

        With `single_use`, its spans can be iterated once, and each is freed as it is consumed.
        """
        return self

    def read_array(self) -> HostArray:
        """Read the elements into an array of MATLAB's shape."""
        spans = self.get_spans()
        data = bytearray().join(span.source.read(span.offset, span.nbytes) for span in spans)
        return np.frombuffer(data, self.dtype).reshape(self.shape, order="F")

    def make_record(self, name: str, axes: tuple[int, ...] | None = None) -> TensorRecord:
        """Return the record of the tensor `name`, with MATLAB's axes in the order `axes`.

        An axis beyond the stored rank has size 1, since MATLAB drops trailing axes of that size.
        """
        shape, scatter_axes = permute_axes(self.shape, axes)
        return TensorRecord(
            name, self.dtype, shape, self.size, Encoding.RAW, self.get_spans(), 0, scatter_axes
        )


@lru_cache(256)  # A network repeats a few shapes.
def permute_axes(shape: Shape, axes: tuple[int, ...] | None = None) -> tuple[Shape, ScatterAxes]:
    """Return the shape and scatter axes of a column-major array. See `NumericArray.make_record`."""
    order = range(len(shape)) if axes is None else axes
    stored_shape = shape + (1,) * (len(order) - len(shape))
    return tuple(stored_shape[axis] for axis in order), compute_scatter_axes(stored_shape, order)


class OpaqueValue(NamedTuple):
    """A value that is not read: an object, a function handle or a sparse array."""

    class_name: str


class CellArray(NamedTuple):
    size: int
    iter_items: Callable[[], Iterator["Value"]]


class StructArray(NamedTuple):
    size: int
    field_names: tuple[str, ...]
    iter_elements: Callable[[FieldFilter], Iterator[Iterator[tuple[str, "Value"]]]]
    """Yields, for each element, the names and values of the fields that the filter selects."""


type Value = NumericArray | str | list[str] | OpaqueValue | CellArray | StructArray


class LimitTracker:
    """Accumulates the usage of each of `limits` during one pass over a file."""

    def __init__(self, source_name: str, limits: Limits) -> None:
        self.source_name = source_name
        self.limits = limits
        self.reset()

    def reset(self) -> None:
        """Start another pass."""
        self._remaining: dict[str, int] = {
            name: getattr(self.limits, name) for name in _CUMULATIVE_LIMITS
        }

    def get_remaining(self, limit_name: str) -> int:
        """Return the amount that can be added before the limit `limit_name` is exceeded."""
        return self._remaining[limit_name]

    def try_add_structure_bytes(self, amount: int) -> bool:
        """Add `amount` and return True, unless that would exceed the limit `structure_bytes`."""
        remaining = self._remaining["structure_bytes"] - amount
        if remaining < 0:
            return False
        self._remaining["structure_bytes"] = remaining
        return True

    def add_usage(self, limit_name: str, amount: int) -> None:
        """Add `amount`, and raise `LimitError` if the total exceeds the limit `limit_name`."""
        remaining = self._remaining[limit_name] = self._remaining[limit_name] - amount
        if remaining < 0:
            total = getattr(self.limits, limit_name) - remaining
            subject = f"{self.source_name}: {limit_name.replace('_', ' ')}"
            self.limits.check_usage(limit_name, total, subject)

    def enter_container(self, depth: int, item_count: int) -> None:
        """Account for a cell or struct of `item_count` members, at the nesting level `depth`."""
        if depth > self.limits.nesting:
            subject = f"{self.source_name}: nesting depth of cells and structs"
            self.limits.check_usage("nesting", depth, subject)
        self.add_usage("items", item_count)

    def validate_shape(self, sizes: Sequence[int]) -> Shape:
        """Return `sizes` as a shape, or raise `FormatError` if no NumPy array can have it."""
        if len(sizes) > MAX_RANK:
            raise FormatError(
                f"{self.source_name}: an array has {len(sizes)} axes, expected at most {MAX_RANK}"
            )
        if min(sizes, default=0) < 0 or math.prod(filter(None, sizes)) > MAX_ELEMENT_COUNT:
            raise FormatError(
                f"{self.source_name}: an array has the invalid shape {tuple(sizes)}, expected "
                "non-negative sizes with a product below 2**58"
            )
        return tuple(sizes)

    def read_as_python(self, value: Value) -> Any:
        """Read `value` as arrays, strings, lists and dicts. A struct array is a list of dicts."""
        match value:
            case NumericArray():
                self.add_usage("structure_bytes", value.size * value.dtype.itemsize)
                return value.read_array()
            case CellArray():
                return [self.read_as_python(item) for item in value.iter_items()]
            case StructArray():
                elements = [
                    {name: self.read_as_python(field) for name, field in fields}
                    for fields in value.iter_elements(accept_any_field)
                ]
                return elements[0] if len(elements) == 1 else elements
        return value


def concatenate_into(target: HostArray, blocks: Iterable[HostArray]) -> None:
    """Copy the flat `blocks` to consecutive ranges of `target`."""
    offset = 0
    for block in blocks:
        target[offset : offset + block.size] = block
        offset += block.size


def split_char_array(characters: str, shape: Shape) -> str | list[str]:
    """Return a column-major char array of `shape` as a string, or as a list if it has many rows."""
    row_count = shape[0] if characters and shape else 1
    if row_count <= 1:
        return characters
    return [characters[row::row_count].rstrip() for row in range(min(row_count, len(characters)))]

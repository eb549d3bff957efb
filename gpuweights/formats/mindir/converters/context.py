"""The graph builder and the argument checks that all MindIR converters use.

A converter rejects an argument by raising `NotImplementedError` with a noun phrase that names it.
The importer then emits an unsupported node, described as "<operator> with <phrase>".
"""

import reprlib
from collections.abc import Callable, Collection, Mapping, Sized
from typing import Any, NoReturn

import numpy as np

from ....core import dtypes
from ....core.array_types import HostArray
from ....core.dtypes import FLOAT32, INT64, DType
from ....core.messages import escape_unprintable, quote
from ....graph.builder import GraphBuilder
from ...base import TensorProvider

DYNAMIC_RANK = -2
"""In a declared shape, the size that marks an unknown rank. A size of -1 is a dynamic axis."""
SLICE_END = 1 << 62
"""A slice bound that exceeds every axis."""
_MAX_OPTION_SIZE = 256
Converter = Callable[..., Any]
CONVERTERS: dict[str, Converter] = {}
"""By operator name. Each takes a `ConversionContext` and then the operator's arguments. Its
parameters have the names of the operator's attributes, in the order that newer releases pass them
as arguments."""


class Tensor(str):
    """The name of a value in the graph. Any other string is an option."""

    __slots__ = ()


def register_converter[Function: Converter](*names: str) -> Callable[[Function], Function]:
    """Return a decorator that registers a converter for the MindSpore operators `names`."""

    def register(converter: Function) -> Function:
        CONVERTERS.update(dict.fromkeys(names, converter))
        return converter

    return register


def format_value(value: Any) -> str:
    """Format an argument for an error message: escaped, and of bounded length."""
    if isinstance(value, Tensor):
        return f"the tensor {quote(value)}"
    return quote(value)[1:-1] if isinstance(value, str) else escape_unprintable(reprlib.repr(value))


def require_count(name: str, values: Sized, *counts: int) -> None:
    """Reject the argument `name` unless the length of `values` is one of `counts`."""
    if len(values) not in counts:
        expected = " or ".join(map(str, counts))
        raise NotImplementedError(f"{len(values)} values for {name} (expected {expected})")


def normalize_axis(axis: int, rank: int) -> int:
    """Return `axis` as a non-negative index, or reject it if it is out of range for `rank`."""
    if not -rank <= axis < rank:
        raise NotImplementedError(f"axis={axis} for rank {rank}")
    return axis % rank


def _flatten_numbers(value: Any) -> list[Any]:
    if isinstance(value, list | tuple):
        return [number for member in value for number in _flatten_numbers(member)]
    if not isinstance(value, int | float):
        raise NotImplementedError(f"{format_value(value)} in place of a number")
    return [value]


def _make_array(value: Any) -> HostArray:
    """Return a number, or a rectangular sequence of them, as an array."""
    if isinstance(value, np.ndarray):
        return value
    if any(isinstance(n, int) and not -(1 << 63) <= n < 1 << 63 for n in _flatten_numbers(value)):
        raise NotImplementedError(f"{format_value(value)}, which overflows int64")
    try:
        return np.array(value)
    except ValueError:
        raise NotImplementedError(f"the ragged array {format_value(value)}") from None


def require_supported(supported: Collection[Any], **options: Any) -> None:
    """Reject the first of `options` whose value is not in `supported`."""
    for name, value in options.items():
        # NumPy raises if a dtype is compared with some values, and no option is a dtype.
        if isinstance(value, np.dtype) or value not in supported:
            if isinstance(supported, range):
                expected = f"{supported.start} to {supported.stop - 1}"
            else:
                expected = " or ".join(map(str, supported))
            reject_option(name, value, expected)


def reject_option(name: str, value: Any, expected: str) -> NoReturn:
    """Reject the argument `name`, whose `value` is not what `expected` describes."""
    raise NotImplementedError(f"{name}={format_value(value)} (expected {expected})")


def lookup_option[Result](table: Mapping[Any, Result], **option: Any) -> Result:
    """Return the entry of `table` for the one `option`. Strings are matched in lower case."""
    ((name, value),) = option.items()
    key = value.lower() if isinstance(value, str) else value
    require_supported(tuple(table), **{name: key})
    return table[key]


class ConversionContext(GraphBuilder):
    """Builds the graph. A value is a `Tensor`, a Python constant, or a tuple of values."""

    def __init__(self, weights: TensorProvider) -> None:
        super().__init__()
        self._weights = weights
        self.dtypes: dict[str, DType] = {name: info.dtype for name, info in weights.info.items()}
        self.shapes: dict[str, tuple[int, ...]] = {
            name: info.shape for name, info in weights.info.items()
        }
        """The shapes that the file declares, with -1 for a dynamic axis."""
        self.result_dtype: DType | None = None
        """The declared dtype of the current node, if its result is a single tensor."""
        self.first_result_dtype: DType | None = None
        """The declared dtype of the current node's first result."""

    def add(self, op: str, *inputs: Any, output: str | None = None, **attributes: Any) -> Tensor:
        return Tensor(self.add_with_outputs(op, *inputs, outputs=[output], **attributes)[0])

    def add_unsupported(self, description: str, *inputs: Any, output: str | None = None) -> Tensor:
        return Tensor(super().add_unsupported(description, *inputs, output=output))

    def add_constant(self, values: Any) -> str:
        _make_array(values)  # Rejects ragged and non-numeric values.
        with np.errstate(over="ignore"):
            return super().add_constant(values)

    def get_rank(self, x: Tensor) -> int:
        if x not in self.shapes or DYNAMIC_RANK in self.shapes[x]:
            raise NotImplementedError("an input of unknown rank")
        return len(self.shapes[x])

    def is_static(self, value: Any) -> bool:
        """Return whether `value` is a Python constant, a graph constant or a weight."""
        if isinstance(value, tuple):
            return all(map(self.is_static, value))
        return not isinstance(value, Tensor) or value in self.constants or value in self._weights

    def get_static_value(self, value: Any) -> Any:
        """Return `value` as Python numbers. Lite stores many such arguments as parameters."""
        if not self.is_static(value):
            raise NotImplementedError(f"{format_value(value)} as an option (expected a constant)")
        if isinstance(value, tuple):
            return [self.get_static_value(member) for member in value]
        if not isinstance(value, Tensor):
            return value
        if value not in self.constants and self._weights.info[value].size > _MAX_OPTION_SIZE:
            raise NotImplementedError(
                f"{format_value(value)} as an option (expected at most {_MAX_OPTION_SIZE} values)"
            )
        array = self.constants[value] if value in self.constants else self._weights[value]
        return array.tolist()

    def get_numbers(self, value: Any) -> list[Any]:
        return _flatten_numbers(self.get_static_value(value))

    def get_ints(self, value: Any) -> list[int]:
        """Return a static argument as a flat list of integers."""
        numbers = self.get_numbers(value)
        if not all(-(1 << 63) <= number < 1 << 63 and number == int(number) for number in numbers):
            raise NotImplementedError(f"{format_value(numbers)} in place of integers")
        return list(map(int, numbers))

    def get_int(self, value: Any) -> int:
        return self.get_ints(self.get_number(value))[0]

    def get_number(self, value: Any) -> Any:
        require_count("a scalar", numbers := self.get_numbers(value), 1)
        return numbers[0]

    def to_int64_vector(self, value: Any) -> Tensor | HostArray:
        """Return an argument such as a shape as an int64 vector. Its members may be computed."""
        if self.is_static(value):
            return np.array(self.get_ints(value), INT64)
        if isinstance(value, tuple):
            return self.add("Concat", *map(self.to_int64_vector, value), axis=0)
        return self.add("Reshape", self.add("Cast", value, to=INT64), [-1])

    def cast_to(self, value: Any, dtype: DType) -> Any:
        """Return a tensor or a number with `dtype`: ONNX requires operands of equal dtypes."""
        if not isinstance(value, Tensor):
            with np.errstate(all="ignore"):
                return _make_array(value).astype(dtype)
        return (
            value if self.dtypes.get(value, dtype) == dtype else self.add("Cast", value, to=dtype)
        )

    def cast_like(self, value: Any, x: Any) -> Any:
        """Return `value` with the dtype of `x`, or of the node's result if that is unknown."""
        default = FLOAT32 if self.result_dtype is None else self.result_dtype
        return self.cast_to(value, self.dtypes.get(x, default) if isinstance(x, str) else default)

    def promote_operands(self, *values: Any) -> list[Any]:
        """Cast `values` to the result's dtype, or for a bool result to their promoted dtype."""
        dtype = self.result_dtype
        if dtype is None or dtype.kind == "b":
            tensor_dtypes = [
                self.dtypes[x] for x in values if isinstance(x, Tensor) and x in self.dtypes
            ]
            float_dtypes = list(filter(dtypes.is_floating, tensor_dtypes))
            if not float_dtypes and any(isinstance(x, float) for x in values):
                float_dtypes = [FLOAT32]
            candidates = float_dtypes or tensor_dtypes or [INT64]
            dtype = max(candidates, key=lambda dtype: (dtype.itemsize, dtype.kind != "b"))
        return [self.cast_to(value, dtype) for value in values]

    def add_affine(self, x: Tensor, scale: float, shift: float = 0) -> Tensor:
        """Return `x * scale + shift`, omitting the operations that are identities."""
        y = x if scale == 1 else self.add("Mul", x, self.cast_like(scale, x))
        return self.add("Add", y, self.cast_like(shift, x)) if shift else y

    def get_static_sizes(self, x: Tensor, *axes: int) -> list[int]:
        """Return the declared sizes of `axes`, which must not be dynamic.

        Use them in a Slice or an Expand: those make the importer keep the input shape fixed.
        """
        sizes = [self.get_declared_size(x, axis) for axis in axes]
        if min(sizes) < 0:
            reject_option("shape", self.shapes[x], f"static sizes on the axes {list(axes)}")
        return sizes

    def get_declared_size(self, x: Tensor, axis: int) -> int:
        """Return the size of `axis` as the file declares it; -1 if it is dynamic."""
        index = normalize_axis(axis, self.get_rank(x))
        return self.shapes[x][index]

    def reshape_for_broadcast(self, vector: Tensor, trailing_axis_count: int) -> Tensor:
        """Reshape `vector` to broadcast along the axis that `trailing_axis_count` axes follow."""
        if not trailing_axis_count:
            return vector
        return self.add("Reshape", vector, [-1, *[1] * trailing_axis_count])

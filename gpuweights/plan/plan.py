"""The compiler's results, `Plan` and `WeightPlan`, and the text form of a plan."""

import enum
from collections.abc import Callable, Mapping, Sequence
from functools import cached_property
from typing import Any, NamedTuple

from ..core.array_types import HostArray
from .primitives import PackFilters, Primitive, Step
from .views import Buffer, DeviceConstant, HostConstant, View


class Plan(NamedTuple):
    """The work of one call for one set of input shapes. Its buffers are stored in one arena."""

    primitives: tuple[Primitive, ...]
    layers: tuple[str, ...]
    """The layer that each primitive computes."""
    inputs: tuple[View, ...]
    outputs: tuple[View, ...]
    offsets: Mapping[Buffer, int]
    """Each buffer's offset in the arena, in bytes."""
    arena_bytes: int
    has_runtime_checks: bool
    """Whether a primitive may set the error flag."""


class DeferredConstant(HostConstant):
    """A large constant whose values are read only when they are needed on the host.

    Attributes:
        read: returns the flat array, which this object does not retain.
        nbytes: the size of that array.
        weight_name: the name of the file's tensor, if the array is that tensor unchanged.
    """

    def __init__(
        self, read: Callable[[], HostArray], nbytes: int, weight_name: str | None = None
    ) -> None:
        self.read = read
        self.nbytes = nbytes
        self.weight_name = weight_name
        self.uploaded = None

    @cached_property
    def array(self) -> HostArray:  # type: ignore[override]
        return self.read()


class WeightPlan(NamedTuple):
    """The work that prepares weights at load time. It gives each `DeviceConstant` its address."""

    uploads: Sequence[tuple[View, DeviceConstant]]
    """Floating-point host views, whose whole buffers are copied to the device as float32."""
    packings: Sequence[PackFilters]
    """Their `x` and `scale` are host views, and their `y` is in `offsets`."""
    offsets: Mapping[DeviceConstant, int]
    """The byte offset of each packed filter tensor in one allocation of `nbytes`."""
    nbytes: int


def format_plan(plan: Plan) -> str:
    """Return `plan` as text, in the form of `format_steps`."""
    steps = list(zip(plan.layers, plan.primitives, strict=True))
    return format_steps(steps, plan.inputs, plan.outputs)


def format_steps(steps: Sequence[Step], inputs: Sequence[View], outputs: Sequence[View]) -> str:
    """Return a line for each input and step, and one for the outputs.

    Arena buffers are numbered in order of appearance. A result also shows its storage type and
    shape. Fields that have their default value are omitted.
    """
    buffer_numbers: dict[Buffer, int] = {}

    def format_fields(record: Any, omitted: str = "") -> str:
        fields = [
            f"{name}={format_value(value)}"
            for name, value in record._asdict().items()
            if name != omitted and value != record._field_defaults.get(name, record)
        ]
        return f"{type(record).__name__}({', '.join(fields)})"

    def format_value(value: Any) -> str:
        if isinstance(value, View):
            if not isinstance(value.buffer, Buffer):
                return "constant"
            number = buffer_numbers.setdefault(value.buffer, len(buffer_numbers))
            return f"%{number}+{value.offset}" if value.offset else f"%{number}"
        if isinstance(value, enum.Enum):
            return value.name
        if hasattr(value, "_asdict"):
            return format_fields(value)
        if isinstance(value, tuple):
            return f"[{', '.join(map(format_value, value))}]"
        return f"{value:g}" if isinstance(value, float) else str(value)

    def format_result(view: View) -> str:
        return f"{format_value(view)}: {view.storage.name.lower()}{list(view.shape)}"

    lines = [f"input {format_result(view)}" for view in inputs]
    for layer, primitive in steps:
        lines.append(f"{format_result(primitive.y)} = {format_fields(primitive, 'y')}  # {layer}")
    lines.append(f"return {', '.join(map(format_value, outputs))}")
    return "\n".join(lines)

"""The protocols through which the compiler and the runner use a back end."""

from collections.abc import Callable, Mapping, Sequence
from typing import Protocol

from ..core.array_types import Array, ForeignArray, HostArray
from ..core.tensor_info import Shape
from .plan import Plan
from .primitives import Attention, FilterLayout, GroupNorm, PackFilters, Pooling, Resize, Step
from .views import DeviceConstant, Storage, View

type PlanPass = Callable[[Sequence[Step], Sequence[View]], list[Step]]
"""Takes steps and the plan's outputs, and returns steps that compute the same outputs."""
type OptionalPrimitive = Attention | GroupNorm | PackFilters | Pooling | Resize
"""A primitive that the compiler decomposes for a back end that does not support it. A `Pooling` is
optional only if it has an activation."""


class Executable(Protocol):
    """A plan with its own arena. Only one call may use it at a time."""

    nbytes: int
    """The memory that it holds."""

    def run(self, inputs: Sequence[ForeignArray]) -> Sequence[Array]:
        """Run the plan on results of `Backend.import_array`, and return new arrays."""

    def profile(self, inputs: Sequence[ForeignArray]) -> list[float]:
        """Run the plan one primitive at a time, and return the seconds that each took."""


class Backend(Protocol):
    """What the compiler needs to plan for a device."""

    @property
    def operand_storage(self) -> Storage | None:
        """The type that the device's tensor cores read; None if it uses none."""

    @property
    def merges_matmuls(self) -> bool:
        """Whether matrix products with a common input are faster as one wider product."""

    @property
    def bias_alignment(self) -> int:
        """The multiple of elements to which each group's bias is padded."""

    @property
    def plan_passes(self) -> Mapping[str, PlanPass]:
        """The back end's own passes by name, which run after fusion."""

    def select_filter_layout(self, shape: Shape) -> FilterLayout:
        """Return the layout for filters of `shape`, which is (group, output, H, W, channel)."""

    def supports(self, primitive: OptionalPrimitive, /) -> bool:
        """Return whether a plan may contain `primitive`, rather than its decomposition."""

    def upload_constant(self, values: HostArray) -> DeviceConstant:
        """Return the contiguous array `values` on the device. The caller must not modify it."""


class ExecutionBackend(Backend, Protocol):
    """What the runner needs in addition, to prepare weights and to run plans."""

    @property
    def device(self) -> str:
        """The device's name: "cpu" or "cuda:N"."""

    @property
    def precision(self) -> str:
        """The precision in effect, which is "fp32" if the device lacks the requested one."""

    def allocate(self, nbytes: int) -> DeviceConstant:
        """Return `nbytes` of uninitialized device memory."""

    def execute_once(self, primitives: Sequence[PackFilters], /) -> None:
        """Run `primitives`, whose views are all device constants, and wait for them."""

    def import_array(self, array: ForeignArray) -> ForeignArray:
        """Return a caller's input as an object with `shape` and `dtype` for `Executable.run`."""

    def create_executable(self, plan: Plan) -> Executable:
        """Allocate an arena for `plan`, and prepare its kernel calls."""

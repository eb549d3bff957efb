"""Infers the shapes and dtypes of a graph's values when its inputs have dynamic axes.

The graph is lowered once with a sample size for each dynamic axis, which gives every rank, dtype
and static size. `dynamic_axes` then derives which sizes depend on the sample.
"""

from collections.abc import Callable, Mapping, Sequence
from types import MappingProxyType

from ..core.array_types import HostArray
from ..core.tensor_info import Shape, TensorSpec
from ..errors import InputError, LimitError
from ..plan.backend import OptionalPrimitive, PlanPass
from ..plan.primitives import FilterLayout
from ..plan.views import DeviceConstant, Storage, View, get_storage
from .dynamic_axes import find_dynamic_axes
from .graph_lowering import PreparedGraph, lower_graph
from .lowering.plan_builder import PlanBuilder

# The sizes of the dynamic batch axis and of the other dynamic axes. A later sample is used only if
# the network rejects the earlier ones, as when a sequence exceeds its position table
# or a Reshape needs a multiple of 3, 5 or 7.
_SAMPLE_SIZES = ((9, 256), (7, 64), (12, 420), (2, 2))


class NullBackend:
    """A `Backend` with no device, for a program that is only used to infer shapes."""

    operand_storage: Storage | None = None
    merges_matmuls = False
    bias_alignment = 1
    plan_passes: Mapping[str, PlanPass] = MappingProxyType({})

    def select_filter_layout(self, shape: Shape) -> FilterLayout:
        return FilterLayout(panel_width=1, padded_channels=shape[4])

    def supports(self, primitive: OptionalPrimitive) -> bool:
        return False

    def upload_constant(self, values: HostArray) -> DeviceConstant:
        return DeviceConstant(0, None, get_storage(values.dtype))


def infer_specs(
    prepared: PreparedGraph,
    inputs: Sequence[TensorSpec],
    names: Sequence[str],
    create_builder: Callable[[], PlanBuilder],
) -> tuple[TensorSpec, ...]:
    """Return the shapes and dtypes of the values `names`.

    Args:
        prepared: the graph.
        inputs: a shape for each of its inputs, with None for a dynamic axis.
        names: values that the optimized graph computes or returns.
        create_builder: returns an empty builder.

    Returns:
        A spec for each name. A size is given only if it is the same for all valid inputs. The
        rank after a Squeeze without axes is that for inputs whose dynamic sizes are not 1.

    Raises:
        InputError: the graph accepts no sample of `inputs`.
        UnsupportedError: a layer does not support the shape or the dtype of its input.
        LimitError: even the smallest sample exceeds the builder's limits.
    """
    values = _lower_sample(prepared, inputs, create_builder)
    dynamic_axes = find_dynamic_axes(prepared.graph, inputs, values, create_builder())
    specs = []
    for name in names:
        view, axes = values[name], dynamic_axes.get(name, ())
        shape = tuple(None if axis in axes else size for axis, size in enumerate(view.shape))
        specs.append(TensorSpec(name, shape, view.dtype))
    return tuple(specs)


def _lower_sample(
    prepared: PreparedGraph, inputs: Sequence[TensorSpec], create_builder: Callable[[], PlanBuilder]
) -> dict[str, View]:
    *samples, last_sample = dict.fromkeys(
        tuple(_fill_dynamic_axes(spec.shape, *sizes) for spec in inputs) for sizes in _SAMPLE_SIZES
    )
    for shapes in samples:
        try:
            return lower_graph(create_builder(), prepared, shapes).values
        except (InputError, LimitError):
            continue
    return lower_graph(create_builder(), prepared, last_sample).values


def _fill_dynamic_axes(shape: Sequence[int | None], batch_size: int, other_size: int) -> Shape:
    return tuple(
        size if size is not None else other_size if axis else batch_size
        for axis, size in enumerate(shape)
    )

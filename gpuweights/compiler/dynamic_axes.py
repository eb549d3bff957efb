"""Derives which axes of a lowered graph's values depend on the dynamic axes of its inputs.

A size is represented by its `Factors`: the symbols whose product it is, up to a constant. A static
size has none. Each dynamic input axis is a symbol, and any size that is not such a product gets a
new one. Products let the -1 of a Reshape cancel the dynamic sizes. The elements of small values
that are computed from shapes are represented in the same way.

The analysis is conservative: where no rule applies, all axes of the result are dynamic.
"""

import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from ..core.array_types import HostArray
from ..core.tensor_info import TensorSpec
from ..graph.ir import Graph, Node
from ..plan.views import View
from .graph_lowering import lower_node
from .lowering.arguments import MAX_RANK, get_integers, normalize_axes, normalize_axis
from .lowering.operators import OPERATORS
from .lowering.plan_builder import PlanBuilder

type Factors = tuple[int, ...]
type Axes = Sequence[Factors | None]
"""The result of a rule. None is a dynamic size that needs a new symbol."""

_STATIC: Factors = ()
_MAX_TRACKED_ELEMENTS = 2 * MAX_RANK
_MAX_FACTORS = 8
# Operators that only move the elements of their first input, or for Concat of all their inputs.
_MOVEMENT_OPERATORS = frozenset(
    {"Concat", "Flatten", "Gather", "Identity", "Reshape", "Slice", "Split", "Squeeze", "Unsqueeze"}
)


class _Unknown(Exception):
    """A rule needs an argument that depends on a dynamic axis."""


class _Value(NamedTuple):
    view: View
    """The value for the sample inputs."""
    axes: tuple[Factors, ...]
    elements: tuple[Factors, ...] | None = ()
    """For a host constant that depends on a dynamic axis, each element; None if not tracked."""

    @property
    def is_dynamic(self) -> bool:
        return any(self.axes) or self.elements != ()

    @property
    def sizes(self) -> list[tuple[Factors, int]]:
        return list(zip(self.axes, self.view.shape, strict=True))

    def list_elements(self) -> Sequence[Factors]:
        if self.elements is None or any(self.axes) or self.view.size > _MAX_TRACKED_ELEMENTS:
            raise _Unknown
        return self.elements or [_STATIC] * self.view.size


class _Operation(NamedTuple):
    node: Node
    inputs: Sequence[_Value | None]
    result: View

    @property
    def x(self) -> _Value:
        return self.get_input(0)

    def has_input(self, index: int) -> bool:
        return index < len(self.inputs) and self.inputs[index] is not None

    def get_input(self, index: int) -> _Value:
        if not (value := self.inputs[index]):
            raise _Unknown
        return value

    def get_axis(self, default: int) -> int:
        return normalize_axis(self.node.attributes.get("axis", default), self.x.view.rank)

    def get_axes(self, index: int, default: Iterable[int], rank: int | None = None) -> list[int]:
        """Return the axes of the first input, or of `rank`, that the input `index` lists."""
        if not self.has_input(index):
            return list(default)
        if (argument := self.get_input(index)).is_dynamic:
            raise _Unknown
        return normalize_axes(get_integers(argument.view), rank or self.x.view.rank)


def _combine(*sizes: Factors) -> Factors | None:
    """Return the factors of an arbitrary function of `sizes`."""
    return None if any(sizes) else _STATIC


def _multiply(sizes: Iterable[Factors]) -> Factors:
    return tuple(sorted(itertools.chain(*sizes)))


def _broadcast(operands: Iterable[Sequence[tuple[Factors, int]]]) -> list[Factors | None]:
    axes: list[Factors | None] = []
    for sizes in itertools.zip_longest(*map(reversed, operands), fillvalue=(_STATIC, 1)):
        candidates = set(sizes) - {(_STATIC, 1)}
        if not candidates or any(not factors for factors, _ in candidates):
            axes.append(_STATIC)
        else:
            axes.append(candidates.pop()[0] if len(candidates) == 1 else None)
    return axes[::-1]


def _infer_broadcast(operation: _Operation) -> Axes:
    return _broadcast(value.sizes for value in operation.inputs if value)


def _infer_matmul(operation: _Operation) -> Axes:
    a = operation.x
    if not operation.has_input(1):  # The weights are packed.
        return [*a.axes[:-1], _STATIC]
    b = operation.get_input(1)
    columns = b.axes[-1:] if b.view.rank > 1 else ()
    return [*_broadcast([a.sizes[:-2], b.sizes[:-2]]), *a.axes[-2:-1], *columns]


def _infer_attention(operation: _Operation) -> Axes:
    queries, keys, values = map(operation.get_input, range(3))
    if min(x.view.rank for x in (queries, keys, values)) < 2:
        raise _Unknown
    rows = [queries.sizes[:-1], *([*x.sizes[:-2], (_STATIC, 1)] for x in (keys, values))]
    for index in filter(operation.has_input, range(3, len(operation.inputs))):
        if index > 4 and any(operation.get_input(index).axes):
            raise _Unknown  # A factor of the queries or the keys that is not a scalar.
        rows.append(operation.get_input(index).sizes[:-1])
    return [*_broadcast(rows), values.axes[-1]]


def _infer_convolution(operation: _Operation) -> Axes:
    if operation.has_input(1) and any(operation.get_input(1).axes):
        raise _Unknown
    batch, _, *spatial = operation.x.axes
    return [batch, _STATIC, *map(_combine, spatial)]


def _infer_pooling(operation: _Operation) -> Axes:
    return [*operation.x.axes[:2], *map(_combine, operation.x.axes[2:])]


def _infer_global_pooling(operation: _Operation) -> Axes:
    return [*operation.x.axes[:2], *(_STATIC for _ in operation.x.axes[2:])]


def _reduce_axes(operation: _Operation, reduced: Sequence[int]) -> Axes:
    axes = enumerate(operation.x.axes)
    if operation.node.attributes.get("keepdims", 1):
        return [_STATIC if axis in reduced else factors for axis, factors in axes]
    return [factors for axis, factors in axes if axis not in reduced]


def _infer_reduction(operation: _Operation) -> Axes:
    reduced = operation.get_axes(1, [])
    if not reduced and not operation.node.attributes.get("noop_with_empty_axes"):
        return _reduce_axes(operation, range(operation.x.view.rank))
    return _reduce_axes(operation, reduced)


def _infer_reshape(operation: _Operation) -> Axes:
    x, target = operation.x, operation.get_input(1)
    axes, inferred_axis = list(target.list_elements()), None
    for axis, size in enumerate(get_integers(target.view)):
        if size <= 0 and axes[axis]:
            raise _Unknown  # The size is an instruction to Reshape, and not the product itself.
        if size == -1:
            inferred_axis = axis
        elif size == 0 and not operation.node.attributes.get("allowzero"):
            axes[axis] = x.axes[axis]
    if inferred_axis is None:
        return axes
    total, explicit = Counter(_multiply(x.axes)), Counter(_multiply(axes))
    quotient = tuple((total - explicit).elements()) if explicit <= total else None
    return [*axes[:inferred_axis], quotient, *axes[inferred_axis + 1 :]]


def _infer_flatten(operation: _Operation) -> Axes:
    axis = operation.node.attributes.get("axis", 1)
    return [_multiply(operation.x.axes[:axis]), _multiply(operation.x.axes[axis:])]


def _infer_squeeze(operation: _Operation) -> Axes:
    x = operation.x
    removed = operation.get_axes(1, (axis for axis, size in enumerate(x.view.shape) if size == 1))
    return [factors for axis, factors in enumerate(x.axes) if axis not in removed]


def _infer_unsqueeze(operation: _Operation) -> Axes:
    rank, axes = operation.result.rank, iter(operation.x.axes)
    added = operation.get_axes(1, [], rank)
    return [_STATIC if axis in added else next(axes) for axis in range(rank)]


def _infer_transpose(operation: _Operation) -> Axes:
    axes, order = operation.x.axes, operation.node.attributes.get("perm")
    return axes[::-1] if order is None else [axes[axis] for axis in order]


def _infer_matrix_transpose(operation: _Operation) -> Axes:
    *batch, rows, columns = operation.x.axes
    return [*batch, columns, rows]


def _infer_expand(operation: _Operation) -> Axes:
    shape = operation.get_input(1)
    sizes = list(zip(shape.list_elements(), get_integers(shape.view), strict=True))
    return _broadcast([operation.x.sizes, sizes])


def _infer_tile(operation: _Operation) -> Axes:
    repeats = operation.get_input(1).list_elements()
    return list(map(_multiply, zip(operation.x.axes, repeats, strict=True)))


def _infer_slice(operation: _Operation) -> Axes:
    bounds = [operation.get_input(n).list_elements() for n in (1, 2, 4) if operation.has_input(n)]
    axes: list[Factors | None] = list(operation.x.axes)
    for index, axis in enumerate(operation.get_axes(3, range(len(bounds[0])))):
        axes[axis] = _combine(operation.x.axes[axis], *(bound[index] for bound in bounds))
    return axes


def _infer_split(operation: _Operation) -> Axes:
    axes: list[Factors | None] = list(operation.x.axes)
    axis = operation.get_axis(0)
    if operation.has_input(1):
        axes[axis] = _combine(*operation.get_input(1).list_elements())
    else:
        axes[axis] = _combine(operation.x.axes[axis])
    return axes


def _infer_concat(operation: _Operation) -> Axes:
    columns = list(zip(*(value.axes for value in operation.inputs if value), strict=True))
    # The inputs have equal sizes on the other axes, so a static one among them decides.
    axes: list[Factors | None] = [min(column, key=len) for column in columns]
    axis = operation.get_axis(0)
    axes[axis] = _combine(*columns[axis])
    return axes


def _infer_gather(operation: _Operation) -> Axes:
    axes, axis = operation.x.axes, operation.get_axis(0)
    return [*axes[:axis], *operation.get_input(1).axes, *axes[axis + 1 :]]


def _infer_pad(operation: _Operation) -> Axes:
    x, pads = operation.x, operation.get_input(1)
    padded_axes = operation.get_axes(3, range(x.view.rank))
    elements, amounts = pads.list_elements(), get_integers(pads.view)
    axes: list[Factors | None] = list(x.axes)
    for index, axis in enumerate(padded_axes):
        sides = slice(index, None, len(padded_axes))
        if any(elements[sides]) or any(amounts[sides]):
            axes[axis] = _combine(x.axes[axis], *elements[sides])
    return axes


def _infer_resize(operation: _Operation) -> Axes:
    x, has_sizes = operation.x, operation.has_input(3)
    argument = operation.get_input(3 if has_sizes else 2)
    axes: list[Factors | None] = list(x.axes)
    resized_axes = operation.node.attributes.get("axes") or range(x.view.rank)
    values = argument.view.to_numpy().ravel()
    for axis, factors, value in zip(resized_axes, argument.list_elements(), values, strict=True):
        if has_sizes:
            axes[axis] = factors
        elif factors or value != 1:
            axes[axis] = _combine(x.axes[axis], factors)
    return axes


_RULE_TABLE: dict[str, Callable[[_Operation], Axes]] = {
    """Abs Add And Ceil Clip Cos Div Elu Equal Erf Exp Floor FusedNormalization Gelu Greater
    GreaterOrEqual HardSigmoid HardSwish IsNaN LayerNormalization LeakyRelu Less LessOrEqual Log Max
    Min Mul Neg Not Or PRelu Pow RMSNormalization Reciprocal Relu Round Sigmoid Sign Sin Softplus
    Sqrt Sub Sum Tanh Where""": _infer_broadcast,
    """BatchNormalization Cast CastLike GroupNormalization Identity InstanceNormalization LRN
    LogSoftmax Softmax""": lambda operation: operation.x.axes,
    """ReduceL1 ReduceL2 ReduceMax ReduceMean ReduceMin ReduceProd ReduceSum
    ReduceSumSquare""": _infer_reduction,
    "ArgMax ArgMin": lambda operation: _reduce_axes(operation, [operation.get_axis(0)]),
    "AdaptiveAveragePool GlobalAveragePool GlobalMaxPool": _infer_global_pooling,
    "AveragePool MaxPool": _infer_pooling,
    "Concat": _infer_concat,
    "Conv ConvTranspose": _infer_convolution,
    "Expand": _infer_expand,
    "Flatten": _infer_flatten,
    "FusedAttention": _infer_attention,
    "Gather": _infer_gather,
    "MatMul": _infer_matmul,
    "MatrixTranspose": _infer_matrix_transpose,
    "Pad": _infer_pad,
    "FusedGroupNorm Reshape": _infer_reshape,
    "Resize": _infer_resize,
    "Shape": lambda operation: [_STATIC],
    "Slice": _infer_slice,
    "Split": _infer_split,
    "Squeeze": _infer_squeeze,
    "Tile": _infer_tile,
    "Transpose": _infer_transpose,
    "Unsqueeze": _infer_unsqueeze,
}
AXIS_RULES = {op_type: rule for names, rule in _RULE_TABLE.items() for op_type in names.split()}


def find_dynamic_axes(
    graph: Graph, inputs: Sequence[TensorSpec], views: Mapping[str, View], builder: PlanBuilder
) -> dict[str, set[int]]:
    """Return the axes that may depend on the inputs' sizes, for each value that is computed.

    Args:
        graph: the nodes that were lowered.
        inputs: a shape for each input, with None for a dynamic axis.
        views: each value, as lowered for sample inputs.
        builder: an empty builder, to apply movement operators to tracked elements.
    """
    analysis = _Analysis(views, builder)
    for graph_input, spec in zip(graph.inputs, inputs, strict=True):
        axes = analysis.assign_symbols([None if size is None else _STATIC for size in spec.shape])
        analysis.values[graph_input.name] = _Value(views[graph_input.name], axes)
    for node in graph.nodes:
        analysis.add_node(node)
    return {
        name: {axis for axis, factors in enumerate(value.axes) if factors}
        for name, value in analysis.values.items()
    }


class _Analysis:
    def __init__(self, views: Mapping[str, View], builder: PlanBuilder) -> None:
        self._views = views
        self._builder = builder
        self._symbols = itertools.count()
        self.values: dict[str, _Value] = {}

    def assign_symbols(self, sizes: Axes) -> tuple[Factors, ...]:
        return tuple(
            (next(self._symbols),) if factors is None or len(factors) > _MAX_FACTORS else factors
            for factors in sizes
        )

    def _get_value(self, name: str) -> _Value:
        view = self._views[name]
        return self.values.get(name) or _Value(view, (_STATIC,) * view.rank)

    def add_node(self, node: Node) -> None:
        inputs = [self._get_value(name) if name else None for name in node.inputs]
        if not any(value and value.is_dynamic for value in inputs):
            return
        for name in node.outputs:
            if view := self._views.get(name):
                operation = _Operation(node, inputs, view)
                axes = self.assign_symbols(_infer_axes(operation))
                self.values[name] = _Value(view, axes, self._track_elements(operation, name, axes))

    def _track_elements(
        self, operation: _Operation, name: str, axes: Sequence[Factors]
    ) -> tuple[Factors, ...] | None:
        result = operation.result
        if not result.is_host_constant:
            return ()  # It cannot be used as a shape.
        if any(axes) or result.size > _MAX_TRACKED_ELEMENTS:
            return None
        try:
            elements = self.assign_symbols(self._infer_elements(operation, name))
        except _Unknown:
            elements = self.assign_symbols([None] * result.size)
        return elements if any(elements) else ()

    def _infer_elements(self, operation: _Operation, name: str) -> Axes:
        node, x = operation.node, operation.x
        if node.op_type == "Shape":
            return x.axes[node.attributes.get("start", 0) : node.attributes.get("end")]
        if node.op_type == "Cast":
            is_exact = {x.view.dtype.name, operation.result.dtype.name} <= {"int32", "int64"}
            return [factors if is_exact else _combine(factors) for factors in x.list_elements()]
        # Each input element is replaced by its index in `table`, and the indices are processed.
        table: list[Factors] = []

        def index_elements(value: _Value) -> HostArray:
            start = len(table)
            table.extend(value.list_elements())
            return np.arange(start, len(table)).reshape(value.view.shape)

        if AXIS_RULES.get(node.op_type) is _infer_broadcast:
            indices = [index_elements(value) for value in operation.inputs if value]
            columns = zip(*(array.flat for array in np.broadcast_arrays(*indices)), strict=True)
            operands = [[table[index] for index in column] for column in columns]
            is_product = node.op_type == "Mul" and operation.result.dtype.name in ("int32", "int64")
            return [_multiply(sizes) if is_product else _combine(*sizes) for sizes in operands]
        if node.op_type not in _MOVEMENT_OPERATORS:
            raise _Unknown
        arguments: list[View | None] = []
        for position, value in enumerate(operation.inputs):
            if value and (position == 0 or node.op_type == "Concat"):
                arguments.append(View.from_array(index_elements(value)))
            elif value and value.is_dynamic:
                raise _Unknown
            else:
                arguments.append(value.view if value else None)
        moved = lower_node(self._builder, node, arguments)[name]
        return [table[index] for index in moved.to_numpy().flat]


def _infer_axes(operation: _Operation) -> Axes:
    rank, op_type = operation.result.rank, operation.node.op_type
    static_inputs = OPERATORS[op_type].static_inputs
    if not any(
        value.is_dynamic if position in static_inputs else any(value.axes)
        for position, value in enumerate(operation.inputs)
        if value
    ):
        return [_STATIC] * rank
    try:
        axes = AXIS_RULES[op_type](operation) if op_type in AXIS_RULES else ()
    except _Unknown:
        axes = ()
    return axes if len(axes) == rank else [None] * rank

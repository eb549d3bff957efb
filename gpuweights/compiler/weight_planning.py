"""Plans the packing and uploading of a graph's weights, without reading the large ones."""

import math
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace

import numpy as np

from ..core import dtypes
from ..core.arithmetic import ceil_div, round_up
from ..core.tensor_info import Shape
from ..graph.ir import ONNX_DOMAIN, Graph, Node
from ..plan.plan import DeferredConstant, WeightPlan
from ..plan.primitives import FilterLayout, PackFilters
from ..plan.views import DeviceConstant, Storage, View
from .constants import MAX_SMALL_CONSTANT_SIZE, ConstantEvaluator
from .filter_sources import (
    UNFUSED_OPERATORS,
    FilterSource,
    get_filter_sources,
    has_constant_filters,
)
from .graph_lowering import PreparedGraph
from .lowering.filters import Filters
from .lowering.plan_builder import check_dtype, to_float32
from .lowering.windows import expand_to_2d

_FILTER_ALIGNMENT = 256
# A weight plan retains the host arrays that it reads, such as folded weights. It is executed, and
# a new one is started, when they exceed this size.
_MAX_RETAINED_BYTES = 16 << 20


def plan_weights(
    graph: Graph, constants: ConstantEvaluator, execute: Callable[[WeightPlan], None]
) -> PreparedGraph:
    """Replace constant filters by packed ones, and other large constants by device copies.

    Args:
        graph: the result of the graph passes.
        constants: evaluates the constants of `graph`.
        execute: is called with each `WeightPlan`. Most models have one.

    Raises:
        ValueError: a node's weights are invalid.
        NotImplementedError: their dtype or rank is unsupported.
    """
    planner = _WeightPlanner(constants)
    table_names = _find_gather_only_values(graph)
    nodes, filters_by_output = [], {}
    for node in graph.nodes:
        constants.builder.layer = node.layer
        if filters := planner.add_filters(node):
            filters_by_output[node.output] = filters
            op_type = UNFUSED_OPERATORS.get(node.op_type, node.op_type)
            node = replace(node, op_type=op_type, domain=ONNX_DOMAIN, inputs=node.inputs[:1])
        if node.op_type == "Gather" and node.inputs[0] in table_names:
            planner.add_embedding_table(node.inputs[0])
        planner.add_constants(node.inputs)
        nodes.append(node)
        if planner.retained_bytes > _MAX_RETAINED_BYTES:
            execute(planner.finish_plan())
    planner.add_constants(graph.outputs)
    execute(planner.finish_plan())
    prepared = Graph(graph.inputs, tuple(nodes), graph.outputs)
    return PreparedGraph(prepared, planner.constant_views, filters_by_output)


def _find_gather_only_values(graph: Graph) -> set[str]:
    """Return the values whose every use is as the data of a Gather along axis 0."""
    tables, others = set(), set(graph.outputs)
    for node in graph.nodes:
        if node.op_type == "Gather" and node.attributes.get("axis", 0) == 0:
            tables.add(node.inputs[0])
            others.update(node.inputs[1:])
        else:
            others.update(node.inputs)
    return tables - others


class _WeightPlanner:
    """Collects a `WeightPlan`. Nodes that have the same weights share one packed copy."""

    def __init__(self, constants: ConstantEvaluator) -> None:
        self._constants = constants
        self._builder = constants.builder
        self._backend = constants.builder.backend
        self._filters_by_key: dict[str, Filters] = {}
        self._uploaded: dict[str, DeviceConstant] = {}
        self.constant_views: dict[str, View] = {}
        self._start_plan()

    def _start_plan(self) -> None:
        self._uploads: list[tuple[View, DeviceConstant]] = []
        self._packings: list[PackFilters] = []
        self._offsets: dict[DeviceConstant, int] = {}
        self._packed_bytes = self._overrun_bytes = self.retained_bytes = 0

    def finish_plan(self) -> WeightPlan:
        nbytes = self._packed_bytes + self._overrun_bytes
        plan = WeightPlan(self._uploads, self._packings, self._offsets, nbytes)
        self._start_plan()
        return plan

    def add_constants(self, names: Iterable[str]) -> None:
        for name in names:
            if name and name not in self.constant_views and name in self._constants:
                view = self._constants[name]
                if view.size > MAX_SMALL_CONSTANT_SIZE and dtypes.is_floating(view.dtype):
                    view = self._add_upload(view)
                elif isinstance(view.buffer, DeferredConstant):
                    view = View.from_array(view.to_numpy())  # The file is closed after loading.
                self.constant_views[name] = view

    def add_embedding_table(self, name: str) -> None:
        """Store the value `name` in 16 bits, if filters are and it is a large constant matrix."""
        storage = self._backend.operand_storage
        if storage not in (Storage.FLOAT16, Storage.BFLOAT16):
            return
        if name in self.constant_views or name not in self._constants:
            return
        table = self._constants[name]
        is_large_matrix = table.rank == 2 and table.size > MAX_SMALL_CONSTANT_SIZE
        if not (is_large_matrix and dtypes.is_floating(table.dtype)):
            return
        # Filters in panels of one output are a row-major matrix.
        (rows, columns), (row_stride, column_stride) = table.shape, table.strides
        source = table.as_strided((1, rows, 1, 1, columns), (0, row_stride, 0, 0, column_stride))
        layout = FilterLayout(panel_width=1, padded_channels=columns, storage=storage)
        packed = self._reserve_filters(source.shape, layout)
        self._add_source(source)
        self._packings.append(PackFilters(source, packed, layout))
        self.constant_views[name] = View.contiguous(packed.buffer, table.shape, table.dtype)

    def _add_source(self, view: View) -> None:
        check_dtype(view.dtype)
        if not isinstance(view.buffer, DeferredConstant):
            self.retained_bytes += view.size * view.dtype.itemsize

    def _add_upload(self, view: View) -> View:
        name = view.buffer.weight_name if isinstance(view.buffer, DeferredConstant) else None
        if name is not None and name in self._uploaded:
            return view._replace(buffer=self._uploaded[name])
        self._add_source(view)
        constant = DeviceConstant(0, None, Storage.FLOAT32)
        self._uploads.append((view, constant))
        if name is not None:
            self._uploaded[name] = constant
        return view._replace(buffer=constant)

    def add_filters(self, node: Node) -> Filters | None:
        """Return the packed filters of `node`, or None if it has none that can be packed now."""
        if not has_constant_filters(node, self._constants):
            return None
        options = [node.attributes.get(name) for name in ("group", "strides", "dilations")]
        key = repr((node.op_type, node.inputs[1:], options))
        if key not in self._filters_by_key:
            if not (sources := get_filter_sources(node, self._constants)):
                return None
            is_transposed = node.op_type == "ConvTranspose"
            self._filters_by_key[key] = (
                self._pack_transposed(node, sources[0]) if is_transposed else self._pack(sources)
            )
        return self._filters_by_key[key]

    def _pack(self, sources: Sequence[FilterSource]) -> Filters:
        """Plan the packing of `sources`, concatenated along their output axis."""
        group_count, _, height, width, channels = sources[0].view.shape
        out_channels = sum(source.view.shape[1] for source in sources)
        shape = (group_count, out_channels, height, width, channels)
        is_depthwise = group_count > 1 and out_channels == channels == 1
        if is_depthwise:  # One panel, with an output for each group.
            sources = [sources[0]._replace(view=sources[0].view.transpose((1, 0, 2, 3, 4)))]
            layout = FilterLayout(panel_width=group_count, padded_channels=1)
            packed = self._reserve_filters(sources[0].view.shape, layout)
        else:
            layout = self._backend.select_filter_layout(shape)
            packed = self._reserve_filters(shape, layout)
        first_output = 0
        for view, _, scale, _ in sources:
            self._add_source(view)
            factors = None if scale is None else View.from_array(scale.astype(np.float32))
            self._packings.append(PackFilters(view, packed, layout, factors, first_output))
            first_output += view.shape[1]
        has_bias = is_depthwise or any(source.bias is not None for source in sources)
        bias = self._pack_bias(sources, packed) if has_bias else None
        return Filters(packed, bias, shape, is_depthwise=is_depthwise, is_tiled=layout.is_tiled)

    def _reserve_filters(self, shape: Shape, layout: FilterLayout) -> View:
        packed_shape = self._builder.check_shape_limit(layout.get_packed_shape(shape))
        constant, itemsize = DeviceConstant(0, None, layout.storage), layout.storage.itemsize
        self._offsets[constant] = offset = round_up(self._packed_bytes, _FILTER_ALIGNMENT)
        self._packed_bytes = offset + math.prod(packed_shape) * itemsize
        self._overrun_bytes = max(self._overrun_bytes, layout.overrun * itemsize)
        return View.contiguous(constant, packed_shape, dtypes.FLOAT32)

    def _pack_bias(self, sources: Sequence[FilterSource], packed: View) -> View:
        """Return the biases as (group, output), padded with zeros to whole panels."""
        group_count, panel_count, _, panel_width = packed.shape
        length = round_up(panel_count * panel_width, self._backend.bias_alignment)
        biases, start = np.zeros((group_count, length), np.float32), 0
        for view, bias, *_ in sources:
            stop = start + view.shape[1]
            if bias is not None:
                biases[:, start:stop] = bias.reshape(view.shape[:2])
            start = stop
        return self._add_upload(View.from_array(biases))

    def _pack_transposed(self, node: Node, source: FilterSource) -> Filters:
        """Plan the filters of a convolution that has an output for each phase of the stride."""
        strides, dilations = (
            expand_to_2d(name, node.attributes.get(name), 1, source.spatial_rank)
            for name in ("strides", "dilations")
        )
        group_count, channels, *kernel_size, out_channels = source.view.shape
        height, width = (
            (size - 1) * dilation + 1 for size, dilation in zip(kernel_size, dilations, strict=True)
        )
        stride_h, stride_w = strides
        taps_h, taps_w = ceil_div(height, stride_h), ceil_div(width, stride_w)
        shape = (group_count, channels, taps_h * stride_h, taps_w * stride_w, out_channels)
        dilated = np.zeros(self._builder.check_shape_limit(shape), np.float32)
        weights = to_float32(source.view.to_numpy())
        dilated[:, :, : height : dilations[0], : width : dilations[1]] = weights
        phases = dilated.reshape(*shape[:2], taps_h, stride_h, taps_w, stride_w, out_channels)
        flipped = phases[:, :, ::-1, :, ::-1].transpose(0, 3, 5, 6, 2, 4, 1)
        view = View.from_array(flipped.reshape(group_count, -1, taps_h, taps_w, channels))
        bias = source.bias
        if bias is not None:
            bias = np.tile(bias.reshape(group_count, -1), stride_h * stride_w)
        filters = self._pack([FilterSource(view, bias)])
        return filters._replace(effective_kernel_size=(height, width))

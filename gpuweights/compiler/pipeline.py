"""The compiler's stages, in order.

Once for each model: the graph passes, then weight planning. Once for each set of input shapes:
lowering to primitives, the plan passes, then memory planning.
"""

import importlib
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass

from ..core.limits import Limits
from ..core.tensor_info import Shape, TensorSpec
from ..graph.decompositions import decompose_gemm
from ..graph.ir import Graph, format_graph
from ..graph.validation import validate_graph
from ..plan.backend import Backend, PlanPass
from ..plan.plan import Plan, WeightPlan, format_steps
from ..plan.primitives import Elementwise, can_set_error_flag
from ..plan.structs import MAX_AXES
from ..plan.views import Storage, View, covers_buffer
from .constants import BindingTime, ConstantEvaluator, WeightViews, compute_binding_times
from .graph_lowering import lower_graph
from .graph_passes.check_support import check_support
from .graph_passes.eliminate_dead_nodes import eliminate_dead_nodes
from .graph_passes.fold_batch_norm import fold_batch_norm
from .graph_passes.fold_constants import fold_constants
from .layer_context import add_layer_context
from .lowering.plan_builder import PlanBuilder
from .memory_planning import assign_buffer_offsets
from .plan_passes.alias_concat import alias_concat
from .plan_passes.fuse_elementwise import fuse_elementwise
from .plan_passes.fuse_epilogues import fuse_epilogues
from .weight_planning import plan_weights

type GraphPass = Callable[[Graph], Graph]

OPTIMIZATION_PASSES = frozenset(
    {
        "alias_concat",
        "alias_shared_concat",
        "fold_batch_norm",
        "fuse_attention",
        "fuse_elementwise",
        "fuse_epilogues",
        "fuse_gelu",
        "fuse_normalization",
        "merge_matmuls",
        "split_batches",
    }
)
"""The passes that affect only speed and rounding. Every model runs without any subset of them."""


@dataclass(frozen=True, kw_only=True, eq=False)
class CompilerOptions:
    """Options for debugging and testing the compiler.

    Attributes:
        disabled_passes: names from `OPTIMIZATION_PASSES`, which are skipped.
        dump: is called with a stage's name and its result as text: first "input" and each graph
            pass, and then "lowering" and each plan pass for every plan.
        validates_graphs: check the graph's structure after each graph pass.

    Raises:
        ValueError: `disabled_passes` has a name that is not in `OPTIMIZATION_PASSES`.
    """

    disabled_passes: Collection[str] = frozenset()
    dump: Callable[[str, str], None] | None = None
    validates_graphs: bool = False

    def __post_init__(self) -> None:
        if invalid := set(self.disabled_passes) - OPTIMIZATION_PASSES:
            raise ValueError(
                f"disabled_passes has {sorted(invalid)}, but the passes that can be disabled are "
                f"{', '.join(sorted(OPTIMIZATION_PASSES))}"
            )


def _list_graph_passes(constants: ConstantEvaluator) -> dict[str, GraphPass]:
    def import_on_demand(name: str, *op_types: str) -> GraphPass:
        """Return the pass `name`, which is imported and run only for a graph with `op_types`."""

        def run_pass(graph: Graph) -> Graph:
            if not any(node.op_type in op_types for node in graph.nodes):
                return graph
            module = importlib.import_module(f".graph_passes.{name}", __package__)
            result: Graph = getattr(module, name)(graph, constants)
            return result

        return run_pass

    backend = constants.builder.backend
    passes: dict[str, GraphPass] = {
        "eliminate_dead_nodes": eliminate_dead_nodes,
        "decompose_gemm": decompose_gemm,
        # The passes after this one rely on valid input counts and attribute types.
        "check_support": lambda graph: check_support(graph, constants.builder),
        # The passes after this one need to know which operands are constant.
        "fold_constants": fold_constants,
        "fuse_normalization": import_on_demand(
            "fuse_normalization", "ReduceMean", "InstanceNormalization"
        ),
        "fuse_gelu": import_on_demand("fuse_gelu", "Erf", "Tanh"),
    }
    if backend.operand_storage in (Storage.FLOAT16, Storage.BFLOAT16):
        passes["fuse_attention"] = import_on_demand("fuse_attention", "Softmax")
    passes["fold_batch_norm"] = lambda graph: fold_batch_norm(graph, constants)
    if backend.merges_matmuls:
        # This follows folding, since each product's bias cannot be folded through a Split.
        passes["merge_matmuls"] = import_on_demand("merge_matmuls", "MatMul", "FusedMatMul")
    return passes


def _list_plan_passes(backend: Backend, inputs: Sequence[View]) -> dict[str, PlanPass]:
    passes: dict[str, PlanPass] = {
        "fuse_epilogues": lambda steps, outputs: fuse_epilogues(steps, outputs, backend),
        "alias_concat": alias_concat,
        "fuse_elementwise": fuse_elementwise,
        **backend.plan_passes,
    }
    if operand := backend.operand_storage:
        from .plan_passes.assign_storage import assign_storage

        # This is last, since it chooses types only for the buffers that fusion leaves.
        passes["assign_storage"] = lambda steps, outputs: assign_storage(
            list(steps), [*inputs, *outputs], operand
        )
    return passes


class Program:
    """A graph that has been optimized for a back end, and can be planned for any input shapes.

    Args:
        graph: the network.
        weights: its weights, which are not accessed after construction.
        backend: the target.
        limits: bounds the size of each tensor and of each plan's arena.
        execute_weight_plan: prepares the weights on the device. Without it, the program can infer
            shapes, but its plans cannot run.
        options: debugging options.

    Attributes:
        inputs: the graph's inputs.
        layers: the names of the layers whose results are not constant.

    Raises:
        UnsupportedError: an operator, an attribute or the dtype of a weight is unsupported.
        InputError: a node or its weights are invalid.
        LimitError: a weight exceeds `limits`.
    """

    def __init__(
        self,
        graph: Graph,
        weights: WeightViews,
        backend: Backend,
        limits: Limits,
        *,
        execute_weight_plan: Callable[[WeightPlan], None] = lambda plan: None,
        options: CompilerOptions | None = None,
    ) -> None:
        self._backend = backend
        self._limits = limits
        self._options = options or CompilerOptions()
        self.inputs = graph.inputs
        builder = self._create_builder()
        constants = ConstantEvaluator(graph, weights, builder)
        optimized = self._run_graph_passes(graph, weights, constants)
        self._value_layers = {name: node.layer for node in graph.nodes for name in node.outputs}
        times = compute_binding_times(graph)
        self.layers = tuple(name for name in graph.list_layers() if times[name] > BindingTime.LOAD)
        with add_layer_context(builder):
            self._prepared = plan_weights(optimized, constants, execute_weight_plan)

    def _create_builder(self) -> PlanBuilder:
        return PlanBuilder(self._backend, self._limits)

    def _run_graph_passes(
        self, graph: Graph, weights: WeightViews, constants: ConstantEvaluator
    ) -> Graph:
        options = self._options
        if options.dump:
            options.dump("input", format_graph(graph))
        for name, graph_pass in _list_graph_passes(constants).items():
            if name in options.disabled_passes:
                continue
            with add_layer_context(constants.builder):
                graph = graph_pass(graph)
            constants.set_graph(graph)
            if options.dump:
                options.dump(name, format_graph(graph))
            if options.validates_graphs:
                validate_graph(graph, weights, f"after the pass {name}")
        return graph

    def infer_specs(
        self, inputs: Sequence[TensorSpec], names: Sequence[str]
    ) -> tuple[TensorSpec, ...]:
        """Return the shapes and dtypes of the values `names`, as `shape_inference` does."""
        from .shape_inference import infer_specs  # Loading and running do not need it.

        return infer_specs(self._prepared, inputs, names, self._create_builder)

    def create_plan(self, shapes: Sequence[Shape]) -> Plan:
        """Return the plan for inputs of `shapes`.

        Raises:
            InputError: a layer does not accept the shape of its input.
            UnsupportedError: a layer does not support the shape or the dtype of its input.
            LimitError: a tensor or the arena exceeds `Limits.plan_bytes`.
        """
        builder, options = self._create_builder(), self._options
        inputs, values = lower_graph(builder, self._prepared, shapes)
        outputs = []
        with add_layer_context(builder):
            for name in self._prepared.graph.outputs:
                builder.layer, view = self._value_layers.get(name, name), values[name]
                if not (covers_buffer(view) and view.is_contiguous):
                    copy = builder.create_tensor(view.shape, dtype=view.dtype)
                    view = builder.emit_copy(view, copy)
                outputs.append(view)
        steps = builder.steps
        if options.dump:
            options.dump("lowering", format_steps(steps, inputs, outputs))
        for name, plan_pass in _list_plan_passes(self._backend, inputs).items():
            if name in options.disabled_passes:
                continue
            with add_layer_context(builder):
                steps = plan_pass(steps, outputs)
            if options.dump:
                options.dump(name, format_steps(steps, inputs, outputs))
        with add_layer_context(builder):
            for builder.layer, primitive in steps:
                if isinstance(primitive, Elementwise) and primitive.y.rank > MAX_AXES:
                    primitive.get_merged_axes()  # Raises if too many axes remain.
        primitives = tuple(primitive for _, primitive in steps)
        offsets, arena_bytes = assign_buffer_offsets(primitives, inputs, outputs)
        description = f"working memory for inputs of {tuple(shapes)}"
        self._limits.check_usage("plan_bytes", arena_bytes, description)
        return Plan(
            primitives=primitives,
            layers=tuple(layer for layer, _ in steps),
            inputs=tuple(inputs),
            outputs=tuple(outputs),
            offsets=offsets,
            arena_bytes=arena_bytes,
            has_runtime_checks=any(map(can_set_error_flag, primitives)),
        )

"""Converts a MindIR graph to a `Graph`, from MindSpore 1.x, 2.x or Lite's converter."""

import keyword
import math
from collections.abc import Callable, Iterable, Mapping
from dataclasses import replace
from functools import cache
from typing import Any, NamedTuple

import numpy as np

from ...core.limits import MAX_ELEMENT_COUNT, MAX_RANK
from ...core.messages import escape_unprintable, quote
from ...core.names import NameDeduplicator
from ...core.tensor_info import TensorSpec
from ...errors import Error, InternalError
from ...graph.ir import Graph
from ...transfer.records import TensorRecord
from ..base import TensorProvider
from ..containers.protobuf import Message
from . import attributes
from .converters.arguments import call_converter, get_signature
from .converters.context import DYNAMIC_RANK, ConversionContext, Converter, Tensor, format_value
from .converters.registry import CONVERTERS
from .schema import PRIMITIVE_PREFIX, decode_text, get_short_name

# These do not affect an operator's result, or only repeat its arguments and their shapes. A
# converter whose result depends on one, such as `format`, has a parameter for it.
_IGNORED_ATTRIBUTES = frozenset(
    """input_names output_names shape format data_format outputs_format OriginalFormat infer_done
    fmk_type original_op_name primitive_target cust_aicpu op_adaptation_processed recompute
    side_effect_propagate side_effect_mem IsFeatureMapInputList IsFeatureMapOutput pri_format
    ms_function_graph is_load visited graph_id N T inputNums kernel_size in_channel out_channel
    is_depth_wise offset_a transpose_x1 transpose_x2 adj_x1 adj_x2""".split()  # noqa: SIM905
)
_IN_PLACE_PREFIXES = ("Assign", "Inplace", "Scatter")
_MAX_TUPLE_DEPTH = 8
# The constant inputs of these are weights, whose first axis is not a batch axis.
_WEIGHT_OPERATORS = ("Conv", "MatMul", "Transpose", "Cast")
# An export with a static batch size folds that size into the constant inputs of these.
_SIZE_DEPENDENT_OPERATORS = ("Slice", "Tile", "Expand", "Gather", "Resize", "Squeeze", "ReduceSum")
_BUG_ERRORS = (
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    ArithmeticError,
    StopIteration,
    RecursionError,
)

type RecordFactory = Callable[[str, Message], TensorRecord]


class InvalidGraphError(Exception):
    """The graph's structure is corrupt. The message does not name the file."""


class _Options(NamedTuple):
    """An operator's attributes, which nodes can share."""

    keywords: dict[str, Any]
    """The attributes that the converter has a parameter for."""
    positional_names: list[str]
    has_monad: bool
    """The last argument is the state monad."""
    problem: str | None
    """The attribute that makes the operator unsupported."""


def import_graph(
    source_name: str,
    model: Message,
    tensor_names: Mapping[bytes, str],
    tensors: TensorProvider,
    make_record: RecordFactory,
) -> Graph:
    """Convert the main graph of `model`. An operator without a converter becomes unsupported.

    Args:
        source_name: The file's name in error messages.
        model: The Model message.
        tensor_names: For each stored name of a weight, its name in `tensors`.
        tensors: The file's weights.
        make_record: Locates the data of a Tensor message that is not in `tensors`.

    Returns:
        The graph. Its batch axis is dynamic unless a node depends on the exported batch size.

    Raises:
        InvalidGraphError: The graph is corrupt.
        NotImplementedError: An input or output is not a tensor, or a node writes in place.
    """
    importer = MindirImporter(model, tensor_names, tensors, make_record)
    inputs = tuple(map(importer.add_input, model.graph.input))
    try:
        for node in model.graph.node[:]:
            importer.add_node(node)
        importer.scope = "output"
        results = tuple(importer.get_value(output.name) for output in model.graph.output)
        outputs = tuple(map(importer.add_output, _flatten_tuple(results)))
    except Error:
        raise
    except _BUG_ERRORS as error:
        location = f"{source_name}: node {quote(importer.scope)}"
        raise InternalError.from_exception(location, error) from error
    if not outputs:
        raise InvalidGraphError("it has no outputs")
    if _supports_dynamic_batch(importer, inputs, outputs):
        # Reshaping a weight, such as a bias, does not fix the image size.
        is_resizable = all(
            node.inputs[0] in tensors for node in importer.nodes if node.op_type == "Reshape"
        )
        inputs = tuple(_make_batch_dynamic(spec, is_resizable) for spec in inputs)
    return Graph(
        inputs=inputs,
        nodes=tuple(importer.nodes),
        outputs=outputs,
        constants=importer.constants,
        layers=tuple(importer.layers),
    )


class MindirImporter(ConversionContext):
    """Converts nodes in order. The arguments are those of `import_graph`."""

    def __init__(
        self,
        model: Message,
        tensor_names: Mapping[bytes, str],
        tensors: TensorProvider,
        make_record: RecordFactory,
    ) -> None:
        super().__init__(tensors)
        self.layers: list[str] = []
        self._make_record = make_record
        self._is_lite = attributes.is_lite_model(model)
        self._primitives = {PRIMITIVE_PREFIX + entry.name: entry for entry in model.primitives}
        self._primitive_options: dict[bytes, _Options] = {}
        self._values: dict[bytes, Any] = {key: Tensor(name) for key, name in tensor_names.items()}
        # Lite's converter renames values, and keeps the original names in the declared results.
        self._original_names: dict[str, str] = {}
        self._deduplicator = NameDeduplicator()
        for name in tensor_names.values():
            self._deduplicator.make_unique(name)

    def add_input(self, value_info: Message) -> TensorSpec:
        """Define the graph input that `value_info` declares, and return its spec."""
        tensor = value_info.tensor[0] if len(value_info.tensor) == 1 else None
        dtype = None if tensor is None else attributes.get_tensor_dtype(tensor)
        if tensor is None or dtype is None or DYNAMIC_RANK in tensor.dims:
            raise NotImplementedError(
                f"its input {quote(value_info.name)} is not a tensor of a known rank"
            )
        if tensor.name and tensor.name != value_info.name:  # Lite's converter renamed it.
            name = self._deduplicator.make_unique(decode_text(tensor.name))
        else:
            name = self._deduplicator.make_unique(get_short_name(value_info.name))
        self._values[value_info.name] = Tensor(name)
        self.dtypes[name] = dtype
        self.shapes[name] = tuple(tensor.dims)
        shape = tuple(None if size < 0 else size for size in tensor.dims)
        return TensorSpec(name, shape, dtype, declared_shape=shape)

    def add_output(self, value: Any) -> str:
        """Return the name of the graph output for `value`, a tensor or a number."""
        if isinstance(value, Tensor):
            if self._is_lite and (name := self._original_names.get(value)):
                return self.add("Identity", value, output=self._deduplicator.make_unique(name))
            return value
        if not isinstance(value, int | float):
            raise NotImplementedError(
                f"one of its outputs is {format_value(value)}, expected a tensor or a number"
            )
        return self.add("Identity", value)

    def get_value(self, name: bytes) -> Any:
        """Return the value that the file calls `name`, which must already be defined."""
        if name not in self._values:
            raise InvalidGraphError(
                f"{quote(self.scope)} reads {quote(name)}, which is not defined"
            )
        return self._values[name]

    def add_node(self, node: Message) -> None:
        """Convert `node`, and define its output."""
        outputs, stored_op_type = node.output[:], node.op_type
        if len(outputs) != 1:
            raise InvalidGraphError(
                f"the node after {quote(self.scope)} has {len(outputs)} outputs, expected 1"
            )
        (output,) = outputs
        self.scope = get_short_name(output)
        if stored_op_type == b"Constant":
            if not node.attribute:
                raise InvalidGraphError(f"the constant {quote(self.scope)} has no value")
            if output not in self._values:
                self._values[output] = self._import_attribute(node.attribute[0])
            return
        declared, is_tuple = _get_declared_results(node)
        dtypes = list(map(attributes.get_tensor_dtype, declared))
        self.first_result_dtype = dtypes[0] if declared else None
        self.result_dtype = self.first_result_dtype if len(declared) == 1 and not is_tuple else None
        arguments = [self.get_value(name) for name in node.input[:]]
        node_count = len(self.nodes)
        result = self._convert_operator(node, stored_op_type, arguments)
        new_outputs = [new_node.output for new_node in self.nodes[node_count:]]
        if isinstance(result, tuple) and result and self.result_dtype is not None and new_outputs:
            result = result[0]  # A normalization imported from ONNX returns only its first result.
        members = list(result) if isinstance(result, tuple) else [result]
        if members and isinstance(members[0], str) and members[0] in new_outputs:
            layer = self._deduplicator.make_unique(self.scope)
            members[0] = Tensor(self.name_value(members[0], layer))
            self.layers.append(members[0])
            result = tuple(members) if isinstance(result, tuple) else members[0]
        if self._is_lite and isinstance(result, Tensor) and len(declared) == 1 and declared[0].name:
            self._original_names[result] = decode_text(declared[0].name)
        for member, tensor, dtype in zip(members, declared, dtypes, strict=False):
            if isinstance(member, Tensor) and dtype is not None:
                self.dtypes.setdefault(member, dtype)
                if member not in self.shapes:
                    self.shapes[member] = tuple(tensor.dims[:])
        self._values[output] = result

    def _import_attribute(self, attribute: Message) -> Any:
        """Return the value of `attribute`. A tensor becomes a constant of the graph."""
        value = attributes.decode_attribute(attribute)
        if not hasattr(value, "raw_data"):
            return value
        record = self._make_record(self.scope, value)
        shape = record.shape
        if (
            len(shape) > MAX_RANK
            or min(shape, default=0) < 0
            or math.prod(filter(None, shape)) > MAX_ELEMENT_COUNT
        ):
            raise InvalidGraphError(
                f"{quote(self.scope)} has the invalid shape {format_value(shape)}"
            )
        data = b"".join(span.source.read(span.offset, span.nbytes) for span in record.spans)
        if len(data) != record.size * record.dtype.itemsize:
            raise InvalidGraphError(
                f"{quote(self.scope)} has {len(data)} bytes for the shape {shape}"
            )
        name = Tensor(self.add_constant(np.frombuffer(data, record.dtype).reshape(shape)))
        self.dtypes[name], self.shapes[name] = record.dtype, shape
        return name

    def _parse_options(self, primitive: Message, converter: Converter) -> _Options:
        values = {}
        for attribute in primitive.attribute[:]:
            if not attributes.is_shape_attribute(attribute):
                name = decode_text(attribute.name)
                parameter = f"{name}_" if keyword.iskeyword(name) else name
                values[parameter] = self._import_attribute(attribute)
        positional_names, keyword_names = _get_parameter_names(converter)
        has_monad = bool(values.get("side_effect_mem") and positional_names)
        problem = None
        if quant_type := values.pop("quant_type", 0):
            problem = f"quantization (quant_type={format_value(quant_type)})"
        elif unknown_names := values.keys() - keyword_names - _IGNORED_ATTRIBUTES:
            name = min(unknown_names)
            problem = f"{escape_unprintable(name)}={format_value(values[name])}"
        keywords = {name: value for name, value in values.items() if name in keyword_names}
        return _Options(keywords, positional_names, has_monad, problem)

    def _convert_operator(self, node: Message, stored_op_type: bytes, arguments: list[Any]) -> Any:
        primitive: Any = self._primitives.get(stored_op_type, node)  # In old files, the node.
        op_type = decode_text(primitive.op_type)
        tensors = [x for x in _flatten_tuple(arguments) if isinstance(x, Tensor)]
        if op_type not in CONVERTERS:
            # State edges are dropped, so dead-node elimination would silently remove a write.
            if op_type.startswith(_IN_PLACE_PREFIXES) and arguments[-1:] != tensors[-1:]:
                raise NotImplementedError(
                    f"it changes a value in place ({escape_unprintable(op_type)}), "
                    "which cannot be run"
                )
            if op_type.startswith(PRIMITIVE_PREFIX.decode()):  # A call of a subgraph.
                return self.add_unsupported("control flow", *tensors)
            return self.add_unsupported(f"MindSpore's {escape_unprintable(op_type)}", *tensors)
        converter, node_count = CONVERTERS[op_type], len(self.nodes)
        if (options := self._primitive_options.get(stored_op_type)) is None:
            options = self._parse_options(primitive, converter)
            if primitive is not node:
                self._primitive_options[stored_op_type] = options
        keywords, positional_names, has_monad, problem = options
        if has_monad:
            arguments = arguments[:-1]
        if keywords:
            bound_names = positional_names[: len(arguments)]
            keywords = {name: value for name, value in keywords.items() if name not in bound_names}
        if problem is None:
            try:
                return call_converter(converter, self, arguments, keywords)
            except NotImplementedError as error:
                problem = str(error)
        del self.nodes[node_count:]
        return self.add_unsupported(f"{op_type} with {problem}", *tensors)


@cache
def _get_parameter_names(converter: Converter) -> tuple[list[str], frozenset[str]]:
    """Return the parameters after `context` that can be passed by position, and by keyword."""
    _, *parameters = get_signature(converter).parameters.values()
    positional_names = [p.name for p in parameters if p.kind is p.POSITIONAL_OR_KEYWORD]
    return positional_names, frozenset(p.name for p in parameters if p.kind is not p.VAR_POSITIONAL)


def _get_declared_results(node: Message) -> tuple[list[Message], bool]:
    """Return the Tensor messages that declare the results of `node`, and if they form a tuple."""
    for attribute in node.attribute[:]:  # Slicing a repeated field is faster than iterating it.
        if attributes.is_shape_attribute(attribute):
            tensors, members = attribute.tensors[:], attribute.values[:]
            return tensors or [x for member in members for x in member.tensors], bool(members)
    return [], False


def _flatten_tuple(members: Iterable[Any], depth: int = 1) -> list[Any]:
    leaves = []
    for member in members:
        if depth > _MAX_TUPLE_DEPTH:
            raise InvalidGraphError(f"its tuples are nested more than {_MAX_TUPLE_DEPTH} deep")
        if type(member) is tuple:
            leaves += _flatten_tuple(member, depth + 1)
        else:
            leaves.append(member)
    return leaves


def _supports_dynamic_batch(
    context: ConversionContext, inputs: tuple[TensorSpec, ...], outputs: tuple[str, ...]
) -> bool:
    """Return whether the inputs share a batch size on which no node or output depends."""
    if len({spec.shape[:1] for spec in inputs}) != 1 or any(len(spec.shape) < 2 for spec in inputs):
        return False
    batch_size = inputs[0].shape[0]
    for node in context.nodes:
        if node.op_type in _SIZE_DEPENDENT_OPERATORS:
            return False
        if node.op_type == "Reshape":
            target_shape = context.constants.get(node.inputs[1])
            if target_shape is None or not target_shape.size or target_shape[0] > 0:
                return False
        if node.op_type in _WEIGHT_OPERATORS or batch_size == 1:
            continue
        # The export folds a value such as `ones_like(x)` into a constant with a batch axis.
        for name in node.inputs:
            shape = context.shapes.get(name, ())
            if len(shape) > 1 and shape[0] == batch_size and context.is_static(Tensor(name)):
                return False
    return not any(context.is_static(Tensor(name)) for name in outputs)


def _make_batch_dynamic(spec: TensorSpec, is_resizable: bool) -> TensorSpec:
    """With `is_resizable`, the axes after the channels accept any size as well."""
    size_multiples = (None, None, *[1] * (len(spec.shape) - 2)) if is_resizable else ()
    return replace(spec, shape=(None, *spec.shape[1:]), size_multiples=size_multiples)

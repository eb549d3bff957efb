"""Reads MatConvNet's layers and parameters, of any generation. Fields are found by name."""

import re
from collections.abc import Callable, Generator, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from ....core.messages import quote
from ....core.names import NameDeduplicator
from ....errors import FormatError, UnsupportedError
from ....transfer.records import Encoding, TensorRecord
from ...base import LayerInfo, ReaderOptions
from ..tree import Inventory, ValuePath, format_path, iter_leaves
from ..values import CellArray, LimitTracker, NumericArray, OpaqueValue, StructArray, Value
from .fields import TRAINING_STATE, is_layer_state, is_setting

WEIGHT_INDEX, BIAS_INDEX, MOMENTS_INDEX = range(3)
"""The indices of a layer's parameters."""

_WEIGHT_FIELD_PATTERN = re.compile(r"weight|filter|(?<!^has)bias", re.I)
_MAX_OPTION_SIZE = 4
# These and `opts` are options whatever their size, so only `read_metadata` reads them.
_GEOMETRY_OPTIONS = ("stride", "pad", "dilate")
# Stored filters are H x W x input x output.
_FILTER_AXES = {"oihw": (3, 2, 0, 1), "hwio": (0, 1, 2, 3)}
_WEIGHT_FIELDS = ("weights", "filters", "biases")
_PARAMETER_SUFFIXES = ("weight", "bias", "moments")
_PARAMETER_INDICES = {
    **dict.fromkeys(("filters", "weights", "weights{1}"), WEIGHT_INDEX),
    **dict.fromkeys(("biases", "weights{2}"), BIAS_INDEX),
    "weights{3}": MOMENTS_INDEX,
}
_CANONICAL_TYPES = {
    **{name: name for name in ("conv", "convt", "pool", "relu", "lrn", "bnorm", "softmax")},
    **{name: name for name in ("dropout", "sigmoid", "spnorm", "noffset")},
    **{f"dagnn.{name}": name.lower() for name in ("Conv", "ReLU", "LRN", "SoftMax", "DropOut")},
    **{f"dagnn.{name}": name.lower() for name in ("Sigmoid", "Sum", "Concat", "Scale", "Crop")},
    "normalize": "lrn",
    "dagnn.ConvTranspose": "convt",
    "dagnn.Pooling": "pool",
    "dagnn.BatchNorm": "bnorm",
    "dagnn.SpatialNorm": "spnorm",
    "dagnn.NormOffset": "noffset",
}
_DISPLAYED_OPTIONS = (
    "method",
    "pool",
    "poolSize",
    "stride",
    "pad",
    "dilate",
    "upsample",
    "crop",
    "leak",
    "param",
)
_STANDARD_OPTIONS = frozenset(
    {
        *_DISPLAYED_OPTIONS,
        "size",
        "numGroups",
        "numChannels",
        "hasBias",
        "epsilon",
        "dim",
        "rate",
        "opts",
        "useShortCircuit",
        "ignoreAverage",
    }
)


class _LayerArray(NamedTuple):
    """An array in a layer."""

    path: str
    """Relative to the layer."""
    parameter_index: int | None
    """Its index among the layer's parameters; None for an array in a custom field."""
    value: NumericArray | OpaqueValue
    is_nested: bool = False
    """Whether it is nested more deeply than filters are. It then keeps MATLAB's shape."""


@dataclass
class Layer:
    """A layer of a SimpleNN or a DagNN. Only a DagNN stores `inputs` and `outputs`."""

    name: str = ""
    type: str = ""
    options: dict[str, Any] = field(default_factory=dict)
    weights: dict[int, str] = field(default_factory=dict)
    """The names of its tensors, by parameter index."""
    unused_arrays: list[str] = field(default_factory=list)
    """The paths of arrays that look like weights, but that no standard layer has."""
    inputs: list[str] = field(default_factory=list)
    outputs: list[str] = field(default_factory=list)
    has_labels: bool = False
    skipped: dict[str, str] = field(default_factory=dict)
    """For each path in the layer that is not loaded, the reason."""
    settings: dict[str, Any] = field(default_factory=dict)
    """The scalars in custom fields, by path."""
    pending_arrays: list[_LayerArray] = field(default_factory=list)
    """Arrays that precede the layer's name or type, which their records need."""

    @property
    def canonical_type(self) -> str:
        """The type under one name for SimpleNN and DagNN; empty for a custom type."""
        return _CANONICAL_TYPES.get(self.type, "")

    @property
    def is_loss(self) -> bool:
        """Whether the layer is a loss. A custom one is recognized by its labels or its name."""
        if self.type == "custom":
            return self.has_labels or "loss" in self.name.lower()
        return bool(re.search(r"loss|pdist$", self.type, re.I))

    def to_layer_info(self) -> LayerInfo:
        details = []
        for name in filter(self.options.__contains__, _DISPLAYED_OPTIONS):
            value = self.options[name]
            values = [value] if isinstance(value, str) else [f"{n:g}" for n in value.flat]
            details.append(" ".join([name, *values]))
        if self.inputs:
            details.append(f"{', '.join(self.inputs)} -> {', '.join(self.outputs)}")
        return LayerInfo(self.name, self.type, ", ".join(details))


def _is_empty(value: Value) -> bool:
    return isinstance(value, NumericArray) and value.size == 0


class LayerReader:
    """Yields the tensors of a network as records, and collects its `layers`."""

    def __init__(
        self,
        tracker: LimitTracker,
        inventory: Inventory,
        options: ReaderOptions,
        materialize: Callable[[NumericArray], NumericArray],
    ) -> None:
        """`materialize` copies an array out of a compressed stream, for later use."""
        self.layers: list[Layer] = []
        self.has_oldest_layout = False
        self._tracker = tracker
        self._inventory = inventory
        self._options = options
        self._materialize = materialize
        self._filter_axes = _FILTER_AXES[options.layout]
        self._layer_names = NameDeduplicator()
        self._parameters: dict[str, NumericArray | OpaqueValue] = {}
        self._parameter_extras: list[tuple[str, NumericArray]] = []

    def _make_error(self, problem: str) -> FormatError:
        return FormatError(f"{self._tracker.source_name}: layer {len(self.layers)} {problem}")

    def _make_record(
        self,
        name: str,
        value: NumericArray | OpaqueValue,
        layer_type: str,
        parameter_index: int | None,
    ) -> TensorRecord:
        """Return a vector, filters in the requested layout, or an array of MATLAB's shape."""
        if isinstance(value, OpaqueValue):
            raise UnsupportedError(
                f"{self._tracker.source_name}: tensor {quote(name)} is a MATLAB "
                f"{quote(value.class_name)}, which only MATLAB can read; move the network to the "
                "CPU there and save it again"
            )
        if layer_type == "bnorm" and parameter_index == MOMENTS_INDEX:
            return value.make_record(name)
        rank = len(value.shape)
        may_be_vector = layer_type != "scale" and (
            parameter_index == BIAS_INDEX
            or layer_type == "bnorm"
            or (rank == 2 and layer_type not in ("conv", "convt"))
        )
        if may_be_vector and value.size == max(value.shape):
            return TensorRecord(
                name, value.dtype, (value.size,), value.size, Encoding.RAW, value.get_spans()
            )
        return value.make_record(name, self._filter_axes if rank <= 4 else None)

    def _is_field_needed(self, name: str) -> bool:
        if name in _GEOMETRY_OPTIONS or name == "opts":
            return self._options.read_metadata
        return name != "precious" and not is_layer_state(name)

    def _materialize_array(self, array: _LayerArray) -> _LayerArray:
        if isinstance(array.value, OpaqueValue):
            return array
        return array._replace(value=self._materialize(array.value))

    def read_simplenn_layers(
        self, layers: CellArray, last_layers: frozenset[str]
    ) -> Generator[TensorRecord, None, bool]:
        """Yield the tensors of a SimpleNN's `layers`, up to the last of `last_layers` if any.

        Returns:
            Whether all of `last_layers` were found, which stops the iteration.
        """
        remaining_layers = set(last_layers)
        for item in layers.iter_items():
            self.layers.append(layer := Layer())
            if (
                not isinstance(item, StructArray)
                or item.size != 1
                or "type" not in item.field_names
            ):
                raise self._make_error("is not a scalar struct with the field 'type'")
            for fields in item.iter_elements(self._is_field_needed):
                yield from self._read_simplenn_layer(layer, item.field_names, fields)
            self._record_omissions(layer, item.field_names)
            remaining_layers.discard(layer.name)
            if last_layers and not remaining_layers:
                return True
        return False

    def _read_simplenn_layer(
        self, layer: Layer, field_names: tuple[str, ...], fields: Iterator[tuple[str, Value]]
    ) -> Iterator[TensorRecord]:
        layer.has_labels = "class" in field_names
        unread_fields = {"name", "type"}.intersection(field_names)
        pending = layer.pending_arrays
        if "name" not in field_names:
            self._set_name_or_type(layer, "name", "")
        for key, value in fields:
            if key in unread_fields:
                unread_fields.remove(key)
                self._set_name_or_type(layer, key, value)
                continue
            for array in self._iter_field_arrays(layer, (), key, value):
                # `weights` takes precedence over the older fields, and comes before any extras.
                if (
                    unread_fields
                    or (key != "weights" and "weights" in field_names)
                    or self._options.random_access
                ):
                    pending.append(self._materialize_array(array))
                else:
                    yield from self._emit_array(layer, array)
        pending.sort(
            key=lambda array: (
                array.parameter_index is None,
                array.parameter_index or 0,
                not array.path.startswith("weights"),
            )
        )
        yield from self._emit_pending(layer)

    def _set_name_or_type(self, layer: Layer, key: str, value: Value) -> None:
        if key == "type":
            if not isinstance(value, str):
                raise self._make_error("has a field 'type' that is not a string")
            layer.type = value
        else:
            name = value if isinstance(value, str) and value else f"layer{len(self.layers)}"
            layer.name = self._layer_names.make_unique(name)

    def _iter_field_arrays(
        self, layer: Layer, parent: ValuePath, key: str, value: Value
    ) -> Iterator[_LayerArray]:
        """Yield the tensors in one field, and record its options and other contents in `layer`."""
        if isinstance(value, str):
            layer.options[key] = value
            return
        if isinstance(value, NumericArray) and (
            key in _GEOMETRY_OPTIONS
            or (key in _STANDARD_OPTIONS and value.size <= _MAX_OPTION_SIZE)
        ):
            if self._options.read_metadata:
                layer.options[key] = self._tracker.read_as_python(value)
            return
        if key in _GEOMETRY_OPTIONS:
            layer.options[key] = layer.skipped[format_path((*parent, f".{key}"))] = "not an array"
            return
        for subpath, leaf in iter_leaves((), value):
            path = format_path((*parent, f".{key}", *subpath))
            self._tracker.add_usage("structure_bytes", len(path))
            is_nested = bool(parent or subpath[1:]) or isinstance(value, StructArray)
            is_parameter = key in _WEIGHT_FIELDS and not is_nested
            if any(is_layer_state(component[1:]) for component in subpath):
                layer.skipped[path] = TRAINING_STATE
            elif isinstance(leaf, OpaqueValue) and not is_parameter:
                layer.skipped[path] = leaf.class_name
            elif isinstance(leaf, str | list) or _is_empty(leaf):
                continue
            elif key == "opts" or (
                is_setting(leaf) and not (subpath or _WEIGHT_FIELD_PATTERN.search(key))
            ):
                if self._options.read_metadata:
                    layer.settings[path] = self._tracker.read_as_python(leaf)
            else:
                if path == "filters":
                    self.has_oldest_layout = True
                index = _PARAMETER_INDICES.get(path) if is_parameter else None
                yield _LayerArray(path, index, leaf, is_nested)

    def _emit_pending(self, layer: Layer) -> Iterator[TensorRecord]:
        layer.pending_arrays.reverse()
        while layer.pending_arrays:
            yield from self._emit_array(layer, layer.pending_arrays.pop())

    def _emit_array(self, layer: Layer, array: _LayerArray) -> Iterator[TensorRecord]:
        path, index, value, is_nested = array
        if index is not None and index not in layer.weights:
            name = self._inventory.make_unique_name(f"{layer.name}.{_PARAMETER_SUFFIXES[index]}")
            layer.weights[index] = name
            yield self._make_record(name, value, layer.canonical_type, index)
            return
        if index is None and layer.is_loss:
            self._inventory.add_skipped(f"{layer.name}.{path}", TRAINING_STATE)
            return
        if index is not None and isinstance(value, OpaqueValue):  # `weights` has superseded it.
            self._inventory.add_skipped(f"{layer.name}.{path}", value.class_name)
            return
        is_large = isinstance(value, NumericArray) and value.size > _MAX_OPTION_SIZE
        if index is None and (is_large or _WEIGHT_FIELD_PATTERN.search(path)):
            layer.unused_arrays.append(path)
        name = self._inventory.make_unique_name(f"{layer.name}.{path}")
        if is_nested and isinstance(value, NumericArray):
            yield value.make_record(name)
        else:
            yield self._make_record(name, value, "", None)

    def _record_omissions(self, layer: Layer, field_names: tuple[str, ...]) -> None:
        layer.skipped.update(dict.fromkeys(filter(is_layer_state, field_names), TRAINING_STATE))
        for path, reason in layer.skipped.items():
            self._inventory.add_skipped(f"{layer.name}.{path}", reason)
        for path, array in layer.settings.items():
            self._inventory.add_setting(f"{layer.name}.{path}", array)

    def read_dag_parameters(self, path: ValuePath, parameters: StructArray) -> None:
        """Read a DagNN's `params`. Their roles are known only from the layers, which come later."""
        for name in filter(is_layer_state, parameters.field_names):
            self._inventory.add_skipped(f"{format_path(path)}(:).{name}", TRAINING_STATE)
        elements = parameters.iter_elements(
            lambda name: not is_layer_state(name) and name != "fanout"
        )
        for number, fields in enumerate(elements, 1):
            name, array = "", None
            for key, value in fields:
                if key == "name" and isinstance(value, str):
                    name = value
                elif key == "value" and isinstance(value, NumericArray | OpaqueValue):
                    array = self._materialize(value) if isinstance(value, NumericArray) else value
                else:
                    self._read_parameter_extras((*path, f"({number})", f".{key}"), value)
            if array is not None and (not name or name in self._parameters):
                raise FormatError(
                    f"{self._tracker.source_name}: parameter {number} needs a unique name, "
                    f"but has {quote(name)}"
                )
            if array is not None:
                self._parameters[name] = array

    def _read_parameter_extras(self, path: ValuePath, value: Value) -> None:
        for leaf_path, leaf in iter_leaves(path, value):
            name = format_path(leaf_path)
            if isinstance(leaf, OpaqueValue):
                self._inventory.add_skipped(name, leaf.class_name)
            elif isinstance(leaf, NumericArray) and leaf.size:
                self._tracker.add_usage("structure_bytes", len(name))
                self._parameter_extras.append((name, self._materialize(leaf)))

    def read_dag_layers(self, layers: StructArray) -> None:
        """Read a DagNN's `layers`."""
        for fields in layers.iter_elements(self._is_field_needed):
            self.layers.append(layer := Layer())
            for key, value in fields:
                if key in ("name", "type"):
                    self._set_name_or_type(layer, key, value)
                elif key == "block" and isinstance(value, StructArray) and value.size == 1:
                    self._read_block(layer, value)
                elif key == "params":
                    layer.weights = dict(enumerate(self._read_names(key, value)))
                elif key in ("inputs", "outputs"):
                    setattr(layer, key, self._read_names(key, value))
                else:
                    self._read_dag_field(layer, (), key, value)
            layer.name = layer.name or self._layer_names.make_unique(f"layer{len(self.layers)}")
            self._record_omissions(layer, layers.field_names)

    def _read_block(self, layer: Layer, block: StructArray) -> None:
        for name in filter(is_layer_state, block.field_names):
            layer.skipped[f"block.{name}"] = TRAINING_STATE
        for fields in block.iter_elements(self._is_field_needed):
            for key, value in fields:
                self._read_dag_field(layer, (".block",), key, value)

    def _read_dag_field(self, layer: Layer, parent: ValuePath, key: str, value: Value) -> None:
        for array in self._iter_field_arrays(layer, parent, key, value):
            layer.pending_arrays.append(
                self._materialize_array(array._replace(parameter_index=None))
            )

    def _read_names(self, key: str, value: Value) -> list[str]:
        contents = self._tracker.read_as_python(value)
        if _is_empty(value):
            return []
        names = contents if isinstance(contents, list) else [contents]
        if not all(isinstance(name, str) for name in names):
            raise self._make_error(f"has a field {quote(key)} that is not a cell of strings")
        return list(filter(None, names))

    def iter_dag_records(self, stop_after: str | None) -> Iterator[TensorRecord]:
        """Yield a DagNN's tensors. If `stop_after` names a layer, omit those of later layers."""
        names = [layer.name for layer in self.layers]
        roles: dict[str, tuple[str, int | None]] = {}
        layer_count = names.index(stop_after) + 1 if stop_after in names else None
        # A parameter is renamed only if an array outside the network has the same name.
        tensor_names = {name: self._inventory.make_unique_name(name) for name in self._parameters}
        for layer in self.layers[:layer_count]:
            for index, name in list(layer.weights.items()):
                if name not in self._parameters:
                    raise FormatError(
                        f"{self._tracker.source_name}: layer {quote(layer.name)} has the "
                        f"parameter {quote(name)}, which is not in params"
                    )
                roles.setdefault(name, (layer.canonical_type, index))
                layer.weights[index] = tensor_names[name]
                if _is_empty(self._parameters[name]):
                    del layer.weights[index]
        for name, tensor_name in tensor_names.items():
            value = self._parameters.pop(name)
            if not _is_empty(value) and (layer_count is None or name in roles):
                yield self._make_record(tensor_name, value, *roles.get(name, ("", None)))
        for layer in self.layers[:layer_count]:
            yield from self._emit_pending(layer)
        if layer_count is None:
            yield from self.iter_unassigned_parameters()

    def iter_unassigned_parameters(self) -> Iterator[TensorRecord]:
        """Yield what remains of `params`, in MATLAB's shapes."""
        for name, value in (*self._parameters.items(), *self._parameter_extras):
            if isinstance(value, OpaqueValue):
                self._inventory.add_skipped(name, value.class_name)
            elif value.size:
                yield value.make_record(self._inventory.make_unique_name(name))

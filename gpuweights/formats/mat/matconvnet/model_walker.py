"""Finds the MatConvNet network in a file, and dispatches each value to the reader for it."""

from collections.abc import Callable, Iterator
from typing import TypeGuard

from ....transfer.records import TensorRecord
from ...base import ReaderOptions
from ..tree import Inventory, ValuePath, format_path, iter_children
from ..values import CellArray, LimitTracker, NumericArray, OpaqueValue, StructArray, Value
from .fields import TRAINING_STATE, is_checkpoint_state
from .layers import LayerReader
from .metadata import METADATA_FIELDS, MetadataReader

_NON_NETWORK_FIELDS = (".info", ".stats", ".state", ".meta", ".layers")
_DAG_LAYER_FIELDS = frozenset({"type", "inputs", "outputs"})
_DAG_VARIABLE_FIELDS = frozenset({"name", "precious", "fanout"})
_DAG_ACTIVATION_FIELDS = frozenset({"value", "der"})


def _is_layer_list(value: Value) -> bool:
    """Return whether `value` lists a SimpleNN's or a DagNN's layers. This reads one item."""
    if isinstance(value, CellArray):
        first = next(value.iter_items(), "")
        return isinstance(first, StructArray) and "type" in first.field_names
    return isinstance(value, StructArray) and _DAG_LAYER_FIELDS.issubset(value.field_names)


def _is_parameter_list(value: Value) -> TypeGuard[StructArray]:
    return isinstance(value, StructArray) and {"name", "value"} <= set(value.field_names)


def _is_variable_list(value: StructArray) -> bool:
    known_fields = _DAG_VARIABLE_FIELDS | _DAG_ACTIVATION_FIELDS
    return {"name", "precious"} <= set(value.field_names) <= known_fields


def find_networks(path: ValuePath, value: Value) -> Iterator[ValuePath]:
    """Yield the paths of the structs that hold layers, reading as little of them as possible."""
    if path[-1] == ".layers" and _is_layer_list(value):
        yield path[:-1]
    elif isinstance(value, StructArray) and value.size == 1 and "layers" in value.field_names:
        # A DagNN stores its parameters first, and reaching its layers would inflate them all.
        fields = next(value.iter_elements(lambda name: name in ("layers", "params")))
        if any(
            _is_layer_list(field) if name == "layers" else _is_parameter_list(field)
            for name, field in fields
        ):
            yield path
    elif path[-1] not in _NON_NETWORK_FIELDS:
        for subpath, child in iter_children(value):
            yield from find_networks((*path, *subpath), child)


class ModelWalker:
    """One forward pass over a file whose only network is the struct at `network_path`."""

    def __init__(
        self,
        network_path: ValuePath,
        options: ReaderOptions,
        tracker: LimitTracker,
        inventory: Inventory,
        materialize: Callable[[NumericArray], NumericArray],
    ) -> None:
        self._network_path = network_path
        self._options = options
        self._inventory = inventory
        self._materialize = materialize
        self.layer_reader = LayerReader(tracker, inventory, options, materialize)
        self.metadata_reader = MetadataReader(tracker, inventory, options.read_metadata)
        self.is_dag = False
        self.has_stopped = False
        """Whether the last requested layer has been read. After it, only metadata is read."""

    def visit_value(self, path: ValuePath, value: Value) -> Iterator[TensorRecord]:
        """Yield the tensors at and below `path`."""
        parent, name = path[:-1], path[-1].removeprefix(".")
        is_network_field = parent == self._network_path
        if path == self._network_path[: len(path)]:
            yield from self._visit_children(path, value)
        elif name in METADATA_FIELDS and (is_network_field or not parent):
            if self._options.read_metadata or not self.has_stopped:
                for array_path, array in self.metadata_reader.read_field(path, value):
                    if not self.has_stopped:
                        yield self._make_record(array_path, array)
        elif self.has_stopped:
            return
        elif is_network_field and name == "layers" and isinstance(value, CellArray):
            stop_after, outputs = self._options.stop_after, self._options.outputs
            last_layers = outputs if stop_after is None else frozenset([stop_after])
            self.has_stopped = yield from self.layer_reader.read_simplenn_layers(value, last_layers)
        elif is_network_field and name == "layers" and isinstance(value, StructArray):
            self.is_dag = True
            self.layer_reader.read_dag_layers(value)
        elif is_network_field and name == "params" and _is_parameter_list(value):
            self.layer_reader.read_dag_parameters(path, value)
        elif is_network_field and isinstance(value, StructArray) and _is_variable_list(value):
            if _DAG_ACTIVATION_FIELDS.intersection(value.field_names):
                self._inventory.add_skipped(format_path(path), TRAINING_STATE)
        elif is_checkpoint_state(name):
            self._inventory.add_skipped(format_path(path), TRAINING_STATE)
        elif isinstance(value, CellArray | StructArray):
            yield from self._visit_children(path, value)
        elif isinstance(value, OpaqueValue):
            self._inventory.add_skipped(format_path(path), value.class_name)
        elif not isinstance(value, NumericArray):
            self._inventory.add_text(format_path(path), value)
        elif value.size:
            yield self._make_record(path, value)

    def _visit_children(self, path: ValuePath, value: Value) -> Iterator[TensorRecord]:
        # Advancing to the next field inflates all of the current one, so after the last
        # requested layer the loop continues only while a metadata field remains.
        pending_metadata: set[str] = set()
        is_network = path == self._network_path[: len(path)]
        if is_network and self._options.read_metadata and isinstance(value, StructArray):
            pending_metadata = set(value.field_names).intersection(METADATA_FIELDS)
        for subpath, child in iter_children(value):
            yield from self.visit_value((*path, *subpath), child)
            pending_metadata.discard(subpath[-1].removeprefix("."))
            if self.has_stopped and not pending_metadata:
                return

    def _make_record(self, path: ValuePath, array: NumericArray) -> TensorRecord:
        array = self._materialize(array) if self._options.random_access else array
        return array.make_record(self._inventory.make_unique_name(format_path(path)))

    def iter_deferred_records(self) -> Iterator[TensorRecord]:
        """Yield the contents of `params`, which need the layers to be read first."""
        if self.is_dag:
            yield from self.layer_reader.iter_dag_records(self._options.stop_after)
        else:
            yield from self.layer_reader.iter_unassigned_parameters()

    def describe_layout(self) -> str:
        """Return the generation of the network, for `Reader.dialect`."""
        if self.is_dag:
            return "DagNN"
        if self.layer_reader.has_oldest_layout:
            return "SimpleNN, oldest layout"
        return f"SimpleNN, {'beta' if self.metadata_reader.has_beta_layout else 'current'} layout"

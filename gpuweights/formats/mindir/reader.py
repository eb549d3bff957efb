"""Reads MindIR: a protobuf graph whose weights are embedded, or separated into data files."""

import contextlib
import itertools
import math
from collections.abc import Iterator
from typing import TYPE_CHECKING

from ...core.limits import MAX_RANK
from ...core.messages import quote
from ...core.names import NameDeduplicator
from ...errors import UnsupportedError
from ...io.source import MemorySource, Source
from ...io.stream import Stream
from ...transfer.records import Encoding, Span, TensorRecord
from ..base import LayerInfo, ReaderOptions, ScanningReader, TensorProvider
from ..containers.protobuf import Message, WireScanner
from . import attributes
from .external_data import DATA_HEADER, open_data_files
from .schema import (
    MODEL_FILTER,
    PRIMITIVE_PREFIX,
    DataType,
    decode_text,
    get_short_name,
    parse_message,
)

if TYPE_CHECKING:
    from ...graph.ir import Graph

_NON_LAYER_OPERATORS = ("Constant", "Load", "Depend", "UpdateState", "MakeTuple", "TupleGetItem")
_MAX_VERSION = 3


class MindirReader(ScanningReader):
    """Yields the parameters, and the Constant nodes that have more than one element."""

    format = "mindir"

    def __init__(self, source: Source | Stream, options: ReaderOptions) -> None:
        super().__init__(source, options)
        self._stack = contextlib.ExitStack()
        self._data_files: dict[str, Source] = {}
        self._tensor_names: dict[bytes, str] = {}
        self._model: Message = None

    def close(self) -> None:
        self._stack.close()

    def check_unchanged(self) -> None:
        for source in (self.seekable_source, *self._data_files.values()):
            source.check_unchanged()

    def scan_records(self) -> Iterator[TensorRecord]:
        self._model = self._parse_model()
        tensors, options = list(self._iter_tensors()), self.options
        data_ends: dict[str, int] = {}
        data_ranges = []
        for name, tensor in tensors:
            is_quantized = tensor.quant_params or tensor.data_type == DataType.QINT4X2
            if is_quantized or tensor.compression_type:
                raise self._make_unsupported_error(
                    f"the model is quantized or compressed (tensor {quote(get_short_name(name))})"
                )
            if tensor.HasField("external_data"):
                data = tensor.external_data
                stored_location, offset = data.location, data.offset
                location, end = decode_text(stored_location), offset + data.length
                data_ends[location] = max(data_ends.get(location, 0), end)
                if end > offset:
                    data_ranges.append((stored_location, offset, end))
        reads_values = options.random_access or not options.read_metadata  # Not in `inspect`.
        if data_ends and reads_values:
            self._data_files = open_data_files(
                self._stack, self.seekable_source, data_ends, options.external_data, options.limits
            )
        self._check_disjoint(data_ranges)
        self._collect_metadata(list(data_ends))
        deduplicator = NameDeduplicator()
        for name, tensor in tensors:
            if tensor.data_type != DataType.STRING:
                unique_name = deduplicator.make_unique(get_short_name(name))
                self._tensor_names[name] = unique_name
                yield self._make_record(unique_name, tensor)

    def import_graph(self, tensors: TensorProvider) -> "Graph":
        from .importer import InvalidGraphError, import_graph

        if "ACL_om_data" in tensors:
            raise self._make_unsupported_error(
                "it was compiled for an Ascend device, and runs only there"
            )
        try:
            return import_graph(
                self.source.name, self._model, self._tensor_names, tensors, self._make_record
            )
        except NotImplementedError as error:
            raise self._make_unsupported_error(str(error)) from None
        except InvalidGraphError as error:
            raise self.make_error(f"the graph is corrupt: {error}") from None

    def _make_unsupported_error(self, problem: str) -> UnsupportedError:
        return UnsupportedError(f"{self.source.name}: {problem}")

    def _parse_model(self) -> Message:
        source = self.seekable_source
        scanner = WireScanner(source, self.options.limits)
        model = parse_message("Model", scanner.read_without_payloads(0, source.size, MODEL_FILTER))
        if model is None or not model.HasField("graph"):
            raise self.make_error("the file is truncated or corrupt: it has no readable graph")
        if model.mind_ir_version > _MAX_VERSION:
            raise self._make_unsupported_error(
                f"its mind_ir_version is {model.mind_ir_version}, expected at most {_MAX_VERSION}"
            )
        if model.HasField("little_endian") and not model.little_endian:
            raise self._make_unsupported_error("it is big-endian, expected little-endian")
        graph = model.graph
        if graph.map_parameter:
            raise self._make_unsupported_error(
                "it has map parameters, which are hash tables and not tensors"
            )
        if not graph.parameter and not model.functions:
            defined_names = {value.name for value in graph.input}
            defined_names.update(name for node in graph.node for name in node.output)
            if any(name not in defined_names for node in graph.node for name in node.input):
                raise self._make_unsupported_error(
                    "its graph lists no parameters, as in the split files of MindSpore 1.2 to 1.5; "
                    "export it again with 1.6 or later"
                )
        return model

    def _iter_tensors(self) -> Iterator[tuple[bytes, Message]]:
        for graph in (self._model.graph, *self._model.functions):
            yield from ((tensor.name, tensor) for tensor in graph.parameter)
            for node in graph.node:
                if node.op_type == b"Constant" and node.attribute and node.output:
                    tensor = attributes.get_tensor(node.attribute[0])
                    if tensor is not None and any(size != 1 for size in tensor.dims):
                        yield node.output[0], tensor

    def _check_disjoint(self, data_ranges: list[tuple[bytes, int, int]]) -> None:
        for first, second in itertools.pairwise(sorted(data_ranges)):
            (location, _, end), (next_location, next_offset, _) = first, second
            if location == next_location and end > next_offset:
                raise self.make_error(
                    f"two tensors overlap at byte {next_offset} of the data file {quote(location)}"
                )

    def _collect_metadata(self, locations: list[str]) -> None:
        model = self._model
        edition = " Lite" if attributes.is_lite_model(model) else ""
        producer = f"{decode_text(model.producer_name)}{edition} {decode_text(model.model_version)}"
        self.dialect = f"{producer}, {'separated' if locations else 'embedded'}"
        input_shapes = [
            tuple(None if size < 0 else size for size in value.tensor[0].dims)
            for value in model.graph.input
            if value.tensor
        ]
        self.metadata = {"producer": producer, "input_shapes": input_shapes}
        if locations:
            self.metadata["data_files"] = locations
        if self.options.read_metadata:
            op_types = {PRIMITIVE_PREFIX + entry.name: entry.op_type for entry in model.primitives}
            self.layers = []
            for node in model.graph.node:
                op_type = decode_text(op_types.get(stored_op_type := node.op_type, stored_op_type))
                if op_type not in _NON_LAYER_OPERATORS and (outputs := node.output):
                    self.layers.append(LayerInfo(get_short_name(outputs[0]), op_type))

    def _make_record(self, name: str, tensor: Message) -> TensorRecord:
        dtype, shape = attributes.get_tensor_dtype(tensor), tuple(tensor.dims[:])
        if dtype is None:
            raise self._make_unsupported_error(
                f"tensor {quote(name)} has the unknown type {tensor.data_type}"
            )
        source: Source | None
        if tensor.HasField("external_data"):
            data = tensor.external_data
            source = self._data_files.get(decode_text(data.location))
            offset, nbytes = data.offset, data.length
            if offset < len(DATA_HEADER):
                raise self.make_error(
                    f"tensor {quote(name)} starts at byte {offset} of its data file, "
                    f"expected at least {len(DATA_HEADER)}"
                )
        elif raw_data := tensor.raw_data:  # A small constant, which the scanner did not replace.
            source = MemorySource(self.source.name, raw_data)
            offset, nbytes = 0, len(raw_data)
        else:
            source = self.seekable_source
            offset, nbytes = tensor.payload_offset, tensor.payload_nbytes
        size = math.prod(shape[: MAX_RANK + 1])
        if size * dtype.itemsize != nbytes:
            raise self.make_error(
                f"tensor {quote(name)} is {dtype} of shape {shape[:MAX_RANK]}, but has "
                f"{nbytes:,} bytes"
            )
        spans = (Span(source, offset, nbytes, size),) if source else ()
        return TensorRecord(name, dtype, shape, size, Encoding.RAW, spans)

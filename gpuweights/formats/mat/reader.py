"""Reads every numeric array of a `.mat`, named by layer if the file holds exactly one network."""

import contextlib
from collections.abc import Generator, Iterator
from functools import cached_property
from operator import attrgetter
from typing import TYPE_CHECKING

from ...core.messages import format_list, quote
from ...errors import FormatError, UnsupportedError
from ...io.source import Source
from ...io.stream import Stream
from ...transfer.records import Encoding, TensorRecord, TensorTable
from ..base import Reader, ReaderOptions, TensorProvider
from .container import HEADER_BYTES, Container
from .matconvnet.model_walker import ModelWalker, find_networks
from .tree import Inventory, Leaf, ValuePath, format_path, iter_leaves
from .v5 import V5Container
from .values import LimitTracker, NumericArray, OpaqueValue, accept_any_field, permute_axes

if TYPE_CHECKING:
    from ...graph.ir import Graph

# The header ends with a 16-bit version and the characters "MI", both in the file's byte order.
_VERSION_OFFSET = 124
_V5_BYTE_ORDERS = {b"\0\1IM": "<", b"\1\0MI": ">"}
_V73_VERSIONS = (b"\0\2IM", b"\2\0MI")
_get_columns = attrgetter("dtype", "shape", "size")


class MatReader(Reader):
    """Makes two passes: the first finds the networks from the headers, the second reads values."""

    format = "mat"
    needs_seek = True

    def __init__(self, source: Source | Stream, options: ReaderOptions) -> None:
        super().__init__(source, options)
        prefix = source.prefix
        if len(prefix) < HEADER_BYTES:
            raise FormatError.from_truncation(
                source.name, len(prefix), required_size=HEADER_BYTES, subject="its header"
            )
        self._version = prefix[_VERSION_OFFSET:HEADER_BYTES]
        if self._version not in _V5_BYTE_ORDERS and self._version not in _V73_VERSIONS:
            raise self.make_error(
                f"byte {_VERSION_OFFSET}: expected the version of a MAT file (5 to 7.3), "
                f"found {quote(self._version)}"
            )
        self._tracker = LimitTracker(source.name, options.limits)
        self._inventory = Inventory(self.metadata, self._tracker)
        self._walker: ModelWalker | None = None
        self._network_paths: list[ValuePath] = []

    @cached_property
    def _container(self) -> Container:
        source, thread_count = self.seekable_source, self.options.thread_count
        if byte_order := _V5_BYTE_ORDERS.get(self._version):
            return V5Container(source, byte_order, self._tracker, thread_count)
        try:
            import h5py  # noqa: F401
        except ImportError as error:
            raise UnsupportedError(
                f"{source.name}: a v7.3 .mat file is HDF5 and needs h5py, which cannot "
                f"be imported ({error}). Run `pip install h5py`, on Python 3.14 if it has no "
                "wheel for a newer version; or save the file again in MATLAB with -v7"
            ) from error
        from .v73 import V73Container

        return V73Container(source, self._tracker, thread_count)

    @property
    def is_streaming(self) -> bool:
        return self._container.is_forward_only and not self.options.random_access

    def get_progress(self) -> tuple[int, int]:
        return self._container.position, self.seekable_source.size

    def close(self) -> None:
        if "_container" in self.__dict__:
            self._container.close()

    @cached_property
    def _plain_arrays(self) -> list[tuple[str, NumericArray]] | None:
        """The variables, if all are real arrays that stay valid. This pass finds the networks."""
        arrays: list[tuple[str, NumericArray]] | None = None
        if self._container.has_persistent_values:
            arrays = []
        self._network_paths = []
        with contextlib.closing(self._container.iter_variables(lambda _: False)) as variables:
            for name, value in variables:
                # Reading a complex array adds usage, which must stay in order with the headers'.
                if not isinstance(value, NumericArray) or value.dtype.kind == "c":
                    arrays = None
                    self._network_paths += find_networks((f".{name}",), value)
                elif arrays is not None:
                    arrays.append((name, value))
        self.dialect = f"{self._container.version}, plain arrays"
        return arrays

    def get_table(self) -> TensorTable | None:
        if not self._plain_arrays:
            return None
        names, arrays = zip(*self._plain_arrays, strict=True)
        offsets = [array.get_stored_offset() for array in arrays]
        if None in offsets:
            return None
        dtypes, shapes, sizes = zip(*map(_get_columns, arrays), strict=True)
        _, scatter_axes = zip(*map(permute_axes, shapes), strict=True)
        return TensorTable(
            source=self.seekable_source,
            encoding=Encoding.RAW,
            names=names,
            dtypes=dtypes,
            shapes=shapes,
            sizes=sizes,
            offsets=offsets,
            scatter_axes=scatter_axes,
        )

    def iter_records(self) -> Generator[TensorRecord, None, None]:
        arrays = self._plain_arrays
        del self._plain_arrays  # Only the records should keep the arrays alive.
        if arrays is not None:  # A second pass would find the same values, with the same usage.
            if self.options.random_access:
                arrays = [(name, self._materialize(array)) for name, array in arrays]
            for name, array in arrays:
                yield array.make_record(name)
            return
        self._tracker.reset()
        # The layer names of several networks could collide, so those load as plain arrays.
        has_one_network = len(self._network_paths) == 1
        records = self._iter_network_records() if has_one_network else self._iter_array_records()
        with contextlib.closing(records):
            yield from list(records) if self.options.random_access else records

    def import_graph(self, tensors: TensorProvider) -> "Graph | None":
        from .matconvnet.importer import connect_chain, import_graph

        if len(self._network_paths) > 1:
            names = format_list([quote(format_path(path)) for path in self._network_paths])
            raise UnsupportedError(
                f"{self.source.name} cannot be run: it holds several networks ({names}); "
                "save each to its own file"
            )
        if self._walker is None:
            return None
        layers = self._walker.layer_reader.layers
        if not self._walker.is_dag:
            layers = connect_chain(layers)
        return import_graph(self.source.name, layers, tensors, self.metadata.get("channels"))

    def _materialize(self, array: NumericArray) -> NumericArray:
        options = self.options
        if options.read_metadata and not options.random_access:  # `inspect` reads no values.
            return array
        return array.materialize(single_use=not options.random_access)

    def _iter_array_records(self) -> Generator[TensorRecord, None, None]:
        has_elements = False
        for name, leaf in self._iter_all_leaves():
            if isinstance(leaf, NumericArray):
                has_elements = has_elements or leaf.size > 0
                array = self._materialize(leaf) if self.options.random_access else leaf
                yield array.make_record(name)
            elif not isinstance(leaf, OpaqueValue):
                self._inventory.add_text(name, leaf)
            elif "DagNN" in leaf.class_name:
                raise UnsupportedError(
                    f"{self.source.name}: {quote(name)} is a live {quote(leaf.class_name)} object, "
                    "which only MATLAB can read; save net.saveobj() there"
                )
            else:
                self._inventory.add_skipped(name, leaf.class_name)
        if not has_elements and (skipped := self.metadata.get("skipped")):
            contents = [
                f"{quote(name)} of class {quote(class_name)}"
                for name, class_name in skipped.items()
            ]
            raise UnsupportedError(
                f"{self.source.name} holds no dense numeric array, only {format_list(contents)}, "
                "which gpuweights cannot read; save the values as dense arrays in MATLAB"
            )

    def _iter_all_leaves(self) -> Iterator[tuple[str, Leaf]]:
        with contextlib.closing(self._container.iter_variables(accept_any_field)) as variables:
            for name, value in variables:
                for path, leaf in iter_leaves((f".{name}",), value):
                    yield format_path(path), leaf

    def _iter_network_records(self) -> Generator[TensorRecord, None, None]:
        options = self.options
        self._walker = walker = ModelWalker(
            self._network_paths[0], options, self._tracker, self._inventory, self._materialize
        )
        variables = self._container.iter_variables(
            lambda _: options.verify_checksum or not walker.has_stopped
        )
        with contextlib.closing(variables):
            for name, value in variables:
                yield from walker.visit_value((f".{name}",), value)
        self.layers = [layer.to_layer_info() for layer in walker.layer_reader.layers]
        self.applies_stop_after = walker.is_dag and any(
            layer.name == options.stop_after for layer in self.layers
        )
        yield from walker.iter_deferred_records()
        self.metadata.update(walker.metadata_reader.build_metadata())
        self.dialect = f"{self._container.version}, {walker.describe_layout()}"

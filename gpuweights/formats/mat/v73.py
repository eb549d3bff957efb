"""Reads MAT version 7.3, which is HDF5, through h5py's low-level API: it is twice as fast.

Nothing outside the file is ever read: links, external storage and filter plug-ins are rejected.
"""

import math
from collections.abc import Generator, Iterable, Iterator
from typing import Any

import numpy as np
from h5py import File, h5a, h5d, h5f, h5g, h5l, h5o, h5r, h5s, h5t, h5z, ref_dtype, string_dtype

from ...core.array_types import HostArray
from ...core.dtypes import DType
from ...core.limits import MAX_RANK
from ...core.messages import quote
from ...core.tensor_info import Shape
from ...errors import FormatError, UnsupportedError
from ...io.source import Source, SourceFile
from .container import make_truncation_error
from .hdf5_arrays import DatasetArray, get_memory_type, read_dataset, translate_hdf5_errors
from .values import (
    CellArray,
    FieldFilter,
    LimitTracker,
    OpaqueValue,
    StructArray,
    Value,
    split_char_array,
)

# The superblock follows the user block, which holds MATLAB's header. These offsets are those of
# superblock version 0 with 8-byte addresses.
_USER_BLOCK_BYTES = 512
_SUPERBLOCK_VERSION_OFFSET = 8
_ADDRESS_SIZE_OFFSET = 13
_END_OF_FILE_OFFSET = 40
_SUPERBLOCK_BYTES = 48

_SUPPORTED_FILTERS = (h5z.FILTER_DEFLATE, h5z.FILTER_SHUFFLE, h5z.FILTER_FLETCHER32)
_CLASS_DTYPES = {
    "double": "f8",
    "single": "f4",
    "logical": "bool",
    **{f"{sign}int{bits}": f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)},
}
_EMPTY_VALUES: dict[str, Value] = {
    "char": "",
    "cell": CellArray(0, lambda: iter(())),
    "struct": StructArray(0, (), lambda _: iter(())),
}
_MAX_FILE_IMAGE_BYTES = 16 << 20
_MAX_COMPRESSION_RATIO = 1100  # Deflate's maximum is about 1,032.


def _read_class_name(node: Any) -> str:
    if not h5a.exists(node, b"MATLAB_class"):
        return "unknown"
    attribute = h5a.open(node, b"MATLAB_class")
    stored_type = attribute.get_type()
    if not isinstance(stored_type, h5t.TypeStringID):
        return "unknown"
    if stored_type.is_variable_str():  # MATLAB never writes these, but other programs do.
        attribute.read(name := np.empty((), string_dtype()))
    else:
        attribute.read(name := np.zeros((), "S64"), get_memory_type("S64"))
    return bytes(name.item() or b"").decode(errors="replace")


def _check_file_size(source: Source) -> None:
    superblock = source.read(_USER_BLOCK_BYTES, _SUPERBLOCK_BYTES)
    if len(superblock) < _SUPERBLOCK_BYTES:
        raise make_truncation_error(source, _USER_BLOCK_BYTES + _SUPERBLOCK_BYTES)
    if (
        superblock.startswith(b"\x89HDF")
        and superblock[_SUPERBLOCK_VERSION_OFFSET] == 0
        and superblock[_ADDRESS_SIZE_OFFSET] == 8
    ):
        declared_size = int.from_bytes(superblock[_END_OF_FILE_OFFSET:], "little")
        if declared_size > source.size:
            raise make_truncation_error(source, declared_size)


class V73Container:
    """A `Container` whose values can be read in any order."""

    version = "v7.3"
    is_forward_only = False
    has_persistent_values = True
    position = 0

    def __init__(self, source: Source, tracker: LimitTracker, thread_count: int) -> None:
        self._source_name = source.name
        self._tracker = tracker
        self._thread_count = thread_count
        _check_file_size(source)
        with translate_hdf5_errors(source.name):
            if source.size <= _MAX_FILE_IMAGE_BYTES:
                # An in-memory image saves HDF5 hundreds of callbacks into Python.
                self._file = File(h5f.open_file_image(source.read(0, source.size)), "r")
            else:
                self._file = File(SourceFile(source), "r")

    def iter_variables(
        self, should_verify: FieldFilter
    ) -> Generator[tuple[str, Value], None, None]:
        """`should_verify` is unused: a chunk's checksum is verified when the chunk is read."""
        with translate_hdf5_errors(self._source_name):
            root = h5g.open(self._file.id, b"/")
            names = [name for name in self._list_members(root) if not name.startswith("#")]
        yield from self._iter_fields(root, names, depth=0)

    def close(self) -> None:
        self._file.close()

    def _make_error(self, problem: str) -> FormatError:
        return FormatError(f"{self._source_name}: {problem}")

    def _list_members(self, group: Any) -> list[str]:
        names: list[bytes] = []

        def add_name(name: bytes) -> None:
            self._tracker.add_usage("items", 1)
            names.append(name)

        group.links.iterate(add_name)
        return [name.decode() for name in names]

    def _require_hard_link(self, group: Any, name: str) -> bytes:
        """Return `name` encoded. Any other link could lead to another file."""
        if "/" in name or group.links.get_info(name.encode()).type != h5l.TYPE_HARD:
            raise UnsupportedError(
                f"{self._source_name}: {quote(name)} is a link, which is not followed"
            )
        return name.encode()

    def _open_member(self, group: Any, name: str) -> Any:
        return h5o.open(group, self._require_hard_link(group, name))

    def _iter_fields(
        self, group: Any, names: Iterable[str], depth: int
    ) -> Iterator[tuple[str, Value]]:
        for name in names:
            with translate_hdf5_errors(self._source_name):
                value = self._read_value(self._open_member(group, name), depth + 1)
            yield name, value

    def _check_storage(self, dataset: Any, element_count: int) -> None:
        properties = dataset.get_create_plist()
        layout = properties.get_layout()
        if properties.get_external_count() or layout == h5d.VIRTUAL:
            raise UnsupportedError(
                f"{self._source_name}: an array is stored in another file, which is not read"
            )
        for index in range(properties.get_nfilters()):
            if (filter_id := properties.get_filter(index)[0]) not in _SUPPORTED_FILTERS:
                raise UnsupportedError(
                    f"{self._source_name}: an array has the HDF5 filter {filter_id}, expected "
                    "deflate, shuffle or Fletcher32"
                )
        if layout == h5d.CHUNKED:
            chunk_size, subject = math.prod(properties.get_chunk()), f"{self._source_name}: a chunk"
            self._tracker.limits.check_usage("structure_bytes", chunk_size, subject)
        if element_count > _MAX_COMPRESSION_RATIO * (nbytes := dataset.get_storage_size()):
            raise self._make_error(
                f"an array of {element_count:,} values has only {nbytes:,} bytes of data"
            )

    def _read_references(self, dataset: Any) -> HostArray:
        if not isinstance(dataset, h5d.DatasetID) or (shape := dataset.shape) is None:
            raise self._make_error("a cell or struct array has no dataset of references")
        size = math.prod(shape)
        self._tracker.add_usage("items", size)
        self._check_storage(dataset, size)
        references = np.empty(size, ref_dtype)
        dataset.read(h5s.ALL, h5s.ALL, references)
        return references

    def _dereference(self, reference: Any, depth: int) -> Value:
        with translate_hdf5_errors(self._source_name):
            return self._read_value(h5r.dereference(reference, self._file.id), depth + 1)

    def _read_value(self, node: Any, depth: int) -> Value:
        self._tracker.enter_container(depth, item_count=0)
        if isinstance(node, h5d.DatasetID):
            return self._read_dataset_value(node, depth)
        if not isinstance(node, h5g.GroupID):
            return OpaqueValue("unknown")
        if (class_name := _read_class_name(node)) == "struct":
            return self._read_struct(node, depth)
        return OpaqueValue("sparse array" if h5a.exists(node, b"MATLAB_sparse") else class_name)

    def _read_dataset_value(self, dataset: Any, depth: int) -> Value:
        stored_type, stored_shape = dataset.get_type(), dataset.shape
        if stored_shape is None:
            raise self._make_error("an array has a null dataspace, and so no shape")
        shape = self._tracker.validate_shape(stored_shape[::-1]) or (1, 1)
        type_class = stored_type.get_class()
        if type_class == h5t.REFERENCE:
            references = self._read_references(dataset)
            return CellArray(
                len(references),
                lambda: (self._dereference(reference, depth) for reference in references),
            )
        size = math.prod(shape)
        self._check_storage(dataset, size)
        # Only `single` and `double` are stored as floats, so the class need not be read.
        if type_class == h5t.FLOAT and stored_type.get_size() in (4, 8):
            return self._make_array(dataset, shape, np.dtype(f"f{stored_type.get_size()}"))
        class_name = _read_class_name(dataset)
        if h5a.exists(dataset, b"MATLAB_empty"):
            return self._read_empty_value(dataset, class_name, stored_shape)
        if class_name == "char":
            self._tracker.add_usage("structure_bytes", 2 * size)
            data = read_dataset(dataset, stored_shape, "<u2").tobytes()
            return split_char_array(data.decode("utf-16-le", "replace"), shape)
        if class_name not in _CLASS_DTYPES:
            return OpaqueValue(class_name)
        dtype = np.dtype(_CLASS_DTYPES[class_name])
        if type_class == h5t.COMPOUND and stored_type.dtype.names == ("real", "imag"):
            dtype = np.result_type(dtype, "c8")
        elif class_name != "logical" and not np.can_cast(stored_type.dtype, dtype):
            raise self._make_error(f"an array of {class_name} is stored as {stored_type.dtype}")
        return self._make_array(dataset, shape, dtype)

    def _read_empty_value(self, dataset: Any, class_name: str, stored_shape: Shape) -> Value:
        """The dataset of an empty value holds its shape."""
        shape: Shape = (0, 0)
        if math.prod(stored_shape) <= MAX_RANK:
            sizes = read_dataset(dataset, stored_shape, "i8").ravel().tolist()
            if 0 in sizes:
                shape = self._tracker.validate_shape(sizes)
        if class_name in _EMPTY_VALUES:
            return _EMPTY_VALUES[class_name]
        return self._make_array(dataset, shape, np.dtype(_CLASS_DTYPES.get(class_name, "f8")))

    def _make_array(self, dataset: Any, shape: Shape, dtype: DType) -> DatasetArray:
        return DatasetArray(self._source_name, dataset, shape, dtype, self._thread_count)

    def _read_struct(self, group: Any, depth: int) -> StructArray:
        names = tuple(self._list_members(group))
        if not names or h5a.exists(
            group, b"MATLAB_class", obj_name=self._require_hard_link(group, names[0])
        ):

            def iter_scalar(is_selected: FieldFilter) -> Iterator[Iterator[tuple[str, Value]]]:
                yield self._iter_fields(group, filter(is_selected, names), depth)

            return StructArray(1, names, iter_scalar)

        # Each field of a struct array is a dataset of references, and has no class.
        columns = {name: self._read_references(self._open_member(group, name)) for name in names}
        size = len(columns[names[0]])
        for name, column in columns.items():
            if len(column) != size:
                raise self._make_error(
                    f"the field {quote(name)} of a struct array has {len(column)} elements, "
                    f"expected {size}"
                )

        def iter_fields(index: int, is_selected: FieldFilter) -> Iterator[tuple[str, Value]]:
            for name in filter(is_selected, names):
                yield name, self._dereference(columns[name][index], depth)

        return StructArray(
            size, names, lambda is_selected: (iter_fields(n, is_selected) for n in range(size))
        )

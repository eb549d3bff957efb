"""Reads the elements of HDF5 datasets. Deflated chunks are inflated on several threads."""

import contextlib
import itertools
import math
from collections.abc import Iterable, Iterator
from functools import cache, partial
from typing import Any

import numpy as np
from h5py import h5d, h5s, h5t, h5z

from ...core.arithmetic import round_up
from ...core.array_types import HostArray
from ...core.dtypes import DType
from ...core.tensor_info import Shape
from ...core.threads import map_in_order
from ...io.compression import import_zlib
from ...transfer.records import Span, make_array_span
from ..base import translate_parse_errors
from .values import NumericArray

_BLOCK_BYTES = 4 << 20
_MAX_SMALL_DATASET_SIZE = 1024
"""Up to this element count, a dataset is read without querying its chunks and filters."""
_H5PY_ERRORS = (
    OSError,
    ValueError,
    LookupError,
    TypeError,
    RuntimeError,
    ArithmeticError,
    AttributeError,
)


def translate_hdf5_errors(source_name: str) -> contextlib.AbstractContextManager[None]:
    """Return a context manager that translates h5py's exceptions to `FormatError`."""
    return translate_parse_errors(_H5PY_ERRORS, f"{source_name}: the HDF5 data is corrupt")


@cache
def get_memory_type(dtype: DType | str) -> Any:
    """Return the HDF5 type for `dtype`. Creating one takes longer than reading a small array."""
    return h5t.py_create(np.dtype(dtype))


def read_dataset(dataset: Any, shape: Shape, dtype: DType | str) -> HostArray:
    """Read all of `dataset`, which must have the shape `shape`, as `dtype`."""
    values = np.empty(shape, dtype)
    dataset.read(h5s.ALL, h5s.ALL, values, get_memory_type(dtype))
    return values


def _inflate_chunks(dataset: Any, first_row: int, block: HostArray, chunk_shape: Shape) -> None:
    """Fill `block` with the rows from `first_row` on, which is the start of a chunk."""
    zlib = import_zlib()
    chunk_bytes = math.prod(chunk_shape) * block.itemsize
    starts = list(map(range, [0] * block.ndim, block.shape, chunk_shape))
    slices = [[slice(start, start + axis.step) for start in axis] for axis in starts]
    starts[0] = range(first_row, first_row + len(block), chunk_shape[0])
    for offsets, region in zip(itertools.product(*starts), itertools.product(*slices), strict=True):
        skipped_filters, data = dataset.read_direct_chunk(offsets)
        if not skipped_filters:
            decoder = zlib.decompressobj()
            try:
                data = decoder.decompress(data, chunk_bytes + 1)
            except zlib.error as error:
                raise ValueError(error) from None
            if not decoder.eof:
                raise ValueError(f"the chunk at {offsets} does not inflate to {chunk_bytes} bytes")
        target = block[region]
        chunk = np.frombuffer(data, block.dtype).reshape(chunk_shape)
        if target.shape != chunk_shape:  # The chunk extends past the dataset.
            chunk = chunk[tuple(map(slice, target.shape))]
        target[...] = chunk


class DatasetArray(NumericArray):
    """A dataset has MATLAB's axes reversed, so its C order is MATLAB's column-major order."""

    def __init__(
        self, source_name: str, dataset: Any, shape: Shape, dtype: DType, thread_count: int
    ) -> None:
        super().__init__(shape, dtype)
        self._source_name = source_name
        self._dataset = dataset
        self._thread_count = thread_count

    def get_spans(self) -> Iterable[Span]:
        return self if self.size else ()

    def __iter__(self) -> Iterator[Span]:
        dataset, stored_dtype, row_count = self._dataset, self._get_stored_dtype(), self.shape[-1]
        block_rows = max(1, _BLOCK_BYTES * row_count // self.size // stored_dtype.itemsize)
        deflated_chunk_shape = None
        with translate_hdf5_errors(self._source_name):
            if (
                self.size > _MAX_SMALL_DATASET_SIZE
                and (properties := dataset.get_create_plist()).get_layout() == h5d.CHUNKED
            ):
                chunk_shape = properties.get_chunk()
                block_rows = round_up(block_rows, chunk_shape[0])
                filters = [properties.get_filter(n)[0] for n in range(properties.get_nfilters())]
                is_only_deflated = filters == [h5z.FILTER_DEFLATE]
                if is_only_deflated and dataset.get_type() == get_memory_type(stored_dtype):
                    deflated_chunk_shape = chunk_shape
            read_block = partial(self._read_block, block_rows, stored_dtype, deflated_chunk_shape)
            first_rows = range(0, row_count, block_rows)
            blocks = map_in_order(read_block, first_rows, self._thread_count, self._thread_count)
            with contextlib.closing(blocks):
                for block in blocks:
                    values = block != 0 if self.dtype.kind == "b" else block.view(self.dtype)
                    yield make_array_span(self._source_name, values)

    def _get_stored_dtype(self) -> DType:
        if self.dtype.kind == "b":
            return np.dtype("u1")
        if self.dtype.kind == "c":
            return np.dtype([(part, f"f{self.dtype.itemsize // 2}") for part in ("real", "imag")])
        return self.dtype

    def _read_block(
        self, block_rows: int, dtype: DType, deflated_chunk_shape: Shape | None, first_row: int
    ) -> HostArray:
        row_count, *row_shape = self.shape[::-1]
        shape = (min(block_rows, row_count - first_row), *row_shape)
        if block_rows >= row_count and deflated_chunk_shape is None:
            return read_dataset(self._dataset, shape, dtype)
        block = np.empty(shape, dtype)
        if deflated_chunk_shape is None:
            file_space = self._dataset.get_space()
            file_space.select_hyperslab((first_row, *[0] * len(row_shape)), shape)
            self._dataset.read(h5s.create_simple(shape), file_space, block)
        else:
            _inflate_chunks(self._dataset, first_row, block, deflated_chunk_shape)
        return block

"""The public function `save`, which writes arrays in chunks and rounds values only on request."""

import contextlib
import io
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from ..core.array_types import ForeignArray, HostArray
from ..core.dtypes import FLOAT_LAYOUTS, DType, is_floating, needs_widening, resolve_cast_dtype
from ..core.interop import get_shape_and_dtype, iter_flat_chunks, to_numpy
from ..core.limits import MAX_NAME_BYTES, MAX_RANK
from ..core.messages import make_overflow_error, quote
from ..core.names import is_step_counter
from ..core.progress import ProgressCallback, ProgressReporter
from ..core.tensor_info import TensorInfo
from ..errors import CastError, FormatError, LimitError
from ..formats.registry import FORMATS, WRITABLE_FORMATS
from ..io.compression import import_gzip
from ..io.opening import get_source_name
from ..io.output import OutputStream, open_atomic
from ..transfer.encode import cast_floats

_CHUNK_ELEMENTS = 1 << 20
_GZIP_LEVEL = 2

type ArrayFetcher = Callable[[Sequence[str]], Iterator[ForeignArray]]
"""Takes tensor names, and yields their arrays in the same order."""


def save(
    tensors: Mapping[str, ForeignArray],
    target: Any,
    *,
    format: str | None = None,
    dtype: Any = None,
    metadata: Mapping[str, str] | None = None,
    progress: ProgressCallback | None = None,
) -> None:
    """Write arrays to a weight file. If that fails, an existing file at the path is unchanged.

    Args:
        tensors: a mapping from name to a NumPy, CuPy or DLPack array, such as a `state_dict`.
        target: a path or a binary file object.
        format: "wts", "safetensors", "npz" or "mat"; by default, the path's suffix. A further ".gz"
            compresses the file.
        dtype: round floating-point tensors to this type.
        metadata: strings to store in a safetensors header.
        progress: called with (completed bytes, total bytes).

    Raises:
        CastError: a value overflows `dtype`, or is not exactly representable in the format.
        FormatError: the format cannot represent a name.
        LimitError: a name is too long, or a tensor is too large for the format.
        TypeError: a name is not a string, or an array is not numeric.
        ValueError: the format is unknown, or does not support `metadata`.
        OSError: the target cannot be written.

    Example:
        >>> gpuweights.save(model.state_dict(), "lenet5.wts")
    """
    if not isinstance(tensors, Mapping):
        raise TypeError(
            f"tensors must be a mapping from name to array, not {type(tensors).__name__}"
        )
    # A WeightFile provides the shapes and dtypes without decoding its tensors.
    infos = getattr(tensors, "info", None) or {
        name: _get_tensor_info(name, tensors[name]) for name in tensors
    }
    save_target = SaveTarget(target, format, dtype, progress)
    metadata = metadata or {}
    if metadata and not save_target.supports_metadata:
        raise ValueError(f"a .{save_target.format} file cannot hold metadata")
    if not all(isinstance(text, str) for pair in metadata.items() for text in pair):
        raise TypeError("metadata must map strings to strings")
    save_target.write_tensors(
        list(infos.values()), lambda names: (tensors[name] for name in names), metadata
    )


def _get_tensor_info(name: object, array: ForeignArray) -> TensorInfo:
    if not isinstance(name, str):
        raise TypeError(f"a tensor's name must be a string, not {name!r}")
    shape, dtype = get_shape_and_dtype(array)
    if dtype.kind not in "biufc" and not is_floating(dtype):
        raise TypeError(
            f"{quote(name)} is not an array of numbers, but {type(array).__name__} of {dtype}"
        )
    return TensorInfo(name, shape, dtype if dtype.isnative else dtype.newbyteorder())


def infer_output_format(target: Any, format: str | None) -> str:
    """Return `format`, or if it is None the suffix of the name of `target` before any `.gz`."""
    # ONNX readers do not decompress gzip, so `.onnx.gz` is not a format.
    name = re.sub(r"(?<!\.onnx)\.gz$", "", get_source_name(target).lower())
    return format or os.path.splitext(name)[1][1:]


class SaveTarget:
    """The validated `target`, `format`, `dtype` and `progress` arguments of `save`.

    Attributes:
        name: the target's name in error messages.
        format: one of `WRITABLE_FORMATS`.
        supports_metadata: the format can store metadata.

    Raises:
        TypeError: `target` is neither a path nor a binary file.
        ValueError: the format or `dtype` is unknown.
    """

    def __init__(
        self, target: Any, format: str | None, dtype: Any, progress: ProgressCallback | None
    ) -> None:
        self._path = os.fsdecode(target) if isinstance(target, str | os.PathLike) else None
        if self._path is None and (
            isinstance(target, io.TextIOBase) or not hasattr(target, "write")
        ):
            raise TypeError(f"target must be a path or a binary file, not {type(target).__name__}")
        file_name = str(getattr(target, "name", "") if self._path is None else self._path).lower()
        self._is_gzip = self._path is not None and file_name.endswith(".gz")
        self.format = infer_output_format(target, format)
        if self.format not in WRITABLE_FORMATS:
            cause = f"not {format!r}" if format else f"and {quote(file_name)} has no such suffix"
            raise ValueError(
                f"the format must be one of {', '.join(WRITABLE_FORMATS)}, {cause}; "
                "convert also writes onnx"
            )
        self.supports_metadata = FORMATS[self.format].supports_metadata
        self.name = get_source_name(target)
        self._target = target
        self._dtype = resolve_cast_dtype(dtype)
        self._progress = ProgressReporter(progress)

    def write_tensors(
        self, tensors: Sequence[TensorInfo], fetch_arrays: ArrayFetcher, metadata: Mapping[str, str]
    ) -> None:
        """Write the file. `save` lists the exceptions.

        Args:
            tensors: the name, shape and dtype of each array.
            fetch_arrays: supplies the arrays, in the order that the format stores them.
            metadata: strings for the header, if the format supports them.
        """
        for info in tensors:
            self._check_loadable(info)
        originals = {info.name: info for info in tensors}

        def get_data(
            ordered: Sequence[TensorInfo],
        ) -> Iterator[tuple[TensorInfo, Iterator[HostArray]]]:
            arrays = fetch_arrays([info.name for info in ordered])
            for info in ordered:
                yield info, self._iter_chunks(originals[info.name], info.dtype, arrays)

        with self._open_output() as output:
            writer = FORMATS[self.format].create_writer(output)
            stored = [
                TensorInfo(info.name, info.shape, writer.get_stored_dtype(self._select_dtype(info)))
                for info in tensors
            ]
            self._progress.start(sum(info.nbytes for info in tensors))
            writer.write_tensors(stored, get_data, metadata)
        self._progress.finish()

    def _check_loadable(self, info: TensorInfo) -> None:
        """Reject a tensor that `load` could not read with any `Limits`."""
        try:
            name_bytes = len(info.name.encode())
        except UnicodeEncodeError:
            raise FormatError(
                f"{self.name}: the name {quote(info.name)} is not valid Unicode"
            ) from None
        if name_bytes > MAX_NAME_BYTES or len(info.shape) > MAX_RANK:
            raise LimitError(
                f"{self.name}: tensor {quote(info.name)} has a name of {name_bytes} bytes and "
                f"{len(info.shape)} axes; the limits are {MAX_NAME_BYTES} and {MAX_RANK}"
            )

    @contextlib.contextmanager
    def _open_output(self) -> Iterator[OutputStream]:
        with contextlib.ExitStack() as stack:
            file = self._target
            if self._path is not None:
                file = stack.enter_context(open_atomic(self._path))
            if self._is_gzip:
                gzip_file = import_gzip().GzipFile("", "wb", _GZIP_LEVEL, file, mtime=0)
                file = stack.enter_context(gzip_file)
            yield OutputStream(file)

    def _select_dtype(self, info: TensorInfo) -> DType:
        """Return the tensor's dtype after the rounding that the `dtype` argument requests."""
        if self._dtype is None or not is_floating(info.dtype) or is_step_counter(info.name):
            return info.dtype
        return self._dtype

    def _iter_chunks(
        self, info: TensorInfo, stored_dtype: DType, arrays: Iterator[ForeignArray]
    ) -> Iterator[HostArray]:
        """Yield the next of `arrays` in `stored_dtype`, and release it after its last chunk."""
        array = to_numpy(next(arrays))
        if array.shape != info.shape:
            raise ValueError(
                f"tensor {quote(info.name)} changed its shape from {info.shape} to {array.shape} "
                "while it was being saved"
            )
        rounded_dtype = self._select_dtype(info)
        for chunk in iter_flat_chunks(array, _CHUNK_ELEMENTS):
            nbytes = chunk.nbytes
            chunk = chunk.astype(info.dtype, copy=False)
            if rounded_dtype != info.dtype:
                chunk = self._round_floats(info.name, chunk, rounded_dtype)
            if stored_dtype != rounded_dtype:
                chunk = self._convert_exactly(info.name, chunk, stored_dtype)
            yield chunk
            self._progress.advance(nbytes)

    def _round_floats(self, name: str, chunk: HostArray, dtype: DType) -> HostArray:
        if chunk.itemsize > 8:
            chunk = self._convert_with_numpy(name, chunk, np.dtype("float64"), allow_rounding=True)
        elif needs_widening(chunk.dtype):
            chunk = chunk.astype(np.float32)
        result = chunk if chunk.dtype == dtype else cast_floats(chunk, dtype)
        if result is None:
            raise make_overflow_error(self.name, name, dtype)
        return result

    def _convert_exactly(self, name: str, chunk: HostArray, dtype: DType) -> HostArray:
        if chunk.dtype.name in FLOAT_LAYOUTS and chunk.itemsize < dtype.itemsize:
            return self._round_floats(name, chunk, dtype)  # Widening is exact.
        return self._convert_with_numpy(name, chunk, dtype, allow_rounding=False)

    def _convert_with_numpy(
        self, name: str, chunk: HostArray, dtype: DType, *, allow_rounding: bool
    ) -> HostArray:
        context = f"{self.name}: tensor {quote(name)}"
        if chunk.dtype.kind == "c" and dtype.kind != "c":
            raise CastError(f"{context} is complex, which a .{self.format} file cannot hold")
        with np.errstate(all="ignore"):
            result = chunk.astype(dtype)
            is_exact = _compare_converted(chunk.real, result.real)
            if dtype.kind == "c":
                is_exact &= _compare_converted(chunk.imag, result.imag)
            if (np.isinf(result) & np.isfinite(chunk)).any():
                raise make_overflow_error(self.name, name, dtype)
        if not allow_rounding and not is_exact.all():
            is_roundable = is_floating(chunk.dtype) and not is_step_counter(name)
            hint = f"pass dtype={dtype.name!r}" if is_roundable else f"cast it to {dtype} first"
            raise CastError(
                f"{context} has the value {chunk[np.argmin(is_exact)]}, which {dtype} cannot hold "
                f"exactly; to round it, {hint}"
            )
        return result


def _compare_converted(original: HostArray, converted: HostArray) -> HostArray:
    """Return, for each real value, whether the conversion preserved it. NaN is preserved."""
    # Comparing across types would round the integers first, so convert back.
    is_exact: HostArray = (converted.astype(original.dtype) == original) | (original != original)
    if original.dtype.kind in "iu":  # The reverse conversion is undefined out of range.
        is_exact &= converted < float(np.iinfo(original.dtype).max + 1)
    return is_exact

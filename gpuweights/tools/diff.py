"""`diff`: compares the tensors of two weight files, of any formats, by name."""

import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from ..core import interop
from ..core.array_types import HostArray
from ..core.limits import Limits
from ..core.progress import ProgressCallback, ProgressReporter
from ..core.tensor_info import Shape, TensorInfo
from ..loading import api
from ..loading.weight_file import iter_tensors

_CHUNK_LENGTH = 1 << 17


@dataclass(frozen=True, kw_only=True)
class SizeDifference:
    """A tensor whose shapes in the files `a` and `b` are incompatible."""

    name: str
    a: Shape
    b: Shape


@dataclass(frozen=True, kw_only=True)
class ValueDifference:
    """The comparison of one tensor's values."""

    name: str
    count: int
    """The number of elements that differ by more than the tolerance."""
    size: int
    max_error: float
    """Infinite if a NaN or an infinity is compared with any other value."""
    index: int
    """The flat index, in C order, of the largest error."""


@dataclass(frozen=True, kw_only=True)
class Difference:
    """The result of `diff`."""

    a: str
    b: str
    same: bool
    compared_count: int
    """The number of tensors whose values were compared."""
    max_error: float
    """The largest absolute error in those tensors, including errors within the tolerance."""
    only_in_a: tuple[str, ...]
    only_in_b: tuple[str, ...]
    sizes: tuple[SizeDifference, ...]
    values: tuple[ValueDifference, ...]


def diff(
    a: Any,
    b: Any,
    *,
    atol: float = 0.0,
    rtol: float = 0.0,
    threads: int | None = None,
    limits: Limits | None = None,
    progress: ProgressCallback | None = None,
) -> Difference:
    """Compare the names, shapes and values of the tensors in two files.

    Two values are equal if `abs(a - b) <= atol + rtol * abs(b)`, or if both are NaN. The dtypes may
    differ, and a flat tensor matches any shape of its size.

    Args:
        a: a path, a buffer or a binary file object.
        b: the reference file, given in any of the same ways.
        atol: the absolute tolerance.
        rtol: the tolerance relative to the values of `b`.
        threads: the number of worker threads; by default, the cores that this process may use.
        limits: the limits on input; by default, `Limits()`.
        progress: called with (completed bytes, total bytes).

    Returns:
        A record of the differences. Its field `same` is true if there are none.

    Raises:
        ValueError: `atol` or `rtol` is negative or not finite.
        FormatError: a file is corrupt, or is not a weight file.
        LimitError: a file exceeds `limits`.
        OSError: a file cannot be read.
    """
    for parameter, tolerance in (("atol", atol), ("rtol", rtol)):
        if not 0 <= tolerance < math.inf:
            raise ValueError(f"{parameter} must be finite and non-negative, not {tolerance}")
    reporter = ProgressReporter(progress)
    with (
        api.open(a, threads=threads, limits=limits) as file_a,
        api.open(b, threads=threads, limits=limits) as file_b,
    ):
        names, size_differences = [], []
        for name, info_a in file_a.info.items():
            if (info_b := file_b.info.get(name)) is None:
                continue
            if _have_compatible_shapes(info_a, info_b):
                names.append(name)
            else:
                size_differences.append(SizeDifference(name=name, a=info_a.shape, b=info_b.shape))
        reporter.start(sum(file_a.info[name].nbytes for name in names))
        arrays_a, arrays_b = iter_tensors(file_a, names), iter_tensors(file_b, names)
        comparisons = [
            _compare_values(name, next(arrays_a), next(arrays_b), atol, rtol, reporter)
            for name in names
        ]
        reporter.finish()
    only_in_a = tuple(name for name in file_a if name not in file_b)
    only_in_b = tuple(name for name in file_b if name not in file_a)
    value_differences = tuple(comparison for comparison in comparisons if comparison.count)
    return Difference(
        a=file_a.source_name,
        b=file_b.source_name,
        same=not (only_in_a or only_in_b or size_differences or value_differences),
        compared_count=len(names),
        max_error=max((comparison.max_error for comparison in comparisons), default=0.0),
        only_in_a=only_in_a,
        only_in_b=only_in_b,
        sizes=tuple(size_differences),
        values=value_differences,
    )


def _have_compatible_shapes(a: TensorInfo, b: TensorInfo) -> bool:
    return a.is_reshapable_to(b.shape) or b.is_reshapable_to(a.shape)


def _compare_values(
    name: str, a: HostArray, b: HostArray, atol: float, rtol: float, reporter: ProgressReporter
) -> ValueDifference:
    mismatch_count = max_error_index = offset = 0
    max_error = 0.0
    chunks = (interop.iter_flat_chunks(array, _CHUNK_LENGTH) for array in (a, b))
    for chunk_a, chunk_b in zip(*chunks, strict=True):
        is_identical = chunk_a.dtype == chunk_b.dtype and np.array_equal(
            chunk_a.view(np.uint8), chunk_b.view(np.uint8)
        )
        if not is_identical:
            errors, chunk_mismatch_count = _compute_errors(chunk_a, chunk_b, atol, rtol)
            mismatch_count += chunk_mismatch_count
            if errors[index := int(errors.argmax())] > max_error:
                max_error, max_error_index = float(errors[index]), offset + index
        offset += chunk_a.size
        reporter.advance(chunk_a.nbytes)
    return ValueDifference(
        name=name, count=mismatch_count, size=a.size, max_error=max_error, index=max_error_index
    )


def _compute_errors(a: HostArray, b: HostArray, atol: float, rtol: float) -> tuple[HostArray, int]:
    """Return the absolute error of each element, and the number that exceed the tolerance."""
    # float64 would round 64-bit integers, and could make two different ones equal.
    has_int64 = any(array.dtype.kind in "iu" and array.itemsize == 8 for array in (a, b))
    common_dtype = np.result_type(
        np.longdouble if has_int64 else np.float64,
        *(array.dtype for array in (a, b) if array.dtype.kind != "V"),
    )
    with np.errstate(all="ignore"):
        a, b = a.astype(common_dtype), b.astype(common_dtype)
        errors = abs(a - b)
        if not np.isfinite(errors).all():
            errors[np.isnan(errors)] = np.inf
            errors[(a == b) | (np.isnan(a) & np.isnan(b))] = 0
        tolerance = atol + rtol * abs(b) if rtol else atol
        return errors, int(np.count_nonzero((errors > tolerance) | np.isinf(errors)))

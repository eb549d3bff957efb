"""Validates the names, shapes, byte ranges and sizes of stored tensors before any allocation."""

import itertools
import math
from collections.abc import Iterable, Iterator

from ..core.limits import MAX_ELEMENT_COUNT, Limits
from ..core.messages import quote
from ..core.names import NameDeduplicator
from ..errors import FormatError, LimitError
from .records import MAX_SCATTER_AXES, Encoding, TensorRecord, TensorTable

_MAX_UTF8_BYTES_PER_CHARACTER = 4


def validate_records(
    records: Iterable[TensorRecord], source_name: str, limits: Limits
) -> Iterator[tuple[str, TensorRecord]]:
    """Validate each of `records` as it is consumed.

    Yields:
        A unique name, and the record.

    Raises:
        FormatError: a shape is invalid, or a span extends past the end of its source.
        LimitError: a record, or the total so far, exceeds `limits`.
    """
    make_unique = NameDeduplicator().make_unique
    total_bytes = 0
    for count, record in enumerate(records, 1):
        name, dtype, shape, size, _, spans, _, scatter_axes = record
        total_bytes += size * dtype.itemsize
        is_within_bounds = _is_within_bounds(
            limits, count, total_bytes, len(name), len(shape), min(shape) if shape else 1
        )
        if not is_within_bounds or len(scatter_axes) > MAX_SCATTER_AXES:
            _check_name_and_shape(record, source_name, limits)
        if type(spans) is tuple:
            for source, offset, nbytes, _ in spans:
                if offset + nbytes > source.size:
                    raise FormatError.from_truncation(
                        source.name,
                        source.size,
                        required_size=offset + nbytes,
                        subject=f"tensor {quote(name)}",
                    )
        if not is_within_bounds:
            limits.check_usage("tensors", count, f"{source_name}: tensors")
            context = f"{source_name}: bytes up to tensor {quote(name)}"
            limits.check_usage("total_bytes", total_bytes, context)
        yield make_unique(name), record


def is_valid_table(table: TensorTable, limits: Limits) -> bool:
    """Return whether `validate_records` would certainly accept every row, and rename none.

    If it returns False, pass the table's records to `validate_records`.
    """
    names = table.names
    if table.scatter_axes and max(map(len, table.scatter_axes)) > MAX_SCATTER_AXES:
        return False
    shapes = table.shapes
    expansion = 2 if table.encoding is Encoding.HEX_TOKENS else 1  # " 0" decodes to four bytes.
    return 0 < len(set(names)) == len(names) and _is_within_bounds(
        limits,
        tensor_count=len(names),
        total_bytes=table.source.size * expansion,
        max_name_length=max(map(len, names)),
        max_rank=max(map(len, shapes)),
        min_axis_size=min(itertools.chain.from_iterable(shapes), default=1),
    )


def _is_within_bounds(
    limits: Limits,
    tensor_count: int,
    total_bytes: int,
    max_name_length: int,
    max_rank: int,
    min_axis_size: int,
) -> bool:
    """The sufficient condition for one record, or for the extremes of a table, to be valid."""
    return (
        tensor_count <= limits.tensors
        and total_bytes <= limits.total_bytes
        and total_bytes <= MAX_ELEMENT_COUNT
        and max_name_length * _MAX_UTF8_BYTES_PER_CHARACTER <= limits.name_bytes
        and max_rank <= limits.rank
        and min_axis_size > 0
    )


def _check_name_and_shape(record: TensorRecord, source_name: str, limits: Limits) -> None:
    name, shape = quote(record.name), record.shape
    name_bytes = len(record.name.encode(errors="replace"))
    limits.check_usage("name_bytes", name_bytes, f"{source_name}: bytes in the name {name}")
    limits.check_usage("rank", len(shape), f"{source_name}: axes of tensor {name}")
    if len(record.scatter_axes) > MAX_SCATTER_AXES:
        raise LimitError(
            f"{source_name}: tensor {name} is column-major with {len(record.scatter_axes)} axes "
            f"longer than 1, which exceeds the limit of {MAX_SCATTER_AXES}"
        )
    # An empty tensor passes every check on bytes, but NumPy still limits its nonzero axes.
    if min(shape, default=0) < 0 or math.prod(filter(None, shape)) > MAX_ELEMENT_COUNT:
        raise FormatError(
            f"{source_name}: tensor {name} has the invalid shape {shape}; axis sizes must be "
            "nonnegative, and the product of the nonzero ones below 2^58"
        )

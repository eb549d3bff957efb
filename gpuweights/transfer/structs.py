"""The argument structs and constants of the host's transfer kernels."""

from functools import lru_cache

import numpy as np

from ..core.array_types import HostArray
from .records import MAX_SCATTER_AXES, ScatterAxes

SEGMENT = np.dtype(
    [
        ("fd", "i8"),  # Negative if the source is in memory.
        ("position", "i8"),  # The file offset, or the address if the source is in memory.
        ("nbytes", "i8"),  # The size in the source.
        ("length", "i8"),  # The element count.
        ("target", "i8"),  # The offset in the `SlabLayout`.
        ("first", "i8"),  # The index of the first element, in the tensor's stored order.
        ("origin", "i8"),  # The argument for `TransferPlan.get_origin`.
        ("permutation", "i8"),  # The address of a PERMUTATION, or 0 for C order.
        ("encoding", "i8"),
        ("itemsize", "i8"),
        ("target_itemsize", "i8"),
        ("decoder", "i8"),  # This and the next two are addresses of host kernels, or 0.
        ("caster", "i8"),
        ("scatterer", "i8"),
    ]
)
"""A contiguous range of one tensor's stored elements, and its destination."""

PERMUTATION = np.dtype(
    [("axes", "i8"), ("sizes", "i8", MAX_SCATTER_AXES), ("strides", "i8", MAX_SCATTER_AXES)]
)
"""`TensorRecord.scatter_axes` as a struct."""

TEXT_RANGE = np.dtype(
    [
        ("fd", "i8"),  # This and the next two are those of the `Source`.
        ("base", "i8"),
        ("size", "i8"),
        ("body_offset", "i8"),  # The offset of the source's first block.
        ("start", "i8"),  # The offsets of the blocks to scan.
        ("stop", "i8"),
    ]
)
"""The input of the `split_lines` kernel."""

LINE_FRAGMENT = np.dtype(
    [("offset", "i8"), ("nbytes", "i8"), ("token_count", "i8"), ("ends_line", "i8")]
)
"""Text within one line and one block. `ends_line` is 1 if a newline follows it."""

# If a segment fails, `decode_segments` returns its row times ERROR_CODE_COUNT, plus one of these.
INVALID_TEXT = 1
OVERFLOW = 2
READ_FAILED = 3
ERROR_CODE_COUNT = 4

BLOCK_ELEMENTS = 16384
"""A segment is processed in blocks of this many elements, which stay in the core's cache."""
SCATTER_BLOCK_BYTES = 2 << 20
"""The block size of a transposition, which needs many rows to write complete cache lines."""
COALESCED_READ_BYTES = 64 << 10
"""The maximum size of one read of small segments that are adjacent in a file."""
TEXT_PADDING = 128
"""The spaces that follow the text of the token decoder, which reads complete vectors."""
TEXT_BLOCK_BYTES = 256 << 10
TEXT_BLOCK_SLACK = 512
"""A text block ends at the first whitespace within this many bytes after its nominal end."""


@lru_cache(1024)
def make_permutation(axes: ScatterAxes) -> HostArray:
    """Return `axes` as a PERMUTATION array of one element. Unused axes have size 1."""
    permutation = np.zeros(1, PERMUTATION)
    permutation["axes"] = len(axes)
    permutation["sizes"] = 1
    permutation["sizes"][0, : len(axes)] = [size for size, _ in axes]
    permutation["strides"][0, : len(axes)] = [stride for _, stride in axes]
    return permutation


@lru_cache(1024)
def locate_permutation(axes: ScatterAxes) -> tuple[HostArray, int]:
    """Return `make_permutation(axes)` and its address, which is valid while the array lives."""
    permutation = make_permutation(axes)
    return permutation, permutation.ctypes.data

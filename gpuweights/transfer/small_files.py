"""Reads a small file's tensors into host memory with one system call.

Planning segments would take longer than the read, and so would linking a kernel in a new process.
"""

import itertools
import os
from collections.abc import Callable
from operator import mul

from ..core.array_types import Array
from ..core.host_memory import ALIGNMENT, HostSlab
from .layout import compute_offsets
from .records import Encoding, TensorTable, get_itemsize

_MAX_BYTES = 1 << 20
_MAX_TENSORS = 1024  # Linux's IOV_MAX.


def read_small_table(table: TensorTable, advance: Callable[[int], None]) -> dict[str, Array] | None:
    """Return the arrays of `table`, or None if it needs `execute_transfer`, or the read fails."""
    source = table.source
    if (
        source.fd < 0
        or source.size > _MAX_BYTES
        or len(table.names) > _MAX_TENSORS
        or table.encoding is not Encoding.RAW
        or table.scatter_axes
        or table.checksums
    ):
        return None
    byte_counts = list(map(mul, table.sizes, map(get_itemsize, table.dtypes)))
    *starts, end = itertools.accumulate(byte_counts, initial=table.offsets[0])
    if starts != list(table.offsets):
        return None
    offsets = compute_offsets(byte_counts, ALIGNMENT, 0)
    slab = HostSlab(offsets.pop())
    arrays = list(slab.create_arrays(offsets, table.shapes, table.dtypes, 0))
    try:
        nbytes = os.preadv(source.fd, arrays, source.base + starts[0])
    except OSError:
        return None
    if nbytes != end - starts[0]:
        return None
    advance(nbytes)
    return dict(zip(table.names, arrays, strict=True))

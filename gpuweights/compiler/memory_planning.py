"""Assigns each buffer of a plan an offset in one arena, reusing the memory of dead buffers."""

import bisect
from collections import defaultdict
from collections.abc import Sequence

from ..core.arithmetic import round_up
from ..plan.primitives import Convolution, Elementwise, Normalization, Primitive, Softmax
from ..plan.views import Buffer, Memory, View, covers_buffer

type Extent = tuple[int, int]
"""The start and end of a byte range."""

_ALIGNMENT = 256


def assign_buffer_offsets(
    primitives: Sequence[Primitive], inputs: Sequence[View], outputs: Sequence[View]
) -> tuple[dict[Buffer, int], int]:
    """Allocate each buffer in place of an operand if possible, and otherwise by first fit.

    Returns:
        Each buffer's offset in bytes, and the size of the arena, which starts with the error flag.
    """
    # Step 0 writes the inputs, and the last step reads the outputs.
    views_by_step = [inputs, *((*x.reads, x.y) for x in primitives), outputs]
    buffers_by_step = [
        [view.buffer for view in views if isinstance(view.buffer, Buffer)]
        for views in views_by_step
    ]
    last_use = {b: index for index, buffers in enumerate(buffers_by_step) for b in buffers}
    offsets: dict[Buffer, int] = {}
    live_extents = [(0, _ALIGNMENT)]
    extents_by_last_use: defaultdict[int, dict[Memory, Extent]] = defaultdict(dict)
    arena_bytes = _ALIGNMENT
    for step_index, buffers in enumerate(buffers_by_step):
        expiring = extents_by_last_use[step_index]
        for buffer in buffers:
            if buffer in offsets:
                continue
            is_primitive = 0 < step_index <= len(primitives)
            candidates = (
                _list_overwritable_buffers(primitives[step_index - 1]) if is_primitive else []
            )
            if reused := next((operand for operand in candidates if operand in expiring), None):
                extent = expiring.pop(reused)
            else:
                nbytes = round_up(buffer.nbytes, _ALIGNMENT)
                start = _find_first_fit(live_extents, nbytes)
                bisect.insort(live_extents, extent := (start, start + nbytes))
            offsets[buffer] = extent[0]
            extents_by_last_use[last_use[buffer]][buffer] = extent
            arena_bytes = max(arena_bytes, extent[1])
        for extent in expiring.values():
            live_extents.remove(extent)
    return offsets, arena_bytes


def _list_overwritable_buffers(primitive: Primitive) -> list[Memory]:
    """Return the buffers of which `primitive` reads each byte only to write that same byte."""
    y = primitive.y
    if not isinstance(primitive, Elementwise | Softmax | Normalization | Convolution):
        return []
    if not covers_buffer(y):
        return []

    def coincides_with_result(view: View) -> bool:
        if isinstance(primitive, Convolution) and view is not primitive.residual:
            return False
        return (
            view.shape == y.shape
            and view.storage.itemsize == y.storage.itemsize
            and view.has_strides(y.strides)
            and covers_buffer(view)
        )

    reads = primitive.reads
    unsafe = {view.buffer for view in reads if not coincides_with_result(view)}
    return [view.buffer for view in reads if view.buffer not in unsafe]


def _find_first_fit(live_extents: Sequence[Extent], nbytes: int) -> int:
    offset = 0
    for start, end in live_extents:
        if start - offset >= nbytes:
            break
        offset = max(offset, end)
    return offset

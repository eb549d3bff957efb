"""Selects along the middle axis of a contiguous tensor. CUDA equivalent: `kernels/gather.cu`."""

from collections.abc import Callable

from ....jit.intrinsics import as_int64_pointer, make_struct_cast, memcpy
from ....plan.structs import GATHER
from ....plan.views import Storage
from .conversion import load_integer

_as_gather = make_struct_cast(GATHER)
_INT64, _UINT64 = Storage.INT64.value, Storage.UINT64.value


def gather() -> Callable[..., int]:
    """A task copies the `inner` bytes of one index."""

    def kernel(arguments: int, start: int, stop: int, unused: int) -> int:
        p = _as_gather(arguments)
        min_index = 0 if p.index_type == _UINT64 else -p.length
        for task in range(start, stop):
            outer, position = task // p.index_count, task % p.index_count
            if p.index_type == _INT64:
                index = as_int64_pointer(p.indices)[position]
            else:
                index = load_integer(p.indices, p.index_type, position)
            if min_index <= index < p.length:
                row = outer * p.length + (index + p.length if index < 0 else index)
                memcpy(p.y + task * p.inner, p.x + row * p.inner, p.inner)
            else:
                as_int64_pointer(p.error_flag)[0] = 1
        return 0

    return kernel

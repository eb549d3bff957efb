"""Allocations between inaccessible pages, so that an access beyond either end kills the process."""

import ctypes
import mmap

from gpuweights.core.arithmetic import round_up

POISON = 0xCD

_libc = ctypes.CDLL(None, use_errno=True)
_libc.mprotect.argtypes = (ctypes.c_void_p, ctypes.c_size_t, ctypes.c_int)


class Guarded:
    """Poisoned bytes that end, to within `alignment`, at a guard page."""

    def __init__(self, nbytes, alignment=1):
        padded = round_up(nbytes, alignment)
        body = round_up(padded, mmap.PAGESIZE)
        self._pages = mmap.mmap(-1, body + 2 * mmap.PAGESIZE, mmap.MAP_PRIVATE)
        start = ctypes.addressof(ctypes.c_char.from_buffer(self._pages))
        end = mmap.PAGESIZE + body
        ctypes.memset(start + mmap.PAGESIZE, POISON, body)
        for guard in (start, start + end):
            if _libc.mprotect(guard, mmap.PAGESIZE, 0):
                raise OSError(ctypes.get_errno(), "mprotect failed")
        self.address = start + end - padded
        self.nbytes = nbytes
        self.view = memoryview(self._pages)[end - padded :][:nbytes]

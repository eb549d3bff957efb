"""Scratch memory that the steps of a plan share."""

from collections.abc import Callable

from ..transfer.layout import Slab

_MIN_SLAB_BYTES = 4096


class Workspace:
    """Scratch memory for steps that do not run concurrently.

    Attributes:
        nbytes: the total size of the slabs allocated so far.
    """

    def __init__(self, allocate: Callable[[int], Slab]) -> None:
        self._allocate = allocate
        self._slabs: list[Slab] = []
        self._capacity = 0
        self.nbytes = 0

    def reserve(self, nbytes: int) -> int:
        """Return the address of at least `nbytes`. Addresses returned earlier stay valid."""
        if nbytes > self._capacity:
            self._capacity = max(nbytes, 2 * self._capacity, _MIN_SLAB_BYTES)
            self._slabs.append(self._allocate(self._capacity))
            self.nbytes += self._capacity
        return self._slabs[-1].address

"""Resolves views to addresses, once a plan has an arena."""

from collections.abc import Callable, Mapping

import numpy as np

from .views import Buffer, DeviceConstant, HostConstant, Storage, View

type AddressResolver = Callable[[View | None], int]
"""Returns the address of a view's first element, and 0 for None."""

ERROR_FLAG = View.contiguous(Buffer(1, Storage.INT64), (), np.dtype("int64"))
"""Every arena starts with this integer, which a Gather sets to 1 for an invalid index."""
ERROR_MESSAGE = "an index of a Gather is out of range for the axis that it selects from"


def make_address_resolver(offsets: Mapping[Buffer, int], arena: int) -> AddressResolver:
    """Return the resolver for buffers at byte `offsets` from the address `arena`."""

    def resolve_address(view: View | None) -> int:
        if view is None:
            return 0
        if view is ERROR_FLAG:
            return arena
        buffer = view.buffer
        if isinstance(buffer, HostConstant):
            raise TypeError("a host constant has no address until it is uploaded")
        start = buffer.address if isinstance(buffer, DeviceConstant) else arena + offsets[buffer]
        return start + buffer.storage.itemsize * view.offset

    return resolve_address

"""Launches Gather."""

from ....plan.addresses import AddressResolver
from ....plan.primitives import Gather
from ...arguments import pack_gather
from ..sources import KernelSpec
from .launch import Launch, create_launch, create_spec, select_vector_width


def create_byte_gather_spec(vector_bytes: int) -> KernelSpec:
    """Return the variant that all integer types and bool share."""
    return KernelSpec("gather.cu", "gather", (("VECTOR_WIDTH", vector_bytes),))


def create_gather_launch(primitive: Gather, resolve_address: AddressResolver) -> Launch:
    x, y = primitive.x, primitive.y
    if x.storage.is_floating:
        vector_width = select_vector_width(x, y)
        spec = create_spec("gather.cu", "gather", x.storage, y.storage, VECTOR_WIDTH=vector_width)
        thread_count = y.size // vector_width
    else:
        itemsize = x.storage.itemsize
        byte_offsets = x.offset * itemsize, x.shape[2] * itemsize
        vector_bytes = 1 if any(offset % 4 for offset in byte_offsets) else 4
        spec = create_byte_gather_spec(vector_bytes)
        thread_count = y.size * itemsize // vector_bytes
    arguments = pack_gather(primitive, resolve_address, as_bytes=not x.storage.is_floating)
    return create_launch(spec, thread_count, arguments)

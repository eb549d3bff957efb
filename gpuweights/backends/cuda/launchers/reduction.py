"""Launches reductions."""

from ....core.arithmetic import ceil_div
from ....plan.addresses import AddressResolver
from ....plan.primitives import Reduction
from ....plan.views import Storage
from ...arguments import pack_reduction
from ..sources import KernelSpec
from .launch import MAX_WARP_ROW, WARP_SIZE, Launch, create_launch, create_spec


def create_reduction_spec(name: str, x: Storage, y: Storage) -> KernelSpec:
    """Return a kernel of `reduction.cu`. One variant serves both int64 and uint64."""
    if x.is_floating:
        return create_spec("reduction.cu", name, x, y)
    return KernelSpec("reduction.cu", name)


def create_reduction_launch(primitive: Reduction, resolve_address: AddressResolver) -> Launch:
    (outer, length, inner), types = primitive.x.shape, (primitive.x.storage, primitive.y.storage)
    arguments = pack_reduction(primitive, resolve_address)
    if inner == 1 and length <= MAX_WARP_ROW:
        spec = create_reduction_spec("reduce_rows", *types)
        return create_launch(spec, WARP_SIZE * outer, arguments)
    columns = 1 if inner < 8 and length > MAX_WARP_ROW else WARP_SIZE
    spec = create_reduction_spec(f"reduce_{columns}", *types)
    return Launch(spec, outer * ceil_div(inner, columns), arguments)

"""Launches the elementwise interpreter."""

from ....plan.addresses import AddressResolver
from ....plan.primitives import Elementwise
from ....plan.views import Storage
from ...arguments import pack_elementwise
from ..sources import KernelSpec
from .launch import TYPE_NAMES, Launch, create_launch

_VECTOR_WIDTH = 4


def create_elementwise_spec(
    vector_width: int, compute_type: Storage, narrow_type: Storage | None
) -> KernelSpec:
    """Return the variant for float32 and `narrow_type` tensors or, with None, for all types."""
    definitions: tuple[tuple[str, object], ...] = (
        ("VALUES", "Floats" if compute_type.is_floating else "Integers"),
    )
    if narrow_type:
        definitions += (("NARROW", TYPE_NAMES[narrow_type]),)
    return KernelSpec("elementwise.cu", f"interpret_{vector_width}", definitions)


def _can_vectorize(primitive: Elementwise, axes: list[list[int]]) -> bool:
    sizes, *strides = zip(*axes, strict=True)
    return not sizes[-1] % _VECTOR_WIDTH and all(
        not last or (last == 1 and not any(n % _VECTOR_WIDTH for n in (view.offset, *others)))
        for view, (*others, last) in zip((primitive.y, *primitive.reads), strides, strict=True)
    )


def _select_narrow_type(primitive: Elementwise) -> Storage | None:
    """Return the floating type of all tensors that are not float32; None if there is no such."""
    storages = {view.storage for view in (primitive.y, *primitive.reads)} - {Storage.FLOAT32}
    if len(storages) > 1 or not all(storage.is_floating for storage in storages):
        return None
    return storages.pop() if storages else Storage.FLOAT32


def create_elementwise_launch(primitive: Elementwise, resolve_address: AddressResolver) -> Launch:
    axes = primitive.get_merged_axes()
    vector_width = _VECTOR_WIDTH if _can_vectorize(primitive, axes) else 1
    narrow_type = _select_narrow_type(primitive)
    spec = create_elementwise_spec(vector_width, primitive.compute_type, narrow_type)
    arguments = pack_elementwise(primitive, resolve_address, axes)
    return create_launch(spec, primitive.y.size // vector_width, arguments)


def create_conversion_launch(primitive: Elementwise, resolve_address: AddressResolver) -> Launch:
    """Return the copy from or to a caller's array, which may be aligned only to its elements."""
    spec = create_elementwise_spec(1, primitive.compute_type, narrow_type=None)
    arguments = pack_elementwise(primitive, resolve_address, primitive.get_merged_axes())
    return create_launch(spec, primitive.y.size, arguments)

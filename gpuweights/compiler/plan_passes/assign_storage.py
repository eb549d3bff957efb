"""The plan pass that chooses each buffer's storage type, for a back end with tensor cores."""

from collections.abc import Container, Iterator, Sequence

from ...core.arithmetic import round_up
from ...plan.primitives import (
    Attention,
    Convolution,
    Elementwise,
    GroupNorm,
    Normalization,
    Pooling,
    Primitive,
    Repack,
    Resize,
    Softmax,
    Step,
)
from ...plan.views import Buffer, DeviceConstant, Memory, Storage, View, covers_buffer

_VECTOR_BYTES = 16


def assign_storage(steps: Sequence[Step], boundary: Sequence[View], operand: Storage) -> list[Step]:
    """Set the storage of the buffers in `steps`, and repack what tensor cores cannot read in place.

    A buffer is stored as `operand` if tensor cores read it. With 16 bits, so are the results of
    layers with weights, and what is pooled or resized from those. Other floats stay float32, which
    keeps masks, scores, squares and sums from overflowing.

    Args:
        steps: the fused primitives, each with its layer's name.
        boundary: the plan's inputs and outputs, which keep their storage.
        operand: the type that tensor cores read.

    Returns:
        `steps`, with a `Repack` before each primitive that needs one.
    """
    primitives = [primitive for _, primitive in steps]
    fixed = {view.buffer for view in boundary}
    fixed.update(view.buffer for x in primitives for view in _iter_fixed_storage_views(x))
    mixed = _find_mixed_buffers(primitives)

    def set_storage(view: View) -> None:
        is_partial_use = view.buffer in mixed and not covers_buffer(view)
        if isinstance(view.buffer, Buffer) and view.buffer not in fixed and not is_partial_use:
            view.buffer.storage = operand

    for primitive in primitives:
        for view in _get_operands(primitive).values():
            if view.is_aligned(_VECTOR_BYTES // operand.itemsize):
                set_storage(view)
    if operand in (Storage.FLOAT16, Storage.BFLOAT16):
        # Rounding logits, or what is only copied to an output, would cost accuracy for little gain.
        unrounded = {
            reader.x.buffer
            for reader in primitives
            if isinstance(reader, Softmax)
            or (isinstance(reader, Elementwise) and _is_copy_into(reader, fixed))
        }
        for primitive in primitives:
            if _has_narrow_result(primitive, operand) and primitive.y.buffer not in unrounded:
                set_storage(primitive.y)
    return _insert_repacks(steps, operand)


def _find_mixed_buffers(primitives: Sequence[Primitive]) -> set[Memory]:
    """Return the concatenations that have a part which does not come from a layer with weights.

    Such a part must not be rounded only because its neighbor may be.
    """
    layer_results: set[Memory] = set()
    mixed: set[Memory] = set()
    for primitive in primitives:
        if isinstance(primitive, Pooling | Resize | Elementwise):
            is_moved = not isinstance(primitive, Elementwise) or not primitive.instructions
            is_layer_result = is_moved and primitive.x.buffer in layer_results
        else:
            is_layer_result = isinstance(primitive, Convolution)
        if is_layer_result:
            layer_results.add(primitive.y.buffer)
        elif not covers_buffer(primitive.y):
            mixed.add(primitive.y.buffer)
    return mixed


def _is_copy_into(primitive: Elementwise, buffers: Container[Memory]) -> bool:
    return not primitive.instructions and primitive.y.buffer in buffers


def _has_narrow_result(primitive: Primitive, operand: Storage) -> bool:
    if isinstance(primitive, Convolution):
        # A float32 residual, such as a mask, may exceed the range of `operand`.
        if primitive.residual and primitive.residual.storage is not operand:
            return False
        return isinstance(primitive.filters.buffer, DeviceConstant)
    return isinstance(primitive, Pooling | Resize) and primitive.x.storage is operand


def _get_operands(primitive: Primitive) -> dict[str, View]:
    """Return the activations that tensor cores read, by field name."""
    if isinstance(primitive, Attention):
        return {"q": primitive.q, "k": primitive.k, "v": primitive.v}
    if isinstance(primitive, Convolution) and primitive.uses_tensor_cores:
        return {"x": primitive.x}
    return {}


def _iter_fixed_storage_views(primitive: Primitive) -> Iterator[View]:
    """Yield the views that hold integers or bool, or that the kernel takes only as float32."""
    requires_float32 = isinstance(primitive, Convolution) and not primitive.uses_tensor_cores
    for view in (primitive.y, *primitive.reads):
        if requires_float32 or not view.storage.is_floating:
            yield view
    if isinstance(primitive, Normalization | GroupNorm):
        yield from primitive.reads[1:]
    elif isinstance(primitive, Attention) and primitive.mask:
        yield primitive.mask


def _insert_repacks(steps: Sequence[Step], operand: Storage) -> list[Step]:
    vector_width = _VECTOR_BYTES // operand.itemsize
    copies: dict[View, View] = {}
    result: list[Step] = []
    for layer, primitive in steps:
        for name, view in _get_operands(primitive).items():
            if view.storage is operand and view.is_aligned(vector_width):
                continue
            if view not in copies:
                shape = (*view.shape[:-1], round_up(view.shape[-1], vector_width))
                buffer = Buffer(view.size // view.shape[-1] * shape[-1], operand)
                copies[view] = copy = View.contiguous(buffer, shape, view.dtype)
                x, y = (v.broadcast_to((1, *v.shape)[-5:]) for v in (view, copy))
                result.append((layer, Repack(x, y)))
            primitive = primitive._replace(**{name: copies[view]})  # type: ignore[arg-type]
        result.append((layer, primitive))
    return result

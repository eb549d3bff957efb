"""Launches fused scaled dot-product attention."""

from ....core.arithmetic import ceil_div
from ....core.structs import fill_struct
from ....plan.addresses import AddressResolver
from ....plan.primitives import Attention
from ....plan.views import Storage
from ..sources import KernelSpec
from ..structs import FUSED_ATTENTION, KEY_TILE
from .launch import TYPE_NAMES, Launch

_ATTENTION_THREADS = 128


def create_attention_spec(
    operand: Storage, y: Storage, head_size: int, has_mask: bool, has_condition: bool
) -> KernelSpec:
    definitions = (
        ("OPERAND", TYPE_NAMES[operand]),
        ("Y", TYPE_NAMES[y]),
        ("HEAD_SIZE", head_size),
        ("HAS_MASK", int(has_mask)),
        ("HAS_CONDITION", int(has_condition)),
        ("MIN_BLOCKS", 2),
    )
    shared_bytes = get_attention_shared_bytes(head_size)
    return KernelSpec("attention.cu", "attend", definitions, _ATTENTION_THREADS, shared_bytes)


def get_attention_shared_bytes(head_size: int) -> int:
    """Return the bytes of a tile of queries, and of two stages of keys and values."""
    return (_ATTENTION_THREADS // 2 + 4 * KEY_TILE) * (32 * ceil_div(head_size, 16) + 16)


def create_attention_launch(primitive: Attention, resolve_address: AddressResolver) -> Launch:
    batch_size, head_count, query_count, head_size = primitive.q.shape
    views = {"q": primitive.q, "k": primitive.k, "v": primitive.v, "y": primitive.y}
    arguments = fill_struct(
        FUSED_ATTENTION,
        **{name: resolve_address(view) for name, view in views.items()},
        **{f"{name}_strides": view.strides[:3] for name, view in views.items()},
        mask=resolve_address(primitive.mask),
        mask_strides=primitive.mask.strides if primitive.mask else 0,
        condition=resolve_address(primitive.condition),
        condition_strides=primitive.condition.strides if primitive.condition else 0,
        fills_if=primitive.fills_if,
        fill_value=primitive.fill_value,
        zeroes_nan=primitive.zeroes_nan,
        heads=head_count,
        queries=query_count,
        keys=primitive.k.shape[2],
        scale=primitive.scale,
    )
    block_count = batch_size * head_count * ceil_div(query_count, _ATTENTION_THREADS // 2)
    spec = create_attention_spec(
        primitive.q.storage,
        primitive.y.storage,
        head_size,
        has_mask=primitive.mask is not None,
        has_condition=primitive.condition is not None,
    )
    return Launch(spec, block_count, arguments)

"""The plan pass that fuses chains of elementwise primitives, to save passes over memory."""

from collections.abc import Sequence

from ...plan.opcodes import COMPARISON_OPCODES, Op
from ...plan.primitives import Elementwise, Instruction, Primitive, Step
from ...plan.structs import MAX_AXES, MAX_INSTRUCTIONS, MAX_OPERANDS
from ...plan.views import Storage, View
from .fusion import apply_fusion_rule


def fuse_elementwise(steps: Sequence[Step], outputs: Sequence[View]) -> list[Step]:
    """Return `steps` with each elementwise producer fused into its only consumer."""
    fused = apply_fusion_rule(steps, outputs, concatenate_instructions)
    return [(step.layer, step.primitive) for step in fused]


def concatenate_instructions(producer: Primitive, consumer: Elementwise) -> Elementwise | None:
    """Return one primitive that runs the instructions of both, or None if there is none."""
    if not isinstance(producer, Elementwise) or consumer.y.rank > MAX_AXES:
        return None
    # The logical dtypes may differ. Only the storage, which belongs to the buffer, affects values.
    if producer.y._replace(dtype=consumer.x.dtype) != consumer.x:
        return None
    compute_type = producer.compute_type
    if consumer.compute_type is not compute_type or (cast := _get_implied_cast(producer)) is None:
        return None
    instructions = producer.instructions + cast + consumer.instructions
    fused = Elementwise(producer.x, consumer.y, instructions, compute_type)
    if len(fused.instructions) > MAX_INSTRUCTIONS or len(fused.reads) > MAX_OPERANDS:
        return None
    return None if any(view.buffer is producer.y.buffer for view in fused.reads) else fused


def _get_implied_cast(producer: Elementwise) -> tuple[Instruction, ...] | None:
    """Return the instructions that replace a store and load of the result; None if none can."""
    storage, instructions = producer.y.storage, producer.instructions
    if storage is producer.compute_type:
        return ()
    is_comparison = bool(instructions) and instructions[-1].opcode in COMPARISON_OPCODES
    if is_comparison or (not instructions and producer.x.storage is storage):
        return ()
    if producer.compute_type.is_floating and storage is not Storage.BOOL:
        return None
    return (Instruction(Op.CAST, storage),)

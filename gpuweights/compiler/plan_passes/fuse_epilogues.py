"""The plan pass that moves elementwise instructions into the epilogue of their input's producer."""

import math
from collections.abc import Sequence
from functools import partial

from ...plan.backend import Backend
from ...plan.opcodes import Activation, Op
from ...plan.primitives import (
    UNCLAMPED,
    Convolution,
    Elementwise,
    GroupNorm,
    Instruction,
    Pooling,
    Primitive,
    Step,
)
from ...plan.views import View, covers_buffer, merge_axes
from .fuse_elementwise import concatenate_instructions
from .fusion import apply_fusion_rule

type Producer = Convolution | Pooling | GroupNorm

_INPUT = None
"""In a pattern, the value that the activation is applied to."""
# The instructions that each activation is lowered to, in the forms that exporters write.
_PATTERNS: tuple[tuple[Activation, Sequence[tuple[Op, float | None]]], ...] = (
    (Activation.SILU, [(Op.SIGMOID, 0), (Op.MUL, _INPUT)]),
    (Activation.GELU_ERF, [(Op.GELU, 0)]),
    (Activation.GELU_APPROXIMATE, [(Op.GELU_TANH, 0)]),
    *(
        (Activation.HARDSWISH, [(Op.ADD, 3), (Op.MAXIMUM, 0), (Op.MINIMUM, 6), *product])
        for scaling in ((Op.DIV, 6), (Op.MUL, 1 / 6))
        for product in ([(Op.MUL, _INPUT), scaling], [scaling, (Op.MUL, _INPUT)])
    ),
    (
        Activation.HARDSWISH,
        [(Op.MUL, 1 / 6), (Op.ADD, 0.5), (Op.MAXIMUM, 0), (Op.MINIMUM, 1), (Op.MUL, _INPUT)],
    ),
)


def fuse_epilogues(steps: Sequence[Step], outputs: Sequence[View], backend: Backend) -> list[Step]:
    """Return `steps` with residual additions, clamps and activations fused into their producers.

    Run it before `fuse_elementwise`, whose longer chains would fit no epilogue.
    """
    result: dict[int, Step] = {}
    for layer, primitive, indices in apply_fusion_rule(
        steps, outputs, partial(_fuse_pair, backend)
    ):
        if isinstance(primitive, Elementwise):
            result.update((index, steps[index]) for index in indices)
        else:
            result[indices[-1]] = layer, primitive
    return [result[index] for index in sorted(result)]


def _fuse_pair(backend: Backend, producer: Primitive, consumer: Elementwise) -> Primitive | None:
    if not isinstance(producer, Convolution | Pooling | GroupNorm):
        # An activation such as SiLU spans several primitives, so chains are fused tentatively.
        return concatenate_instructions(producer, consumer)
    x, y = consumer.x, consumer.y
    if not (covers_buffer(x) and covers_buffer(y) and x.has_strides(y.strides)):
        return None
    if not all(view.storage.is_floating for view in (y, *consumer.reads)):
        return None
    instructions = consumer.instructions
    if match := _match_activation(producer, consumer):
        producer, instructions = match
        if isinstance(producer, Pooling) and not backend.supports(producer):
            return None
    for instruction in instructions:
        if not (extended := _append_instruction(producer, instruction, consumer)):
            return None
        producer = extended
    return producer._replace(y=producer.y._replace(buffer=y.buffer, dtype=y.dtype))


def _is_epilogue_complete(producer: Producer) -> bool:
    """Return whether `producer` already applies something that follows the clamp."""
    adds_residual_last = isinstance(producer, Convolution) and producer.adds_residual_last
    return producer.activation != Activation.IDENTITY or adds_residual_last


def _match_activation(
    producer: Producer, consumer: Elementwise
) -> tuple[Producer, tuple[Instruction, ...]] | None:
    """Return `producer` with the activation that `consumer` starts with, and the remainder."""
    instructions = consumer.instructions
    if _is_epilogue_complete(producer) or not instructions:
        return None
    if isinstance(producer, Convolution) and not producer.uses_tensor_cores:
        return None
    slope = instructions[0].operand
    if instructions[0].opcode == Op.PRELU and isinstance(slope, float):
        leaky = producer._replace(activation=Activation.LEAKY_RELU, negative_slope=slope)
        return leaky, instructions[1:]

    def is_match(instruction: Instruction, opcode: Op, expected: float | None) -> bool:
        operand = instruction.operand
        if instruction.opcode != opcode:
            return False
        if expected is _INPUT:
            return operand == consumer.x
        return isinstance(operand, int | float) and math.isclose(operand, expected, rel_tol=2e-7)

    for activation, pattern in _PATTERNS:
        pairs = zip(instructions, pattern, strict=False)
        if len(pattern) <= len(instructions) and all(is_match(a, *b) for a, b in pairs):
            return producer._replace(activation=activation), instructions[len(pattern) :]
    return None


def _append_instruction(
    producer: Producer, instruction: Instruction, consumer: Elementwise
) -> Producer | None:
    """Return `producer` with `instruction`, which must be a residual or a bound of the clamp."""
    opcode, operand = instruction.opcode, instruction.operand
    if isinstance(producer, Convolution) and opcode == Op.ADD and isinstance(operand, View):
        return _append_residual(producer, operand, consumer)
    if isinstance(producer, GroupNorm) or not isinstance(operand, float):
        return None
    if _is_epilogue_complete(producer):
        return None
    low, high = producer.clamp
    if opcode not in (Op.MAXIMUM, Op.MINIMUM) or not low <= operand <= high:
        return None
    return producer._replace(clamp=(operand, high) if opcode == Op.MAXIMUM else (low, operand))


def _append_residual(
    producer: Convolution, addend: View, consumer: Elementwise
) -> Convolution | None:
    if producer.residual or addend.buffer is consumer.x.buffer:
        return None
    if not (residual := _reshape_residual(producer, addend, consumer.y)):
        return None
    is_last = producer.clamp != UNCLAMPED or producer.activation != Activation.IDENTITY
    if is_last and not producer.uses_tensor_cores:
        return None
    return producer._replace(residual=residual, adds_residual_last=is_last)


def _reshape_residual(producer: Convolution, addend: View, total: View) -> View | None:
    """Return `addend`, which has the shape of `total`, with the axes of `producer.y`, or None."""
    y = producer.y
    if addend.has_strides(total.strides):
        return addend.as_strided(y.shape, y.strides)
    match merge_axes((total, addend)):  # Tensor cores can also add a slice of channels.
        case [[pixels, _, pixel_stride], [channels, 1, 1]] if (
            producer.uses_tensor_cores and y.shape == (1, pixels, channels) and pixel_stride > 0
        ):
            return addend.as_strided(y.shape, (y.strides[0], pixel_stride, 1))
    return None

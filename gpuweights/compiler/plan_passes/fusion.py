"""The traversal that the fusion passes share."""

from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

from ...plan.opcodes import SWAPPED_OPCODES
from ...plan.primitives import Elementwise, Primitive, Step
from ...plan.views import View, covers_buffer

type FusionRule = Callable[[Primitive, Elementwise], Primitive | None]
"""Returns one primitive that replaces a producer and the consumer that starts from its result."""


class FusedStep(NamedTuple):
    layer: str
    """The layer of the producer."""
    primitive: Primitive
    indices: tuple[int, ...]
    """The indices of the steps that it replaces, in ascending order."""


def apply_fusion_rule(
    steps: Sequence[Step], outputs: Sequence[View], rule: FusionRule
) -> list[FusedStep]:
    """Fuse each elementwise primitive with the producers whose results only it reads.

    A fused primitive takes the consumer's index, so all its inputs are computed before it runs.
    """
    read_counts = Counter(view.buffer for _, primitive in steps for view in primitive.reads)
    read_counts.update(view.buffer for view in outputs)
    fused: dict[int, FusedStep] = {}
    writers: dict[object, int] = {}

    def fuse_producer(step: FusedStep) -> FusedStep | None:
        consumer = step.primitive
        if not isinstance(consumer, Elementwise):
            return None
        buffers = [view.buffer for view in consumer.reads]
        forms = [
            form
            for form in _list_equivalent_forms(consumer)
            if form.x.buffer in writers
            and read_counts[form.x.buffer] == buffers.count(form.x.buffer)
        ]
        for form in sorted(forms, key=lambda form: -writers[form.x.buffer]):
            producer = fused[writers[form.x.buffer]]
            if primitive := rule(producer.primitive, form):
                del fused[writers[form.x.buffer]]
                indices = tuple(sorted(producer.indices + step.indices))
                return FusedStep(producer.layer, primitive, indices)
        return None

    for index, (layer, primitive) in enumerate(steps):
        step = FusedStep(layer, primitive, (index,))
        while result := fuse_producer(step):
            step = result
        fused[index] = step
        if covers_buffer(step.primitive.y):
            writers[step.primitive.y.buffer] = index
    return list(fused.values())


def _list_equivalent_forms(primitive: Elementwise) -> list[Elementwise]:
    """Return `primitive` and, if possible, the same computation from its second operand."""
    if not primitive.instructions:
        return [primitive]
    first, *remaining = primitive.instructions
    if not isinstance(first.operand, View) or first.opcode not in SWAPPED_OPCODES:
        return [primitive]
    swapped = first._replace(opcode=SWAPPED_OPCODES[first.opcode], operand=primitive.x)
    return [primitive, primitive._replace(x=first.operand, instructions=(swapped, *remaining))]

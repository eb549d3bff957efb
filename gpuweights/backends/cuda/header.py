"""Generates the C++ that would be repetitive by hand: `structs.cuh`, and wgmma statements."""

import enum
from collections.abc import Iterator
from functools import cache

import numpy as np

from ...core.dtypes import DType
from ...plan import opcodes
from ...plan import structs as plan_structs
from ...plan.views import Storage
from . import structs, transfer_structs

HEADER_NAME = "structs.cuh"
_FIELD_TYPES = {"int32": "int", "int64": "i64", "float32": "float"}
_MODULES = (plan_structs, opcodes, transfer_structs, structs)
# For each operand type: the depth and types in wgmma's mnemonic, and its transposition flags.
_WGMMA_FORMS = {
    Storage.FLOAT16: ("k16.f32.f16.f16", ", 0, 0"),
    Storage.BFLOAT16: ("k16.f32.bf16.bf16", ", 0, 0"),
    Storage.TFLOAT32: ("k8.f32.tf32.tf32", ""),
}


def _format_struct(name: str, layout: DType) -> str:
    fields = []
    for field in layout.names or ():
        extents = "".join(f"[{size}]" for size in layout[field].shape)
        fields.append(f"{_FIELD_TYPES[layout[field].base.name]} {field}{extents};")
    return f"struct {name.title().replace('_', '')} {{ {' '.join(fields)} }};"


def _iter_declarations() -> Iterator[str]:
    members = {name: value for module in _MODULES for name, value in vars(module).items()}
    for name, value in members.items():
        if isinstance(value, type) and issubclass(value, enum.IntEnum):
            enumerators = ", ".join(f"{member.name} = {member}" for member in value)
            yield f"enum {name} {{ {enumerators} }};"
        elif isinstance(value, np.dtype):
            yield _format_struct(name, value)
        elif isinstance(value, int):
            yield f"[[maybe_unused]] constexpr int {name} = {value};"
    yield f"enum Type {{ {', '.join(plan_structs.DEVICE_TYPES).upper()} }};"


@cache
def format_wgmma(operand: Storage, columns: int) -> str:
    """Return the statement for d += a * b over 64 rows, where `a` and `b` are descriptors."""
    form, flags = _WGMMA_FORMS[operand]
    count = columns // 2
    registers = ", ".join(f"%{index}" for index in range(count))
    accumulators = ", ".join(f'"+f"(d[{index // 4}][{index % 4}])' for index in range(count))
    return (
        f'asm volatile("wgmma.mma_async.sync.aligned.m64n{columns}{form} {{{registers}}}, '
        f'%{count}, %{count + 1}, 1, 1, 1{flags};" : {accumulators} : "l"(a), "l"(b));'
    )


def generate_header() -> str:
    """Declare each integer, enum and dtype of the struct modules. SLOT_BATCH becomes SlotBatch."""
    return "\n".join(_iter_declarations())

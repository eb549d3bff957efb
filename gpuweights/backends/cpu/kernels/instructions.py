"""The kernels that execute one elementwise instruction over a tile.

Each is `(source, target, count, call)`. It processes whole vectors, so it may exceed `count`
elements. `call` is the address of an INSTRUCTION_CALL.
"""

from collections.abc import Callable
from typing import Any

from ....core.structs import define_struct
from ....jit.simd import U64, Vector, emit_if, emit_loop, load, load_struct, simd_function, store
from ....plan.opcodes import Op
from ....plan.views import Storage
from .conversion import INTEGER_STORAGES, cast_values, emit_type_switch, get_compute_type
from .functions import BINARY_FUNCTIONS, UNARY_FUNCTIONS
from .integers import INTEGER_FUNCTIONS

# `operand` is the address of a tile or, with `is_scalar`, of one value. `condition` is a tile's.
INSTRUCTION_CALL = define_struct("opcode operand is_scalar condition is_unsigned")
_FLOAT_CAST_STORAGES = (Storage.FLOAT16, Storage.BFLOAT16, Storage.BOOL)


class _TileLoops:
    """Emits the vector loops of one kernel."""

    def __init__(self, lanes: int, is_integer: bool, *arguments: Vector) -> None:
        self._lanes = lanes
        self._is_integer = is_integer
        self._compute_type, self._itemsize = get_compute_type(is_integer)
        self._source, self._target, self._count, call = arguments
        self.call: Any = load_struct(call, INSTRUCTION_CALL)

    def _load(self, address: Vector) -> Vector:
        return load(address, self._compute_type, self._lanes)

    def emit_unary(self, function: Callable[[Vector, Vector], Vector]) -> None:
        """`function` takes the accumulator and its offset in bytes."""
        start, nbytes = self._count.coerce(0), self._count * self._itemsize
        with emit_loop(start, nbytes, self._lanes * self._itemsize) as offset:
            store(self._target + offset, function(self._load(self._source + offset), offset))

    def emit_binary(self, function: Callable[[Vector, Vector, Vector], Vector]) -> None:
        """`function` takes the accumulator, the operand and their offset in bytes."""
        operand = self.call.operand
        with emit_if(self.call.is_scalar > 0):
            scalar = load(operand, self._compute_type).broadcast(self._lanes)
            self.emit_unary(lambda a, offset: function(a, scalar, offset))
        with emit_if(self.call.is_scalar.equals(0)):
            self.emit_unary(lambda a, offset: function(a, self._load(operand + offset), offset))

    def emit_select(self) -> None:
        is_reversed = self.call.opcode.equals(int(Op.RSELECT)).broadcast(self._lanes)

        def select(a: Vector, b: Vector, offset: Vector) -> Vector:
            is_false = self._load(self.call.condition + offset).equals(0)
            selected: Vector = (is_false ^ is_reversed).select(b, a)
            return selected

        self.emit_binary(select)

    def emit_cast(self) -> None:
        storages = INTEGER_STORAGES if self._is_integer else _FLOAT_CAST_STORAGES
        for storage in emit_type_switch(load(self.call.operand, U64), storages):
            self.emit_unary(lambda a, offset: cast_values(a, storage))


def apply_float_instruction(lanes: int, opcode: int) -> Callable[..., int]:
    """Each opcode has its own kernel, so that a model compiles only the functions that it uses."""
    op = Op(opcode)

    @simd_function
    def apply(*arguments: Vector) -> None:
        loops = _TileLoops(lanes, False, *arguments)
        if op in UNARY_FUNCTIONS:
            loops.emit_unary(lambda a, offset: UNARY_FUNCTIONS[op](a))
        elif op in BINARY_FUNCTIONS:
            loops.emit_binary(lambda a, b, offset: BINARY_FUNCTIONS[op](a, b))
        elif op == Op.CAST:
            loops.emit_cast()
        else:
            loops.emit_select()

    def kernel(source: int, target: int, count: int, call: int) -> int:
        return int(apply(source, target, count, call))

    return kernel


def apply_integer_instruction(lanes: int) -> Callable[..., int]:
    """One kernel executes every opcode, for int64 and uint64."""

    @simd_function
    def apply(*arguments: Vector) -> None:
        loops = _TileLoops(lanes, True, *arguments)
        opcode = loops.call.opcode
        sign_bit = ((loops.call.is_unsigned ^ 1) << (U64.width - 1)).broadcast(lanes)
        for op, function in INTEGER_FUNCTIONS.items():
            with emit_if(opcode.equals(int(op))):
                loops.emit_binary(lambda a, b, offset: function(a, b, sign_bit))
        with emit_if(opcode.equals(int(Op.SELECT)) | opcode.equals(int(Op.RSELECT))):
            loops.emit_select()
        with emit_if(opcode.equals(int(Op.CAST))):
            loops.emit_cast()

    def kernel(source: int, target: int, count: int, call: int) -> int:
        return int(apply(source, target, count, call))

    return kernel

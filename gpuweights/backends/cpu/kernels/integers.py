"""The elementwise opcodes on 64-bit integers. CUDA equivalent: `kernels/common/integers.cuh`.

LLVM's integers have no sign, so one function serves int64 and uint64: its `sign_bit` is the highest
bit in every lane for int64, and 0 for uint64.
"""

from collections.abc import Callable

from ....jit.simd import Variable, Vector, emit_while
from ....plan.opcodes import SWAPPED_OPCODES, Op

type IntegerFunction = Callable[[Vector, Vector, Vector], Vector]


def _is_negative(x: Vector, sign_bit: Vector) -> Vector:
    return ~(x & sign_bit).equals(0)


def _is_less(a: Vector, b: Vector, sign_bit: Vector) -> Vector:
    is_less: Vector = (a ^ sign_bit) < (b ^ sign_bit)
    return is_less


def _negate_if(condition: Vector, x: Vector) -> Vector:
    return condition.select(x.coerce(0) - x, x)


def _absolute(x: Vector, sign_bit: Vector) -> Vector:
    return _negate_if(_is_negative(x, sign_bit), x)


def _divide(a: Vector, b: Vector, sign_bit: Vector) -> Vector:
    """Divide the magnitudes, since a signed division traps on overflow."""
    quotient = _absolute(a, sign_bit) / _absolute(b, sign_bit).maximum(1)
    return b.equals(0).select(0, _negate_if(_is_negative(a ^ b, sign_bit), quotient))


def _power(base: Vector, exponent: Vector, sign_bit: Vector) -> Vector:
    result, square, bits = Variable(base.coerce(1)), Variable(base), Variable(exponent)
    with emit_while(lambda: (bits.value > 0).to_bitmask() > 0, base):
        result.value *= (bits.value & 1).equals(1).select(square.value, 1)
        square.value *= square.value
        bits.value >>= 1
    # For a base of 1 or -1, the bits of a negative exponent have given the right parity.
    is_fraction = _is_negative(exponent, sign_bit) & ~_absolute(base, sign_bit).equals(1)
    zero_or_result: Vector = is_fraction.select(0, result.value)
    return zero_or_result


def _swap_arguments(function: IntegerFunction) -> IntegerFunction:
    return lambda a, b, sign_bit: function(b, a, sign_bit)


INTEGER_FUNCTIONS: dict[Op, IntegerFunction] = {
    Op.ADD: lambda a, b, sign_bit: a + b,
    Op.SUB: lambda a, b, sign_bit: a - b,
    Op.MUL: lambda a, b, sign_bit: a * b,
    Op.DIV: _divide,
    Op.POW: _power,
    Op.MAXIMUM: lambda a, b, sign_bit: _is_less(a, b, sign_bit).select(b, a),
    Op.MINIMUM: lambda a, b, sign_bit: _is_less(b, a, sign_bit).select(b, a),
    Op.EQUAL: lambda a, b, sign_bit: a.equals(b).select(a.coerce(1), 0),
    Op.LESS: lambda a, b, sign_bit: _is_less(a, b, sign_bit).select(a.coerce(1), 0),
    Op.LESS_EQUAL: lambda a, b, sign_bit: _is_less(b, a, sign_bit).select(0, a.coerce(1)),
    Op.PRELU: lambda a, b, sign_bit: _is_negative(a, sign_bit).select(a * b, a),
    Op.ABS: lambda a, b, sign_bit: _absolute(a, sign_bit),
}
INTEGER_FUNCTIONS |= {
    SWAPPED_OPCODES[opcode]: _swap_arguments(INTEGER_FUNCTIONS[opcode])
    for opcode in (Op.SUB, Op.DIV, Op.POW, Op.LESS, Op.LESS_EQUAL)
}

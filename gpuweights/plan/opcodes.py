"""The operation codes of primitives. CUDA kernels see each enum under the same names."""

import enum


class PoolingMode(enum.IntEnum):
    """Each mode ignores the positions of the window that are outside the image."""

    MAX_POOL = 0
    AVERAGE_POOL = 1
    DEPTHWISE = 2


class Activation(enum.IntEnum):
    """What CUDA's tensor-core GEMM, pooling and group normalization can apply in an epilogue."""

    IDENTITY = 0
    LEAKY_RELU = 1
    SILU = 2
    GELU_ERF = 3
    HARDSWISH = 4
    GELU_APPROXIMATE = 5


class Op(enum.IntEnum):
    """An elementwise function of the accumulator `a` and, before ABS, of an operand `b`.

    Integer arithmetic wraps. Integer division truncates, and gives 0 for a divisor of 0.
    A comparison gives 0 or 1.
    """

    ADD = 0
    SUB = 1
    RSUB = 2  # b - a; RDIV and RPOW are reversed likewise
    MUL = 3
    DIV = 4
    RDIV = 5
    POW = 6
    RPOW = 7
    MAXIMUM = 8
    MINIMUM = 9
    EQUAL = 10
    LESS = 11
    GREATER = 12
    LESS_EQUAL = 13
    GREATER_EQUAL = 14
    PRELU = 15  # a * b if a < 0 else a
    ELU = 16
    SELECT = 17  # a if condition else b
    RSELECT = 18  # b if condition else a
    CAST = 19  # a, as it would be after a store to the storage type b and a load
    ABS = 20
    SQRT = 21
    EXP = 22
    LOG = 23
    LOG1P = 24
    SIN = 25
    COS = 26
    TANH = 27
    SIGMOID = 28
    ERF = 29
    GELU = 30
    GELU_TANH = 31
    FLOOR = 32
    ROUND = 33


COMPARISON_OPCODES = frozenset({Op.EQUAL, Op.LESS, Op.GREATER, Op.LESS_EQUAL, Op.GREATER_EQUAL})
REDUCTION_OPCODES = (Op.ADD, Op.MUL, Op.MAXIMUM, Op.MINIMUM)
_REVERSED_PAIRS = (
    (Op.SUB, Op.RSUB),
    (Op.DIV, Op.RDIV),
    (Op.POW, Op.RPOW),
    (Op.LESS, Op.GREATER),
    (Op.LESS_EQUAL, Op.GREATER_EQUAL),
    (Op.SELECT, Op.RSELECT),
)
SWAPPED_OPCODES = {
    **{opcode: opcode for opcode in (*REDUCTION_OPCODES, Op.EQUAL)},
    **dict(_REVERSED_PAIRS),
    **{second: first for first, second in _REVERSED_PAIRS},
}
"""The opcode that gives the same result with `a` and `b` exchanged."""

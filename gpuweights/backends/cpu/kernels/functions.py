"""The elementwise opcodes on float32. CUDA equivalent: `kernels/common/functions.cuh`."""

import math
import operator
from collections.abc import Callable, Sequence

import numpy as np

from ....jit.simd import F32, U32, Vector
from ....plan.opcodes import Op

# Adding this to a small float rounds it, and leaves the integer in the low bits.
_ROUNDING_BIAS = 1.5 * 2**23
_LN2_HIGH = 0.693359375  # It has so few bits that its multiples are exact.
_EXP_SERIES = [1 / math.factorial(n) for n in range(8)]
_TANH_SERIES = (1, -1 / 3, 2 / 15, -17 / 315, 62 / 2835)
_ERF_SERIES = [
    2 / math.sqrt(math.pi) * (-1) ** n / (math.factorial(n) * (2 * n + 1)) for n in range(5)
]
_ERFC_RATE = 0.375
_ERFC_MAX_ARGUMENT = 9.5  # Beyond it, erfc underflows.


def _fit_erfc() -> list[float]:
    """Fit P in `erfc(x) = t * P(t) * exp(-x * x)`, `t = 1 / (1 + rate * x)`, to a relative 1e-6."""

    def get_exact_value(t: float) -> float:
        x = (1 / t - 1) / _ERFC_RATE
        return math.erfc(x) * math.exp(x * x) / t

    domain = 1 / (1 + _ERFC_RATE * _ERFC_MAX_ARGUMENT), 1
    series = np.polynomial.Chebyshev.interpolate(np.vectorize(get_exact_value), 7, domain)
    return [float(c) for c in series.convert(kind=np.polynomial.Polynomial).coef]


_ERFC_COEFFICIENTS = _fit_erfc()


def _evaluate_polynomial(x: Vector, coefficients: Sequence[float]) -> Vector:
    total = x.coerce(coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total.fma(x, coefficient)
    return total


def exp(x: Vector) -> Vector:
    """Return `e**x`, flushing denormals to 0: some processors take 100 cycles for each."""
    clamped = x.maximum(-86.6).minimum(89)
    shifted = clamped.fma(1 / math.log(2), _ROUNDING_BIAS)
    exponent = shifted - _ROUNDING_BIAS
    remainder = exponent.fma(_LN2_HIGH - math.log(2), exponent.fma(-_LN2_HIGH, clamped))
    half_power = ((shifted.bitcast(U32) + 126) << 23).bitcast(F32)  # 2**128 would overflow.
    return (x < -86.6).select(
        0, _evaluate_polynomial(remainder, [2 * c for c in _EXP_SERIES]) * half_power
    )


def _expm1(x: Vector) -> Vector:
    """`exp(x) - 1`, from the Taylor series where the subtraction would cancel."""
    return (abs(x) < 0.35).select(x * _evaluate_polynomial(x, _EXP_SERIES[1:]), exp(x) - 1)


def _log1p(x: Vector) -> Vector:
    """`log(1 + x)`, corrected for the rounding error of the sum where that matters."""
    clipped = x.maximum(-0.5).minimum(1)
    rounded_sum = clipped + 1
    return (x + 1).call_intrinsic("log") + (clipped - (rounded_sum - 1)) / rounded_sum


def _sigmoid(x: Vector) -> Vector:
    return x.coerce(1) / (exp(-x) + 1)


def _evaluate_odd_function(x: Vector, series: Sequence[float], magnitude: Vector) -> Vector:
    """Return `magnitude` with the sign of `x`, or `series` near 0, where `magnitude` cancels."""
    return (abs(x) < 0.3).select(
        x * _evaluate_polynomial(x * x, series), magnitude.call_intrinsic("copysign", x)
    )


def _erfc(x: Vector) -> Vector:
    t = x.coerce(1) / x.fma(_ERFC_RATE, 1)
    return t * _evaluate_polynomial(t, _ERFC_COEFFICIENTS) * exp(-x * x)


def _gelu(x: Vector) -> Vector:
    tail = _erfc(abs(x) * math.sqrt(0.5)) * 0.5
    return x * (x < 0).select(tail, -tail + 1)


def _make_comparison(
    compare: Callable[[Vector, Vector], Vector],
) -> Callable[[Vector, Vector], Vector]:
    return lambda a, b: compare(a, b).select(a.coerce(1), 0)


BINARY_FUNCTIONS: dict[Op, Callable[[Vector, Vector], Vector]] = {
    Op.ADD: operator.add,
    Op.SUB: operator.sub,
    Op.RSUB: lambda a, b: b - a,
    Op.MUL: operator.mul,
    Op.DIV: operator.truediv,
    Op.RDIV: lambda a, b: b / a,
    Op.POW: lambda a, b: a.call_intrinsic("pow", b),
    Op.RPOW: lambda a, b: b.call_intrinsic("pow", a),
    Op.MAXIMUM: lambda a, b: b.is_nan().select(b, a.maximum(b)),
    Op.MINIMUM: lambda a, b: b.is_nan().select(b, a.minimum(b)),
    Op.EQUAL: _make_comparison(Vector.equals),
    Op.LESS: _make_comparison(operator.lt),
    Op.GREATER: _make_comparison(operator.gt),
    Op.LESS_EQUAL: _make_comparison(operator.le),
    Op.GREATER_EQUAL: _make_comparison(operator.ge),
    Op.PRELU: lambda a, b: (a < 0).select(a * b, a),
    Op.ELU: lambda a, b: (a < 0).select(_expm1(a) * b, a),
}
UNARY_FUNCTIONS: dict[Op, Callable[[Vector], Vector]] = {
    Op.ABS: abs,
    Op.SQRT: lambda x: x.call_intrinsic("sqrt"),
    Op.EXP: exp,
    Op.LOG: lambda x: x.call_intrinsic("log"),
    Op.LOG1P: _log1p,
    Op.SIN: lambda x: x.call_intrinsic("sin"),
    Op.COS: lambda x: x.call_intrinsic("cos"),
    Op.TANH: lambda x: _evaluate_odd_function(x, _TANH_SERIES, _sigmoid(abs(x) * 2).fma(2, -1)),
    Op.SIGMOID: _sigmoid,
    Op.ERF: lambda x: _evaluate_odd_function(x, _ERF_SERIES, -_erfc(abs(x)) + 1),
    Op.GELU: _gelu,
    Op.GELU_TANH: lambda x: x * _sigmoid(x * (x * x).fma(0.044715, 1) * math.sqrt(8 / math.pi)),
    Op.FLOOR: lambda x: x.call_intrinsic("floor"),
    Op.ROUND: lambda x: x.call_intrinsic("nearbyint"),
}

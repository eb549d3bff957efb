// The elementwise opcodes on float32. CPU equivalent: kernels/functions.py.

#include "common/floats.cuh"

INLINE float sigmoid(float x) { return 1.f / (1.f + expf(-x)); }

// Returns `angle` / pi, reduced to [-1, 1]. It has float32's precision for angles up to 1e9.
INLINE float reduce_angle(float angle) {
  const double turns = angle * 0.15915494309189535;
  return (float)(2 * (turns - rint(turns)));
}

// The switch is outside the loop over a thread's values, so it executes once.
template <int N>
INLINE void apply_float_opcode(int opcode, Floats<N>& values, const Floats<N>& operands) {
#define EACH(name, result)                          \
  case name:                                        \
    _Pragma("unroll") for (int i = 0; i < N; i++) { \
      const float a = values.at[i], b = operands.at[i]; \
      (void)b;                                      \
      values.at[i] = result;                        \
    }                                               \
    break;
  switch (opcode) {
    EACH(ADD, a + b)
    EACH(SUB, a - b)
    EACH(RSUB, b - a)
    EACH(MUL, a * b)
    EACH(DIV, a / b)
    EACH(RDIV, b / a)
    EACH(POW, powf(a, b))
    EACH(RPOW, powf(b, a))
    EACH(MAXIMUM, max_nan(a, b))
    EACH(MINIMUM, min_nan(a, b))
    EACH(EQUAL, a == b)
    EACH(LESS, a < b)
    EACH(GREATER, a > b)
    EACH(LESS_EQUAL, a <= b)
    EACH(GREATER_EQUAL, a >= b)
    EACH(PRELU, a < 0.f ? a * b : a)
    EACH(ELU, a < 0.f ? expm1f(a) * b : a)
    EACH(ABS, fabsf(a))
    EACH(SQRT, sqrtf(a))
    EACH(EXP, expf(a))
    EACH(LOG, logf(a))
    EACH(LOG1P, log1pf(a))
    // sinf keeps a table in local memory for huge angles.
    EACH(SIN, sinpif(reduce_angle(a)))
    EACH(COS, cospif(reduce_angle(a)))
    EACH(TANH, tanhf(a))
    EACH(SIGMOID, sigmoid(a))
    EACH(ERF, erff(a))
    EACH(GELU, 0.5f * a * erfcf(a * -0.70710678f))
    EACH(GELU_TANH, a * sigmoid(1.59576912f * a * (1.f + 0.044715f * a * a)))
    EACH(FLOOR, floorf(a))
    EACH(ROUND, rintf(a))
  }
#undef EACH
}

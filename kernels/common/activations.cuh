// The activations that an epilogue can apply (opcodes.Activation).

#include "common/floats.cuh"

// The switch is outside the loop over a thread's values, so it executes once.
template <int N>
INLINE void apply_activation(int activation, float negative_slope, Floats<N>& values) {
#define EACH(name, result)                          \
  case name:                                        \
    _Pragma("unroll") for (int i = 0; i < N; i++) { \
      const float x = values.at[i];                 \
      values.at[i] = result;                        \
    }                                               \
    break;
  switch (activation) {
    EACH(LEAKY_RELU, x < 0.f ? x * negative_slope : x)
    EACH(SILU, __fdividef(x, 1.f + __expf(-x)))
    EACH(GELU_ERF, 0.5f * x * (1.f + erff(x * 0.70710678f)))
    EACH(GELU_APPROXIMATE, __fdividef(x, 1.f + __expf(-1.59576912f * x * (1.f + 0.044715f * x * x))))
    EACH(HARDSWISH, x * clamp(x * (1.f / 6) + 0.5f, 0.f, 1.f))
  }
#undef EACH
}

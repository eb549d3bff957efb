// Vectors of float32, and comparisons that propagate NaN.

#include "common/types.cuh"

// The alignment lets the compiler use the widest loads and stores.
template <int N>
struct alignas(N < 4 ? 4 * N : 16) Floats {
  float at[N];
};

template <int N>
INLINE Floats<N> load_floats(i64 address, i64 index) {
  return *(const Floats<N>*)((const float*)address + index);
}

template <int N>
INLINE void store_floats(i64 address, i64 index, Floats<N> values) {
  *(Floats<N>*)((float*)address + index) = values;
}

// fmaxf and fminf would discard a NaN.
INLINE float max_nan(float a, float b) {
#if __CUDA_ARCH__ >= 800
  asm("max.NaN.f32 %0, %1, %2;" : "=f"(a) : "f"(a), "f"(b));
  return a;
#else
  return a < b || b != b ? b : a;
#endif
}

INLINE float min_nan(float a, float b) {
#if __CUDA_ARCH__ >= 800
  asm("min.NaN.f32 %0, %1, %2;" : "=f"(a) : "f"(a), "f"(b));
  return a;
#else
  return a > b || b != b ? b : a;
#endif
}

INLINE float clamp(float value, float low, float high) { return min_nan(max_nan(value, low), high); }

INLINE float infinity() { return __uint_as_float(0x7f800000); }

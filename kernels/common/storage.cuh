// The types that tensors are stored in (views.Storage), and vector loads and stores that convert
// them to and from float32. Conversions round to nearest, and keep NaN and infinity.

#include "common/floats.cuh"

struct Half {
  u16 bits;
};
struct BFloat {
  u16 bits;
};
// A float32 rounded to 10 fraction bits. Tensor cores truncate the rest, which would shrink every
// product, so values are rounded when they are stored.
struct Tf32 {
  u32 bits;
};

// N elements that move in as few instructions as possible.
template <class T, int N>
struct alignas(sizeof(T) * N < 16 ? sizeof(T) * N : 16) Vector {
  T at[N];
};

INLINE float to_float(float value) { return value; }
INLINE float to_float(Tf32 value) { return __uint_as_float(value.bits); }
INLINE float to_float(BFloat value) { return __uint_as_float((u32)value.bits << 16); }
INLINE float to_float(Half value) {
  float result;
  asm("cvt.f32.f16 %0, %1;" : "=f"(result) : "h"(value.bits));
  return result;
}

INLINE void set_rounded(float& result, float value) { result = value; }
INLINE void set_rounded(Half& result, float value) {
  asm("cvt.rn.f16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
}
// Two 16-bit values in one word, `low` at the lower address.
INLINE u32 pack_pair(Half, float low, float high) {
#if __CUDA_ARCH__ >= 800
  u32 pair;
  asm("cvt.rn.f16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
#else
  Half first, second;
  set_rounded(first, low);
  set_rounded(second, high);
  return (u32)second.bits << 16 | first.bits;
#endif
}

#if __CUDA_ARCH__ >= 800
INLINE void set_rounded(BFloat& result, float value) {
  asm("cvt.rn.bf16.f32 %0, %1;" : "=h"(result.bits) : "f"(value));
}
INLINE u32 pack_pair(BFloat, float low, float high) {
  u32 pair;
  asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
  return pair;
}
// Ties round away from zero. The largest finite values are truncated, so that they stay finite.
INLINE void set_rounded(Tf32& result, float value) {
  const u32 bits = __float_as_uint(value);
  const u32 rounded = fabsf(value) < 0x1.ffep127f ? bits + 0x1000 : value == value ? bits : ~0u;
  result.bits = rounded & ~0x1fffu;
}
#endif

template <class T, int N>
INLINE Floats<N> to_floats(const Vector<T, N>& stored) {
  Floats<N> values;
#pragma unroll
  for (int i = 0; i < N; i++) values.at[i] = to_float(stored.at[i]);
  return values;
}

template <class T, int N>
INLINE Vector<T, N> load_vector(i64 address, i64 index) {
  return *(const Vector<T, N>*)((const T*)address + index);
}

template <class T, int N>
INLINE Floats<N> load_as_floats(i64 address, i64 index) {
  return to_floats(load_vector<T, N>(address, index));
}

template <class T>
INLINE float load_as_float(i64 address, i64 index) {
  return to_float(((const T*)address)[index]);
}

template <class T, int N>
INLINE void store_rounded(i64 address, i64 index, const Floats<N>& values) {
  if constexpr (sizeof(T) == 2 && N > 1) {
    Vector<u32, N / 2> pairs;
#pragma unroll
    for (int i = 0; i < N / 2; i++) pairs.at[i] = pack_pair(T(), values.at[2 * i], values.at[2 * i + 1]);
    *(Vector<u32, N / 2>*)((T*)address + index) = pairs;
  } else {
    Vector<T, N> stored;
#pragma unroll
    for (int i = 0; i < N; i++) set_rounded(stored.at[i], values.at[i]);
    *(Vector<T, N>*)((T*)address + index) = stored;
  }
}

template <class T>
INLINE void store_rounded(i64 address, i64 index, float value) {
  set_rounded(((T*)address)[index], value);
}

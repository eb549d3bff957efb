// Loads, stores and casts for a storage type that is known only at run time. They convert from and
// to Floats, or Integers if the type is not floating-point. CPU equivalent: kernels/conversion.py.

#include "common/integers.cuh"
#include "decode/cast.cuh"

#define FOR_EACH_INTEGER_TYPE(MACRO)                                                   \
  MACRO(INT8, signed char) MACRO(INT16, short) MACRO(INT32, int) MACRO(INT64, i64)     \
  MACRO(UINT8, u8) MACRO(UINT16, u16) MACRO(UINT32, u32) MACRO(UINT64, u64)

// Returns the vector of `function` applied to each element of `source`.
template <class Result, class Source, class Function>
INLINE Result map_elements(const Source& source, Function function) {
  Result result;
#pragma unroll
  for (int i = 0; i < sizeof(result.at) / sizeof(result.at[0]); i++) result.at[i] = function(source.at[i]);
  return result;
}

// A comparison would take a denormal for zero.
INLINE bool is_nonzero(float value) { return __float_as_uint(value) << 1; }
INLINE bool is_nonzero(u64 value) { return value; }

// Unlike set_rounded, this needs no particular architecture.
INLINE BFloat round_to_bfloat(float value) {
  bool has_overflowed = false;  // The result is then infinite, as in any other arithmetic.
  return {(u16)convert<Float32, BFloat16>(__float_as_uint(value), has_overflowed)};
}

INLINE u64 truncate_saturating(float value, bool is_uint64) {
  if (value >= (is_uint64 ? 0x1p64f : 0x1p63f)) return is_uint64 ? ~0ull : ~0ull >> 1;
  if (value >= 0.f) return (u64)value;
  if (value > -0x1p63f) return (i64)value;
  return value == value ? 1ull << 63 : 0;
}

template <int N>
INLINE void load_converted(Integers<N>& values, int type, i64 address, i64 index) {
#define CASE(code, T)                                                                              \
  case code:                                                                                       \
    values = map_elements<Integers<N>>(load_vector<T, N>(address, index), [](T x) { return (u64)x; }); \
    break;
  switch (type) {
    FOR_EACH_INTEGER_TYPE(CASE)
    default: values = map_elements<Integers<N>>(load_vector<u8, N>(address, index), [](u8 x) { return x != 0; });
  }
#undef CASE
}

template <int N>
INLINE void load_converted(Floats<N>& values, int type, i64 address, i64 index) {
  if (type == FLOAT32 || type == TFLOAT32) {
    values = load_floats<N>(address, index);
  } else if (type == FLOAT16) {
    values = load_as_floats<Half, N>(address, index);
  } else if (type == BFLOAT16) {
    values = load_as_floats<BFloat, N>(address, index);
  } else if (type == FLOAT64) {
    values = map_elements<Floats<N>>(load_vector<double, N>(address, index), [](double x) { return (float)x; });
  } else {
    Integers<N> integers;
    load_converted(integers, type, address, index);
    values = map_elements<Floats<N>>(integers, [=](u64 x) { return type == UINT64 ? (float)x : (float)(i64)x; });
  }
}

template <class T, int N, class Values, class Function>
INLINE void store_mapped(i64 address, i64 index, const Values& values, Function function) {
  *(Vector<T, N>*)((T*)address + index) = map_elements<Vector<T, N>>(values, function);
}

template <int N>
INLINE void store_converted(const Integers<N>& values, int type, i64 address, i64 index) {
#define CASE(code, T) \
  case code: return store_mapped<T, N>(address, index, values, [](u64 x) { return (T)x; });
  switch (type) {
    FOR_EACH_INTEGER_TYPE(CASE)
    default: return store_mapped<u8, N>(address, index, values, [](u64 x) { return is_nonzero(x); });
  }
#undef CASE
}

template <int N>
INLINE void store_converted(const Floats<N>& values, int type, i64 address, i64 index) {
  switch (type) {
    case FLOAT32: return store_floats(address, index, values);
#if __CUDA_ARCH__ >= 800
    case TFLOAT32: return store_rounded<Tf32>(address, index, values);
#endif
    case FLOAT16: return store_rounded<Half>(address, index, values);
    case BFLOAT16: return store_mapped<BFloat, N>(address, index, values, [](float x) { return round_to_bfloat(x); });
    case BOOL: return store_mapped<u8, N>(address, index, values, [](float x) { return is_nonzero(x); });
  }
  const auto truncate = [=](float x) { return truncate_saturating(x, type == UINT64); };
  store_converted(map_elements<Integers<N>>(values, truncate), type, address, index);
}

// Returns `value` as it would be after a store to `type` and a load.
INLINE u64 cast_value(u64 value, int type) {
#define CASE(code, T) case code: return (T)value;
  switch (type) {
    FOR_EACH_INTEGER_TYPE(CASE)
    default: return is_nonzero(value);
  }
#undef CASE
}

// `type` is FLOAT16, BFLOAT16 or BOOL.
INLINE float cast_value(float value, int type) {
  if (type == BOOL) return is_nonzero(value);
  if (type == BFLOAT16) return to_float(round_to_bfloat(value));
  Half rounded;
  set_rounded(rounded, value);
  return to_float(rounded);
}

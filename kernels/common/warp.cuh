// Reductions by ADD, MUL, MAXIMUM or MINIMUM across a warp, of float or u64.

#include "common/floats.cuh"

template <class T>
constexpr bool IS_INTEGER = T(0.5) == 0;

template <int OPCODE, class T>
INLINE T combine(T a, T b) {
  if constexpr (OPCODE == ADD || OPCODE == MUL) return OPCODE == ADD ? a + b : a * b;
  else if constexpr (IS_INTEGER<T>) return (a < b) == (OPCODE == MAXIMUM) ? b : a;
  else return OPCODE == MAXIMUM ? max_nan(a, b) : min_nan(a, b);
}

template <int OPCODE, class T = float>
INLINE T get_identity() {
  if constexpr (OPCODE == ADD || OPCODE == MUL) return OPCODE == ADD ? 0 : 1;
  else if constexpr (IS_INTEGER<T>) return OPCODE == MAXIMUM ? 0 : ~0ull;
  else return OPCODE == MAXIMUM ? -infinity() : infinity();
}

// Combines the lanes that are a multiple of LANE_STRIDE apart. Each of them gets the result.
template <int OPCODE, int LANE_STRIDE = 1, class T>
INLINE T reduce_warp(T value) {
#pragma unroll
  for (int step = 16; step >= LANE_STRIDE; step /= 2) {
    value = combine<OPCODE>(value, __shfl_xor_sync(~0u, value, step));
  }
  return value;
}

// Combines term(0) to term(length - 1). Every lane gets the result.
template <int OPCODE, class Term>
INLINE auto reduce_row(i64 length, Term term) {
  auto total = get_identity<OPCODE, decltype(term(0))>();
#pragma unroll 4
  for (i64 i = threadIdx.x % 32; i < length; i += 32) total = combine<OPCODE>(total, term(i));
  return reduce_warp<OPCODE>(total);
}

// Reduces the middle axis of a contiguous (outer, length, inner) tensor. A variant for floats defines
// X and Y, and scales the result; the one without them reduces int64 or uint64.
// Launch: given with each kernel. CPU equivalent: kernels/reduction.py.

#include "common/dependencies.cuh"
#include "common/indexing.cuh"
#include "common/integers.cuh"
#include "common/warp.cuh"

#ifdef X
typedef float Value;
typedef double Sum;  // A long sum would otherwise lose its later terms.

template <int OPCODE>
INLINE float load_term(const Reduction& p, i64 index) {
  return load_as_float<X>(p.x, index);
}

template <int OPCODE>
INLINE void store_result(const Reduction& p, i64 index, float result) {
  store_rounded<Y>(p.y, index, result * p.scale);
}
#else
typedef u64 Value;
typedef u64 Sum;

// With the sign bit inverted, signed values have the order of unsigned ones.
template <int OPCODE>
INLINE u64 invert_sign_if_ordered(const Reduction& p, u64 value) {
  return OPCODE == MAXIMUM || OPCODE == MINIMUM ? value ^ get_sign_bit(p.is_unsigned) : value;
}

template <int OPCODE>
INLINE u64 load_term(const Reduction& p, i64 index) {
  return invert_sign_if_ordered<OPCODE>(p, ((const u64*)p.x)[index]);
}

template <int OPCODE>
INLINE void store_result(const Reduction& p, i64 index, u64 result) {
  ((u64*)p.y)[index] = invert_sign_if_ordered<OPCODE>(p, result);
}
#endif

// A block computes COLUMNS results, and its threads partition the terms of each.
template <int OPCODE, int COLUMNS, class Accumulator = Value>
INLINE void reduce_block(const Reduction& p, Value (&partials)[THREADS]) {
  i64 outer = blockIdx.x;
  const i64 column = divmod_index(outer, (p.inner + COLUMNS - 1) / COLUMNS) * COLUMNS + threadIdx.x % COLUMNS;
  const i64 start = outer * p.length * p.inner + column;
  Accumulator total = get_identity<OPCODE, Value>();
#pragma unroll 4
  for (i64 i = threadIdx.x / COLUMNS; i < p.length && column < p.inner; i += THREADS / COLUMNS) {
    total = combine<OPCODE, Accumulator>(total, load_term<OPCODE>(p, start + i * p.inner));
  }
  Value result = reduce_warp<OPCODE, COLUMNS>((Value)total);
  partials[threadIdx.x] = result;
  __syncthreads();
  if (threadIdx.x >= COLUMNS || column >= p.inner) return;
  for (int t = threadIdx.x + 32; t < THREADS; t += 32) result = combine<OPCODE>(result, partials[t]);
  store_result<OPCODE>(p, outer * p.inner + column, result);
}

template <int COLUMNS>
INLINE void reduce_columns(const Reduction& p) {
  __shared__ Value partials[THREADS];
  begin_kernel();
  switch (p.opcode) {
    case ADD: return reduce_block<ADD, COLUMNS, Sum>(p, partials);
    case MUL: return reduce_block<MUL, COLUMNS>(p, partials);
    case MAXIMUM: return reduce_block<MAXIMUM, COLUMNS>(p, partials);
    default: return reduce_block<MINIMUM, COLUMNS>(p, partials);
  }
}

// A block for each 1 or 32 results along `inner`.
KERNEL reduce_1(Reduction p) { reduce_columns<1>(p); }
KERNEL reduce_32(Reduction p) { reduce_columns<32>(p); }

template <int OPCODE>
INLINE void reduce_warp_row(const Reduction& p, i64 row) {
  const Value total = reduce_row<OPCODE>(p.length, [&](i64 i) { return load_term<OPCODE>(p, row * p.length + i); });
  if (threadIdx.x % 32 == 0) store_result<OPCODE>(p, row, total);
}

// For short rows, where `inner` is 1: a warp for each.
KERNEL reduce_rows(Reduction p) {
  begin_kernel();
  const i64 row = get_thread_index() / 32;
  if (row >= p.outer) return;
  switch (p.opcode) {
    case ADD: return reduce_warp_row<ADD>(p, row);
    case MUL: return reduce_warp_row<MUL>(p, row);
    case MAXIMUM: return reduce_warp_row<MAXIMUM>(p, row);
    default: return reduce_warp_row<MINIMUM>(p, row);
  }
}

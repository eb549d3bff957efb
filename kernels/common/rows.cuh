// One warp's row of a dense matrix. A variant defines X, Y and VECTORS.
//
// If VECTORS is positive, each lane keeps that many vectors of 8 in registers, so the row is read
// once; its length must be a multiple of 8, and every address a multiple of 16 bytes. If VECTORS
// is 0, the row may have any length, and each pass reads it again.

#include "common/indexing.cuh"
#include "common/storage.cuh"
#include "common/warp.cuh"

constexpr int VECTOR_WIDTH = VECTORS ? 8 : 1;
typedef Floats<VECTOR_WIDTH> RowVector;

struct WarpRow {
  const i64 x, start, length;
  RowVector cached[VECTORS ? VECTORS : 1];

  static INLINE int get_column(int vector) { return VECTOR_WIDTH * (32 * vector + (int)threadIdx.x % 32); }

  INLINE WarpRow(i64 x, i64 row, i64 length) : x(x), start(row * length), length(length) {
#pragma unroll
    for (int v = 0; v < VECTORS; v++) {
      cached[v] = load_as_floats<X, VECTOR_WIDTH>(x, start + min(get_column(v), (int)length - VECTOR_WIDTH));
    }
  }

  // Calls visit(column, values) for each of this lane's vectors.
  template <class Visitor>
  INLINE void for_each_vector(Visitor visit) const {
    if constexpr (VECTORS > 0) {
#pragma unroll
      for (int v = 0; v < VECTORS; v++) {
        if (v < VECTORS - 1 || get_column(v) < (int)length) visit(get_column(v), cached[v]);
      }
    } else {
#pragma unroll 4
      for (i64 column = threadIdx.x % 32; column < length; column += 32) {
        visit(column, load_as_floats<X, VECTOR_WIDTH>(x, start + column));
      }
    }
  }

  // Combines get_term(value) over the row. Every lane receives the result.
  template <int OPCODE, class Function>
  INLINE float reduce(Function get_term) const {
    float total = get_identity<OPCODE>();
    for_each_vector([&](i64, const RowVector& values) {
#pragma unroll
      for (int i = 0; i < VECTOR_WIDTH; i++) total = combine<OPCODE>(total, get_term(values.at[i]));
    });
    return reduce_warp<OPCODE>(total);
  }
};

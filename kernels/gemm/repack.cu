// Copies a strided tensor of five axes to a dense one of type Y, whose last axis is padded with
// zeros to a multiple of 16 bytes: the form that tensor cores read. A variant defines X and Y.
// Launch: a thread for each 16 bytes of `y`. No CPU equivalent.

#include "common/floats.cuh"
#include "common/indexing.cuh"
#include "common/dependencies.cuh"
#include "common/storage.cuh"

KERNEL repack(const GRID_CONSTANT Repacking p) {
  constexpr int N = 16 / sizeof(Y);
  begin_kernel();
  if (get_thread_index() >= p.rows * p.chunks) return;
  // Adjacent threads take whichever of the channels and the rows are adjacent in `x`.
  i64 row = get_thread_index(), chunk = row;
  if (p.strides[4] == 1) chunk = divmod_index(row, p.chunks);
  else row = divmod_index(chunk, p.rows);
  i64 outer = row, offset = 0;
#pragma unroll
  for (int axis = 3; axis >= 0; axis--) offset += outer ? divmod_index(outer, p.shape[axis]) * p.strides[axis] : 0;
  Floats<N> values;
#pragma unroll
  for (int i = 0; i < N; i++) {
    const i64 channel = chunk * N + i;
    values.at[i] = channel < p.shape[4] ? load_as_float<X>(p.x, offset + channel * p.strides[4]) : 0.f;
  }
  store_rounded<Y>(p.y, (row * p.chunks + chunk) * N, values);
}

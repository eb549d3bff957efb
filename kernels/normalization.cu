// Layer or RMS normalization of each row of a contiguous matrix. `y` may be `x`.
// A variant defines the macros of rows.cuh.
// Launch: a warp for each row. CPU equivalent: kernels/normalization.py.

#include "common/dependencies.cuh"
#include "common/rows.cuh"

KERNEL normalize_rows(Normalization p) {
  begin_kernel();
  if (get_thread_index() / 32 >= p.row_count) return;
  const WarpRow row(p.x, get_thread_index() / 32, p.length);
  const float mean = p.subtracts_mean ? row.reduce<ADD>([](float x) { return x; }) / p.length : 0.f;
  const float variance = row.reduce<ADD>([=](float x) { return (x - mean) * (x - mean); }) / p.length;
  const float factor = 1.f / sqrtf(variance + p.epsilon);
  row.for_each_vector([&](i64 column, RowVector values) {
    const RowVector scale = load_floats<VECTOR_WIDTH>(p.scale, column), bias = load_floats<VECTOR_WIDTH>(p.bias, column);
#pragma unroll
    for (int i = 0; i < VECTOR_WIDTH; i++) values.at[i] = (values.at[i] - mean) * factor * scale.at[i] + bias.at[i];
    store_rounded<Y>(p.y, row.start + column, values);
  });
}

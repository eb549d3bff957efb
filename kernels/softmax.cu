// Softmax or log-softmax of each row of a contiguous matrix. `y` may be `x`.
// A variant defines IS_LOGARITHMIC and the macros of rows.cuh.
// Launch: a warp for each row. CPU equivalent: kernels/softmax.py.

#include "common/dependencies.cuh"
#include "common/rows.cuh"

KERNEL compute_softmax(Softmax p) {
  begin_kernel();
  if (get_thread_index() / 32 >= p.row_count) return;
  const WarpRow row(p.x, get_thread_index() / 32, p.length);
  const float maximum = row.reduce<MAXIMUM>([](float x) { return x; });
  const float sum = row.reduce<ADD>([=](float x) { return expf(x - maximum); });
  const float normalizer = IS_LOGARITHMIC ? logf(sum) : 1.f / sum;
  row.for_each_vector([&](i64 column, RowVector values) {
#pragma unroll
    for (float& x : values.at) x = IS_LOGARITHMIC ? x - maximum - normalizer : expf(x - maximum) * normalizer;
    store_rounded<Y>(p.y, row.start + column, values);
  });
}

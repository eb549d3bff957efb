// Nearest or linear resizing of the height and width of a channels-last image, by the tables of
// primitives.Resize. A variant defines X, Y, IS_LINEAR and VECTOR_WIDTH, which divides the channels
// and every stride.
// Launch: a thread for each vector of `y`. Equivalent: the decomposition in lowering/resize.py.

#include "common/floats.cuh"
#include "common/indexing.cuh"
#include "common/dependencies.cuh"
#include "common/storage.cuh"

typedef Floats<VECTOR_WIDTH> Channels;

// A weight of 0 gives `low` itself, even if that is infinite.
INLINE Channels interpolate(Channels low, const Channels& high, float weight) {
#pragma unroll
  for (int i = 0; i < VECTOR_WIDTH; i++) {
    if (weight != 0.f) low.at[i] += (high.at[i] - low.at[i]) * weight;
  }
  return low;
}

KERNEL resize(const GRID_CONSTANT Resizing p) {
  begin_kernel();
  i64 image = get_thread_index();
  const i64 channel = divmod_index(image, p.channels / VECTOR_WIDTH) * VECTOR_WIDTH, pixel = image;
  if (pixel >= p.pixels) return;
  const i64 column_entry = p.out_h + divmod_index(image, p.out_w), row_entry = divmod_index(image, p.out_h);
  const i64 *rows = (const i64*)p.indices + 2 * row_entry, *columns = (const i64*)p.indices + 2 * column_entry;
  const auto load_pixel = [&](int row, int column) {
    const i64 offset = image * p.x_image + rows[row] * p.x_row + columns[column] * p.x_column + channel;
    return load_as_floats<X, VECTOR_WIDTH>(p.x, offset);
  };
  Channels result = load_pixel(0, 0);
  if (IS_LINEAR) {
    const float row_weight = ((const float*)p.weights)[row_entry], column_weight = ((const float*)p.weights)[column_entry];
    const Channels left = interpolate(result, load_pixel(1, 0), row_weight);
    const Channels right = interpolate(load_pixel(0, 1), load_pixel(1, 1), row_weight);
    result = interpolate(left, right, column_weight);
  }
  store_rounded<Y>(p.y, pixel * p.y_pixel + channel, result);
}

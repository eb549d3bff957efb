// Maximum pooling, average pooling and depthwise convolution. Channels are last, and the pixels of
// `y` are `y_pixel` apart. Padding is excluded, and a NaN anywhere in a window gives NaN.
//
// A variant defines X, Y, MODE, ACTIVATION, VECTOR_WIDTH (which divides the channels and strides),
// and ROWS: how many vertically adjacent outputs a thread computes. It may also fix the window, as
// a square of KERNEL_SIZE with a vertical STRIDE and no dilation. The loops then unroll, and the
// outputs share their input rows. A KERNEL_SIZE of 0 is any window, with ROWS of 1.
// Launch: a thread for each VECTOR_WIDTH channels of ROWS pixels. CPU equivalent: pooling.pool.

#include "common/floats.cuh"
#include "common/indexing.cuh"
#include "common/dependencies.cuh"
#include "common/storage.cuh"
#include "common/activations.cuh"

typedef Floats<VECTOR_WIDTH> Channels;

INLINE void accumulate(Channels& total, const Channels& x, const Channels& weights) {
#pragma unroll
  for (int i = 0; i < VECTOR_WIDTH; i++) {
    if (MODE == MAX_POOL) total.at[i] = max_nan(total.at[i], x.at[i]);
    else total.at[i] += MODE == DEPTHWISE ? x.at[i] * weights.at[i] : x.at[i];
  }
}

KERNEL pool(const GRID_CONSTANT Pooling p) {
  allow_next_kernel();
  i64 image = get_thread_index();
  const i64 channel = divmod_index(image, p.channels / VECTOR_WIDTH) * VECTOR_WIDTH;
  const int out_column = divmod_index(image, p.out_w), out_row = divmod_index(image, (p.out_h + ROWS - 1) / ROWS) * ROWS;
  const i64 first_pixel = (image * p.out_h + out_row) * p.out_w + out_column;
  const int top = out_row * p.stride_h - p.pad_top, left = out_column * p.stride_w - p.pad_left;
  const i64 origin = image * p.x_image + top * p.x_row + left * p.x_column + channel;
  const int kernel_h = KERNEL_SIZE ? KERNEL_SIZE : p.kernel_h, kernel_w = KERNEL_SIZE ? KERNEL_SIZE : p.kernel_w;
  const int dilation_h = KERNEL_SIZE ? 1 : p.dilation_h, dilation_w = KERNEL_SIZE ? 1 : p.dilation_w;
  const auto load_weights = [&](int row, int column) {
    if (MODE != DEPTHWISE) return Channels{};
    return load_as_floats<float, VECTOR_WIDTH>(p.filters, (row * kernel_w + column) * p.channels + channel);
  };

  Channels totals[ROWS];
  int counts[ROWS] = {};
#pragma unroll
  for (int r = 0; r < ROWS; r++) {
#pragma unroll
    for (int i = 0; i < VECTOR_WIDTH; i++) totals[r].at[i] = MODE == MAX_POOL ? -infinity() : 0.f;
    if (MODE == DEPTHWISE) totals[r] = load_as_floats<float, VECTOR_WIDTH>(p.bias, channel);
  }
  wait_for_previous_kernel();
  if (first_pixel >= p.pixels) return;

  if constexpr (KERNEL_SIZE) {
    // Padding is loaded as the mode's identity, so no load waits behind a branch.
    constexpr int INPUT_ROWS = (ROWS - 1) * STRIDE + KERNEL_SIZE;
    Vector<X, VECTOR_WIDTH> padding, inputs[KERNEL_SIZE ? INPUT_ROWS : 1];
#pragma unroll
    for (int i = 0; i < VECTOR_WIDTH; i++) set_rounded(padding.at[i], MODE == MAX_POOL ? -infinity() : 0.f);
#pragma unroll
    for (int column = 0; column < KERNEL_SIZE; column++) {
#pragma unroll
      for (int row = 0; row < INPUT_ROWS; row++) {
        inputs[row] = padding;
        if (is_inside_image(p, top + row, left + column)) {
          inputs[row] = load_vector<X, VECTOR_WIDTH>(p.x, origin + row * p.x_row + column * p.x_column);
        }
      }
#pragma unroll
      for (int row = 0; row < KERNEL_SIZE; row++) {
        const Channels weights = load_weights(row, column);
#pragma unroll
        for (int r = 0; r < ROWS; r++) {
          accumulate(totals[r], to_floats(inputs[r * STRIDE + row]), weights);
          counts[r] += is_inside_image(p, top + r * STRIDE + row, left + column);
        }
      }
    }
  } else {
    for (int row = 0; row < kernel_h; row++) {
      for (int column = 0; column < kernel_w; column++) {
        if (!is_inside_image(p, top + row * dilation_h, left + column * dilation_w)) continue;
        const i64 offset = origin + row * dilation_h * p.x_row + column * dilation_w * p.x_column;
        accumulate(totals[0], load_as_floats<X, VECTOR_WIDTH>(p.x, offset), load_weights(row, column));
        counts[0]++;
      }
    }
  }

#pragma unroll
  for (int r = 0; r < ROWS; r++) {
    if (out_row + r >= p.out_h) break;
#pragma unroll
    for (int i = 0; i < VECTOR_WIDTH; i++) {
      totals[r].at[i] = clamp(MODE == AVERAGE_POOL ? totals[r].at[i] / counts[r] : totals[r].at[i], p.low, p.high);
    }
    apply_activation(ACTIVATION, p.negative_slope, totals[r]);
    store_rounded<Y>(p.y, (first_pixel + r * p.out_w) * p.y_pixel + channel, totals[r]);
  }
}

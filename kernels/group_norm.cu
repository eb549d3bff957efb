// Group normalization of an (image, pixel, channel) tensor, then an activation. `y` is dense. A
// variant defines X, Y, and VECTOR_WIDTH, which divides the channels of a group and `x_pixel`.
// Launch: a block for each group of each image. Equivalent: the decomposition in lowering/normalization.py.

#include "common/floats.cuh"
#include "common/indexing.cuh"
#include "common/dependencies.cuh"
#include "common/storage.cuh"
#include "common/warp.cuh"
#include "common/activations.cuh"

INLINE float sum_block(float value, float (&warp_sums)[THREADS / 32]) {
  const int lane = threadIdx.x % 32;
  value = reduce_warp<ADD>(value);
  if (lane == 0) warp_sums[threadIdx.x / 32] = value;
  __syncthreads();
  return reduce_warp<ADD>(lane < THREADS / 32 ? warp_sums[lane] : 0.f);
}

KERNEL normalize_groups(GroupNormalization p) {
  __shared__ float warp_sums[2][THREADS / 32];
  // A thread keeps one vector of channels, and takes every `pixel_step`-th pixel.
  const int vectors = (int)p.group_channels / VECTOR_WIDTH, pixel_step = THREADS / vectors, pixel_count = p.pixels;
  const int first_pixel = threadIdx.x < pixel_step * vectors ? threadIdx.x / vectors : pixel_count;
  i64 image = blockIdx.x;
  const i64 channels = p.groups * p.group_channels;
  const i64 channel = divmod_index(image, p.groups) * p.group_channels + threadIdx.x % vectors * VECTOR_WIDTH;
  const i64 start = image * p.pixels * channels + channel, x_start = image * p.pixels * p.x_pixel + channel;
  const auto for_each_pixel = [&](auto visit) {
#pragma unroll 4
    for (int pixel = first_pixel; pixel < pixel_count; pixel += pixel_step) {
      visit(start + pixel * channels, load_as_floats<X, VECTOR_WIDTH>(p.x, x_start + pixel * p.x_pixel));
    }
  };
  begin_kernel();
  const Floats<VECTOR_WIDTH> scale = load_as_floats<float, VECTOR_WIDTH>(p.scale, channel);
  const Floats<VECTOR_WIDTH> bias = load_as_floats<float, VECTOR_WIDTH>(p.bias, channel);

  const float count = p.pixels * p.group_channels;
  float sum = 0.f, squares = 0.f;
  for_each_pixel([&](i64, Floats<VECTOR_WIDTH> values) {
    for (int i = 0; i < VECTOR_WIDTH; i++) sum += values.at[i];
  });
  const float mean = sum_block(sum, warp_sums[0]) / count;
  for_each_pixel([&](i64, Floats<VECTOR_WIDTH> values) {
    for (int i = 0; i < VECTOR_WIDTH; i++) squares += (values.at[i] - mean) * (values.at[i] - mean);
  });
  const float factor = 1.f / sqrtf(sum_block(squares, warp_sums[1]) / count + p.epsilon);
  for_each_pixel([&](i64 index, Floats<VECTOR_WIDTH> values) {
    for (int i = 0; i < VECTOR_WIDTH; i++) values.at[i] = (values.at[i] - mean) * factor * scale.at[i] + bias.at[i];
    apply_activation(p.activation, p.negative_slope, values);
    store_rounded<Y>(p.y, index, values);
  });
}

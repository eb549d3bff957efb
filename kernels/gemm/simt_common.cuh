// Indexing and the epilogue of the implicit GEMM without tensor cores: (pixels x K) by
// (K x output channels), where K runs over taps and then channels. Filters are packed as
// [group][panel][K][PANEL_WIDTH output channels], and the bias is padded to whole panels.

#include "common/dependencies.cuh"
#include "common/floats.cuh"
#include "common/indexing.cuh"

// The part of the product that a block computes.
struct TileCoord {
  i64 first_pixel, group, split;
  int first_channel, k_start, k_end;
};

// A row and a column of `x`, with their offset in elements.
struct WindowOrigin {
  int row, column;
  i64 offset;
};

// Consecutive blocks take the same pixels, which are then in the cache.
INLINE TileCoord get_tile_coord(const Convolution& p, int tile_m, int tile_n) {
  i64 split = blockIdx.x;
  const int first_channel = divmod_index(split, (p.out_channels + tile_n - 1) / tile_n) * tile_n;
  const i64 first_pixel = divmod_index(split, (p.pixels + tile_m - 1) / tile_m) * tile_m;
  const i64 group = divmod_index(split, p.groups);
  const int gemm_k = p.kernel_h * p.kernel_w * p.channels;
  const int split_k = ((gemm_k + 31) / 32 + (int)p.splits - 1) / (int)p.splits * 32;
  return {first_pixel, group, split, first_channel, (int)split * split_k, min((int)(split + 1) * split_k, gemm_k)};
}

// For a row beyond the last pixel, the window is entirely outside the image.
INLINE WindowOrigin get_window_origin(const Convolution& p, const TileCoord& tile, int tile_row) {
  i64 image = tile.first_pixel + tile_row;
  if (image >= p.pixels) return {1 << 30, 0, 0};
  const int column = divmod_index(image, p.out_w) * p.stride_w - p.pad_left;
  const int row = divmod_index(image, p.out_h) * p.stride_h - p.pad_top;
  return {row, column, tile.group * p.x_group + image * p.x_image + row * p.x_row + column * p.x_column};
}

// Returns the position of index `k` relative to a window's origin.
INLINE WindowOrigin get_tap(const Convolution& p, u32 k) {
  if (k < (u32)p.channels) return {0, 0, k};
  const u32 tap = k / (u32)p.channels, tap_row = tap / (u32)p.kernel_w;
  const int row = tap_row * p.dilation_h, column = (tap - tap_row * (u32)p.kernel_w) * p.dilation_w;
  return {row, column, row * p.x_row + column * p.x_column + (k - tap * (u32)p.channels)};
}

template <int N>
INLINE Floats<N> load_input(const Convolution& p, WindowOrigin origin, WindowOrigin tap) {
  if (!is_inside_image(p, origin.row + tap.row, origin.column + tap.column)) return {};
  return load_floats<N>(p.x, origin.offset + tap.offset);
}

// Returns the offset of the filter of `channel` at k = 0.
INLINE i64 get_filter_offset(const Convolution& p, const TileCoord& tile, int channel) {
  const i64 gemm_k = p.kernel_h * p.kernel_w * p.channels;
  return (tile.group * p.panels + channel / PANEL_WIDTH) * gemm_k * PANEL_WIDTH + channel % PANEL_WIDTH;
}

// Adds the bias and the residual to `accumulators`, clamps them, and stores them.
template <int N>
INLINE void apply_epilogue(const Convolution& p, i64 group, i64 pixel, int channel, Floats<N> accumulators) {
  const i64 offset = group * p.y_group + pixel * p.y_pixel + channel;
  Floats<N> bias = {}, residual = {};
  if (p.bias) bias = load_floats<N>(p.bias, group * p.panels * PANEL_WIDTH + channel);
  if (p.residual) residual = load_floats<N>(p.residual, offset);
#pragma unroll
  for (int n = 0; n < N; n++) {
    accumulators.at[n] = clamp(accumulators.at[n] + bias.at[n] + residual.at[n], p.low, p.high);
  }
  store_floats(p.y, offset, accumulators);
}

template <int N>
INLINE void store_aligned_fragment(const Convolution& p, const TileCoord& tile, i64 pixel, int channel, Floats<N> fragment) {
  if (pixel >= p.pixels || channel >= p.out_channels) return;
  if (p.splits == 1) return apply_epilogue(p, tile.group, pixel, channel, fragment);
  const i64 row = (tile.split * p.groups + tile.group) * p.pixels + pixel;
  store_floats(p.partials, row * p.out_channels + channel, fragment);
}

// Stores the accumulators of N adjacent channels: through the epilogue, or as split-K partial sums.
template <int N>
INLINE void store_fragment(const Convolution& p, const TileCoord& tile, int row, int column, Floats<N> fragment) {
  const i64 pixel = tile.first_pixel + row;
  const int channel = tile.first_channel + column;
  if (!((p.out_channels | p.y_pixel | p.y_group | p.y / 4 | p.residual / 4) & (N - 1))) {
    return store_aligned_fragment(p, tile, pixel, channel, fragment);
  }
#pragma unroll
  for (int n = 0; n < N; n++) store_aligned_fragment<1>(p, tile, pixel, channel + n, {fragment.at[n]});
}

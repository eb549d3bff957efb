// Scales, converts and reorders filters of strided axes (group, output, row, column, channel) into
// the layout of primitives.FilterLayout. Padded channels and depths become zeros.
// A variant defines X, Y, and VECTOR_WIDTH: how many consecutive depths are adjacent in `y`.
// Launch: a thread for each VECTOR_WIDTH depths of an output. CPU equivalent: packing.pack.

#include "common/floats.cuh"
#include "common/indexing.cuh"
#include "common/dependencies.cuh"
#include "common/storage.cuh"

KERNEL pack_filters(const GRID_CONSTANT FilterPacking p) {
  begin_kernel();
  i64 group = get_thread_index();
  const i64 depth = divmod_index(group, p.padded_depth / VECTOR_WIDTH) * VECTOR_WIDTH, output = divmod_index(group, p.shape[1]);
  if (group >= p.shape[0]) return;
  i64 row = depth;
  const i64 channel = divmod_index(row, p.padded_channels), column = divmod_index(row, p.shape[3]);
  const i64 source = group * p.strides[0] + output * p.strides[1] + row * p.strides[2] + column * p.strides[3];
  const float scale = p.scale ? ((const float*)p.scale)[group * p.shape[1] + output] : 1.f;
  Floats<VECTOR_WIDTH> values;
#pragma unroll
  for (int i = 0; i < VECTOR_WIDTH; i++) {
    const bool is_padding = row >= p.shape[2] || channel + i >= p.shape[4];
    values.at[i] = is_padding ? 0.f : scale * load_as_float<X>(p.x, source + (channel + i) * p.strides[4]);
  }
  i64 panel = p.first_output + output, k_tile = depth;
  const i64 panel_output = divmod_index(panel, p.panel_width), tile_depth = divmod_index(k_tile, p.tile_depth);
  const i64 tile = (group * p.panels + panel) * (p.padded_depth / p.tile_depth) + k_tile;
  store_rounded<Y>(p.y, (tile * p.panel_width + panel_output) * p.tile_depth + tile_depth, values);
}

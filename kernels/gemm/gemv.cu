// simt.cu for a few pixels. Each filter is read once, so it bypasses shared memory.
// A variant defines TILE_M. A block takes one panel: 8 threads along it, by 32 along K.
// Launch and CPU equivalent: as in simt.cu, with a TILE_N of PANEL_WIDTH.

#include "gemm/simt_common.cuh"

KERNEL multiply_vectors(Convolution p) {
  __shared__ Floats<4> warp_sums[THREADS / 32][TILE_M][PANEL_WIDTH / 4];
  begin_kernel();
  const TileCoord tile = get_tile_coord(p, TILE_M, PANEL_WIDTH);
  const int vector = threadIdx.x % 8;
  const i64 filter_offset = get_filter_offset(p, tile, tile.first_channel + 4 * vector);
  WindowOrigin origins[TILE_M];
  Floats<4> accumulators[TILE_M] = {};
#pragma unroll
  for (int r = 0; r < TILE_M; r++) origins[r] = get_window_origin(p, tile, r);
#pragma unroll 4
  for (int k = tile.k_start + threadIdx.x / 8; k < tile.k_end; k += THREADS / 8) {
    const Floats<4> weights = load_floats<4>(p.filters, filter_offset + (i64)k * PANEL_WIDTH);
    const WindowOrigin tap = get_tap(p, k);
#pragma unroll
    for (int r = 0; r < TILE_M; r++) {
      const float x = load_input<1>(p, origins[r], tap).at[0];
#pragma unroll
      for (int n = 0; n < 4; n++) accumulators[r].at[n] += x * weights.at[n];
    }
  }
#pragma unroll
  for (int r = 0; r < TILE_M; r++) {
#pragma unroll
    for (int i = 0; i < 8; i++) accumulators[r].at[i % 4] += __shfl_xor_sync(~0u, accumulators[r].at[i % 4], 8 << i / 4);
    if (threadIdx.x % 32 < 8) warp_sums[threadIdx.x / 32][r][vector] = accumulators[r];
  }
  __syncthreads();
  if (threadIdx.x >= 8 * TILE_M) return;
  Floats<4> total = {};
#pragma unroll
  for (int i = 0; i < 4 * THREADS / 32; i++) total.at[i % 4] += warp_sums[i / 4][threadIdx.x / 8][vector].at[i % 4];
  store_fragment(p, tile, threadIdx.x / 8, 4 * vector, total);
}

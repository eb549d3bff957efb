// Convolution and matrix product as an implicit GEMM on tensor cores: (pixels x depth) by
// (depth x output channels), where the depth runs over taps and then channels. Sums are float32.
// `x` is channels-last, aligned to 16 bytes in every stride. Filters are packed as
// [group][K tile][output channel][K_TILE_BYTES].
//
// A variant defines OPERAND (Half, BFloat, Tf32, or float for three TF32 products), TILE_M, TILE_N,
// WARPS_N, STAGES, and WGMMA_DEPTH: 0 for mma.sync, or the wgmma groups in flight (sm_90a).
// Launch: a block for each split, channel tile, pixel tile and group, in that order, with the
// dynamic shared memory of tile_table.TileConfig. CPU equivalent: convolution.convolve.

#include "common/floats.cuh"
#include "common/indexing.cuh"
#include "common/dependencies.cuh"
#include "common/storage.cuh"
#include "common/activations.cuh"
#include "gemm/mma.cuh"
#include "gemm/tile_loader.cuh"
#include "gemm/epilogue.cuh"

// A warp accumulates MMA_TILES_M x MMA_TILES_N tiles of 16 x 8.
constexpr int MMA_TILES_M = TILE_M / (THREADS / 32 / WARPS_N) / 16, MMA_TILES_N = TILE_N / WARPS_N / 8;
// A stage that wgmma may still be reading cannot be loaded.
constexpr int PREFETCH_STAGES = STAGES - (WGMMA_DEPTH == 2 ? 2 : 1);
typedef float Accumulators[MMA_TILES_M][MMA_TILES_N][4];

INLINE int get_warp_column() { return threadIdx.x / 32 % WARPS_N * MMA_TILES_N * 8; }

#if WGMMA_DEPTH
#include "gemm/wgmma_loop.cuh"
#else
#include "gemm/mma_loop.cuh"
#endif

INLINE TileCoord get_tile_coord(const Gemm& p) {
  const int tile = divide(blockIdx.x, p.by_splits), split = blockIdx.x - tile * p.splits;
  const int row_tile = divide(tile, p.by_tiles_n), group = divide(row_tile, p.by_tiles_m);
  const int first_k_tile = divide(p.k_tiles * split, p.by_splits);
  const int end_k_tile = divide(p.k_tiles * (split + 1), p.by_splits);
  return {group, (row_tile - group * p.tiles_m) * TILE_M, (tile - row_tile * p.tiles_n) * TILE_N,
          split, first_k_tile, end_k_tile - first_k_tile};
}

INLINE void store_accumulators(const Accumulators& accumulators) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int i = 0; i < MMA_TILES_M * MMA_TILES_N * 2; i++) {
    const int m = i / 2 / MMA_TILES_N, n = i / 2 % MMA_TILES_N, lower = i % 2;
    const int row = get_warp_row(m) + lane / 4 + 8 * lower, column = get_warp_column() + 8 * n + lane % 4 * 2;
    *(Floats<2>*)((float*)dynamic_shared + row * TILE_PITCH + column) = {accumulators[m][n][2 * lower], accumulators[m][n][2 * lower + 1]};
  }
}

KERNEL multiply(const GRID_CONSTANT Gemm p) {
  allow_next_kernel();
  const TileCoord tile = get_tile_coord(p);
  FilterLoader filters(p, tile);
  if (!p.has_constant_filters) wait_for_previous_kernel();
#pragma unroll
  for (int stage = 0; stage < PREFETCH_STAGES; stage++) {
    if (stage < tile.k_tile_count) filters.load_next(p, stage);
  }
  InputLoader inputs(p, tile);
  wait_for_previous_kernel();
#pragma unroll
  for (int stage = 0; stage < PREFETCH_STAGES; stage++) {
    if (stage < tile.k_tile_count) inputs.load_next(p, stage);
    commit_copies();
  }

  MainLoop loop;
  int k_tile = 0, read_stage = 0, write_stage = PREFETCH_STAGES;
#pragma unroll 1
  do {
    wait_for_copies<PREFETCH_STAGES - 1>();
    loop.multiply_stage(__cvta_generic_to_shared(dynamic_shared) + read_stage * STAGE_BYTES, [&] {
      if (k_tile + PREFETCH_STAGES < tile.k_tile_count) {
        filters.load_next(p, write_stage);
        inputs.load_next(p, write_stage);
      }
      commit_copies();
    });
    read_stage = read_stage + 1 == STAGES ? 0 : read_stage + 1;
    write_stage = write_stage + 1 == STAGES ? 0 : write_stage + 1;
  } while (++k_tile < tile.k_tile_count);
  loop.finish();

  __syncthreads();
  store_accumulators(loop.accumulators);
  __syncthreads();
  apply_epilogue(p, tile);
}

// Convolution and matrix product in float32 without tensor cores. While one stage of shared memory
// is multiplied, the next K tile is loaded into registers, so there is one barrier per K tile.
// A variant defines TILE_M and TILE_N.
// Launch: a block for each channel tile, pixel tile, group and split, in that order; with several
// splits, split_k.cu follows. CPU equivalent: kernels/convolution.py.

#include "gemm/simt_common.cuh"

constexpr int TILE_K = 16;

// The padding avoids bank conflicts.
struct alignas(16) Stage {
  float inputs[TILE_M][TILE_K + 4];
  float filters[TILE_K][TILE_N + 8];
};

// A thread keeps up to 8 x 8 accumulators in registers.
struct SimtMma {
  static constexpr int THREADS_N = TILE_N < 64 ? TILE_N / 4 : 16, THREADS_M = THREADS / THREADS_N;
  static constexpr int ROWS = TILE_M / THREADS_M, VECTORS_N = TILE_N / 4 / THREADS_N;
  Floats<4> accumulators[ROWS][VECTORS_N] = {};

  static INLINE int get_row(int r) { return threadIdx.x / THREADS_N + r * THREADS_M; }
  static INLINE int get_column(int vector) { return 4 * (threadIdx.x % THREADS_N + vector * THREADS_N); }

  INLINE void multiply_stage(const Stage& stage) {
#pragma unroll
    for (int k = 0; k < TILE_K; k += 2) {
      Floats<4> b[2][VECTORS_N];
#pragma unroll
      for (int i = 0; i < 2 * VECTORS_N; i++) {
        b[i % 2][i / 2] = *(const Floats<4>*)&stage.filters[k + i % 2][get_column(i / 2)];
      }
#pragma unroll
      for (int r = 0; r < ROWS; r++) {
        const Floats<2> a = *(const Floats<2>*)&stage.inputs[get_row(r)][k];
#pragma unroll
        for (int i = 0; i < 4 * VECTORS_N; i++) {
          accumulators[r][i / 4].at[i % 4] += a.at[0] * b[0][i / 4].at[i % 4];
          accumulators[r][i / 4].at[i % 4] += a.at[1] * b[1][i / 4].at[i % 4];
        }
      }
    }
  }

  INLINE void store_accumulators(const Convolution& p, const TileCoord& tile) const {
#pragma unroll
    for (int i = 0; i < ROWS * VECTORS_N; i++) {
      store_fragment(p, tile, get_row(i / VECTORS_N), get_column(i % VECTORS_N), accumulators[i / VECTORS_N][i % VECTORS_N]);
    }
  }
};

// Loads four consecutive K indices, from `k`, of each of a thread's pixels.
template <int ROWS>
INLINE void load_inputs(const Convolution& p, const WindowOrigin (&origins)[ROWS], int k, int k_end, Floats<4> (&values)[ROWS]) {
#pragma unroll
  for (int r = 0; r < ROWS; r++) values[r] = {};
  if (k >= k_end) return;
  if (!((p.channels | p.x / 4 | p.x_group | p.x_image | p.x_row | p.x_column) & 3)) {
    const WindowOrigin tap = get_tap(p, k);
#pragma unroll
    for (int r = 0; r < ROWS; r++) values[r] = load_input<4>(p, origins[r], tap);
    return;
  }
#pragma unroll
  for (int n = 0; n < 4; n++) {
    if (k + n >= k_end) break;
    const WindowOrigin tap = get_tap(p, k + n);
#pragma unroll
    for (int r = 0; r < ROWS; r++) values[r].at[n] = load_input<1>(p, origins[r], tap).at[0];
  }
}

KERNEL multiply_simt(Convolution p) {
  constexpr int INPUT_PASSES = TILE_M / 64;
  constexpr int FILTER_ROWS_PER_PASS = THREADS / (TILE_N / 4);
  constexpr int FILTER_PASSES = (TILE_K + FILTER_ROWS_PER_PASS - 1) / FILTER_ROWS_PER_PASS;
  __shared__ Stage stages[2];
  begin_kernel();

  // In each pass, a thread copies four K indices of one pixel, or four channels of one K index.
  const int input_row = threadIdx.x / 4, input_column = threadIdx.x % 4 * 4;
  const int filter_row = threadIdx.x / (TILE_N / 4), filter_column = threadIdx.x % (TILE_N / 4) * 4;
  const TileCoord tile = get_tile_coord(p, TILE_M, TILE_N);
  const i64 filter_offset = get_filter_offset(p, tile, tile.first_channel + filter_column);
  const bool has_filters = filter_row < TILE_K && tile.first_channel + filter_column < p.out_channels;
  WindowOrigin origins[INPUT_PASSES];
#pragma unroll
  for (int pass = 0; pass < INPUT_PASSES; pass++) origins[pass] = get_window_origin(p, tile, input_row + 64 * pass);

  SimtMma mma;
  Floats<4> inputs[INPUT_PASSES], filters[FILTER_PASSES];
  int stage = 0;
#pragma unroll 1
  for (int k = tile.k_start; k < tile.k_end + TILE_K; k += TILE_K, stage ^= 1) {
    load_inputs(p, origins, k + input_column, tile.k_end, inputs);
#pragma unroll
    for (int pass = 0; pass < FILTER_PASSES; pass++) {
      const int filter_k = k + filter_row + pass * FILTER_ROWS_PER_PASS;
      filters[pass] = {};
      if (has_filters && filter_k < tile.k_end) filters[pass] = load_floats<4>(p.filters, filter_offset + (i64)filter_k * PANEL_WIDTH);
    }
    if (k > tile.k_start) mma.multiply_stage(stages[stage ^ 1]);
    if (k >= tile.k_end) break;

#pragma unroll
    for (int pass = 0; pass < INPUT_PASSES; pass++) {
      *(Floats<4>*)&stages[stage].inputs[input_row + 64 * pass][input_column] = inputs[pass];
    }
#pragma unroll
    for (int pass = 0; pass < FILTER_PASSES; pass++) {
      if (filter_row < TILE_K) *(Floats<4>*)&stages[stage].filters[filter_row + pass * FILTER_ROWS_PER_PASS][filter_column] = filters[pass];
    }
    __syncthreads();
  }
  mma.store_accumulators(p, tile);
}

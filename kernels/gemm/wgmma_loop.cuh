// The main loop of tensor_core.cu with wgmma, for sm_90a. A warpgroup of four warps multiplies 64 rows by
// the whole tile's columns, straight from shared memory.

INLINE int get_warp_row(int m) { return (threadIdx.x / 128 * MMA_TILES_M + m) * 64 + threadIdx.x / 32 % 4 * 16; }

// Describes rows of 128 bytes with the 128-byte swizzle, and 1024 bytes per 8 rows. The address,
// which counts 16 bytes, is the descriptor's lowest field.
INLINE u64 make_descriptor(u32 address_field) {
  constexpr u32 LEADING_OFFSET = 1 << 16, STRIDE_OFFSET = 1024 / 16, SWIZZLE_128 = 1 << 30;
  return (u64)(STRIDE_OFFSET | SWIZZLE_128) << 32 | (address_field + LEADING_OFFSET);
}

// The statement names every accumulator, so header.format_wgmma generates it for each variant.
INLINE void wgmma(float (&d)[MMA_TILES_N][4], u64 a, u64 b) { WGMMA_STATEMENT }

struct MainLoop {
  Accumulators accumulators = {};
  // The shuffle tells the compiler that it is uniform, which keeps descriptors in uniform registers.
  const int warpgroup = THREADS == 128 ? 0 : __shfl_sync(~0u, threadIdx.x / 128, 0);

  // Without this around the loop, ptxas serializes wgmma (warning C7515).
  INLINE void fence_accumulators() {
#pragma unroll
    for (int i = 0; i < MMA_TILES_M * MMA_TILES_N * 4; i++) {
      asm volatile("" : "+f"(accumulators[i / 4 / MMA_TILES_N][i / 4 % MMA_TILES_N][i % 4])::"memory");
    }
  }

  INLINE MainLoop() { fence_accumulators(); }

  // `prefetch` starts the copies of a later stage.
  template <class Prefetch>
  INLINE void multiply_stage(u32 stage_address, Prefetch prefetch) {
    asm volatile("fence.proxy.async.shared::cta;" ::: "memory");
    __syncthreads();
    asm volatile("wgmma.fence.sync.aligned;" ::: "memory");
    const u32 stage = stage_address / 16 & 0x3fff;
#pragma unroll
    for (int i = 0; i < K_TILE_BYTES / 32 * MMA_TILES_M; i++) {
      const int k = i / MMA_TILES_M, m = i % MMA_TILES_M, row = (warpgroup * MMA_TILES_M + m) * 64;
      wgmma(accumulators[m], make_descriptor(stage + row * (K_TILE_BYTES / 16) + 2 * k),
            make_descriptor(stage + TILE_M * (K_TILE_BYTES / 16) + 2 * k));
    }
    asm volatile("wgmma.commit_group.sync.aligned;" ::: "memory");
    prefetch();
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(WGMMA_DEPTH - 1) : "memory");
  }

  INLINE void finish() {
    asm volatile("wgmma.wait_group.sync.aligned %0;" ::"n"(0) : "memory");
    fence_accumulators();
  }
};

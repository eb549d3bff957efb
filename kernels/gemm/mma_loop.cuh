// The main loop of tensor_core.cu with mma.sync, from sm_75.

INLINE int get_warp_row(int m) { return (threadIdx.x / 32 / WARPS_N * MMA_TILES_M + m) * 16; }

template <class Operand>
struct WarpProduct {
  Accumulators accumulators = {};

  INLINE void multiply(int m, int n, const u32 (&a)[4], u32 b0, u32 b1) {
    mma(Operand(), accumulators[m][n], a, b0, b1);
  }
  INLINE void finish() {}
};

#if __CUDA_ARCH__ >= 800
// Float32 accuracy from three TF32 products: with x = high + low, high * high is the main term, and
// the two high * low terms correct it. Tensor cores ignore the low 13 bits, so x serves as `high`.
template <>
struct WarpProduct<float> {
  Accumulators accumulators = {}, corrections = {};

  // Rounded, by adding half of the last bit that the tensor cores keep.
  static INLINE u32 get_low_part(u32 bits) {
    return __float_as_uint(__uint_as_float(bits) - __uint_as_float(bits & ~0x1fffu)) + 0x1000;
  }

  INLINE void multiply(int m, int n, const u32 (&a)[4], u32 b0, u32 b1) {
    const u32 a_low[4] = {get_low_part(a[0]), get_low_part(a[1]), get_low_part(a[2]), get_low_part(a[3])};
    mma(Tf32(), corrections[m][n], a_low, b0, b1);
    mma(Tf32(), corrections[m][n], a, get_low_part(b0), get_low_part(b1));
    // Tensor cores truncate their sums, which would bias a long one.
    float terms[4] = {};
    mma(Tf32(), terms, a, b0, b1);
#pragma unroll
    for (int i = 0; i < 4; i++) accumulators[m][n][i] += terms[i];
  }

  // An infinite operand has no meaningful correction, and the main term is already right.
  INLINE void finish() {
#pragma unroll
    for (int i = 0; i < MMA_TILES_M * MMA_TILES_N * 4; i++) {
      float& sum = accumulators[i / 4 / MMA_TILES_N][i / 4 % MMA_TILES_N][i % 4];
      if (fabsf(sum) < infinity()) sum += corrections[i / 4 / MMA_TILES_N][i / 4 % MMA_TILES_N][i % 4];
    }
  }
};
#endif

struct MainLoop : WarpProduct<OPERAND> {
  // `prefetch` starts the copies of a later stage.
  template <class Prefetch>
  INLINE void multiply_stage(u32 stage_address, Prefetch prefetch) {
    const int lane = threadIdx.x % 32;
    __syncthreads();
#pragma unroll
    for (int k = 0; k < K_TILE_BYTES / 32; k++) {
      u32 a[MMA_TILES_M][4], b[MMA_TILES_N / 2][4];
#pragma unroll
      for (int m = 0; m < MMA_TILES_M; m++) {
        const int row = get_warp_row(m) + lane % 16, chunk = (2 * k + lane / 16) ^ lane % 8;
        load_matrices(a[m], stage_address + row * K_TILE_BYTES + 16 * chunk);
      }
#pragma unroll
      for (int n = 0; n < MMA_TILES_N / 2; n++) {
        const int row = TILE_M + get_warp_column() + 16 * n + lane / 16 * 8 + lane % 8;
        load_matrices(b[n], stage_address + row * K_TILE_BYTES + 16 * ((2 * k + lane / 8 % 2) ^ lane % 8));
      }
      if (k == 0) prefetch();
#pragma unroll
      for (int i = 0; i < MMA_TILES_M * MMA_TILES_N; i++) {
        const int m = i / MMA_TILES_N, n = i % MMA_TILES_N;
        multiply(m, n, a[m], b[n / 2][n % 2 * 2], b[n / 2][n % 2 * 2 + 1]);
      }
    }
  }
};

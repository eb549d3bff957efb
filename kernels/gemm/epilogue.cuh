// The epilogue of the implicit GEMM. The accumulators arrive in shared memory, so that results
// leave 16 bytes at a time. With split-K, the block that finishes last adds the splits in a fixed
// order, so results repeat exactly.

constexpr int TILE_PITCH = TILE_N + 8;  // In floats. The padding avoids bank conflicts.

// Up to CHUNK_ELEMENTS values, stored as OPERAND or else as float32.
INLINE Floats<CHUNK_ELEMENTS> load_chunk(const Gemm& p, i64 address, bool is_operand, i64 index, int count) {
  if (p.is_aligned) {
    return is_operand ? load_as_floats<OPERAND, CHUNK_ELEMENTS>(address, index)
                      : load_as_floats<float, CHUNK_ELEMENTS>(address, index);
  }
  Floats<CHUNK_ELEMENTS> values = {};
#pragma unroll
  for (int i = 0; i < CHUNK_ELEMENTS; i++) {
    if (i >= count) break;
    values.at[i] = is_operand ? load_as_float<OPERAND>(address, index + i) : load_as_float<float>(address, index + i);
  }
  return values;
}

INLINE void store_chunk(const Gemm& p, i64 index, int count, const Floats<CHUNK_ELEMENTS>& values) {
  if (p.is_aligned) {
    return p.y_is_operand ? store_rounded<OPERAND>(p.y, index, values) : store_rounded<float>(p.y, index, values);
  }
#pragma unroll
  for (int i = 0; i < CHUNK_ELEMENTS; i++) {
    if (i >= count) break;
    if (p.y_is_operand) store_rounded<OPERAND>(p.y, index + i, values.at[i]);
    else store_rounded<float>(p.y, index + i, values.at[i]);
  }
}

template <int N>
INLINE void add_to(Floats<N>& sums, const Floats<N>& terms) {
#pragma unroll
  for (int i = 0; i < N; i++) sums.at[i] += terms.at[i];
}

// Writes this split's tile to `partials`. Returns whether every other split has done so already.
INLINE bool publish_split(const Gemm& p, const TileCoord& tile, float* partials, int row_count) {
  const float* sums = (const float*)dynamic_shared;
  for (int i = 4 * threadIdx.x; i < row_count * TILE_N; i += 4 * THREADS) {
    *(float4*)&partials[tile.split * TILE_M * TILE_N + i] = *(const float4*)&sums[i / TILE_N * TILE_PITCH + i % TILE_N];
  }
  __threadfence();
  __syncthreads();
  // The counter wraps to 0, ready for the next launch.
  u32* counter = (u32*)p.counters + divide(blockIdx.x, p.by_splits);
  const bool is_last = __syncthreads_or(threadIdx.x == 0 && atomicInc(counter, p.splits - 1) == (u32)p.splits - 1);
  __threadfence();
  return is_last;
}

INLINE Floats<CHUNK_ELEMENTS> reduce_split_k(const Gemm& p, const float* partials) {
  Floats<CHUNK_ELEMENTS> sums = {};
#pragma unroll 4
  for (int split = 0; split < p.splits; split++) {
#pragma unroll
    for (int i = 0; i < CHUNK_ELEMENTS; i += 4) {
      const float4 terms = __ldcg((const float4*)&partials[split * TILE_M * TILE_N + i]);
      sums.at[i] += terms.x, sums.at[i + 1] += terms.y, sums.at[i + 2] += terms.z, sums.at[i + 3] += terms.w;
    }
  }
  return sums;
}

INLINE void apply_epilogue(const Gemm& p, const TileCoord& tile) {
  constexpr int CHUNKS_PER_ROW = TILE_N / CHUNK_ELEMENTS;
  const int row_count = min(TILE_M, p.pixels - tile.first_pixel);
  float* partials = (float*)p.partials + (i64)(blockIdx.x - tile.split) * (TILE_M * TILE_N);
  if (p.splits > 1 && !publish_split(p, tile, partials, row_count)) return;

  const int column = threadIdx.x % CHUNKS_PER_ROW * CHUNK_ELEMENTS, channel = tile.first_channel + column;
  const int count = p.out_channels - channel;
  if (count <= 0) return;
  Floats<CHUNK_ELEMENTS> bias = {};
  if (p.bias) bias = load_as_floats<float, CHUNK_ELEMENTS>(p.bias, (i64)tile.group * p.bias_group + channel);
  const i64 first_index = tile.group * p.y_group + tile.first_pixel * p.y_pixel + channel;
  const i64 first_residual = tile.group * p.y_group + tile.first_pixel * p.residual_pixel + channel;
#pragma unroll 2
  for (int row = threadIdx.x / CHUNKS_PER_ROW; row < row_count; row += THREADS / CHUNKS_PER_ROW) {
    const i64 index = first_index + row * p.y_pixel;
    Floats<CHUNK_ELEMENTS> residual, values;
    if (p.residual) residual = load_chunk(p, p.residual, p.residual_is_operand, first_residual + row * p.residual_pixel, count);
    if (p.splits > 1) values = reduce_split_k(p, partials + row * TILE_N + column);
    else values = to_floats(*(const Vector<float, CHUNK_ELEMENTS>*)((const float*)dynamic_shared + row * TILE_PITCH + column));
    add_to(values, bias);
    if (p.residual && !p.adds_residual_last) add_to(values, residual);
#pragma unroll
    for (int i = 0; i < CHUNK_ELEMENTS; i++) values.at[i] = clamp(values.at[i], p.low, p.high);
    if (p.activation) apply_activation(p.activation, p.negative_slope, values);
    if (p.adds_residual_last) add_to(values, residual);
    store_chunk(p, index, count, values);
  }
}

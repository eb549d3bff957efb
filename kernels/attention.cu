// softmax(scale * q k^T + mask) v with an online softmax, so that no score reaches memory.
// Tensors have the axes (image, head, token, channel), with strides that are multiples of 16 bytes.
// `scale` is positive. A variant defines OPERAND (Half or BFloat), Y, HEAD_SIZE (a multiple of 8),
// HAS_MASK and HAS_CONDITION; primitives.Attention defines the masks.
// Launch: a warp for each 16 queries, in blocks that share a head, with the dynamic shared memory
// of launchers/attention.py. Equivalent: the decomposition in lowering/attention.py.

#include "common/floats.cuh"
#include "common/indexing.cuh"
#include "common/dependencies.cuh"
#include "common/storage.cuh"
#include "gemm/mma.cuh"

constexpr int K_STEPS = (HEAD_SIZE + 15) / 16;
constexpr int ROW_BYTES = 32 * K_STEPS + 16;  // The padding avoids bank conflicts.
constexpr int QUERY_TILE = THREADS / 2, KEY_TILE_BYTES = KEY_TILE * ROW_BYTES;
constexpr bool IS_MASKED = HAS_MASK || HAS_CONDITION;
typedef float Scores[KEY_TILE / 8][4];

// Rows and channels beyond the end are zeros.
template <int ROWS>
INLINE void load_tile(u32 target, const OPERAND* rows, i64 row_stride, int row_count) {
#pragma unroll
  for (int first = 0; first < ROWS * 2 * K_STEPS; first += THREADS) {
    const int i = first + threadIdx.x, row = i / (2 * K_STEPS), channel = i % (2 * K_STEPS) * 8;
    if (row >= ROWS) break;
    const bool is_valid = row < row_count && channel < HEAD_SIZE;
    copy_async(target + row * ROW_BYTES + 2 * channel, rows + row * row_stride + channel, is_valid ? 16 : 0);
  }
}

INLINE float exp2_fast(float x) {
  float result;
  asm("ex2.approx.ftz.f32 %0, %1;" : "=f"(result) : "f"(x));
  return result;
}

// A thread holds two columns of every eight, in rows lane / 4 and lane / 4 + 8 of its warp's 16.
struct OnlineSoftmax {
  float maximum[2] = {-infinity(), -infinity()}, sum[2] = {};
  float output[HEAD_SIZE / 8][4] = {};

  // Replaces `scores` by exp2(factor * (score - the maximum so far)), and rescales the earlier sums.
  // fmaxf drops a NaN, but its own exponential still reaches the sum.
  INLINE void exponentiate(Scores& scores, float factor) {
#pragma unroll
    for (int lower = 0; lower < 2; lower++) {
      float row_maximum = maximum[lower];
#pragma unroll
      for (int i = 0; i < KEY_TILE / 4; i++) row_maximum = fmaxf(row_maximum, scores[i / 2][2 * lower + i % 2]);
      row_maximum = fmaxf(row_maximum, __shfl_xor_sync(~0u, row_maximum, 1));
      row_maximum = fmaxf(row_maximum, __shfl_xor_sync(~0u, row_maximum, 2));
      const float reference = row_maximum == -infinity() ? 0.f : row_maximum;  // Every key so far is masked.
      const float rescale = exp2_fast((maximum[lower] - reference) * factor);
      maximum[lower] = row_maximum;
      sum[lower] *= rescale;
#pragma unroll
      for (int i = 0; i < KEY_TILE / 4; i++) {
        float& score = scores[i / 2][2 * lower + i % 2];
        score = exp2_fast((score - reference) * factor);
        sum[lower] += score;
      }
#pragma unroll
      for (int i = 0; i < HEAD_SIZE / 4; i++) output[i / 2][2 * lower + i % 2] *= rescale;
    }
  }

  INLINE void accumulate(const Scores& weights, u32 values) {
    const int lane = threadIdx.x % 32;
#pragma unroll
    for (int k = 0; k < KEY_TILE / 16; k++) {
      u32 a[4], b[4];  // Two accumulator tiles side by side have the layout of one A fragment.
#pragma unroll
      for (int i = 0; i < 4; i++) {
        a[i] = pack_pair(OPERAND(), weights[2 * k + i / 2][i % 2 * 2], weights[2 * k + i / 2][i % 2 * 2 + 1]);
      }
#pragma unroll
      for (int n = 0; n < HEAD_SIZE / 8; n++) {
        if (n % 2 == 0) load_matrices_transposed(b, values + (16 * k + lane % 16) * ROW_BYTES + 16 * (n + lane / 16));
        mma(OPERAND(), output[n], a, b[n % 2 * 2], b[n % 2 * 2 + 1]);
      }
    }
  }
};

// `queries` is the warp's 16 rows. Keeping them in registers would spill at large head sizes.
INLINE void multiply_keys(Scores& scores, u32 queries, u32 keys) {
  const int lane = threadIdx.x % 32;
#pragma unroll
  for (int k = 0; k < K_STEPS; k++) {
    u32 a[4], b[4];
    load_matrices(a, queries + lane % 16 * ROW_BYTES + 32 * k + lane / 16 * 16);
#pragma unroll
    for (int n = 0; n < KEY_TILE / 16; n++) {
      load_matrices(b, keys + (16 * n + lane / 16 * 8 + lane % 8) * ROW_BYTES + 32 * k + lane / 8 % 2 * 16);
      mma(OPERAND(), scores[2 * n], a, b[0], b[1]);
      mma(OPERAND(), scores[2 * n + 1], a, b[2], b[3]);
    }
  }
}

KERNEL attend(const GRID_CONSTANT FusedAttention p) {
  constexpr float LOG2_E = 1.44269504f;
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32, query_count = p.queries, key_count = p.keys;
  i64 image = blockIdx.x;
  const int first_query = divmod_index(image, (query_count + QUERY_TILE - 1) / QUERY_TILE) * QUERY_TILE;
  const i64 head = divmod_index(image, p.heads);
  const int query = first_query + 16 * warp + lane / 4;
  const OPERAND* q = (const OPERAND*)p.q + image * p.q_strides[0] + head * p.q_strides[1];
  const OPERAND* k = (const OPERAND*)p.k + image * p.k_strides[0] + head * p.k_strides[1];
  const OPERAND* v = (const OPERAND*)p.v + image * p.v_strides[0] + head * p.v_strides[1];
  const float* mask = (const float*)p.mask + image * p.mask_strides[0] + head * p.mask_strides[1];
  const u8* condition = (const u8*)p.condition + image * p.condition_strides[0] + head * p.condition_strides[1];

  // Shared memory holds the queries, then two stages of keys and values.
  const u32 query_tile = __cvta_generic_to_shared(dynamic_shared), stages = query_tile + QUERY_TILE * ROW_BYTES;
  const auto load_stage = [&](int first_key, int stage) {
    const u32 keys = stages + 2 * stage * KEY_TILE_BYTES;
    load_tile<KEY_TILE>(keys, k + first_key * p.k_strides[2], p.k_strides[2], key_count - first_key);
    load_tile<KEY_TILE>(keys + KEY_TILE_BYTES, v + first_key * p.v_strides[2], p.v_strides[2], key_count - first_key);
    commit_copies();
  };
  begin_kernel();
  load_tile<QUERY_TILE>(query_tile, q + first_query * p.q_strides[2], p.q_strides[2], query_count - first_query);
  load_stage(0, 0);

  OnlineSoftmax softmax;
#pragma unroll 1
  for (int first_key = 0, stage = 0; first_key < key_count; first_key += KEY_TILE, stage ^= 1) {
    wait_for_copies<0>();
    __syncthreads();
    if (first_key + KEY_TILE < key_count) load_stage(first_key + KEY_TILE, stage ^ 1);
    Scores scores = {};
    multiply_keys(scores, query_tile + 16 * warp * ROW_BYTES, stages + 2 * stage * KEY_TILE_BYTES);
    if (IS_MASKED || first_key + KEY_TILE > key_count) {
#pragma unroll
      for (int i = 0; i < KEY_TILE / 2; i++) {
        const int key = first_key + i / 4 * 8 + lane % 4 * 2 + i % 2;
        float& score = scores[i / 4][i % 4];
        // The mask is added before the change of base, which would overflow one of -FLT_MAX.
        if (IS_MASKED) {
          const int row = min(query + i / 2 % 2 * 8, query_count - 1), column = min(key, key_count - 1);
          score *= p.scale;
          if (HAS_CONDITION) {
            const bool is_true = condition[row * p.condition_strides[2] + column * p.condition_strides[3]];
            if (is_true == (bool)p.fills_if) score = p.fill_value;
          }
          if (HAS_MASK) score += mask[row * p.mask_strides[2] + column * p.mask_strides[3]];
        }
        if (key >= key_count) score = -infinity();
      }
    }
    softmax.exponentiate(scores, IS_MASKED ? LOG2_E : LOG2_E * p.scale);
    softmax.accumulate(scores, stages + (2 * stage + 1) * KEY_TILE_BYTES);
  }

#pragma unroll
  for (int lower = 0; lower < 2; lower++) {
    float sum = softmax.sum[lower];
    sum += __shfl_xor_sync(~0u, sum, 1);
    sum += __shfl_xor_sync(~0u, sum, 2);
    // A fully masked row has a sum of 0, and its products are 0 unless a value is not finite.
    const float inverse = p.zeroes_nan && sum == 0.f ? 0.f : 1.f / sum;
    const bool is_zero = p.zeroes_nan && sum != sum;
    const i64 index = image * p.y_strides[0] + head * p.y_strides[1] + (query + 8 * lower) * p.y_strides[2] + lane % 4 * 2;
#pragma unroll
    for (int n = 0; n < HEAD_SIZE / 8; n++) {
      Floats<2> pair = {softmax.output[n][2 * lower] * inverse, softmax.output[n][2 * lower + 1] * inverse};
      if (is_zero) pair = {};
      if (query + 8 * lower < query_count) store_rounded<Y>(p.y, index + 8 * n, pair);
    }
  }
}

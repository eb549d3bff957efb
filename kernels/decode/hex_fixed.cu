// Validates and decodes fixed-width hex: a space or tab, then eight digits, for each float32.
// Sets the slot's error flag for any other byte, or if a cast overflows. Targets are 16-byte aligned.
// Launch: a block of 256 threads for each tile of 1,024 values, over all segments of a slot.
// CPU equivalent: hex.decode_fixed.

#include "decode/hex.cuh"

constexpr int TILE_VALUES = 4 * THREADS;
constexpr int TILE_VECTORS = TILE_VALUES * 9 / 16;

template <class Target>
INLINE uint2 pack_halves(const u32 (&values)[4], bool& is_invalid) {
  return make_uint2(
      convert<Float32, Target>(values[0], is_invalid) | convert<Float32, Target>(values[1], is_invalid) << 16,
      convert<Float32, Target>(values[2], is_invalid) | convert<Float32, Target>(values[3], is_invalid) << 16);
}

KERNEL decode_fixed(SlotBatch batch) {
  __shared__ uint4 tile[TILE_VECTORS];
  const DeviceSegment segment = find_segment<DeviceSegment>(batch);
  const i64 tile_index = blockIdx.x - segment.first_tile;
  const uint4* text = (const uint4*)(batch.slot + segment.text) + tile_index * TILE_VECTORS;
  const i64 remaining_bytes = segment.nbytes - tile_index * TILE_VECTORS * 16;
#pragma unroll
  for (int pass = 0; pass * THREADS < TILE_VECTORS; pass++) {
    const int i = pass * THREADS + threadIdx.x;
    if (i < TILE_VECTORS && 16 * i < remaining_bytes) tile[i] = text[i];
  }
  __syncthreads();

  const i64 first = tile_index * TILE_VALUES + 4 * threadIdx.x;
  const i64 count = segment.length - first;
  if (count <= 0) return;
  // Four values are nine words, and an odd stride spreads a warp over all the banks.
  const u32* words = (const u32*)tile + 9 * threadIdx.x;
  u32 values[4] = {};
  bool is_invalid = false;
#pragma unroll
  for (int j = 0; j < 4; j++) {
    if (j >= count) break;
    const u32 a = words[2 * j], b = words[2 * j + 1], c = words[2 * j + 2];
    const u32 separator = (a >> 8 * j) & 0xff, digit_selector = 0x3210 + 0x1111 * (j + 1);
    is_invalid |= separator != ' ' && separator != '\t';
    values[j] = decode_word(__byte_perm(a, b, digit_selector), __byte_perm(b, c, digit_selector), is_invalid);
  }

  if (count >= 4 && segment.target_type == FLOAT32) {
    ((uint4*)segment.target)[first / 4] = make_uint4(values[0], values[1], values[2], values[3]);
  } else if (count >= 4 && segment.target_type == FLOAT16) {
    ((uint2*)segment.target)[first / 4] = pack_halves<Float16>(values, is_invalid);
  } else if (count >= 4 && segment.target_type == BFLOAT16) {
    ((uint2*)segment.target)[first / 4] = pack_halves<BFloat16>(values, is_invalid);
  } else {
#pragma unroll
    for (int j = 0; j < 4; j++) {
      if (j < count) store_cast<Float32>(segment, first + j, values[j], is_invalid);
    }
  }
  if (is_invalid) set_error_flag(batch);
}

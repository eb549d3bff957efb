// Validates and decodes hex tokens of any width, with or without 0x, between runs of whitespace.
// Sets the slot's error flag for an invalid token, a wrong count, or a cast that overflows.
// Launch: count_tokens and then decode_tokens, each with a block of 256 threads for each tile of
// 4,096 bytes, over all segments of a slot. A token belongs to the tile that it starts in.
// CPU equivalent: hex.decode_tokens.

#include "decode/hex.cuh"

constexpr int WARPS = THREADS / 32;
constexpr int TILE_BYTES = 16 * THREADS;
constexpr int MAX_TOKEN_BYTES = 10;

INLINE bool is_whitespace(u32 c) { return c == ' ' || c == '\t' || c == '\r'; }

// Sixteen bytes of the segment, with spaces for those beyond its end.
INLINE uint4 load_text(const u8* text, i64 offset, i64 nbytes) {
  constexpr u32 SPACES = 0x20202020u;
  if (offset >= nbytes) return make_uint4(SPACES, SPACES, SPACES, SPACES);
  const uint4 loaded = *(const uint4*)(text + offset);
  u32 words[4] = {loaded.x, loaded.y, loaded.z, loaded.w};
#pragma unroll
  for (int w = 0; w < 4; w++) {
    const i64 valid_bytes = nbytes - offset - 4 * w;
    const u32 mask = valid_bytes >= 4 ? ~0u : valid_bytes <= 0 ? 0 : (1u << 8 * valid_bytes) - 1;
    words[w] = (words[w] & mask) | (SPACES & ~mask);
  }
  return make_uint4(words[0], words[1], words[2], words[3]);
}

// A bit for each of the 16 bytes at which a token starts.
INLINE u32 find_token_starts(uint4 chunk, const u8* text, i64 offset, i64 nbytes) {
  const u32 words[4] = {chunk.x, chunk.y, chunk.z, chunk.w};
  u32 token_bytes = 0;
#pragma unroll
  for (int i = 0; i < 16; i++) token_bytes |= (u32)!is_whitespace((words[i / 4] >> 8 * (i % 4)) & 0xff) << i;
  const u32 continued = offset > 0 && offset < nbytes && !is_whitespace(text[offset - 1]);
  return token_bytes & ~(token_bytes << 1 | continued);
}

// The sum of `value` over the threads before this one; `total` is the sum over the block.
INLINE u32 scan_block(u32 value, u32 (&warp_sums)[WARPS], u32& total) {
  const int lane = threadIdx.x % 32, warp = threadIdx.x / 32;
  u32 inclusive_sum = value;
#pragma unroll
  for (int distance = 1; distance < 32; distance *= 2) {
    const u32 earlier = __shfl_up_sync(~0u, inclusive_sum, distance);
    if (lane >= distance) inclusive_sum += earlier;
  }
  if (lane == 31) warp_sums[warp] = inclusive_sum;
  __syncthreads();
  total = 0;
#pragma unroll
  for (int w = 0; w < WARPS; w++) {
    if (w == warp) inclusive_sum += total;
    total += warp_sums[w];
  }
  return inclusive_sum - value;
}

KERNEL count_tokens(SlotBatch batch) {
  __shared__ u32 warp_sums[WARPS];
  const DeviceSegment segment = find_segment<DeviceSegment>(batch);
  const u8* text = (const u8*)(batch.slot + segment.text);
  const i64 offset = (blockIdx.x - segment.first_tile) * TILE_BYTES + 16 * threadIdx.x;
  const u32 starts = find_token_starts(load_text(text, offset, segment.nbytes), text, offset, segment.nbytes);
  u32 total;
  scan_block(__popc(starts), warp_sums, total);
  if (threadIdx.x == 0) ((u32*)batch.tile_counts)[blockIdx.x] = total;
}

INLINE u32 parse_token(const u8* token, int max_digits, bool& is_invalid) {
  int offset = token[0] == '0' && (token[1] | 0x20) == 'x' ? 2 : 0, digits = 0;
  u64 chars = 0x3030303030303030ull;
  for (; offset <= MAX_TOKEN_BYTES && !is_whitespace(token[offset]); offset++, digits++) {
    chars = chars >> 8 | (u64)token[offset] << 56;
  }
  is_invalid |= digits < 1 || digits > max_digits;
  return decode_word((u32)chars, (u32)(chars >> 32), is_invalid);
}

KERNEL decode_tokens(SlotBatch batch) {
  __shared__ uint4 tile[THREADS + 1];  // The last token may extend into the next tile.
  __shared__ u32 tile_sums[WARPS], warp_sums[WARPS];
  const DeviceSegment segment = find_segment<DeviceSegment>(batch);
  const u8* text = (const u8*)(batch.slot + segment.text);
  const i64 tile_start = (blockIdx.x - segment.first_tile) * TILE_BYTES;
  const i64 offset = tile_start + 16 * threadIdx.x;
  const uint4 chunk = load_text(text, offset, segment.nbytes);
  tile[threadIdx.x] = chunk;
  if (threadIdx.x == 0) tile[THREADS] = load_text(text, offset + TILE_BYTES, segment.nbytes);
  u32 starts = find_token_starts(chunk, text, offset, segment.nbytes);

  u32 partial_count = 0, before_tile, in_tile;
  for (i64 t = segment.first_tile + threadIdx.x; t < blockIdx.x; t += THREADS) {
    partial_count += ((const u32*)batch.tile_counts)[t];
  }
  scan_block(partial_count, tile_sums, before_tile);  // Its barrier also completes `tile`.
  i64 index = before_tile + scan_block(__popc(starts), warp_sums, in_tile);

  const bool last_tile = tile_start + TILE_BYTES >= segment.nbytes;
  bool is_invalid = last_tile && before_tile + in_tile != segment.length;
  const int max_digits = segment.stored_type == INT8 ? 2 : segment.stored_type == FLOAT16 ? 4 : 8;
  for (; starts && index < segment.length; starts &= starts - 1, index++) {
    const u8* token = (const u8*)tile + 16 * threadIdx.x + __ffs(starts) - 1;
    const u32 bits = parse_token(token, max_digits, is_invalid);
    if (segment.stored_type == INT8) ((u8*)segment.target)[index] = bits;
    else if (segment.stored_type == FLOAT16) store_cast<Float16>(segment, index, bits & 0xffff, is_invalid);
    else if (segment.stored_type == segment.target_type) ((u32*)segment.target)[index] = bits;
    else store_cast<Float32>(segment, index, bits, is_invalid);
  }
  if (is_invalid) set_error_flag(batch);
}

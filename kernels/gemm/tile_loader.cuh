// Loads the K tiles of an implicit GEMM into shared memory. A stage holds TILE_M input rows and
// then TILE_N filter rows of 128 bytes. The 16-byte chunks of a row are swizzled by row % 8, which
// suits both ldmatrix and wgmma. A thread copies one chunk of every ROWS_PER_PASS-th row.

constexpr int CHUNK_ELEMENTS = 16 / sizeof(OPERAND);
constexpr int ROWS_PER_PASS = THREADS / 8;
constexpr int STAGE_BYTES = (TILE_M + TILE_N) * K_TILE_BYTES;

// The part of the product that a block computes.
struct TileCoord {
  int group, first_pixel, first_channel, split, first_k_tile, k_tile_count;
};

// `divisor` is from structs.make_divisor, and `dividend` must be below 2**31.
INLINE int divide(u32 dividend, const int (&divisor)[2]) {
  return (__umulhi(dividend, divisor[0]) + dividend) >> divisor[1];
}

INLINE u32 get_chunk_address() {
  const u32 row = threadIdx.x / 8, chunk = threadIdx.x % 8 ^ row % 8;
  return __cvta_generic_to_shared(dynamic_shared) + row * K_TILE_BYTES + 16 * chunk;
}

// A tile that extends past the last output channel reads whatever follows, which the allocation
// is padded for. Those columns of the result are never stored.
struct FilterLoader {
  const char* source;

  INLINE FilterLoader(const Gemm& p, const TileCoord& tile) {
    const i64 row = ((i64)tile.group * p.k_tiles + tile.first_k_tile) * p.out_channels + tile.first_channel;
    source = (const char*)p.filters + row * K_TILE_BYTES + 16 * threadIdx.x;
  }

  INLINE void load_next(const Gemm& p, int stage) {
    const u32 target = get_chunk_address() + stage * STAGE_BYTES + TILE_M * K_TILE_BYTES;
#pragma unroll
    for (int row = 0; row < TILE_N; row += ROWS_PER_PASS) {
      copy_async(target + row * K_TILE_BYTES, source + row * K_TILE_BYTES, 16);
    }
    source += (i64)p.out_channels * K_TILE_BYTES;
  }
};

struct InputLoader {
  static constexpr int PASSES = TILE_M / ROWS_PER_PASS;
  // The window of the tile's first pixel. The other offsets are relative to it, and fit 32 bits.
  const OPERAND* origin;
  int window_offsets[PASSES];
  // A bit for each filter row (from bit 0) and column (from bit MAX_KERNEL_SIZE) inside the image.
  u32 valid_taps[PASSES];
  int row, column, channel;

  static INLINE u32 get_valid_taps(int start, int size, int kernel_size, int dilation, const int (&divisor)[2]) {
    const int first = min(divide(max(-start, 0) + dilation - 1, divisor), kernel_size);
    const int end = min(divide(max(size - start, 0) + dilation - 1, divisor), kernel_size);
    return ((1u << end) - 1) >> first << first;
  }

  INLINE InputLoader(const Gemm& p, const TileCoord& tile) {
    const int first_row = divide(tile.first_pixel, p.by_out_w), first_image = divide(first_row, p.by_out_h);
    const int first_top = (first_row - first_image * p.out_h) * p.stride_h - p.pad_top;
    const int first_left = (tile.first_pixel - first_row * p.out_w) * p.stride_w - p.pad_left;
    origin = (const OPERAND*)p.x + (tile.group * p.x_group + first_image * p.x_image + first_top * p.x_row + first_left * p.x_column);
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++) {
      const int pixel = tile.first_pixel + threadIdx.x / 8 + pass * ROWS_PER_PASS;
      const int image_row = divide(pixel, p.by_out_w), image = divide(image_row, p.by_out_h);
      const int top = (image_row - image * p.out_h) * p.stride_h - p.pad_top;
      const int left = (pixel - image_row * p.out_w) * p.stride_w - p.pad_left;
      // The terms may wrap around, but their sum does not.
      window_offsets[pass] = (image - first_image) * (u32)p.x_image + (top - first_top) * (u32)p.x_row + (left - first_left) * (u32)p.x_column;
      const u32 rows = get_valid_taps(top, p.in_h, p.kernel_h, p.dilation_h, p.by_dilation_h);
      const u32 columns = get_valid_taps(left, p.in_w, p.kernel_w, p.dilation_w, p.by_dilation_w);
      valid_taps[pass] = pixel < p.pixels ? rows | columns << MAX_KERNEL_SIZE : 0;
    }
    const int depth = (tile.first_k_tile * 8 + threadIdx.x % 8) * CHUNK_ELEMENTS;
    const int tap = divide(depth, p.by_channels);
    channel = depth - tap * p.channels;
    row = divide(tap, p.by_kernel_w);
    column = tap - row * p.kernel_w;
  }

  INLINE void load_next(const Gemm& p, int stage) {
    const u32 target = get_chunk_address() + stage * STAGE_BYTES;
    const OPERAND* source = origin + (int)(row * (u32)p.tap_row_stride + column * (u32)p.tap_column_stride + channel);
    const u32 tap = 1u << row | 1u << MAX_KERNEL_SIZE << column;
    const int source_bytes = row < p.kernel_h ? 16 : 0;  // The last K tile is padded with zeros.
#pragma unroll
    for (int pass = 0; pass < PASSES; pass++) {
      const bool is_valid = (valid_taps[pass] & tap) == tap;
      copy_async(target + pass * ROWS_PER_PASS * K_TILE_BYTES, source + window_offsets[pass], is_valid ? source_bytes : 0);
    }
    // A K tile is a whole number of taps, and then fewer than `channels` channels.
    channel += p.channel_step;
    column += p.column_step + (channel >= p.channels);
    row += p.row_step + (column >= p.kernel_w);
    if (channel >= p.channels) channel -= p.channels;
    if (column >= p.kernel_w) column -= p.kernel_w;
  }
};

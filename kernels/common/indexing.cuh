// Thread indices, and the positions of sliding windows.

#include "common/types.cuh"

INLINE i64 get_thread_index() { return (i64)blockIdx.x * THREADS + threadIdx.x; }

// Divides `index` by `size`, and returns the remainder. A 64-bit division costs several times a
// 32-bit one.
INLINE i64 divmod_index(i64& index, i64 size) {
  const i64 quotient = (index | size) >> 32 ? index / size : (u32)index / (u32)size;
  const i64 remainder = index - quotient * size;
  index = quotient;
  return remainder;
}

template <class Window>
INLINE bool is_inside_image(const Window& w, int row, int column) {
  return (u32)row < (u32)w.in_h && (u32)column < (u32)w.in_w;
}

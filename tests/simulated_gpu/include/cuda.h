// The part of CUDA C++ that the kernels use, for an ordinary compiler.
#pragma once
#include <cmath>

#include "scheduler.h"

#define __global__
#define __device__
#define __grid_constant__
#ifndef __CUDA_ARCH__
#define __CUDA_ARCH__ 900
#endif
#define __forceinline__ inline
#define __launch_bounds__(...)

// With CUDA's alignments, the sanitizer catches a vector access that would fault on a GPU.
struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};
struct alignas(16) float4 {
  float x, y, z, w;
};
inline uint2 make_uint2(unsigned x, unsigned y) { return {x, y}; }
inline uint4 make_uint4(unsigned x, unsigned y, unsigned z, unsigned w) { return {x, y, z, w}; }

using std::max;
using std::min;

inline void __syncthreads(int line = __builtin_LINE()) {
  sim::wait_at_barrier(line);
}

inline bool __syncthreads_or(bool predicate, int line = __builtin_LINE()) {
  static bool result;
  result = false;
  __syncthreads(line);
  result |= predicate;
  __syncthreads(line);
  const bool copy = result;
  __syncthreads(line);
  return copy;
}

// Blocks run one at a time, so memory needs no fence and has no stale cache.
inline void __threadfence() {}
inline float4 __ldcg(const float4* address) { return *address; }

inline size_t __cvta_generic_to_shared(const void* pointer) { return (const char*)pointer - dynamic_shared; }

template <class T>
T __shfl_sync(unsigned mask, T value, int lane, int line = __builtin_LINE()) {
  return sim::shuffle(mask, value, lane, line);
}

template <class T>
T __shfl_xor_sync(unsigned mask, T value, int bits, int line = __builtin_LINE()) {
  return sim::shuffle(mask, value, (sim::current_thread ^ bits) % sim::WARP, line);
}

template <class T>
T __shfl_up_sync(unsigned mask, T value, int distance, int line = __builtin_LINE()) {
  const int lane = sim::current_thread % sim::WARP;
  return sim::shuffle(mask, value, lane >= distance ? lane - distance : lane, line);
}

// Only one fiber runs at a time, so every read-modify-write is atomic.
inline unsigned atomicOr(unsigned* address, unsigned bits) {
  const unsigned old = *address;
  *address |= bits;
  return old;
}

inline unsigned atomicInc(unsigned* address, unsigned limit) {
  const unsigned old = *address;
  *address = old >= limit ? 0 : old + 1;
  return old;
}

inline unsigned __umulhi(unsigned a, unsigned b) { return (uint64_t)a * b >> 32; }
inline float __fdividef(float a, float b) { return a / b; }
#define __expf expf
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __clz(int x) { return x ? __builtin_clz(x) : 32; }

inline float __uint_as_float(unsigned bits) {
  float value;
  memcpy(&value, &bits, sizeof value);
  return value;
}

inline unsigned __float_as_uint(float value) {
  unsigned bits;
  memcpy(&bits, &value, sizeof bits);
  return bits;
}

inline float sinpif(float x) { return sin(M_PI * x); }
inline float cospif(float x) { return cos(M_PI * x); }

// Each hex digit of `selector` picks one of the eight bytes of `low` and `high`.
inline unsigned __byte_perm(unsigned low, unsigned high, unsigned selector) {
  const uint64_t bytes = (uint64_t)high << 32 | low;
  unsigned result = 0;
  for (int i = 0; i < 4; i++) {
    const int pick = (selector >> 4 * i) & 7;
    result |= (unsigned)((bytes >> 8 * pick) & 0xff) << 8 * i;
  }
  return result;
}

#include "ptx.h"

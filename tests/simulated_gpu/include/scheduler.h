// The interface between a kernel and runtime/scheduler.cpp. It includes little, since every kernel
// variant compiles it.
#pragma once
#include <cstddef>
#include <cstdint>
#include <cstring>

struct uint3 {
  unsigned x, y, z;
};
extern uint3 threadIdx, blockIdx, blockDim, gridDim;
alignas(1024) extern char dynamic_shared[227 << 10];

namespace sim {

constexpr int WARP = 32;
constexpr int MAX_THREADS = 1024;

extern int current_thread;
extern uint64_t block_serial;
extern unsigned shared_bytes;

[[noreturn]] void fail(const char* message);

// `line` identifies a barrier or a collective: every thread must reach the same one.
void wait_at_barrier(int line);

// Every lane of the warp passes a value, and receives that of `source_lane`.
uint64_t shuffle_bits(unsigned mask, uint64_t value, int source_lane, int line);

// Once every lane has arrived, calls `complete` with the `operands` of each.
void run_collective(void (*complete)(void* const*), void* operands, int line);

void wait_for_previous_kernel();

// Returns null, or the fault's message. `shape` is the grid's three sizes, the block's, the bytes of
// dynamic shared memory, and whether the launch may start before the previous one ends.
const char* launch_grid(void (*entry)(const void*), const unsigned* shape, const void* argument, int order);

template <class T>
T shuffle(unsigned mask, T value, int source_lane, int line) {
  static_assert(sizeof(T) <= sizeof(uint64_t));
  uint64_t bits = 0;
  memcpy(&bits, &value, sizeof value);
  bits = shuffle_bits(mask, bits, source_lane, line);
  memcpy(&value, &bits, sizeof value);
  return value;
}

// Shared memory starts as NaNs in each block, which exposes a read before the first write.
inline void poison_memory(void* memory, size_t size, uint64_t& last_block) {
  if (last_block != block_serial) memset(memory, 0xff, size);
  last_block = block_serial;
}

template <class Argument>
Argument get_argument(void (*)(Argument));

}  // namespace sim

// Exports a kernel, which takes one struct, to Python.
#define SIM_EXPORT(name)                                                                            \
  extern "C" const size_t name##_argument_bytes = sizeof(sim::get_argument(name));                  \
  extern "C" const char* name##_launch(const unsigned* shape, const void* value, int order) {       \
    using Argument = decltype(sim::get_argument(name));                                             \
    return sim::launch_grid([](const void* v) { name(*(const Argument*)v); }, shape, value, order); \
  }

#define SIM_POISON(variable)                                     \
  {                                                              \
    static uint64_t last_block;                                  \
    sim::poison_memory(&variable, sizeof(variable), last_block); \
  }

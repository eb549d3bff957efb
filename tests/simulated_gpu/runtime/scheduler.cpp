// Runs a grid one block at a time. Each warp runs as far ahead as CUDA would allow before the next
// one starts, so a missing barrier gives a wrong answer where real timing might hide it.
#include "scheduler.h"

#include <algorithm>
#include <cstdio>
#include <numeric>
#include <random>
#include <string>
#include <vector>

#include "fiber.h"

uint3 threadIdx, blockIdx, blockDim, gridDim;
alignas(1024) char dynamic_shared[227 << 10];

namespace sim {

constexpr size_t STACK_BYTES = 32768 + 192;  // The odd size spreads the stacks over cache sets.

enum class State { RUNNABLE, AT_BARRIER, IN_COLLECTIVE, FINISHED };

struct Thread {
  Context context;
  uint3 index;
  State state;
  int line;  // of the barrier or collective that it waits at
  int source_lane;
  uint64_t sent, received;
  // Null for a shuffle; otherwise the arguments of `run_collective`.
  void (*complete)(void* const*);
  void* operands;
  bool has_waited;  // for the previous kernel
};

static Thread threads[MAX_THREADS];
alignas(64) static char stacks[MAX_THREADS][STACK_BYTES];
static Context scheduler;
int current_thread;
uint64_t block_serial;
unsigned shared_bytes;
static int thread_count;
static bool overlaps_previous_kernel;
static void (*kernel)(const void*);
static const void* argument;

static void suspend(State state, int line) {
  threads[current_thread].state = state;
  threads[current_thread].line = line;
  sim_switch(&threads[current_thread].context, &scheduler);
}

void fail(const char* message) {
  fprintf(stderr, "simulated GPU: %s\n", message);
  abort();
}

void wait_at_barrier(int line) { suspend(State::AT_BARRIER, line); }

void wait_for_previous_kernel() { threads[current_thread].has_waited = true; }

static void thread_main() {
  kernel(argument);
  if (overlaps_previous_kernel && !threads[current_thread].has_waited) fail("a thread never waited for the previous kernel");
  suspend(State::FINISHED, 0);
}

uint64_t shuffle_bits(unsigned mask, uint64_t value, int source_lane, int line) {
  Thread& self = threads[current_thread];
  self.source_lane = mask == ~0u ? source_lane : -1;
  self.complete = nullptr;
  self.sent = value;
  suspend(State::IN_COLLECTIVE, line);
  return self.received;
}

void run_collective(void (*complete)(void* const*), void* operands, int line) {
  Thread& self = threads[current_thread];
  self.source_lane = 0, self.complete = complete, self.operands = operands;
  suspend(State::IN_COLLECTIVE, line);
}

struct Fault {
  const char* message;
  int line;
};

// Completes the collective that a warp waits in. Returns false if there is none.
static bool complete_collective(Thread* warp, int lanes) {
  const auto is_waiting = [](const Thread& t) { return t.state == State::IN_COLLECTIVE; };
  const Thread* first = std::find_if(warp, warp + lanes, is_waiting);
  if (first == warp + lanes) return false;
  for (int lane = 0; lane < WARP; lane++) {
    if (lane >= lanes || !is_waiting(warp[lane]) || warp[lane].line != first->line) {
      throw Fault{"not every lane reaches the shuffle", first->line};
    }
    if (warp[lane].source_lane < 0) throw Fault{"only full masks are simulated", first->line};
  }
  void* operands[WARP];
  for (int lane = 0; lane < WARP; lane++) {
    operands[lane] = warp[lane].operands;
    warp[lane].received = warp[warp[lane].source_lane].sent;
    warp[lane].state = State::RUNNABLE;
  }
  if (first->complete) first->complete(operands);
  return true;
}

// Releases the threads at the barrier. Returns false if all threads have finished.
static bool release_barrier() {
  int line = 0;
  for (int t = 0; t < thread_count; t++) {
    if (threads[t].state != State::AT_BARRIER) continue;
    if (line && line != threads[t].line) throw Fault{"threads wait at different barriers", line};
    line = threads[t].line;
    threads[t].state = State::RUNNABLE;
  }
  return line != 0;
}

// Order 0 is forwards, 1 is backwards, and any other is the seed of a shuffle.
static std::vector<int> order_indices(int count, int order, std::mt19937& rng) {
  std::vector<int> indices(count);
  std::iota(indices.begin(), indices.end(), 0);
  if (order == 1) std::reverse(indices.begin(), indices.end());
  if (order > 1) std::shuffle(indices.begin(), indices.end(), rng);
  return indices;
}

static void run_block(int order, std::mt19937& rng) {
  block_serial++;
  memset(dynamic_shared, 0xff, shared_bytes);
  for (unsigned t = 0; t < (unsigned)thread_count; t++) {
    threads[t].index = {t % blockDim.x, t / blockDim.x % blockDim.y, t / blockDim.x / blockDim.y};
    threads[t].state = State::RUNNABLE;
    threads[t].has_waited = false;
    initialize_context(threads[t].context, stacks[t], STACK_BYTES, thread_main);
  }
  const std::vector<int> lane_order = order_indices(WARP, order, rng);
  do {
    for (int warp : order_indices((thread_count + WARP - 1) / WARP, order, rng)) {
      const int first = warp * WARP, lanes = std::min(WARP, thread_count - first);
      do {
        for (int lane : lane_order) {
          if (lane >= lanes || threads[first + lane].state != State::RUNNABLE) continue;
          current_thread = first + lane;
          threadIdx = threads[current_thread].index;
          sim_switch(&scheduler, &threads[current_thread].context);
        }
      } while (complete_collective(threads + first, lanes));
    }
  } while (release_barrier());
}

const char* launch_grid(void (*entry)(const void*), const unsigned* shape, const void* value, int order) {
  static std::string message;
  kernel = entry;
  argument = value;
  gridDim = {shape[0], shape[1], shape[2]};
  blockDim = {shape[3], shape[4], shape[5]};
  shared_bytes = shape[6], overlaps_previous_kernel = shape[7];
  thread_count = blockDim.x * blockDim.y * blockDim.z;
  std::mt19937 rng(order);
  try {
    for (unsigned b : order_indices(gridDim.x * gridDim.y * gridDim.z, order, rng)) {
      blockIdx = {b % gridDim.x, b / gridDim.x % gridDim.y, b / gridDim.x / gridDim.y};
      run_block(order, rng);
    }
  } catch (const Fault& fault) {
    message = fault.message + (" at line " + std::to_string(fault.line));
    return message.c_str();
  }
  return nullptr;
}

}  // namespace sim

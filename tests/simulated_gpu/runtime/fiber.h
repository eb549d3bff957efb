// Cooperative threads: each has its own stack, and runs until it switches to another.
#pragma once
#include <cstddef>

namespace sim {

#if defined(__x86_64__) && !defined(SIM_PORTABLE_FIBERS)

// swapcontext makes a system call to save the signal mask, which is 20 times the cost of this.
struct Context {
  void** stack_pointer;
};

extern "C" void sim_switch(Context* from, Context* to);
asm(R"(
  .text
  .local sim_switch
sim_switch:
  pushq %rbx; pushq %rbp; pushq %r12; pushq %r13; pushq %r14; pushq %r15
  movq %rsp, (%rdi)
  movq (%rsi), %rsp
  popq %r15; popq %r14; popq %r13; popq %r12; popq %rbp; popq %rbx
  popq %rcx
  jmp *%rcx
)");

// Lays out a stack as if it had switched away just before entering `start`, which never returns.
inline void initialize_context(Context& context, char* stack, size_t size, void (*start)()) {
  constexpr int SAVED_REGISTERS = 6;
  void** top = (void**)(stack + size);
  top[-1] = nullptr;
  top[-2] = (void*)start;
  context.stack_pointer = top - 2 - SAVED_REGISTERS;
}

#else

}  // namespace sim
#include <ucontext.h>
namespace sim {

using Context = ucontext_t;

inline void sim_switch(Context* from, Context* to) { swapcontext(from, to); }

inline void initialize_context(Context& context, char* stack, size_t size, void (*start)()) {
  getcontext(&context);
  context.uc_stack.ss_sp = stack;
  context.uc_stack.ss_size = size;
  makecontext(&context, start, 0);
}

#endif

}  // namespace sim

// Programmatic dependent launch, from sm_90: a graph's next kernel starts while this one runs.
// Every kernel of the runner must call wait_for_previous_kernel before it reads an activation,
// writes global memory or returns. Only constants may be read earlier.

#include "common/types.cuh"

INLINE void allow_next_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

INLINE void wait_for_previous_kernel() {
#if __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// For a kernel that has no work to overlap with the previous one.
INLINE void begin_kernel() {
  allow_next_kernel();
  wait_for_previous_kernel();
}

// Integer types, the kernel declaration, and the argument structs, which
// gpuweights/backends/cuda/header.py generates.

typedef unsigned char u8;
typedef unsigned short u16;
typedef unsigned int u32;
typedef unsigned long long u64;
typedef long long i64;

// Every kernel takes one struct. THREADS is defined for each launch configuration. A variant that
// defines MIN_BLOCKS gets few enough registers for that many blocks to share a multiprocessor.
#ifdef MIN_BLOCKS
#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS, MIN_BLOCKS)
#else
#define KERNEL extern "C" __global__ void __launch_bounds__(THREADS)
#endif
#define INLINE __device__ __forceinline__

// Lets a kernel index its argument at run time without a copy in local memory. Pascal lacks it.
#if __CUDA_ARCH__ >= 700
#define GRID_CONSTANT __grid_constant__
#else
#define GRID_CONSTANT
#endif

#include "structs.cuh"

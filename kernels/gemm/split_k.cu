// Adds the split-K partial sums of simt.cu or gemv.cu, and applies the epilogue. The order is
// fixed, so results repeat exactly.
// Launch: a thread for each element of `y`. No CPU equivalent.

#include "gemm/simt_common.cuh"

KERNEL reduce_split_k(Convolution p) {
  begin_kernel();
  i64 group = get_thread_index();
  const i64 channel = divmod_index(group, p.out_channels), pixel = divmod_index(group, p.pixels);
  if (group >= p.groups) return;
  float sum = 0.f;
#pragma unroll 4
  for (i64 split = 0; split < p.splits; split++) {
    sum += ((const float*)p.partials)[split * p.groups * p.pixels * p.out_channels + get_thread_index()];
  }
  apply_epilogue<1>(p, group, pixel, channel, {sum});
}

// Copies column-major elements to their row-major offsets. A slot holds a table of Scatter and their elements.
// Launch: a block for each tile of 1,024 elements, over all segments of a slot.
// CPU equivalent: scatter.scatter.

#include "common/indexing.cuh"
#include "decode/slot.cuh"

template <class Element>
INLINE void copy_element(i64 target, i64 to, i64 source, i64 from) {
  ((Element*)target)[to] = ((const Element*)source)[from];
}

KERNEL scatter(SlotBatch batch) {
  const Scatter& p = find_segment<Scatter>(batch);
  const i64 source = batch.slot + p.source, start = (blockIdx.x - p.first_tile) * SCATTER_TILE;
#pragma unroll 1
  for (i64 i = start + threadIdx.x; i < min(start + SCATTER_TILE, p.length); i += THREADS) {
    i64 index = p.first + i, offset = 0;
#pragma unroll 1
    for (int axis = 0; axis < p.axes; axis++) offset += divmod_index(index, p.sizes[axis]) * p.strides[axis];
    switch (p.itemsize) {
      case 1: copy_element<u8>(p.target, offset, source, i); break;
      case 2: copy_element<u16>(p.target, offset, source, i); break;
      case 4: copy_element<u32>(p.target, offset, source, i); break;
      case 8: copy_element<u64>(p.target, offset, source, i); break;
      default: copy_element<uint4>(p.target, offset, source, i);
    }
  }
}

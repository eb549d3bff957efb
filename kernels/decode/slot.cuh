// A staging slot starts with an error flag, followed by a table of segments and then their data.

#include "common/types.cuh"

// Returns the segment that contains this block's tile.
template <class Segment>
INLINE const Segment& find_segment(const SlotBatch& batch) {
  const Segment* table = (const Segment*)(batch.slot + SLOT_HEADER);
  int low = 0, high = (int)batch.segments - 1;
  while (low < high) {
    const int middle = (low + high + 1) / 2;
    if (table[middle].first_tile <= (i64)blockIdx.x) low = middle;
    else high = middle - 1;
  }
  return table[low];
}

// The host then decodes the chunk again on the CPU, which locates the error and formats its message.
INLINE void set_error_flag(const SlotBatch& batch) { atomicOr((u32*)batch.slot, 1u); }

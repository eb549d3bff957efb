// Selects along the middle axis of a contiguous (outer, length, inner) tensor, and sets the error
// flag for an index that is out of range. A variant defines VECTOR_WIDTH, which divides `inner`.
// For floats it defines X and Y; otherwise, `inner` and VECTOR_WIDTH count bytes.
// Launch: a thread for each vector of `y`. CPU equivalent: kernels/gather.py.

#include "common/conversion.cuh"
#include "common/dependencies.cuh"
#include "common/indexing.cuh"

KERNEL gather(Gather p) {
  begin_kernel();
  const i64 target = get_thread_index() * VECTOR_WIDTH;
  i64 outer = target;
  const i64 column = divmod_index(outer, p.inner), position = divmod_index(outer, p.index_count);
  if (outer >= p.outer) return;
  Integers<1> stored;
  load_converted(stored, p.index_type, p.indices, position);
  const u64 index = stored.at[0] + (stored.at[0] & get_sign_bit(p.index_type == UINT64) ? p.length : 0);
  if (index >= (u64)p.length) {
    *(i64*)p.error_flag = 1;
    return;
  }
  const i64 source = (outer * p.length + index) * p.inner + column;
#ifdef X
  store_rounded<Y>(p.y, target, load_as_floats<X, VECTOR_WIDTH>(p.x, source));
#else
  *(Vector<u8, VECTOR_WIDTH>*)(p.y + target) = load_vector<u8, VECTOR_WIDTH>(p.x, source);
#endif
}

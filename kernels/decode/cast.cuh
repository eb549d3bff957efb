// Casts between floating types, in integer arithmetic: CuPy always compiles with -ftz=true, so
// float instructions would lose denormals. CPU equivalent, which explains the steps: cast.cast.

#include "common/types.cuh"

template <int EXPONENT_BITS, int FRACTION_BITS>
struct Format {
  static constexpr int fraction = FRACTION_BITS;
  static constexpr int bits = 1 + EXPONENT_BITS + FRACTION_BITS;
  static constexpr int bias = (1 << (EXPONENT_BITS - 1)) - 1;
  static constexpr int top_exponent = (1 << EXPONENT_BITS) - 1;
  static constexpr u64 infinity = (u64)top_exponent << FRACTION_BITS;
};
typedef Format<5, 10> Float16;
typedef Format<8, 7> BFloat16;
typedef Format<8, 23> Float32;
typedef Format<11, 52> Float64;

// Rounds to nearest, ties to even, and sets `overflow` if a finite value became infinite.
// `Word` is an unsigned type that holds both formats; `Source` has at most 32 bits.
template <class Source, class Target, class Word = u32>
INLINE Word convert(u32 bits, bool& overflow) {
  constexpr int rebias = Target::bias - Source::bias;
  constexpr int dropped = Source::fraction - Target::fraction;
  const u32 magnitude = bits & ((1u << (Source::bits - 1)) - 1);
  const Word sign = (Word)(bits >> (Source::bits - 1)) << (Target::bits - 1);
  int exponent = max((int)(magnitude >> Source::fraction) - 1, 0);
  Word significand = magnitude - ((u32)exponent << Source::fraction);
  Word payload = magnitude & ((1u << Source::fraction) - 1);

  if constexpr (rebias > 0) {
    const int leading_zeros = __clz((u32)significand) - (31 - Source::fraction);
    significand <<= leading_zeros;
    exponent = magnitude ? exponent + rebias - leading_zeros : 0;
  }
  if constexpr (dropped < 0) {
    significand <<= -dropped;
    payload <<= -dropped;
  } else {
    payload >>= dropped;
  }
  int shift = dropped > 0 ? dropped : 0;
  if constexpr (rebias < 0) {
    const int reduction = min(exponent, -rebias);
    shift = min(shift - rebias - reduction, 30);
    exponent = min(exponent - reduction, (int)Target::top_exponent);
  }
  if constexpr (dropped > 0 || rebias < 0) {
    const Word odd = (significand >> shift) & 1;
    significand = ((significand << 1) + ((Word)1 << shift) - 1 + odd) >> (shift + 1);
  }
  const Word rounded = min(((Word)exponent << Target::fraction) + significand, (Word)Target::infinity);

  if (magnitude < (u32)Source::infinity) {
    overflow |= rounded == (Word)Target::infinity;
    return sign | rounded;
  }
  if (magnitude > (u32)Source::infinity && !payload) payload = 1;
  return sign | (Word)Target::infinity | payload;
}

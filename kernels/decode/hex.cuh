// Digit decoding and stores for the two hex decoders.
// Each segment's text starts on a multiple of 16 bytes, and may be read up to the next one.

#include "decode/cast.cuh"
#include "decode/slot.cuh"

// Four characters to two bytes, left in bytes 0 and 2. Adding 0x80 - n to a 7-bit character sets
// its top bit if it is at least n, which tests all four against a bound at once.
INLINE u32 decode_digit_pairs(u32 chars, bool& is_invalid) {
  const u32 lower = chars | 0x20202020u;
  const u32 decimal = (chars + 0x50505050u) & ~(chars + 0x46464646u);
  const u32 letter = (lower + 0x1f1f1f1fu) & ~(lower + 0x19191919u);
  is_invalid |= ((chars | ~(decimal | letter)) & 0x80808080u) != 0;
  const u32 nibbles = (chars & 0x0f0f0f0fu) + 9 * ((chars >> 6) & 0x01010101u);
  return (nibbles << 4) | (nibbles >> 8);
}

// The value of eight digits, given as the first four characters and the last four.
INLINE u32 decode_word(u32 first, u32 last, bool& is_invalid) {
  return __byte_perm(decode_digit_pairs(first, is_invalid), decode_digit_pairs(last, is_invalid), 0x0246);
}

template <class Source>
INLINE void store_cast(const DeviceSegment& segment, i64 index, u32 bits,
                                           bool& is_invalid) {
  const i64 target = segment.target;
  switch (segment.target_type) {
    case FLOAT16: ((u16*)target)[index] = convert<Source, Float16>(bits, is_invalid); break;
    case BFLOAT16: ((u16*)target)[index] = convert<Source, BFloat16>(bits, is_invalid); break;
    case FLOAT32: ((u32*)target)[index] = convert<Source, Float32>(bits, is_invalid); break;
    default: ((u64*)target)[index] = convert<Source, Float64, u64>(bits, is_invalid);
  }
}

// The elementwise opcodes on 64-bit integers. CPU equivalent: kernels/integers.py.
// Values are unsigned, so that they wrap. `sign_bit` is the highest bit for int64, and 0 for uint64.

#include "common/storage.cuh"

template <int N>
using Integers = Vector<u64, N>;

INLINE u64 get_sign_bit(bool is_unsigned) { return is_unsigned ? 0 : 1ull << 63; }

INLINE u64 get_magnitude(u64 value, u64 sign_bit) { return value & sign_bit ? 0 - value : value; }

INLINE u64 divide_truncating(u64 a, u64 b, u64 sign_bit) {
  if (!b) return 0;
  const u64 quotient = get_magnitude(a, sign_bit) / get_magnitude(b, sign_bit);
  return (a ^ b) & sign_bit ? 0 - quotient : quotient;
}

// For a base of 1 or -1, the bits of a negative exponent give the right parity.
INLINE u64 raise_to_power(u64 base, u64 exponent, u64 sign_bit) {
  if ((exponent & sign_bit) && get_magnitude(base, sign_bit) != 1) return 0;
  u64 result = 1;
  for (; exponent; exponent >>= 1, base *= base) result *= exponent & 1 ? base : 1;
  return result;
}

INLINE u64 apply_integer_opcode(int opcode, u64 a, u64 b, u64 sign_bit) {
  const bool is_less = (a ^ sign_bit) < (b ^ sign_bit);
  switch (opcode) {
    case ADD: return a + b;
    case SUB: return a - b;
    case RSUB: return b - a;
    case MUL: return a * b;
    case DIV: return divide_truncating(a, b, sign_bit);
    case RDIV: return divide_truncating(b, a, sign_bit);
    case POW: return raise_to_power(a, b, sign_bit);
    case RPOW: return raise_to_power(b, a, sign_bit);
    case MAXIMUM: return is_less ? b : a;
    case MINIMUM: return is_less ? a : b;
    case EQUAL: return a == b;
    case LESS: return is_less;
    case GREATER: return !is_less && a != b;
    case LESS_EQUAL: return is_less || a == b;
    case GREATER_EQUAL: return !is_less;
    case PRELU: return a & sign_bit ? a * b : a;
    default: return get_magnitude(a, sign_bit);  // ABS
  }
}

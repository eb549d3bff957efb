// Asynchronous instructions complete as late as their wait allows, and overwrite their destination
// as early as they may.
#include <deque>
#include <functional>
#include <utility>
#include <vector>

#include "cuda.h"

namespace ptx {

static inline char* get_shared(unsigned address, unsigned size) {
  if (address % size || address > sim::shared_bytes - size) sim::fail("invalid shared memory address");
  return dynamic_shared + address;
}

// Rounds to 11 significant bits, ties to even, within float16's range.
void cvt_rn_f16_f32(unsigned short& result, float value) {
  const float size = fabsf(value);
  int exponent;
  frexpf(max(size, 0x1p-14f), &exponent);
  const unsigned short sign = std::signbit(value) << 15;
  if (!(size < 65520)) result = sign | (size == size ? 0x7c00 : 0x7fff);
  else result = sign | (((exponent + 13) << 10) + (int)rintf(ldexpf(size, 11 - exponent)));
}

void cvt_rn_bf16_f32(unsigned short& result, float value) {
  const unsigned bits = __float_as_uint(value);
  result = value == value ? (bits + 0x7fff + (bits >> 16 & 1)) >> 16 : 0x7fff;
}

static const std::vector<float> HALF_VALUES = [] {
  std::vector<float> values;
  for (int bits = 0; bits < 1 << 16; bits++) {
    const int exponent = bits >> 10 & 31, fraction = bits & 1023;
    float size = exponent ? ldexpf(1024 + fraction, exponent - 25) : ldexpf(fraction, -24);
    if (exponent == 31) size = fraction ? NAN : INFINITY;
    values.push_back(bits & 0x8000 ? -size : size);
  }
  return values;
}();

void cvt_f32_f16(float& result, unsigned short bits) { result = HALF_VALUES[bits]; }

template <void (*convert)(unsigned short&, float)>
void convert_pair(unsigned& result, float upper, float lower) {
  unsigned short high, low;
  convert(high, upper);
  convert(low, lower);
  result = (unsigned)high << 16 | low;
}
void cvt_rn_f16x2_f32(unsigned& result, float upper, float lower) { convert_pair<cvt_rn_f16_f32>(result, upper, lower); }
void cvt_rn_bf16x2_f32(unsigned& result, float upper, float lower) { convert_pair<cvt_rn_bf16_f32>(result, upper, lower); }

void ex2_approx_ftz_f32(float& result, float value) { result = exp2f(value); }
void max_NaN_f32(float& result, float a, float b) { result = a != a || b != b ? NAN : max(a, b); }
void min_NaN_f32(float& result, float a, float b) { result = a != a || b != b ? NAN : min(a, b); }

void griddepcontrol_wait() { sim::wait_for_previous_kernel(); }

// Asynchronous operations

// One thread's operations of one kind, in the groups that it committed.
struct AsyncGroups {
  typedef std::vector<std::function<void()>> Group;
  Group open;
  std::deque<Group> committed;
  uint64_t block;

  void commit() { committed.push_back(std::exchange(open, {})); }

  void wait(size_t pending) {
    for (; committed.size() > pending; committed.pop_front()) {
      for (auto& operation : committed.front()) operation();
    }
  }
};

inline AsyncGroups& get_groups(AsyncGroups (&all)[sim::MAX_THREADS]) {
  AsyncGroups& groups = all[sim::current_thread];
  if (groups.block != sim::block_serial) groups = {{}, {}, sim::block_serial};
  return groups;
}

static AsyncGroups copies[sim::MAX_THREADS], products[sim::MAX_THREADS];

void cp_async_cg_shared_global(unsigned address, const void* source, int source_bytes) {
  uint4* target = (uint4*)get_shared(address, 16);
  if (source_bytes && (uintptr_t)source % 16) sim::fail("misaligned cp.async source");
  *target = {~0u, ~0u, ~0u, ~0u};
  const uint4* from = source_bytes ? (const uint4*)source : nullptr;
  get_groups(copies).open.push_back([=] { *target = from ? *from : uint4{}; });
}
void cp_async_commit_group() { get_groups(copies).commit(); }
void cp_async_wait_group(int pending) { get_groups(copies).wait(pending); }

// Matrix loads

struct MatrixLoad {
  unsigned* registers[4];
  unsigned address;
};

template <bool TRANSPOSED>
void complete_matrix_load(void* const* lanes) {
  for (int matrix = 0; matrix < 4; matrix++) {
    const unsigned short* rows[8];
    for (int row = 0; row < 8; row++) {
      rows[row] = (const unsigned short*)(dynamic_shared + ((MatrixLoad*)lanes[8 * matrix + row])->address);
    }
    for (int lane = 0; lane < sim::WARP; lane++) {
      const int row = lane / 4, column = lane % 4 * 2;
      const unsigned low = TRANSPOSED ? rows[column][row] : rows[row][column];
      const unsigned high = TRANSPOSED ? rows[column + 1][row] : rows[row][column + 1];
      *((MatrixLoad*)lanes[lane])->registers[matrix] = high << 16 | low;
    }
  }
}

template <bool TRANSPOSED>
void load_matrices(unsigned& r0, unsigned& r1, unsigned& r2, unsigned& r3, unsigned address) {
  get_shared(address, 16);
  MatrixLoad load = {{&r0, &r1, &r2, &r3}, address};
  sim::run_collective(complete_matrix_load<TRANSPOSED>, &load, __LINE__);
}
template void load_matrices<false>(unsigned&, unsigned&, unsigned&, unsigned&, unsigned);
template void load_matrices<true>(unsigned&, unsigned&, unsigned&, unsigned&, unsigned);

// Matrix products

// Element `index` of an array of operands. TF32 ignores the low 13 bits.
template <OperandType TYPE>
inline float get_element(const void* elements, int index) {
  if (TYPE == f16) return HALF_VALUES.data()[((const unsigned short*)elements)[index]];
  const unsigned bits = TYPE == bf16 ? (unsigned)((const unsigned short*)elements)[index] << 16
                                     : ((const unsigned*)elements)[index] & ~0x1fffu;
  float value;
  __builtin_memcpy(&value, &bits, sizeof value);
  return value;
}

// The positions of a lane's values in a column-major matrix: the strides of lane % 4, of lane / 4, and of
// each bit of the value's index. They are those of CUTLASS's MMA_Traits, which shares nothing with
// the way that the kernels state them.
struct Fragment {
  int quarter, group, bits[3];
};
#define GET_INDEX(layout, lane, v) \
  (lane % 4 * layout.quarter + lane / 4 * layout.group + (v & 1) * layout.bits[0] + (v >> 1 & 1) * layout.bits[1] + (v >> 2) * layout.bits[2])

struct Product {
  float* c[4];
  unsigned a[4], b[2];
};

// A is 16 x DEPTH and B is 8 x DEPTH.
template <OperandType TYPE, int DEPTH>
void complete_product(void* const* lanes) {
  constexpr Fragment A = TYPE == tf32 ? Fragment{16, 1, {8, 64}} : Fragment{32, 1, {16, 8, 128}};
  constexpr Fragment B = TYPE == tf32 ? Fragment{8, 1, {32}} : Fragment{16, 1, {8, 64}};
  constexpr Fragment C = {32, 1, {16, 8}};
  float a[16 * DEPTH], b[8 * DEPTH], c[16 * 8] = {};
  for (int lane = 0; lane < sim::WARP; lane++) {
    const Product& product = *(Product*)lanes[lane];
    for (int v = 0; v < DEPTH / 2; v++) a[GET_INDEX(A, lane, v)] = get_element<TYPE>(product.a, v);
    for (int v = 0; v < DEPTH / 4; v++) b[GET_INDEX(B, lane, v)] = get_element<TYPE>(product.b, v);
  }
  for (int n = 0; n < 8; n++) {
    for (int k = 0; k < DEPTH; k++) {
      for (int m = 0; m < 16; m++) c[m + 16 * n] += a[m + 16 * k] * b[n + 8 * k];
    }
  }
  for (int lane = 0; lane < sim::WARP; lane++) {
    for (int v = 0; v < 4; v++) *((Product*)lanes[lane])->c[v] += c[GET_INDEX(C, lane, v)];
  }
}
#undef GET_INDEX

template <OperandType TYPE, int DEPTH>
void mma(float& c0, float& c1, float& c2, float& c3, unsigned a0, unsigned a1,
         unsigned a2, unsigned a3, unsigned b0, unsigned b1) {
  Product product = {{&c0, &c1, &c2, &c3}, {a0, a1, a2, a3}, {b0, b1}};
  sim::run_collective(complete_product<TYPE, DEPTH>, &product, __LINE__);
}
template void mma<tf32, 8>(float&, float&, float&, float&, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned);
template void mma<f16, 8>(float&, float&, float&, float&, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned);
template void mma<f16, 16>(float&, float&, float&, float&, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned);
template void mma<bf16, 16>(float&, float&, float&, float&, unsigned, unsigned, unsigned, unsigned, unsigned, unsigned);

// The 32 bytes of one row of a K-major matrix with the 128-byte swizzle, which XORs bits 7 to 9 of
// an address into bits 4 to 6.
template <OperandType TYPE>
void read_row(uint64_t descriptor, int row, float* values) {
  constexpr int CHUNK = TYPE == tf32 ? 4 : 8;
  const unsigned start = (descriptor & 0x3fff) << 4, stride = (descriptor >> 32 & 0x3fff) << 4;
  for (int chunk = 0; chunk < 2; chunk++) {
    const unsigned address = start + row / 8 * stride + row % 8 * 128 + 16 * chunk;
    const char* elements = get_shared(address ^ (address >> 7 & 7) << 4, 16);
    for (int i = 0; i < CHUNK; i++) values[chunk * CHUNK + i] = get_element<TYPE>(elements, i);
  }
}

// Warp w of a warpgroup has rows 16w to 16w + 15, in the fragments of mma's C.
template <OperandType TYPE>
void complete_wgmma(float* const* d, size_t count, uint64_t a, uint64_t b) {
  const int lane = sim::current_thread % 32, row = sim::current_thread / 32 % 4 * 16 + lane / 4;
  float rows[2][16] = {}, column[16] = {};
  read_row<TYPE>(a, row, rows[0]);
  read_row<TYPE>(a, row + 8, rows[1]);
  for (size_t i = 0; i < count / 2; i++) {
    read_row<TYPE>(b, i / 2 * 8 + lane % 4 * 2 + i % 2, column);
    for (int lower = 0; lower < 2; lower++) {
      float sum = 0;
      for (int k = 0; k < 16; k++) sum += rows[lower][k] * column[k];
      *d[i / 2 * 4 + 2 * lower + i % 2] += sum;
    }
  }
}

void wgmma(OperandType type, std::initializer_list<float*> accumulators, uint64_t a, uint64_t b) {
  if (a >> 62 != 1 || b >> 62 != 1) sim::fail("only the 128-byte swizzle is simulated");
  const auto complete = type == f16 ? complete_wgmma<f16> : type == bf16 ? complete_wgmma<bf16> : complete_wgmma<tf32>;
  get_groups(products).open.push_back([=, d = std::vector(accumulators)] { complete(d.data(), d.size(), a, b); });
}

void wgmma_commit_group_sync_aligned() { get_groups(products).commit(); }
void wgmma_wait_group_sync_aligned(int pending) { get_groups(products).wait(pending); }

}  // namespace ptx

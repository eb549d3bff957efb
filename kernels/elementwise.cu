// Applies a short list of instructions to strided tensors; without any, it is a copy or a cast.
// `interpret_4` needs a last axis that is a multiple of 4, along which the result is contiguous and
// aligned, and each operand is that too or broadcast.
// A variant defines VALUES as Floats or Integers. If it also defines NARROW, every tensor has that
// type or float32; otherwise, tensors may have any type.
// Launch: a thread for each 1 or 4 elements of the result. CPU equivalent: kernels/elementwise.py.

#include "common/conversion.cuh"
#include "common/dependencies.cuh"
#include "common/functions.cuh"
#include "common/indexing.cuh"

// Every loop over it is unrolled: an array indexed at run time would move to local memory.
struct Coordinates {
  i64 at[MAX_AXES];

  INLINE Coordinates(const Elementwise& p, i64 index) {
#pragma unroll
    for (int axis = MAX_AXES - 1; axis >= 0; axis--) at[axis] = index ? divmod_index(index, p.shape[axis]) : 0;
  }

  INLINE i64 get_offset(const Elementwise& p, int tensor) const {
    i64 offset = 0;
#pragma unroll
    for (int axis = 0; axis < MAX_AXES; axis++) offset += at[axis] * p.strides[tensor * MAX_AXES + axis];
    return offset;
  }
};

template <int N, class T>
INLINE VALUES<N> broadcast(T value) {
  VALUES<N> values;
#pragma unroll
  for (int i = 0; i < N; i++) values.at[i] = value;
  return values;
}

template <int N>
INLINE VALUES<N> load_values(int type, i64 address, i64 offset) {
#ifdef NARROW
  return type == FLOAT32 ? load_floats<N>(address, offset) : load_as_floats<NARROW, N>(address, offset);
#else
  VALUES<N> values;
  load_converted(values, type, address, offset);
  return values;
#endif
}

template <int N>
INLINE VALUES<N> load_tensor(const Elementwise& p, const Coordinates& coordinates, int tensor) {
  const int type = p.types[tensor];
  const i64 address = p.addresses[tensor], offset = coordinates.get_offset(p, tensor);
  if (N == 1 || p.strides[tensor * MAX_AXES + MAX_AXES - 1]) return load_values<N>(type, address, offset);
  return broadcast<N>(load_values<1>(type, address, offset).at[0]);
}

template <int N>
INLINE void store_result(const Elementwise& p, const Coordinates& coordinates, const VALUES<N>& values) {
  const i64 address = p.addresses[0], offset = coordinates.get_offset(p, 0);
#ifdef NARROW
  if (p.types[0] == FLOAT32) store_floats(address, offset, values);
  else store_rounded<NARROW>(address, offset, values);
#else
  store_converted(values, p.types[0], address, offset);
#endif
}

// The second parameter only selects the compute type.
INLINE float decode_scalar(i64 bits, float) { return __uint_as_float((u32)bits); }
INLINE u64 decode_scalar(i64 bits, u64) { return bits; }

template <int N>
INLINE void apply_opcode(const Elementwise& p, int opcode, Floats<N>& values, const Floats<N>& operands) {
  apply_float_opcode(opcode, values, operands);
}

template <int N>
INLINE void apply_opcode(const Elementwise& p, int opcode, Integers<N>& values, const Integers<N>& operands) {
  const u64 sign_bit = get_sign_bit(p.is_unsigned);
#pragma unroll
  for (int i = 0; i < N; i++) values.at[i] = apply_integer_opcode(opcode, values.at[i], operands.at[i], sign_bit);
}

template <int N>
INLINE void interpret(const Elementwise& p) {
  begin_kernel();
  if (get_thread_index() * N >= p.size) return;
  const Coordinates coordinates(p, get_thread_index() * N);
  VALUES<N> values = load_tensor<N>(p, coordinates, 1);
#pragma unroll 1
  for (int index = 0; index < p.instruction_count; index++) {
    const int opcode = p.opcodes[index], tensor = p.operands[index];
    const VALUES<N> operands =
        tensor ? load_tensor<N>(p, coordinates, tensor) : broadcast<N>(decode_scalar(p.scalars[index], values.at[0]));
#ifndef NARROW  // A condition is a bool tensor.
    if (p.conditions[index]) {
      const VALUES<N> conditions = load_tensor<N>(p, coordinates, p.conditions[index]);
#pragma unroll
      for (int i = 0; i < N; i++) {
        if (is_nonzero(conditions.at[i]) == (opcode == RSELECT)) values.at[i] = operands.at[i];
      }
      continue;
    }
#endif
    if (opcode == CAST) {
#pragma unroll
      for (int i = 0; i < N; i++) values.at[i] = cast_value(values.at[i], p.scalars[index]);
    } else {
      apply_opcode(p, opcode, values, operands);
    }
  }
  store_result<N>(p, coordinates, values);
}

KERNEL interpret_1(const GRID_CONSTANT Elementwise p) { interpret<1>(p); }
KERNEL interpret_4(const GRID_CONSTANT Elementwise p) { interpret<4>(p); }

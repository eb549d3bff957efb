"""Casts between floating-point types. CUDA equivalent: `kernels/decode/cast.cuh`.

It uses integer arithmetic. Float instructions would quiet signaling NaNs, and flush denormals if a
library has enabled that, so the two back ends could not agree bit for bit.
"""

from collections.abc import Callable

import numpy as np

from ...core.dtypes import FLOAT8_NAMES, FLOAT_LAYOUTS, FloatLayout, get_dtype
from ...jit.intrinsics import as_uint8_pointer, make_uint_pointer_cast
from ...jit.simd import Vector, get_uint_type, load, masked_load, masked_store, simd_function, store

_LANES = 16


def convert_float_bits(bits: Vector, old: FloatLayout, new: FloatLayout) -> tuple[Vector, Vector]:
    """Return `bits` rounded to nearest even, and a mask of the finite lanes that overflowed."""
    width = max(old.bits, new.bits, 32)
    bits = bits.to_integer_width(get_uint_type(width))
    old_infinity = ((1 << old.exponent_bits) - 1) << old.fraction_bits
    new_infinity = ((1 << new.exponent_bits) - 1) << new.fraction_bits
    rebias = (1 << new.exponent_bits - 1) - (1 << old.exponent_bits - 1)
    dropped_bits = old.fraction_bits - new.fraction_bits
    one = bits.coerce(1)

    magnitude = bits & (1 << old.bits - 1) - 1
    fraction = bits & (1 << old.fraction_bits) - 1
    # From here `exponent` is one less than the field: adding the leading 1 of the significand to
    # it restores the field, and a denormal, which has no leading 1, needs no special case.
    field = magnitude >> old.fraction_bits
    exponent = field.equals(0).select(0, field - 1)
    significand = magnitude - (exponent << old.fraction_bits)
    if rebias > 0:  # Denormals become normal.
        normalization = significand.count_leading_zeros() - (width - 1 - old.fraction_bits)
        significand = significand << normalization
        exponent = magnitude.equals(0).select(0, exponent + rebias - normalization)
    if dropped_bits < 0:
        significand, fraction = significand << -dropped_bits, fraction << -dropped_bits
    else:
        fraction = fraction >> dropped_bits
    shift = bits.coerce(max(dropped_bits, 0))
    if rebias < 0:  # Small values become denormal, and large ones saturate at infinity.
        clamped = exponent.minimum(-rebias)
        shift = (shift + (bits.coerce(-rebias) - clamped)).minimum(width - 2)
        exponent = (exponent - clamped).minimum((1 << new.exponent_bits) - 1)
    if dropped_bits > 0 or rebias < 0:
        lowest_bit = (significand >> shift) & 1
        significand = ((significand << 1) + (one << shift) - 1 + lowest_bit) >> (shift + 1)
    rounded = ((exponent << new.fraction_bits) + significand).minimum(new_infinity)

    # A NaN keeps the top of its payload, and stays a NaN if that is all zeros.
    payload = ((magnitude > old_infinity) & fraction.equals(0)).select(one, fraction)
    is_finite = magnitude < old_infinity
    result = is_finite.select(rounded, payload | new_infinity)
    sign = (bits >> old.bits - 1) << new.bits - 1
    overflowed = is_finite & rounded.equals(new_infinity)
    return (result | sign).to_integer_width(get_uint_type(new.bits)), overflowed


def _build_lookup_kernel(stored_dtype: str, target_dtype: str) -> Callable[..., int]:
    """The 8-bit formats deviate from IEEE 754, but have only 256 values, and none overflows."""
    bits = FLOAT_LAYOUTS[target_dtype].bits
    with np.errstate(invalid="ignore"):
        values = np.arange(256, dtype=np.uint8).view(get_dtype(stored_dtype)).astype(np.float32)
        table = values.astype(get_dtype(target_dtype)).view(f"uint{bits}")
    as_element_pointer = make_uint_pointer_cast(bits)

    def kernel(source: int, length: int, target: int, unused: int) -> int:
        for index in range(length):
            as_element_pointer(target)[index] = table[as_uint8_pointer(source)[index]]
        return 0

    return kernel


def cast(stored_dtype: str, target_dtype: str) -> Callable[..., int]:
    """Build the kernel that casts `length` elements at `source` to `target`.

    The two arguments are dtype names. The kernel returns nonzero if a finite value overflows.
    """
    if stored_dtype in FLOAT8_NAMES:
        return _build_lookup_kernel(stored_dtype, target_dtype)
    old, new = FLOAT_LAYOUTS[stored_dtype], FLOAT_LAYOUTS[target_dtype]
    old_itemsize, new_itemsize = old.bits // 8, new.bits // 8

    @simd_function
    def cast_block(source: Vector, target: Vector) -> Vector:
        result, overflowed = convert_float_bits(
            load(source, get_uint_type(old.bits), _LANES), old, new
        )
        store(target, result)
        return overflowed.to_bitmask()

    @simd_function
    def cast_remainder(source: Vector, target: Vector, count: Vector) -> Vector:
        bits = masked_load(source, get_uint_type(old.bits), _LANES, count)
        result, overflowed = convert_float_bits(bits, old, new)
        masked_store(target, result, count)
        return overflowed.to_bitmask()

    def kernel(source: int, length: int, target: int, unused: int) -> int:
        aligned_length = length - length % _LANES
        overflowed = 0
        for index in range(0, aligned_length, _LANES):
            overflowed |= cast_block(source + index * old_itemsize, target + index * new_itemsize)
        overflowed |= cast_remainder(
            source + aligned_length * old_itemsize,
            target + aligned_length * new_itemsize,
            length - aligned_length,
        )
        return int(overflowed)

    return kernel

"""The keys and dtype codes of a safetensors header."""

from ...core.dtypes import DType

LENGTH_BYTES = 8
"""The size of the little-endian length that precedes the header."""
METADATA_KEY = "__metadata__"
DTYPE_NAMES = {
    "BOOL": "bool",
    **{f"U{bits}": f"uint{bits}" for bits in (8, 16, 32, 64)},
    **{f"I{bits}": f"int{bits}" for bits in (8, 16, 32, 64)},
    **{f"F{bits}": f"float{bits}" for bits in (16, 32, 64)},
    "BF16": "bfloat16",
    "F8_E4M3": "float8_e4m3fn",
    "F8_E5M2": "float8_e5m2",
    "F8_E4M3FNUZ": "float8_e4m3fnuz",
    "F8_E5M2FNUZ": "float8_e5m2fnuz",
    "F8_E8M0": "float8_e8m0fnu",
    "F6_E2M3": "float6_e2m3fn",
    "F6_E3M2": "float6_e3m2fn",
    "F4": "float4_e2m1fn",
    "C64": "complex64",
}
"""NumPy's dtype name for each code."""
# These are bit-packed in a file, but take one byte per element in memory.
_PACKED_BITS = {"float4_e2m1fn": 4, "float6_e2m3fn": 6, "float6_e3m2fn": 6}


def get_bit_count(dtype: DType) -> int:
    """Return the number of bits that an element of `dtype` takes in a file."""
    return _PACKED_BITS.get(dtype.type.__name__, 8 * dtype.itemsize)

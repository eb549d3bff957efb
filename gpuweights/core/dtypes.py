"""The element types of tensors, and the bit layouts of the floating-point ones."""

from functools import lru_cache
from typing import Any, NamedTuple

import numpy as np

DType = np.dtype[Any]
FLOAT32 = np.dtype("float32")
INT64 = np.dtype("int64")


class FloatLayout(NamedTuple):
    """An IEEE 754 binary format: a sign bit, then these two fields."""

    exponent_bits: int
    fraction_bits: int

    @property
    def bits(self) -> int:
        return 1 + self.exponent_bits + self.fraction_bits


FLOAT_LAYOUTS = {
    "float16": FloatLayout(5, 10),
    "bfloat16": FloatLayout(8, 7),
    "float32": FloatLayout(8, 23),
    "float64": FloatLayout(11, 52),
}
FLOAT8_NAMES = ("float8_e4m3fn", "float8_e5m2")
WIDENED_FLOAT_NAMES = (
    "float8_e4m3fnuz",
    "float8_e5m2fnuz",
    "float8_e8m0fnu",
    "float6_e2m3fn",
    "float6_e3m2fn",
    "float4_e2m1fn",
)
"""Types with no cast kernel. A cast first widens them to float32, which is exact."""
ONE_BYTE_FLOAT_NAMES = (*FLOAT8_NAMES, *WIDENED_FLOAT_NAMES)
"""The floating-point types that occupy one byte in memory. CuPy has none of them."""


@lru_cache(64)
def get_dtype(name: str) -> DType:
    """Return the NumPy dtype called `name`. ml_dtypes is imported only for the types it adds."""
    if name == "bfloat16" or name in ONE_BYTE_FLOAT_NAMES or name.startswith("float8"):
        import ml_dtypes

        scalar_type: type[np.generic] = getattr(ml_dtypes, name)
        return np.dtype(scalar_type)
    return np.dtype(name)


def is_floating(dtype: DType) -> bool:
    """Return whether `dtype` is a real floating-point type, of NumPy or of ml_dtypes."""
    name = dtype.type.__name__
    return name in FLOAT_LAYOUTS or name in ONE_BYTE_FLOAT_NAMES or name == "longdouble"


def needs_widening(dtype: DType) -> bool:
    """Return whether `dtype` must be widened to float32 before a cast kernel can read it."""
    return dtype.type.__name__ in WIDENED_FLOAT_NAMES


def resolve_cast_dtype(requested: Any) -> DType | None:
    """Validate the `dtype=` argument.

    Args:
        requested: a name, a NumPy type, PyTorch's type of the same name, or None.

    Returns:
        The dtype to cast to, or None for no cast.

    Raises:
        ValueError: the type is not one of `FLOAT_LAYOUTS`.
    """
    if requested is None:
        return None
    name = str(requested).removeprefix("torch.")
    if name not in FLOAT_LAYOUTS and (not isinstance(requested, str) or name in ("f2", "f4", "f8")):
        dtype = np.dtype(requested)
        name = dtype.name if dtype.isnative else dtype.str
    if name not in FLOAT_LAYOUTS:
        raise ValueError(f"dtype must be one of {', '.join(FLOAT_LAYOUTS)}, not {name}")
    return get_dtype(name)

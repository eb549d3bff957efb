"""Defines kernel argument structs as NumPy dtypes with the layout of C structs."""

from typing import Any

import numpy as np

from .array_types import HostArray
from .dtypes import DType


def define_struct(integers: str, floats: str = "", **arrays: str) -> DType:
    """Return an aligned structured dtype, with its fields in the order of the arguments.

    Args:
        integers: the names of the int64 fields, separated by spaces.
        floats: the names of the float32 fields, separated by spaces.
        **arrays: the NumPy format of each further field, such as `sizes="8i8"`.
    """
    fields = [(name, "i8") for name in integers.split()] + [(name, "f4") for name in floats.split()]
    return np.dtype([*fields, *arrays.items()], align=True)


def order_fields(layout: DType, /, **fields: Any) -> tuple[Any, ...]:
    """Return one element of an array of `layout`. Every field must be given."""
    return tuple([fields[name] for name in layout.names or ()])


def fill_struct(layout: DType, /, **fields: Any) -> HostArray:
    """Return an array of one struct. Every field of `layout` must be given."""
    return np.array([tuple(map(fields.__getitem__, layout.names or ()))], layout)

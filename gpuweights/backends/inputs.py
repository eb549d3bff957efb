"""Validation of the host arrays that an executable copies into its inputs."""

import numpy as np

from ..core.array_types import HostArray
from ..core.dtypes import DType
from ..errors import InputError


def check_integer_range(array: HostArray, dtype: DType, input_index: int) -> None:
    """Raise `InputError` if a cast of `array` to the integer type `dtype` would change a value."""
    if np.can_cast(array.dtype, dtype) or not array.size:
        return
    bounds = np.iinfo(dtype)
    for value in int(array.min()), int(array.max()):
        if not bounds.min <= value <= bounds.max:
            raise InputError(
                f"input {input_index} holds {value}, which is out of range for {dtype}"
            )

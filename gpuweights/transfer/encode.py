"""Calls the kernels of saving: floats to hex text, and to another floating-point type."""

import numpy as np

from ..core.array_types import HostArray
from ..core.dtypes import DType
from ..io.output import OutputStream
from ..jit.loader import get_kernel
from .records import HEX_STRIDE

_BLOCK_ELEMENTS = 1 << 15  # A block's text stays in the core's cache until it is written.


class HexEncoder:
    """Encodes fixed-width hex text into a reusable buffer."""

    def __init__(self) -> None:
        self._text = np.empty(_BLOCK_ELEMENTS * HEX_STRIDE, np.uint8)
        self._text_address = self._text.ctypes.data

    def write_values(self, values: HostArray, output: OutputStream) -> None:
        """Write each of the flat, contiguous float32 `values` as a space and eight digits."""
        encode = get_kernel("hex.encode_fixed").call
        address = values.ctypes.data
        for start in range(0, values.size, _BLOCK_ELEMENTS):
            count = min(_BLOCK_ELEMENTS, values.size - start)
            encode(address + 4 * start, count, self._text_address, 0)
            output.write(self._text[: count * HEX_STRIDE])


def cast_floats(values: HostArray, dtype: DType) -> HostArray | None:
    """Round the flat, contiguous `values` to `dtype`, exactly as `load` does.

    Returns:
        A new array, or None if a finite value overflows.
    """
    result = np.empty(values.size, dtype)
    cast = get_kernel("cast.cast", values.dtype.name, dtype.name).call
    has_overflow = cast(values.ctypes.data, values.size, result.ctypes.data, 0)
    return None if has_overflow else result

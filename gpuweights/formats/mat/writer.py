"""Writes an uncompressed MAT v5 file through SciPy, with one variable for each tensor."""

import io
from collections.abc import Mapping, Sequence

import numpy as np

from ...core.dtypes import DType
from ...core.messages import quote
from ...core.tensor_info import TensorInfo
from ...errors import FormatError, LimitError
from ..base import TensorDataProvider, Writer
from .container import HEADER_BYTES
from .values import concatenate_into

_MAX_VARIABLE_BYTES = (2 << 30) - 8192  # MATLAB's limit for this version, less the array header.


class MatWriter(Writer):
    def get_stored_dtype(self, dtype: DType) -> DType:
        if dtype.kind in "biu" or dtype.char in "fdFD":
            return dtype
        if dtype.kind == "c":
            return np.dtype("complex128")
        return np.dtype("float32" if dtype.itemsize < 4 else "float64")

    def write_tensors(
        self,
        tensors: Sequence[TensorInfo],
        get_data: TensorDataProvider,
        metadata: Mapping[str, str],
    ) -> None:
        from scipy.io import savemat

        for info in tensors:
            name = info.name
            # SciPy would silently omit a name that starts with an underscore.
            if not (name and name.isascii() and name.isprintable()) or name.startswith("_"):
                raise FormatError(
                    f"{quote(name)} cannot be a name in a .mat: expected printable ASCII that does "
                    "not start with an underscore"
                )
            if info.nbytes > _MAX_VARIABLE_BYTES:
                raise LimitError(
                    f"tensor {quote(name)} has {info.nbytes:,} bytes, which exceeds the 2 GiB "
                    "limit of a .mat variable"
                )
        savemat(header := io.BytesIO(), {})
        self.output.write(header.getvalue())
        for info, chunks in get_data(tensors):
            values = np.empty(info.size, info.dtype)
            concatenate_into(values, chunks)
            savemat(file := io.BytesIO(), {info.name: values.reshape(info.shape)})
            self.output.write(file.getbuffer()[HEADER_BYTES:])

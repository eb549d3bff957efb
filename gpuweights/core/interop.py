"""Reads the arrays of other libraries: NumPy, CuPy, PyTorch, JAX, or any that supports DLPack."""

import math
import sys
from collections.abc import Iterator
from typing import Any

import numpy as np

from .array_types import ForeignArray, HostArray
from .cuda_context import use_device
from .dtypes import DType, get_dtype
from .tensor_info import Shape

_DLPACK_CUDA_DEVICE_TYPES = (2, 13)  # kDLCUDA and kDLCUDAManaged


def is_on_gpu(array: ForeignArray) -> bool:
    """Return whether DLPack reports `array` as stored in CUDA memory."""
    return (
        hasattr(array, "__dlpack_device__")
        and array.__dlpack_device__()[0] in _DLPACK_CUDA_DEVICE_TYPES
    )


def detach_tensor(array: ForeignArray) -> ForeignArray:
    """Return `array` without PyTorch's gradient tracking and lazy negation, which block export."""
    torch = sys.modules.get("torch")
    if torch and isinstance(array, torch.Tensor):
        return array.detach().resolve_conj().resolve_neg()
    return array


def get_shape_and_dtype(array: ForeignArray) -> tuple[Shape, DType]:
    """Return the shape and NumPy dtype of `array`. A CuPy or PyTorch array is not copied."""
    torch = sys.modules.get("torch")
    if torch and isinstance(array, torch.Tensor):
        return tuple(array.shape), to_numpy(torch.empty(0, dtype=array.dtype, device="cpu")).dtype
    if not isinstance(getattr(array, "dtype", None), np.dtype):
        array = to_numpy(array)
    return tuple(array.shape), array.dtype


def iter_flat_chunks(array: HostArray, max_elements: int) -> Iterator[HostArray]:
    """Yield the values of `array` in C order, as contiguous chunks of at most `max_elements`.

    A strided array is copied one chunk at a time.
    """
    row_size = math.prod(array.shape[1:])
    if array.flags.c_contiguous:
        flat = array.reshape(-1)
        for start in range(0, flat.size, max_elements):
            yield flat[start : start + max_elements]
    elif row_size > max_elements:
        for row in array:
            yield from iter_flat_chunks(row, max_elements)
    else:
        row_count = max_elements // row_size
        for start in range(0, len(array), row_count):
            yield np.ascontiguousarray(array[start : start + row_count]).reshape(-1)


def to_numpy(array: ForeignArray) -> HostArray:
    """Return `array` as a NumPy array with any strides. Host memory is shared, not copied."""
    if isinstance(array, np.ndarray | np.generic):
        return np.asarray(array)
    torch, cupy = sys.modules.get("torch"), sys.modules.get("cupy")
    if cupy and isinstance(array, cupy.ndarray):
        with use_device(cupy.cuda, array.device.id):
            return _copy_from_cupy(array, cupy)
    if torch and isinstance(array, torch.Tensor):
        tensor = detach_tensor(array).cpu()
        dtype_name = str(array.dtype).removeprefix("torch.")
        if dtype_name.startswith(("bfloat", "float8")):  # NumPy's DLPack import has no such types.
            integer_type = torch.int16 if tensor.element_size() == 2 else torch.int8
            return np.asarray(tensor.view(integer_type).numpy()).view(get_dtype(dtype_name))
        return np.asarray(tensor.numpy())
    if hasattr(array, "__dlpack__") and not hasattr(array, "__array__"):
        return np.from_dlpack(array, device="cpu") if is_on_gpu(array) else np.from_dlpack(array)
    return np.asarray(array)


def _copy_from_cupy(array: ForeignArray, cupy: Any) -> HostArray:
    """Copy the byte range that `array` spans, and apply its strides on the host.

    CuPy's own copy of a strided array would allocate GPU memory.
    """
    if array.flags.c_contiguous:
        return np.asarray(array.get())
    extents = [(size - 1) * stride for size, stride in zip(array.shape, array.strides, strict=True)]
    min_offset = sum(extent for extent in extents if extent < 0)
    nbytes = sum(map(abs, extents)) + array.itemsize
    buffer = cupy.ndarray((nbytes,), np.uint8, array.data + min_offset).get()
    return np.ndarray(array.shape, array.dtype, buffer, -min_offset, array.strides)

"""Tensors in host memory, and the enums that describe them."""

import enum
import math
from typing import NamedTuple, Self

import numpy as np

from ..core import dtypes
from ..core.array_types import HostArray
from .checks import CheckedAttribute, check_element_types, check_type


class DataType(enum.Enum):
    """The element type of a tensor, with the codes of `mindspore_lite`."""

    UNKNOWN = 0
    BOOL = 30
    INT8 = 32
    INT16 = 33
    INT32 = 34
    INT64 = 35
    UINT8 = 37
    UINT16 = 38
    UINT32 = 39
    UINT64 = 40
    FLOAT16 = 42
    FLOAT32 = 43
    FLOAT64 = 44
    BFLOAT16 = 45
    INVALID = 2**31 - 1


class Format(enum.Enum):
    """The layout tag of a tensor. It does not reorder the data."""

    DEFAULT = -1
    NCHW = 0
    NHWC = 1
    NHWC4 = 2
    HWKC = 3
    HWCK = 4
    KCHW = 5
    CKHW = 6
    KHWC = 7
    CHWK = 8
    HW = 9
    HW4 = 10
    NC = 11
    NC4 = 12
    NC4HW4 = 13
    NCDHW = 15
    NWC = 16
    NCW = 17
    NDHWC = 18
    NC8HW8 = 19


def to_data_type(dtype: dtypes.DType) -> DataType:
    return DataType.__members__.get(dtype.name.upper(), DataType.UNKNOWN)


def _count_elements(shape: list[int]) -> int:
    return 0 if min(shape, default=0) < 0 else math.prod(shape)


def _get_item_size(dtype: DataType) -> int:
    is_unknown = dtype in (DataType.UNKNOWN, DataType.INVALID)
    return 0 if is_unknown else dtypes.get_dtype(dtype.name.lower()).itemsize


class TensorMeta(NamedTuple):
    """The description of a model's output. A dynamic axis has size -1."""

    name: str
    dtype: DataType
    shape: list[int]
    format: Format = Format.NCHW

    @property
    def element_num(self) -> int:
        """The number of elements; 0 if an axis is dynamic."""
        return _count_elements(self.shape)

    @property
    def data_size(self) -> int:
        """The size in bytes; 0 if an axis is dynamic."""
        return self.element_num * _get_item_size(self.dtype)


class Tensor:
    """An input or output of a `Model`, in host memory.

    Args:
        tensor: another `Tensor` or a NumPy array to copy; by default, the tensor has no data.
        shape: the size of each axis; by default, the shape of `tensor`.
        dtype: the element type; by default, that of `tensor`, or float32.
        device: None or "cpu".

    Raises:
        TypeError: an argument has the wrong type.
        ValueError: `device` is not the CPU.
        RuntimeError: `shape` or `dtype` is inconsistent with the data of `tensor`.
    """

    name = CheckedAttribute("", str)
    dtype = CheckedAttribute(DataType.FLOAT32, DataType)
    format = CheckedAttribute(Format.NCHW, Format)

    def __init__(
        self,
        tensor: "Tensor | HostArray | None" = None,
        shape: list[int] | None = None,
        dtype: DataType | None = None,
        device: str | None = None,
    ) -> None:
        check_type("tensor", tensor, Tensor, np.ndarray, optional=True)
        check_type("device", device, str, optional=True)
        if device not in (None, "cpu"):
            raise ValueError(
                f"a Tensor is in host memory, so device must be None or 'cpu', not {device!r}"
            )
        self._shape: list[int] = []
        self._data: HostArray | None = None
        if isinstance(tensor, Tensor):
            self.name, self.format, self.dtype = tensor.name, tensor.format, tensor.dtype
            self._shape = tensor.shape
            tensor = tensor._data
        elif tensor is not None:
            self._shape, self.dtype = list(tensor.shape), to_data_type(tensor.dtype)
        if shape is not None:
            self.shape = list(shape) if isinstance(shape, tuple) else shape
        if dtype is not None:
            self.dtype = dtype
        if tensor is not None:
            self.set_data_from_numpy(tensor)

    @property
    def shape(self) -> list[int]:
        """The size of each axis; -1 for a dynamic one."""
        return list(self._shape)

    @shape.setter
    def shape(self, shape: list[int]) -> None:
        check_type("shape", shape, list)
        check_element_types("shape", shape, int)
        self._shape = list(shape)

    @property
    def element_num(self) -> int:
        """The number of elements; 0 if an axis is dynamic."""
        return _count_elements(self._shape)

    @property
    def data_size(self) -> int:
        """The size in bytes; 0 if an axis is dynamic."""
        return self.element_num * _get_item_size(self.dtype)

    @property
    def device(self) -> str:
        """The name that `mindspore_lite` gives to host memory."""
        return "None:-1"

    def set_data_from_numpy(self, numpy_obj: HostArray) -> None:
        """Copy an array into this tensor.

        Args:
            numpy_obj: an array with this tensor's dtype and byte count, in any memory order.

        Raises:
            TypeError: `numpy_obj` is not a NumPy array.
            RuntimeError: its dtype or byte count differs from this tensor's.
        """
        if not isinstance(numpy_obj, np.ndarray):
            raise TypeError(f"numpy_obj must be numpy.ndarray, but got {type(numpy_obj)}.")
        if to_data_type(numpy_obj.dtype) != self.dtype or self.dtype == DataType.UNKNOWN:
            raise RuntimeError(
                f"data type not equal! Numpy type: {numpy_obj.dtype}, Tensor type: {self.dtype}"
            )
        if numpy_obj.nbytes != self.data_size:
            raise RuntimeError(
                f"data size not equal! Numpy size: {numpy_obj.nbytes}, Tensor size: "
                f"{self.data_size}"
            )
        self._data = np.array(numpy_obj, numpy_obj.dtype.newbyteorder("="), order="C")

    def get_data_to_numpy(self) -> HostArray:
        """Return this tensor's data, without a copy.

        Returns:
            An array of this tensor's shape. No later call to `Model.predict` overwrites it.

        Raises:
            RuntimeError: no data was set, or `shape` or `dtype` has changed incompatibly since.
        """
        data = self._data
        if data is None or data.size != self.element_num or to_data_type(data.dtype) != self.dtype:
            raise RuntimeError(
                f"tensor {self.name!r} has no data of shape {self._shape} and {self.dtype}; "
                "call set_data_from_numpy first"
            )
        return data.reshape(self._shape)

    def assign_output(self, name: str, array: HostArray) -> Self:
        """Set this tensor to the model output `name`, without copying `array`, and return it."""
        self.name = name
        self.dtype = to_data_type(array.dtype)
        self._shape = list(array.shape)
        self._data = array
        return self

    def __str__(self) -> str:
        attributes = ("name", "dtype", "shape", "format", "element_num", "data_size", "device")
        return (
            ",\n".join(f"{attribute}: {getattr(self, attribute)}" for attribute in attributes) + "."
        )

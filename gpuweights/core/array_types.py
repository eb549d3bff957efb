"""Type aliases for arrays. CuPy has no type annotations, so `DeviceArray` is a protocol."""

from typing import Any, Protocol

import numpy as np


class DevicePointer(Protocol):
    @property
    def ptr(self) -> int: ...


class DeviceArray(Protocol):
    """The members of `cupy.ndarray` that the package uses."""

    @property
    def shape(self) -> tuple[int, ...]: ...
    @property
    def strides(self) -> tuple[int, ...]: ...
    @property
    def dtype(self) -> np.dtype[Any]: ...
    @property
    def ndim(self) -> int: ...
    @property
    def size(self) -> int: ...
    @property
    def itemsize(self) -> int: ...
    @property
    def nbytes(self) -> int: ...
    @property
    def data(self) -> DevicePointer: ...
    @property
    def flags(self) -> Any: ...
    def reshape(self, shape: tuple[int, ...], /) -> "DeviceArray": ...
    def get(self) -> "HostArray": ...


type HostArray = np.ndarray[Any, np.dtype[Any]]
type Array = HostArray | DeviceArray
type LoadedArray = Any
"""An `Array` in the public API. Its class depends on the `device` argument, so a union would make
every caller narrow it."""
type ForeignArray = Any
"""An array of any library, or any object that `numpy.asarray` accepts."""

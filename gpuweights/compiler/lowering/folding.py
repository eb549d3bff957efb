"""Evaluates elementwise operators on host constants, with the semantics of the kernels."""

from collections.abc import Callable

import numpy as np

from ...core.array_types import HostArray
from ...core.dtypes import DType
from ...plan.views import View
from .plan_builder import PlanBuilder

type HostFunction = Callable[..., object]


def fold_elementwise(
    builder: PlanBuilder, function: HostFunction, dtype: DType, *views: View
) -> View:
    """Return `function` of the host constants `views`, as a host constant of `dtype`."""
    for view in views:
        if view.dtype.kind == "c":
            raise NotImplementedError(f"arithmetic in {view.dtype}")
    builder.check_shape_limit(np.broadcast_shapes(*(view.shape for view in views)), dtype.itemsize)
    with np.errstate(all="ignore"):
        result = np.asarray(function(*(view.to_numpy() for view in views)))
        return View.from_array(cast_array(result, dtype))


def cast_array(values: HostArray, dtype: DType) -> HostArray:
    """Return `values` as `dtype`. NumPy leaves out-of-range floats undefined; see `Elementwise`."""
    if dtype.kind not in "iu" or values.dtype.kind in "biu":
        return values.astype(dtype, copy=False)
    floats = np.maximum(np.nan_to_num(values.astype(np.float64)), -(2.0**63))
    is_uint64 = dtype.kind == "u" and dtype.itemsize == 8
    limit = 2**64 if is_uint64 else 2**63
    in_range = np.where(floats < float(limit), floats, 0)
    magnitudes = np.abs(in_range).astype(np.uint64)
    bits = np.where(in_range < 0, np.negative(magnitudes), magnitudes)
    return np.where(floats < float(limit), bits, np.uint64(limit - 1)).astype(dtype)


def divide(a: HostArray, b: HostArray) -> HostArray:
    """Return `a / b`, truncated toward zero for integers."""
    is_integer = a.dtype.kind in "biu" and b.dtype.kind in "biu"
    quotient: HostArray = (a - np.fmod(a, b)) // b if is_integer else a / b
    return quotient

"""Reads and validates the arguments of operators."""

from collections.abc import Sequence

import numpy as np

from ...core.dtypes import is_floating
from ...core.messages import format_count
from ...plan.views import View

MAX_RANK = 32  # The most that NumPy can broadcast.


def normalize_axis(axis: int, rank: int) -> int:
    """Return a possibly negative `axis` as a non-negative one, or raise `ValueError`."""
    if not -rank <= axis < rank:
        raise ValueError(f"axis {axis} is out of range for {rank} axes")
    return axis % rank


def normalize_axes(axes: Sequence[int], rank: int) -> list[int]:
    """Apply `normalize_axis` to each of `axes`, and raise `ValueError` for a duplicate."""
    normalized = [normalize_axis(axis, rank) for axis in axes]
    if len(set(normalized)) < len(normalized):
        raise ValueError(f"axes={list(axes)} contains a duplicate")
    return normalized


def get_integers(view: View) -> list[int]:
    """Return the values of a constant argument such as a shape, or raise `ValueError`."""
    if view.dtype.kind not in "iu" or view.size > 2 * MAX_RANK:
        raise ValueError(
            f"expected at most {2 * MAX_RANK} integers, found {view.dtype} of shape {view.shape}"
        )
    return [int(value) for value in view.to_numpy().flat]


def make_scalar(value: float) -> View:
    """Return a float32 host constant of rank 0."""
    return View.from_array(np.float32(value))


def require_length(name: str, values: View, expected: int) -> None:
    """Raise `ValueError` unless the input `name` has `expected` elements."""
    if values.size != expected:
        raise ValueError(f"{name} has {format_count(values.size, 'element')}, expected {expected}")


def require_floating(op_type: str, x: View) -> None:
    """Raise `NotImplementedError`, which names `op_type`, unless `x` is floating-point."""
    if not is_floating(x.dtype):
        raise NotImplementedError(f"{op_type} of {x.dtype}")

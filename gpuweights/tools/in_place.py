"""Decides whether `convert` may replace its input, which requires a lossless conversion."""

import os
from typing import Any

import numpy as np

from ..core import dtypes
from ..core.messages import quote
from ..core.names import is_step_counter
from ..io.output import find_descriptor
from ..loading.saving import SaveTarget
from ..loading.weight_file import WeightFile
from .inspect import get_skipped
from .overwrite import reject_overwrite

# The other formats can hold a graph, text or nested containers, which no writer reproduces.
_IN_PLACE_FORMATS = ("wts", "safetensors", "npz")


def check_in_place_conversion(
    source: Any,
    target: Any,
    file: WeightFile,
    save_target: SaveTarget,
    dtype: dtypes.DType | None,
) -> None:
    """Raise `ValueError` unless `target`, the same file as `source`, can replace it losslessly."""
    # Only a path is replaced atomically. A descriptor would be written while it is being read.
    if not isinstance(target, str | os.PathLike) or find_descriptor(target) is not None:
        reject_overwrite(target, [source])
    if loss := _describe_loss(file, save_target, dtype):
        raise ValueError(
            f"the output {save_target.name} is the same file as the input {file.source_name}, "
            f"and would not keep {loss}; write to another path"
        )


def _describe_loss(
    file: WeightFile, save_target: SaveTarget, dtype: dtypes.DType | None
) -> str | None:
    """Describe the first part of `file` that `save_target` would lose, or return None."""
    if file.format not in _IN_PLACE_FORMATS:
        return f"the layers, text or structure that a .{file.format} file can hold"
    if skipped := get_skipped(file.metadata):
        return f"the skipped entry {quote(next(iter(skipped)))}"
    if file.metadata and not save_target.supports_metadata:
        return "its metadata"
    for name, info in file.info.items():
        is_castable = dtypes.is_floating(info.dtype) and not is_step_counter(name)
        if dtype is not None and is_castable and not _is_exact_cast(info.dtype, dtype):
            return f"the {info.dtype} precision of tensor {quote(name)}"
        if save_target.format == "wts" and info.dtype != np.float32:
            return f"the dtype {info.dtype} of tensor {quote(name)}"
        rank = len(info.shape)
        if (save_target.format == "wts" and rank != 1) or (
            save_target.format == "mat" and rank < 2
        ):
            return f"the shape {info.shape} of tensor {quote(name)}"
    return None


def _is_exact_cast(source_dtype: dtypes.DType, target_dtype: dtypes.DType) -> bool:
    """Return whether every value of one floating dtype is a value of the other."""
    from ml_dtypes import finfo

    source, target = finfo(source_dtype), finfo(target_dtype)  # type: ignore[no-untyped-call]
    return (
        source.nmant <= target.nmant
        and float(source.max) <= float(target.max)
        and float(source.smallest_subnormal) >= float(target.smallest_subnormal)
    )

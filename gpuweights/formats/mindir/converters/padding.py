"""Converters of constant, reflection, edge and circular padding."""

from typing import Any

import numpy as np

from ....core.dtypes import INT64
from .codes import PaddingMode
from .context import (
    ConversionContext,
    Tensor,
    lookup_option,
    register_converter,
    reject_option,
    require_supported,
)


def _add_pad(
    context: ConversionContext, x: Tensor, paddings: Any, mode: str, value: Any, axes: Any = None
) -> Tensor:
    """Add a Pad node. `paddings` has a (before, after) pair for each of `axes`."""
    sizes = context.get_ints(paddings)
    if len(sizes) % 2:
        reject_option("paddings", sizes, "two values per axis")
    pairs = np.array(sizes, INT64).reshape(-1, 2)
    fill_value = context.add("Reshape", context.cast_like(value, x), []) if value else ""
    axes = list(axes or range(len(pairs)))
    return context.add("Pad", x, pairs.T.ravel(), fill_value, axes, mode=mode)


@register_converter("Pad", "PadFusion")
def convert_pad(
    context: ConversionContext,
    x: Tensor,
    paddings: Any,
    value: Any = None,
    *,
    padding_mode: int = PaddingMode.CONSTANT,
    constant_value: float = 0,
) -> Tensor:
    modes = {PaddingMode.CONSTANT: "constant", PaddingMode.REFLECT: "reflect"}
    mode = lookup_option(modes, padding_mode=padding_mode)
    return _add_pad(context, x, paddings, mode, value or constant_value)


@register_converter("MirrorPad")
def convert_mirror_pad(
    context: ConversionContext, x: Tensor, paddings: Any, *, mode: str = "reflect"
) -> Tensor:
    return _add_pad(context, x, paddings, lookup_option({"reflect": "reflect"}, mode=mode), None)


@register_converter("PadV3", "ConstantPadND")
def convert_pad_v3(
    context: ConversionContext,
    x: Tensor,
    paddings: Any,
    value: Any = None,
    *,
    mode: str = "constant",
    paddings_contiguous: bool = True,
) -> Tensor:
    require_supported((True,), paddings_contiguous=paddings_contiguous)
    modes = {"constant": "constant", "reflect": "reflect", "edge": "edge", "circular": "wrap"}
    axes = range(-1, -1 - len(context.get_ints(paddings)) // 2, -1)
    return _add_pad(context, x, paddings, lookup_option(modes, mode=mode), value, axes)


@register_converter("ReflectionPad1D", "ReflectionPad2D")
def convert_reflection_pad(context: ConversionContext, x: Tensor, padding: Any) -> Tensor:
    return convert_pad_v3(context, x, padding, mode="reflect")


@register_converter("ReplicationPad1D", "ReplicationPad2D")
def convert_replication_pad(context: ConversionContext, x: Tensor, padding: Any) -> Tensor:
    return convert_pad_v3(context, x, padding, mode="edge")

"""Finds the constant filters of convolutions and matrix products, with their scale and bias.

The private operators FusedConv and FusedMatMul have the inputs (x, weights, bias, scale), and
compute `op(x, weights * scale) + bias` with one scale and bias for each output channel. FusedMatMul
may repeat the last three inputs, and then concatenates the results along the last axis.
"""

import itertools
import math
from typing import NamedTuple

import numpy as np

from ..core import dtypes
from ..core.array_types import HostArray
from ..graph.ir import Node
from ..plan.views import View
from .constants import ConstantEvaluator
from .lowering.filters import as_filters

UNFUSED_OPERATORS = {"FusedConv": "Conv", "FusedMatMul": "MatMul"}
_FILTER_OPERATORS = frozenset({"Conv", "ConvTranspose", "MatMul", *UNFUSED_OPERATORS})


class FilterSource(NamedTuple):
    """Constant filters, with an optional float64 bias and scale for each output channel."""

    view: View
    """(group, output, H, W, channel), with the outputs and channels of one group."""
    bias: HostArray | None = None
    scale: HostArray | None = None
    spatial_rank: int = 2
    """The number of window axes of the original weights; 0 for a matrix."""

    @property
    def out_channels(self) -> int:
        """The number of output channels in all groups."""
        return math.prod(self.view.shape[:2])


def has_constant_filters(node: Node, constants: ConstantEvaluator) -> bool:
    """Return whether `node` has filters, whose values and group count are known at load time."""
    return (
        node.op_type in _FILTER_OPERATORS
        and node.attributes.get("group") != 0
        and all(name in constants for name in node.inputs[1:] if name)
    )


def get_filter_sources(node: Node, constants: ConstantEvaluator) -> list[FilterSource]:
    """Return the filters of a node for which `has_constant_filters` is true.

    The list is empty for a MatMul whose weights are not a non-empty floating-point matrix. For
    ConvTranspose, the view's output and channel axes are exchanged.

    Raises:
        ValueError: the weights do not match the group count, or the bias does not match them.
        NotImplementedError: the rank of the weights or the dtype of the bias is unsupported.
    """
    sources = []
    for names in itertools.batched(node.inputs[1:], 3):
        weights_name, bias_name, scale_name = (*names, "", "")[:3]
        weights = constants[weights_name]
        if UNFUSED_OPERATORS.get(node.op_type, node.op_type) != "MatMul":
            view = as_filters(weights, node.attributes.get("group", 1))
        elif weights.rank == 2 and weights.size and dtypes.is_floating(weights.dtype):
            (depth, columns), (depth_stride, column_stride) = weights.shape, weights.strides
            view = weights.as_strided(
                (1, columns, 1, 1, depth), (0, column_stride, 0, 0, depth_stride)
            )
        else:
            return []
        out_channels = view.shape[0] * view.shape[4 if node.op_type == "ConvTranspose" else 1]
        bias, scale = (
            _get_channel_values(constants[name], out_channels) if name else None
            for name in (bias_name, scale_name)
        )
        sources.append(FilterSource(view, bias, scale, weights.rank - 2))
    return sources


def _get_channel_values(view: View, out_channels: int) -> HostArray:
    if view.size != out_channels:
        raise ValueError(f"the bias has shape {view.shape}, expected ({out_channels},)")
    if view.dtype.kind == "c":
        raise NotImplementedError(f"arithmetic in {view.dtype}")
    return view.to_numpy().astype(np.float64, copy=False).ravel()

"""Chooses the kernel variant and the grid for each primitive."""

import math
import operator

from ....errors import UnsupportedError
from ....plan.primitives import (
    Attention,
    Convolution,
    Elementwise,
    Gather,
    GroupNorm,
    Normalization,
    PackFilters,
    Pooling,
    Primitive,
    Reduction,
    Repack,
    Resize,
    Softmax,
)
from . import simt, tensor_core
from .attention import create_attention_launch
from .elementwise import create_elementwise_launch
from .gather import create_gather_launch
from .launch import Launch, LaunchContext
from .normalization import (
    create_group_norm_launch,
    create_normalization_launch,
    create_softmax_launch,
)
from .packing import create_packing_launch, create_repack_launch
from .pooling import create_pooling_launch
from .reduction import create_reduction_launch
from .resize import create_resize_launch

_MAX_WINDOW_SIZE = 1 << 29


def create_launches(primitive: Primitive, context: LaunchContext) -> list[Launch]:
    """Return the launches that compute `primitive`, in order."""
    if isinstance(primitive, Convolution | Pooling):
        window, (*_, height, width, channels) = primitive.window, primitive.x.shape
        dilated_sizes = map(operator.mul, window.kernel_size, window.dilations)
        size = max(height, width, *dilated_sizes, math.prod(window.kernel_size) * channels)
        if size >= _MAX_WINDOW_SIZE:
            raise UnsupportedError(
                f"on a GPU, an image's side and a filter's size must be below 2**29, not {size:,}"
            )
    match primitive:
        case Convolution(uses_tensor_cores=True):
            return [tensor_core.create_gemm_launch(primitive, context)]
        case Convolution():
            return simt.create_simt_launches(primitive, context)
        case Repack():
            return [create_repack_launch(primitive, context)]
        case PackFilters():
            return [create_packing_launch(primitive, context)]
        case Attention():
            return [create_attention_launch(primitive, context.resolve_address)]
        case GroupNorm():
            return [create_group_norm_launch(primitive, context.resolve_address)]
        case Pooling():
            return [create_pooling_launch(primitive, context)]
        case Resize():
            return [create_resize_launch(primitive, context.resolve_address)]
        case Softmax():
            return [create_softmax_launch(primitive, context.resolve_address)]
        case Normalization():
            return [create_normalization_launch(primitive, context.resolve_address)]
        case Reduction():
            return [create_reduction_launch(primitive, context.resolve_address)]
        case Gather():
            return [create_gather_launch(primitive, context.resolve_address)]
        case Elementwise():
            return [create_elementwise_launch(primitive, context.resolve_address)]

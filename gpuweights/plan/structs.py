"""The argument structs that the kernels of both back ends read. `backends/arguments.py` fills them.

The Numba kernels use these dtypes directly, and `cuda/header.py` generates their C++ declarations.
Fields are 64-bit integers or float32. Strides count elements, and a type is a `Storage` value.
"""

from ..core.structs import define_struct
from .views import Storage

MAX_AXES = 6
MAX_OPERANDS = 6
MAX_TENSORS = MAX_OPERANDS + 1
MAX_INSTRUCTIONS = 12
DEVICE_TYPES = tuple(storage.name.lower() for storage in Storage)
"""The name of each type code."""

# A window sliding over `x`, whose channels are adjacent. Output pixels count in (n, h, w) order.
_WINDOW = (
    "x y pixels out_h out_w in_h in_w channels kernel_h kernel_w stride_h stride_w "
    "dilation_h dilation_w pad_top pad_left x_image x_row x_column"
)
# Filters are [group][panel][tap][channel][panel's outputs]. `channels` and `out_channels` are
# those of one group, `residual` has the strides of `y`, and the result is clamped to `low`..`high`.
# On a GPU, split-K writes `splits` partial sums to `partials`.
CONVOLUTION = define_struct(
    _WINDOW
    + " groups x_group y_group y_pixel out_channels panels filters bias residual splits partials",
    "low high",
)
# The filters of a depthwise convolution are [tap][channel]. Only CUDA reads `y_pixel` and
# `negative_slope`.
POOLING = define_struct(_WINDOW + " mode filters bias y_pixel", "low high negative_slope")
SOFTMAX = define_struct("x y row_count length")
NORMALIZATION = define_struct("x y row_count length scale bias subtracts_mean", "epsilon")
# Both operate on the middle axis of a contiguous [outer][length][inner].
REDUCTION = define_struct("x y outer length inner opcode is_unsigned", "scale")
GATHER = define_struct("x y outer length inner indices index_type index_count error_flag")
# Tensor 0 is the result, and tensor 1 is the accumulator's initial value. For each instruction,
# `operands` and `conditions` hold a tensor's index, or 0 for none. Without an operand tensor, it
# takes its entry in `scalars`: an integer, a type for CAST, or a float32 in the low 32 bits.
# Axes are right-aligned.
ELEMENTWISE = define_struct(
    "size instruction_count is_unsigned",
    shape=f"{MAX_AXES}i8",
    addresses=f"{MAX_TENSORS}i8",
    types=f"{MAX_TENSORS}i8",
    strides=f"{MAX_TENSORS * MAX_AXES}i8",
    opcodes=f"{MAX_INSTRUCTIONS}i8",
    operands=f"{MAX_INSTRUCTIONS}i8",
    conditions=f"{MAX_INSTRUCTIONS}i8",
    scalars=f"{MAX_INSTRUCTIONS}i8",
)

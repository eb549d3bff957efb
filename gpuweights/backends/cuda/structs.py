"""The argument structs that only the CUDA runner uses. Strides count elements."""

from functools import lru_cache

from ...core.structs import define_struct

K_TILE_BYTES = 128
MAX_KERNEL_SIZE = 16
"""The most filter rows or columns of a tensor-core convolution, which keeps a bit for each."""
KEY_TILE = 64
PANEL_WIDTH = 32
"""The output channels in a panel of filters, without tensor cores."""

_GEMM_INTEGERS = """
pixels out_h out_w in_h in_w channels out_channels bias_group kernel_h kernel_w stride_h stride_w
dilation_h dilation_w pad_top pad_left tap_row_stride tap_column_stride channel_step column_step
row_step k_tiles splits tiles_m tiles_n has_constant_filters is_aligned y_is_operand
residual_is_operand adds_residual_last activation"""
GEMM_DIVISORS = (
    *("out_h", "out_w", "dilation_h", "dilation_w", "channels", "kernel_w"),
    *("splits", "tiles_m", "tiles_n"),
)
# `channels` and `out_channels` are those of one group. `*_step` advance a position in the filter by
# one K tile. `is_aligned` allows 16-byte access to `y` and `residual`, which share `y_group`.
GEMM = define_struct(
    "x filters bias residual y partials counters x_group x_image x_row x_column y_group y_pixel "
    "residual_pixel",
    "low high negative_slope",
    **dict.fromkeys(_GEMM_INTEGERS.split(), "i4"),
    **{f"by_{name}": "2i4" for name in GEMM_DIVISORS},
)
# `rows` counts the first four axes, and `chunks` the 16-byte vectors of each in `y`.
REPACKING = define_struct("x y rows chunks", shape="5i8", strides="5i8")
FILTER_PACKING = define_struct(
    "x y scale first_output panels panel_width tile_depth padded_channels padded_depth",
    shape="5i8",
    strides="5i8",
)
FUSED_ATTENTION = define_struct(
    "q k v mask condition y heads queries keys fills_if zeroes_nan",
    "scale fill_value",
    q_strides="3i8",
    k_strides="3i8",
    v_strides="3i8",
    y_strides="3i8",
    mask_strides="4i8",
    condition_strides="4i8",
)
RESIZING = define_struct(
    "x y indices weights pixels out_h out_w channels x_image x_row x_column y_pixel"
)
GROUP_NORMALIZATION = define_struct(
    "x x_pixel y scale bias pixels groups group_channels activation", "epsilon negative_slope"
)


@lru_cache(1024)
def make_divisor(divisor: int) -> tuple[int, int]:
    """Return (multiplier, shift) as signed 32-bit values, for division by an invariant integer.

    For n < 2**31, n // divisor is ((n * unsigned multiplier >> 32) + n) >> shift.
    """
    shift = (divisor - 1).bit_length()
    multiplier = (((1 << shift) - divisor) << 32) // divisor + 1
    return multiplier - (multiplier >> 31 << 32), shift

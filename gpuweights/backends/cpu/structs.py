"""The argument structs that only the CPU back end uses."""

from ...core.structs import define_struct
from ...plan.structs import MAX_INSTRUCTIONS, MAX_TENSORS

# Multiplies `row_count` rows by one panel of filters. For each tap in turn, row r is the
# `channel_count` floats at `row_table[tap * row_count + r] + row_offset`. `addend` is null or has
# the layout of `y`. For each filter row, the kernel prefetches `prefetch_address` and then advances
# it by `prefetch_stride` bytes.
GEMM = define_struct(
    "row_table row_offset tap_count channel_count row_count filters bias addend y y_pixel "
    "output_count prefetch_address prefetch_stride",
    "low high",
)
GEMM_TILE_ROWS = 6
ROW_TABLE_OVERRUN = 4  # `row_table` is written in vectors of this many addresses.

# How a CONVOLUTION is divided into tasks, each of `block_size` pixels or tiles by one panel.
# `zeros` is the address of at least as many zeros as an input pixel or a panel has channels.
_CONVOLUTION_TASKS = "convolution gemm_kernel panel_width block_size zeros"
DIRECT_CONVOLUTION = define_struct(_CONVOLUTION_TASKS + " taps_per_pass channels_per_pass")

# A tile of `tile_size` x `tile_size` outputs has `point_count` products per channel. A block of
# transformed inputs has `block_bytes`: a matrix for each point, then a WINOGRAD_TILE_STATUS for
# each tile. If `is_input_shared`, all blocks are in `shared_inputs`; otherwise each thread keeps
# one in its scratch memory.
WINOGRAD = define_struct(
    _CONVOLUTION_TASKS + " tile_size point_count tile_count tiles_h tiles_w input_kernel "
    "output_kernel filters filter_scales channel_weights block_bytes is_input_shared shared_inputs"
)
WINOGRAD_TILE_STATUS = define_struct("has_outlier", "patch_norm")
# Bytes between the matrices of two points, which spread the matrices over the cache's sets.
WINOGRAD_MATRIX_PADDING = 64
# `filter_scales` are divided by the maximum error ratio and multiplied by this, so that their
# product with a patch norm overflows before any intermediate result of the transforms can.
WINOGRAD_OVERFLOW_MARGIN = 2.0**36
# `source` is [panel][tap][channel][output], and `destination` is [panel][point][channel][output].
# `norms` receives each 3x3 kernel's sum of magnitudes, as [panel][channel][output].
WINOGRAD_FILTER_TRANSFORM = define_struct("source destination norms channel_count panel_width")
# `pixels` and `reference_pixels` are tables of addresses, and `patch_norm` is the address of the
# result. `channel_weights` are the squared channel scales. `point_stride` is in bytes.
WINOGRAD_INPUT_TRANSFORM = define_struct(
    "pixels reference_pixels channel_weights channel_count destination point_stride patch_norm"
)
WINOGRAD_REFERENCE_COUNT = 4
# One tile by one panel. Its first output is at (`image`, `top`, `left`), and `pixel_mask` has a bit
# for each output inside the image, in row-major order. `filters` are the untransformed ones.
WINOGRAD_OUTPUT_TRANSFORM = define_struct(
    "convolution zeros panel_width image top left pixel_mask products point_stride output_count "
    "filters filter_scales bias residual y",
    "patch_norm",
)

# Packs full panels from filters stored as [output][channel][tap], each multiplied by its `scale`.
PACKING = define_struct("x y scale taps channels panel_width")
PACKING_CHUNK_SIZE = 256

ELEMENTWISE_TILE_SIZE = 1024
# How an elementwise `program` (plan.structs.ELEMENTWISE) is divided into tiles. The kernels are
# addresses: one for each instruction, and the conversions from and to the tensors' storage types.
ELEMENTWISE_TASKS = define_struct(
    "program tile_rows tile_columns load_kernel store_kernel",
    instruction_kernels=f"{MAX_INSTRUCTIONS}i8",
    itemsizes=f"{MAX_TENSORS}i8",
)

# `kernel(arguments, start, stop, scratch)` executes that range of its tasks. A thread claims
# `chunk_size` tasks at a time.
KERNEL_CALL = define_struct("kernel arguments task_count chunk_size")
KERNEL_SEQUENCE = define_struct("calls call_count worker_count")
# Each call has a counter of claimed chunks for each worker's partition, and then one of finished
# chunks. Each counter has its own cache line.
COUNTER_BYTES = 64

"""Selects the CPU kernel for each primitive, and divides its work into tasks."""

import math
from collections.abc import Callable
from typing import NamedTuple

from ...core.arithmetic import ceil_div, round_up
from ...core.array_types import HostArray
from ...core.dtypes import FLOAT32
from ...core.structs import fill_struct
from ...jit.loader import get_kernel
from ...jit.target import get_target
from ...plan.addresses import AddressResolver
from ...plan.opcodes import REDUCTION_OPCODES, Op, PoolingMode
from ...plan.primitives import (
    Convolution,
    Elementwise,
    Gather,
    Normalization,
    Pooling,
    Primitive,
    Reduction,
    Softmax,
)
from ...plan.structs import MAX_INSTRUCTIONS, MAX_TENSORS
from ...plan.views import Storage
from .. import arguments
from .structs import (
    DIRECT_CONVOLUTION,
    ELEMENTWISE_TASKS,
    ELEMENTWISE_TILE_SIZE,
    GEMM_TILE_ROWS,
    ROW_TABLE_OVERRUN,
)

type KernelSpec = tuple[str, tuple[object, ...]]
"""The name of a kernel factory, and its parameters."""

# Costs are in multiply-adds. Moving one element costs about this many.
_ELEMENT_COST = 16
_PASS_BYTES = 192 << 10  # The filters in use and as many prefetched ones fit the L2 cache.
_MAX_ROW_TABLE_ENTRIES = 4096
_ADDRESS_BYTES = 8


class KernelCall(NamedTuple):
    """A kernel with its arguments, and the tasks that threads divide among themselves."""

    kernel: int
    arguments: HostArray
    task_count: int
    task_cost: int
    task_multiple: int = 1
    """Threads claim a multiple of this many tasks."""
    scratch_bytes: int = 0
    """The private memory that each thread needs."""
    owner: object = None
    """Keeps alive the memory that `arguments` points to."""


def get_max_panel_vectors() -> int:
    """Return the panel width at which accumulators, filters and one input fill the registers."""
    return get_target().register_count // 8


def get_block_size(row_count: int, target_size: int, multiple: int = 1) -> int:
    """Return a size near `target_size` that divides the rows into a `multiple` of equal blocks."""
    block_count = max(1, round(row_count / target_size / multiple)) * multiple
    return round_up(ceil_div(row_count, block_count), GEMM_TILE_ROWS)


def get_gemm_kernel_address(panel_width: int) -> int:
    """Return the GEMM kernel for panels of `panel_width` output channels."""
    lanes = get_target().lanes
    return get_kernel("gemm.multiply_panel", lanes, panel_width // lanes).address


def list_operator_kernel_specs() -> list[KernelSpec]:
    """Return the kernels of all primitives that have no window."""
    lanes, flags = get_target().lanes, (False, True)
    return [
        ("gather.gather", ()),
        ("normalization.normalize_rows", (lanes,)),
        ("elementwise.interpret", (lanes,)),
        ("instructions.apply_integer_instruction", (lanes,)),
        *(("instructions.apply_float_instruction", (lanes, int(op))) for op in Op),
        *(("conversion.convert_tile", (lanes, a, b)) for a in flags for b in flags),
        *(("softmax.compute_softmax", (lanes, is_logarithmic)) for is_logarithmic in flags),
        *(("reduction.reduce_floats", (lanes, int(op))) for op in REDUCTION_OPCODES),
        *(("reduction.reduce_integers", (lanes, int(op))) for op in REDUCTION_OPCODES),
    ]


def schedule_primitive(
    primitive: Primitive,
    resolve_address: AddressResolver,
    thread_count: int,
    reserve_zeros: Callable[[int], int],
) -> KernelCall:
    """Return the call that computes `primitive`.

    `reserve_zeros` returns the address of at least the given number of zero bytes.

    Raises:
        TypeError: only CUDA implements `primitive`.
    """
    lanes = get_target().lanes
    match primitive:
        case Elementwise():
            return _schedule_elementwise(primitive, resolve_address, lanes)
        case Convolution():
            return _schedule_convolution(primitive, resolve_address, thread_count, reserve_zeros)
        case Pooling():
            return _schedule_pooling(primitive, resolve_address, lanes)
        case Softmax() | Normalization():
            return _schedule_rows(primitive, resolve_address, lanes)
        case Reduction(x=x):
            outer, length, inner = x.shape
            name = "reduce_floats" if x.storage.is_floating else "reduce_integers"
            return KernelCall(
                get_kernel(f"reduction.{name}", lanes, int(primitive.opcode)).address,
                arguments.pack_reduction(primitive, resolve_address),
                task_count=outer * ceil_div(inner, lanes),
                task_cost=_ELEMENT_COST * length * min(inner, lanes),
            )
        case Gather(y=y):
            return KernelCall(
                get_kernel("gather.gather").address,
                arguments.pack_gather(primitive, resolve_address, as_bytes=True),
                task_count=y.shape[0] * y.shape[1],
                task_cost=_ELEMENT_COST * (y.shape[2] + 16),
            )
    raise TypeError(f"the CPU back end has no {type(primitive).__name__}")


def _schedule_pooling(
    primitive: Pooling, resolve_address: AddressResolver, lanes: int
) -> KernelCall:
    y, window, mode = primitive.y, primitive.window, primitive.mode
    unrolled_size = window.kernel_size[0] if window.kernel_size in ((2, 2), (3, 3)) else 0
    if mode != PoolingMode.DEPTHWISE:
        kernel = get_kernel("pooling.pool_rows", lanes, int(mode), unrolled_size)
    elif unrolled_size == 3 and window.dilations == (1, 1) and window.strides[1] <= 2:
        kernel = get_kernel("depthwise.convolve_3x3", lanes, window.strides[1])
    else:
        kernel = get_kernel("pooling.pool_rows", lanes, int(mode), 0)
    return KernelCall(
        kernel.address,
        arguments.pack_pooling(primitive, resolve_address),
        task_count=y.shape[0] * y.shape[1],
        task_cost=4 * math.prod((*y.shape[2:], *window.kernel_size)),
    )


def _schedule_rows(
    primitive: Softmax | Normalization, resolve_address: AddressResolver, lanes: int
) -> KernelCall:
    if isinstance(primitive, Softmax):
        kernel = get_kernel("softmax.compute_softmax", lanes, primitive.is_logarithmic)
        struct = arguments.pack_softmax(primitive, resolve_address)
    else:
        kernel = get_kernel("normalization.normalize_rows", lanes)
        struct = arguments.pack_normalization(primitive, resolve_address)
    row_count, length = primitive.y.shape
    return KernelCall(kernel.address, struct, row_count, task_cost=4 * _ELEMENT_COST * length)


def _schedule_convolution(
    primitive: Convolution,
    resolve_address: AddressResolver,
    thread_count: int,
    reserve_zeros: Callable[[int], int],
) -> KernelCall:
    groups, panels, gemm_k, panel_width = primitive.filters.shape
    gemm_m, channels = primitive.y.shape[1], primitive.x.shape[-1]
    taps = math.prod(primitive.window.kernel_size)
    max_pass_depth = _PASS_BYTES // (FLOAT32.itemsize * panel_width)
    # A block's inputs stay in the cache for all panels. Smaller blocks keep all threads busy.
    block_size = min(192, max(48, (96 << 10) // gemm_k), _MAX_ROW_TABLE_ENTRIES // taps + 1)
    if thread_count > 1:
        block_size = min(block_size, max(24, gemm_m * groups * panels // (6 * thread_count)))
    # Threads partition the pixels, unless each would then read too many filters for its share.
    partitions_pixels = 8 * gemm_m > panels * panel_width and groups == 1
    block_size = get_block_size(gemm_m, block_size, thread_count if partitions_pixels else 1)
    block_count = groups * ceil_div(gemm_m, block_size)
    convolution = arguments.pack_convolution(primitive, resolve_address)
    tasks = fill_struct(
        DIRECT_CONVOLUTION,
        convolution=convolution.ctypes.data,
        gemm_kernel=get_gemm_kernel_address(panel_width),
        panel_width=panel_width,
        block_size=block_size,
        zeros=reserve_zeros(FLOAT32.itemsize * max(channels, panel_width)),
        taps_per_pass=ceil_div(taps, ceil_div(taps, max(1, max_pass_depth // channels))),
        channels_per_pass=ceil_div(channels, ceil_div(channels, max_pass_depth)),
    )
    return KernelCall(
        get_kernel("convolution.convolve_direct").address,
        tasks,
        task_count=block_count * panels,
        task_cost=max(min(block_size, gemm_m), 8) * gemm_k * panel_width,
        task_multiple=panels if block_count >= 8 * thread_count else 1,
        scratch_bytes=_ADDRESS_BYTES * (taps * block_size + ROW_TABLE_OVERRUN),
        owner=convolution,
    )


def _schedule_elementwise(
    primitive: Elementwise, resolve_address: AddressResolver, lanes: int
) -> KernelCall:
    axes = primitive.get_merged_axes()
    # If `x` is contiguous along another axis than `y`, tiles span both axes and are transposed.
    x_axes = [index for index, axis in enumerate(axes[:-1]) if axis[2] == 1 and axes[-1][2] > 1]
    if x_axes:
        axes.insert(-1, axes.pop(x_axes[0]))
    if axes[-1][0] < min(8, axes[-2][0]):
        axes[-2:] = axes[-1], axes[-2]
    height, width = axes[-2][0], axes[-1][0]
    tile_columns = min(width, ELEMENTWISE_TILE_SIZE // (min(height, 16) if x_axes else 1))
    tile_rows = min(height, ELEMENTWISE_TILE_SIZE // tile_columns)

    is_integer = not primitive.compute_type.is_floating
    opcodes = [instruction.opcode for instruction in primitive.instructions]
    storages = [view.storage for view in (primitive.y, *primitive.reads)]

    def get_instruction_kernel(opcode: Op) -> int:
        if is_integer:
            return get_kernel("instructions.apply_integer_instruction", lanes).address
        return get_kernel("instructions.apply_float_instruction", lanes, int(opcode)).address

    def get_conversion_kernel(storages: list[Storage], is_store: bool) -> int:
        if all(storage is Storage.FLOAT32 for storage in storages):
            return 0
        return get_kernel("conversion.convert_tile", lanes, is_integer, is_store).address

    program = arguments.pack_elementwise(primitive, resolve_address, axes)
    kernels = [get_instruction_kernel(opcode) for opcode in opcodes]
    tasks = fill_struct(
        ELEMENTWISE_TASKS,
        program=program.ctypes.data,
        tile_rows=tile_rows,
        tile_columns=tile_columns,
        load_kernel=get_conversion_kernel(storages[1:], is_store=False),
        store_kernel=get_conversion_kernel(storages[:1], is_store=True),
        instruction_kernels=arguments.pad_with_zeros(kernels, MAX_INSTRUCTIONS),
        itemsizes=arguments.pad_with_zeros([x.itemsize for x in storages], MAX_TENSORS),
    )
    tiles_per_matrix = ceil_div(height, tile_rows) * ceil_div(width, tile_columns)
    pass_count = 1 + sum(4 if opcode > Op.ABS else 1 for opcode in opcodes)
    return KernelCall(
        get_kernel("elementwise.interpret", lanes).address,
        tasks,
        task_count=primitive.y.size // (height * width) * tiles_per_matrix,
        task_cost=_ELEMENT_COST * tile_rows * tile_columns * pass_count,
        owner=program,
    )

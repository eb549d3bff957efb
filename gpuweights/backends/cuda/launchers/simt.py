"""Launches convolutions and matrix products without tensor cores."""

from ....core.arithmetic import ceil_div
from ....core.dtypes import FLOAT32
from ....plan.primitives import Convolution
from ...arguments import pack_convolution
from ..sources import KernelSpec
from ..structs import PANEL_WIDTH
from .launch import Launch, LaunchContext, create_launch

# The estimated fraction of the peak rate that each (TILE_M, TILE_N) reaches. A smaller tile loads
# more for each multiplication.
_TILE_EFFICIENCIES = {(128, 128): 1.0, (128, 64): 0.85, (64, 64): 0.65, (128, 32): 0.65}
_MAX_GEMV_ROWS = 8
_MAX_SPLITS = 32
_MIN_SPLIT_K = 64
_MIN_GEMV_SPLIT_K = 1024
_BLOCK_OVERHEAD_K = 48  # A block's prologue and epilogue take as long as this many K indices.
_SPLIT_K_SPEC = KernelSpec("gemm/split_k.cu", "reduce_split_k")


def select_simt_tile(
    groups: int, gemm_m: int, gemm_n: int, gemm_k: int, processor_count: int
) -> tuple[int, int, int]:
    """Return TILE_M, TILE_N, and the split-K count that fills the device."""

    def count_tiles(tile_m: int, tile_n: int) -> int:
        return groups * ceil_div(gemm_m, tile_m) * ceil_div(gemm_n, tile_n)

    if gemm_m <= _MAX_GEMV_ROWS:
        tile_m = 1 if gemm_m == 1 else 4
        max_splits = 4 * processor_count // count_tiles(tile_m, PANEL_WIDTH)
        return tile_m, PANEL_WIDTH, max(1, min(max_splits, gemm_k // _MIN_GEMV_SPLIT_K))
    candidates = []
    for (tile_m, tile_n), efficiency in _TILE_EFFICIENCIES.items():
        tile_count = count_tiles(tile_m, tile_n)
        max_splits = min(_MAX_SPLITS, 2 * processor_count // tile_count, gemm_k // _MIN_SPLIT_K)
        for splits in range(1, max(1, max_splits) + 1):
            wave_count = ceil_div(tile_count * splits, processor_count)
            block_k = gemm_k / splits + _BLOCK_OVERHEAD_K * (2 if splits > 1 else 1)
            cost = wave_count * tile_m * tile_n * block_k / efficiency
            candidates.append((cost, tile_m, tile_n, splits))
    return min(candidates)[1:]


def _create_simt_spec(tile_m: int, tile_n: int) -> KernelSpec:
    if tile_m <= _MAX_GEMV_ROWS:
        return KernelSpec("gemm/gemv.cu", "multiply_vectors", (("TILE_M", tile_m),))
    min_blocks = 1 if tile_m == tile_n == 128 else 2
    definitions = ("TILE_M", tile_m), ("TILE_N", tile_n), ("MIN_BLOCKS", min_blocks)
    return KernelSpec("gemm/simt.cu", "multiply_simt", definitions)


def list_simt_specs() -> list[KernelSpec]:
    tiles = *_TILE_EFFICIENCIES, (4, PANEL_WIDTH), (1, PANEL_WIDTH)
    return [*(_create_simt_spec(*tile) for tile in tiles), _SPLIT_K_SPEC]


def create_simt_launches(step: Convolution, context: LaunchContext) -> list[Launch]:
    groups, gemm_m, gemm_n = step.y.shape
    tile_m, tile_n, splits = select_simt_tile(
        groups, gemm_m, gemm_n, step.filters.shape[2], context.device.processor_count
    )
    partials = context.get_partials(FLOAT32.itemsize * splits * step.y.size) if splits > 1 else 0
    arguments = pack_convolution(step, context.resolve_address, splits=splits, partials=partials)
    block_count = groups * ceil_div(gemm_m, tile_m) * ceil_div(gemm_n, tile_n) * splits
    launches = [Launch(_create_simt_spec(tile_m, tile_n), block_count, arguments)]
    if splits > 1:
        launches.append(create_launch(_SPLIT_K_SPEC, step.y.size, arguments.copy()))
    return launches

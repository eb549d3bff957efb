"""The tiles of the tensor-core GEMM, and the cost model that selects one."""

import math
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from ...core.arithmetic import ceil_div
from ...plan.views import Storage
from .launchers.launch import DeviceProperties
from .structs import K_TILE_BYTES

_WGMMA_CAPABILITY = 90
_SPLITS = (1, 2, 3, 4, 6, 8, 12, 16)


class TileConfig(NamedTuple):
    pixels: int
    channels: int
    warps_m: int
    warps_n: int
    stages: int
    min_blocks: int
    """Registers allow this many blocks on a multiprocessor."""
    wgmma_depth: int = 0
    """The wgmma groups in flight; 0 for mma.sync."""

    @property
    def threads(self) -> int:
        return 32 * self.warps_m * self.warps_n

    @property
    def shared_bytes(self) -> int:
        """The stages, whose memory then holds the padded accumulators."""
        pipeline = self.stages * (self.pixels + self.channels) * K_TILE_BYTES
        return max(pipeline, 4 * self.pixels * (self.channels + 8))


class GemmProblem(NamedTuple):
    operand: Storage
    groups: int
    pixels: int
    out_channels: int
    k_tiles: int

    def count_tiles(self, tile: TileConfig) -> int:
        tiles_m = ceil_div(self.pixels, tile.pixels)
        return self.groups * tiles_m * ceil_div(self.out_channels, tile.channels)


MMA_TILES = (
    TileConfig(256, 128, warps_m=4, warps_n=2, stages=3, min_blocks=1),
    TileConfig(256, 64, warps_m=4, warps_n=1, stages=2, min_blocks=2),
    TileConfig(128, 128, warps_m=2, warps_n=2, stages=3, min_blocks=2),
    TileConfig(128, 64, warps_m=2, warps_n=2, stages=3, min_blocks=3),
    TileConfig(128, 64, warps_m=2, warps_n=2, stages=2, min_blocks=3),  # Turing's largest.
    TileConfig(128, 32, warps_m=4, warps_n=1, stages=3, min_blocks=3),
    TileConfig(64, 64, warps_m=2, warps_n=2, stages=4, min_blocks=3),
    TileConfig(64, 32, warps_m=2, warps_n=2, stages=6, min_blocks=3),
    TileConfig(32, 32, warps_m=2, warps_n=2, stages=8, min_blocks=3),
)
WGMMA_TILES = (
    TileConfig(256, 128, warps_m=8, warps_n=1, stages=4, min_blocks=1, wgmma_depth=2),
    TileConfig(128, 256, warps_m=8, warps_n=1, stages=4, min_blocks=1, wgmma_depth=2),
    TileConfig(256, 64, warps_m=8, warps_n=1, stages=2, min_blocks=2, wgmma_depth=1),
    TileConfig(128, 128, warps_m=8, warps_n=1, stages=3, min_blocks=2, wgmma_depth=1),
    TileConfig(128, 64, warps_m=4, warps_n=1, stages=3, min_blocks=3, wgmma_depth=1),
    TileConfig(128, 64, warps_m=8, warps_n=1, stages=4, min_blocks=2, wgmma_depth=1),
    TileConfig(64, 128, warps_m=4, warps_n=1, stages=4, min_blocks=2, wgmma_depth=2),
    TileConfig(64, 64, warps_m=4, warps_n=1, stages=4, min_blocks=3, wgmma_depth=1),
    TileConfig(64, 64, warps_m=4, warps_n=1, stages=6, min_blocks=2, wgmma_depth=2),
    TileConfig(64, 32, warps_m=4, warps_n=1, stages=8, min_blocks=2, wgmma_depth=2),
)
# These have two sets of accumulators.
TF32X3_TILES = (
    TileConfig(128, 64, warps_m=4, warps_n=2, stages=3, min_blocks=2),
    TileConfig(128, 32, warps_m=4, warps_n=1, stages=3, min_blocks=2),
    TileConfig(64, 64, warps_m=2, warps_n=2, stages=4, min_blocks=2),
    TileConfig(64, 32, warps_m=2, warps_n=2, stages=6, min_blocks=2),
    TileConfig(32, 32, warps_m=2, warps_n=2, stages=8, min_blocks=3),
)


def list_tiles(operand: Storage, device: DeviceProperties) -> list[TileConfig]:
    """Return the tiles that `device` can run for `operand`."""
    tiles: tuple[TileConfig, ...] = TF32X3_TILES if operand is Storage.FLOAT32 else MMA_TILES
    if operand is not Storage.FLOAT32 and device.capability == _WGMMA_CAPABILITY:
        tiles += WGMMA_TILES
    return [tile for tile in tiles if tile.shared_bytes <= device.shared_memory_bytes]


def iter_candidates(
    problem: GemmProblem, device: DeviceProperties
) -> Iterator[tuple[TileConfig, int]]:
    """Yield each tile with each split-K count that still fits the device in one wave."""
    for tile in list_tiles(problem.operand, device):
        capacity = device.processor_count * tile.min_blocks
        for splits in _SPLITS:
            fits = splits * problem.count_tiles(tile) <= capacity and 2 * splits <= problem.k_tiles
            if splits == 1 or fits:
                yield tile, splits


class Costs(NamedTuple):
    """Nanoseconds on one multiprocessor of an H100. docs/gpu-performance.md has their origin."""

    mma: float
    """For each accumulator and K tile, as are the next two."""
    wgmma: float
    tf32x3: float
    load: float
    """For each row of a K tile that is copied to shared memory."""
    step: float
    """For each K tile: the barrier, and the issue of its instructions."""
    latency: float
    """Of a copy from global memory, which the prefetched stages share."""
    block: float
    """For each wave of blocks: the prologue, and filling the pipeline."""
    store: float
    """For each result."""
    split: float
    """For split-K: the fence and the counter."""
    reduce: float
    """For each partial sum that one thread reads."""
    serial: float
    """The fraction of a lone block's wgmma time that its copies do not overlap."""


COSTS = Costs(
    mma=0.0284,
    wgmma=0.0095,
    tf32x3=0.11,
    load=1.17,
    step=243,
    latency=700,
    block=2970,
    store=0.204,
    split=3000,
    reduce=49.4,
    serial=0.481,
)


def estimate_time(
    problem: GemmProblem,
    tile: TileConfig,
    splits: int,
    device: DeviceProperties,
    costs: Costs = COSTS,
) -> float:
    """Return the nanoseconds that the busiest multiprocessor takes."""
    block_count = ceil_div(problem.count_tiles(tile) * splits, device.processor_count)
    resident = min(
        tile.min_blocks, (device.shared_memory_bytes + 1024) // (tile.shared_bytes + 1024)
    )
    k_tiles = ceil_div(problem.k_tiles, splits)
    rate = costs.wgmma if tile.wgmma_depth else costs.mma
    if problem.operand is Storage.FLOAT32:
        rate = costs.tf32x3
    rows = min(tile.pixels, problem.pixels)
    multiply, load = rate * tile.pixels * tile.channels, costs.load * (rows + tile.channels)
    result_count = rows * min(tile.channels, problem.out_channels)
    store = costs.store * result_count * problem.operand.itemsize / 2
    # Blocks that share a multiprocessor hide each other's latency, but share its throughput.
    throughput_time = block_count * (k_tiles * math.hypot(multiply, load) + store)
    wait = costs.latency / (tile.stages - max(tile.wgmma_depth, 1))
    step = max(wait, costs.step + load + multiply * (costs.serial if tile.wgmma_depth == 2 else 1))
    latency_time = ceil_div(block_count, resident) * (costs.block + k_tiles * step + store)
    time = (throughput_time**4 + latency_time**4) ** 0.25
    if splits > 1:
        time += costs.split + costs.reduce * splits * result_count / tile.threads
    return float(time)


@lru_cache(maxsize=4096)
def select_tile(problem: GemmProblem, device: DeviceProperties) -> tuple[TileConfig, int]:
    """Return the tile and split-K count with the lowest estimated time."""
    candidates = iter_candidates(problem, device)
    return min(candidates, key=lambda choice: estimate_time(problem, choice[0], choice[1], device))

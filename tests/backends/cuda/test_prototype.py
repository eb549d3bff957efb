"""Checks against a prototype of the GEMM, whose float16 kernels gave right results on an H100.

Its text tests the simulator, and its machine code bounds that of the product's main loop.
"""

import re
import subprocess
from importlib import metadata

import numpy as np
import pytest
from numpy.lib.stride_tricks import sliding_window_view

from gpuweights.backends.cuda.header import format_wgmma
from gpuweights.backends.cuda.launchers.tensor_core import create_gemm_spec
from gpuweights.backends.cuda.tile_table import MMA_TILES, WGMMA_TILES, TileConfig
from gpuweights.core.arithmetic import ceil_div, round_up
from gpuweights.plan.views import Storage
from tests.simulated_gpu.kernels import Module
from tests.simulated_gpu.nvrtc import compile_source, compile_variant
from tests.support.cuda import make_integers
from tests.support.environment import get_shared_path, skip_or_fail

POINTERS = "x filters bias residual y partials counters"
INTEGERS = (
    "pixels height width channels out_height out_width out_channels padded_out_channels "
    "kernel_size stride pad k_tiles splits clustered gelu"
)
ARGUMENTS = np.dtype(
    [
        *((name, "u8") for name in POINTERS.split()),
        *((name, "i4") for name in INTEGERS.split()),
        ("lower_bound", "f4"),
    ],
    align=True,
)
# What the prototype uses beyond the product's subset of CUDA.
SIMULATOR_PRELUDE = """
#define KERNEL void
#define __builtin_assume(condition)
typedef _Float16 half;
struct alignas(8) float2 { float x, y; };
inline const void* __cluster_map_shared_rank(const void*, int) { sim::fail("no clusters"); }
namespace ptx {
inline void barrier_cluster_arrive_aligned() { sim::fail("no clusters"); }
inline void max_NaN_f32(float& a, float b) { max_NaN_f32(a, a, b); }
inline void wgmma_wait_group_sync_aligned() { wgmma_wait_group_sync_aligned(0); }
}
"""
REGISTERS_PER_PROCESSOR = 1 << 16


def format_prototype(tile, prelude):
    """Return the prototype's text, with the entry point `multiply` for `tile`."""
    text = get_shared_path("../prototypes/gpu/convolution.cu").read_text()
    wgmma = (
        f"INLINE void wgmma(half, float (&d)[{tile.channels // 8}][4], u64 a, u64 b) "
        f"{{ {format_wgmma(Storage.FLOAT16, tile.channels)} }}"
    )
    text = text.replace("#include <cuda_fp16.h>", prelude).replace('#include "wgmma.cuh"', wgmma)
    instruction = ("MMA", "WGMMA", "WGMMA_PIPELINED")[tile.wgmma_depth]
    sizes = f"{tile.pixels}, {tile.channels}, {tile.warps_m}, {tile.warps_n}, {tile.stages}"
    call = f"convolve<half, {instruction}, {sizes}>(p);"
    return f"{text}\nKERNEL multiply(const __grid_constant__ Conv p) {{ {call} }}\n"


def build_for_simulator(tile):
    text = format_prototype(tile, SIMULATOR_PRELUDE)
    # The simulator translates an instruction from one string literal, so this macro is expanded.
    macro = re.search(r"#define MMA_ASM\(kind\) (.*\\\n.*)\n", text)
    statement = macro[1].replace("\\\n", "")
    text = re.sub(
        r'MMA_ASM\("(.+?)"\)',
        lambda use: statement.replace('" kind "', use[1]),
        text.replace(macro[0], ""),
    )
    return Module(re.sub(r"\bshared\b(?![:.])", "dynamic_shared", text))


@pytest.mark.parametrize(
    ("tile", "splits"),
    [
        (TileConfig(64, 64, warps_m=2, warps_n=2, stages=4, min_blocks=3), 1),
        (TileConfig(128, 64, warps_m=8, warps_n=1, stages=4, min_blocks=2, wgmma_depth=1), 1),
        (TileConfig(64, 32, warps_m=4, warps_n=1, stages=8, min_blocks=2, wgmma_depth=2), 3),
    ],
    ids=["mma", "wgmma", "pipelined-wgmma-split-k"],
)
def test_simulator_runs_prototype_exactly(tile, splits):
    x, filters = make_integers(2, 9, 11, 72).astype("f2"), make_integers(40, 3, 3, 72).astype("f2")
    windows = sliding_window_view(np.pad(x, [(0, 0), (1, 1), (1, 1), (0, 0)]), (3, 3), (1, 2))
    bias = make_integers(256)
    expected = np.einsum("nhwcij,oijc->nhwo", windows, filters, dtype="f8") + bias[:40]

    gemm_k, pixel_count = filters[0].size, x[..., 0].size
    padded = np.zeros((256, round_up(gemm_k, 64)), "f2")
    padded[:40, :gemm_k] = filters.reshape(40, gemm_k)
    block_count = ceil_div(pixel_count, tile.pixels) * ceil_div(40, tile.channels) * splits
    buffers = {
        "x": x,
        "filters": padded.reshape(256, -1, 64).swapaxes(0, 1).copy(),
        "bias": bias,
        "y": np.full(expected.shape, np.nan, "f2"),
        "partials": np.empty(block_count * tile.pixels * tile.channels, "f4"),
        "counters": np.zeros(block_count, "i4"),
    }
    fields = {name: array.ctypes.data for name, array in buffers.items()} | {
        **{"pixels": pixel_count, "height": 9, "width": 11, "out_height": 9, "out_width": 11},
        **{"channels": 72, "out_channels": 40, "padded_out_channels": 256},
        **{"kernel_size": 3, "stride": 1, "pad": 1, "splits": splits, "lower_bound": -np.inf},
        "k_tiles": len(buffers["filters"]),
    }
    arguments = np.zeros((), ARGUMENTS)
    for name, value in fields.items():
        arguments[name] = value
    shape = block_count, 1, 1, tile.threads, 1, 1, tile.shared_bytes, False
    build_for_simulator(tile).launch("multiply", shape, arguments.tobytes(), 2)
    np.testing.assert_array_equal(buffers["y"], expected)


def count_main_loop_instructions(cubin, directory):
    """Return the length of the innermost loop that holds every tensor-core instruction."""
    try:
        (program,) = (x for x in metadata.files("nvidia-cuda-nvdisasm") if x.name == "nvdisasm")
    except metadata.PackageNotFoundError:
        skip_or_fail("needs nvidia-cuda-nvdisasm")
    (path := directory / "kernel.cubin").write_bytes(cubin)
    listing = subprocess.check_output([program.locate(), "--print-code", path], text=True)
    instructions, labels, loops = [], {}, []
    for label, instruction in re.findall(r"^(\.L\w+):|^\s+/\*\w+\*/(.*);", listing, re.MULTILINE):
        if label:
            labels[label] = len(instructions)
            continue
        instructions.append(instruction)
        if (branch := re.search(r"BRA.*\((\.L\w+)\)", instruction)) and branch[1] in labels:
            loops.append(range(labels[branch[1]], len(instructions)))
    products = [index for index, text in enumerate(instructions) if re.search(r"HG?MMA", text)]
    return min(len(loop) for loop in loops if products[0] in loop and products[-1] in loop)


@pytest.mark.parametrize("tile", MMA_TILES + WGMMA_TILES, ids=lambda x: "-".join(map(str, x)))
def test_main_loop_is_at_most_15_percent_longer_than_prototype(tile, tmp_path):
    actual = compile_variant(create_gemm_spec(Storage.FLOAT16, tile), 90)
    bounds = f"__launch_bounds__({tile.threads}, {tile.min_blocks})"
    prelude = f'#include <cuda_fp16.h>\n#define KERNEL extern "C" __global__ void {bounds}'
    (header,) = (x for x in metadata.files("nvidia-cuda-runtime") if x.name == "cuda_fp16.h")
    options = "--std=c++17", "-default-device", "-arch=sm_90a", f"-I{header.locate().parent}"
    reference = compile_source(format_prototype(tile, prelude), 90, options)
    counts = [count_main_loop_instructions(x.cubin, tmp_path) for x in (actual, reference)]
    assert counts[0] <= 1.15 * counts[1]
    register_count = round_up(actual.usage["multiply"].registers, 8) * tile.threads
    assert register_count * tile.min_blocks <= REGISTERS_PER_PROCESSOR

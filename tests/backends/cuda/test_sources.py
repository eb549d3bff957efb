"""The first layer of GPU testing: NVRTC compiles the kernels for real GPUs."""

import re

import pytest

from gpuweights.backends.cuda import sources
from gpuweights.backends.cuda.backend import get_operand_types
from gpuweights.backends.cuda.launchers.attention import create_attention_spec
from gpuweights.backends.cuda.launchers.elementwise import create_elementwise_spec
from gpuweights.backends.cuda.launchers.gather import create_byte_gather_spec
from gpuweights.backends.cuda.launchers.launch import create_spec
from gpuweights.backends.cuda.launchers.normalization import (
    create_normalization_spec,
    create_softmax_spec,
)
from gpuweights.backends.cuda.launchers.reduction import create_reduction_spec
from gpuweights.backends.cuda.launchers.tensor_core import create_gemm_spec
from gpuweights.backends.cuda.precompile import iter_kernel_specs
from gpuweights.backends.cuda.sources import KernelSpec
from gpuweights.backends.cuda.tile_table import list_tiles
from gpuweights.plan.opcodes import Activation, PoolingMode
from gpuweights.plan.views import Storage
from tests.simulated_gpu.nvrtc import compile_source, compile_variant
from tests.support.cuda import H100, Properties

# KiB of shared memory that a block may have, by compute capability.
SHARED_MEMORY = {61: 48, 70: 96, 72: 96, 75: 64, 80: 163, 86: 99, 87: 163, 89: 99, 90: 227}
SHARED_MEMORY |= {100: 227, 120: 99}
CUDA_12_CAPABILITIES = (61, 70, 72, 87)  # Pascal, Volta, and Jetson Xavier and Orin.


def get_device(capability):
    nbytes = SHARED_MEMORY[capability] << 10
    return Properties(capability=capability, processor_count=80, shared_memory_bytes=nbytes)


def list_specs(capability):
    """Return a variant of every kernel file that the device can run, at its most demanding."""
    device = get_device(capability)
    operands = list(get_operand_types(device).values())
    storage = Storage.FLOAT16 if operands else Storage.FLOAT32
    types, vector_width = (storage, storage), 16 // storage.itemsize
    window = {"MODE": PoolingMode.DEPTHWISE, "KERNEL_SIZE": 3, "STRIDE": 2, "ROWS": 4}
    window["ACTIVATION"] = Activation.GELU_ERF
    specs = [
        create_spec("pooling.cu", "pool", *types, 128, VECTOR_WIDTH=vector_width, **window),
        create_spec("resize.cu", "resize", *types, VECTOR_WIDTH=vector_width, IS_LINEAR=True),
        create_softmax_spec(*types, vector_count=0, is_logarithmic=False),
        create_normalization_spec(*types, vector_count=8),
        create_spec("reduction.cu", "reduce_1", *types),
        create_spec("gather.cu", "gather", *types, VECTOR_WIDTH=vector_width),
        create_spec("group_norm.cu", "normalize_groups", *types, 1024, VECTOR_WIDTH=vector_width),
        *iter_kernel_specs(device),
    ]
    if operands:
        head_size = 80 if capability == 75 else 160
        masks = {"has_mask": True, "has_condition": True}
        specs.append(create_attention_spec(storage, Storage.FLOAT32, head_size, **masks))
    return list({spec.file: spec for spec in reversed(specs)}.values())


def assert_compiles_cleanly(spec, capability, cuda_version=13):
    compiled = compile_variant(spec, capability, cuda_version)
    local_bytes = {name: usage.local_bytes for name, usage in compiled.usage.items()}
    assert local_bytes == dict.fromkeys(
        sources.list_kernel_names(sources.read_source(spec.file)), 0
    ), spec
    assert "C7515" not in compiled.log  # wgmma was serialized.


def test_every_kernel_file_is_compiled():
    files = {
        str(path.relative_to(sources.KERNEL_DIRECTORY))
        for path in sources.KERNEL_DIRECTORY.rglob("*.cu")
    }
    assert {spec.file for spec in list_specs(90)} == files


@pytest.mark.parametrize("capability", [*CUDA_12_CAPABILITIES, 75, 80, 90, 120])
def test_kernels_compile_without_local_memory(capability):
    for spec in list_specs(capability):
        assert_compiles_cleanly(spec, capability, 12 if capability in CUDA_12_CAPABILITIES else 13)


@pytest.mark.parametrize(("capability", "cuda_version"), [(61, 12), (90, 13)])
def test_integer_variants_compile_without_local_memory(capability, cuda_version):
    for spec in (
        create_elementwise_spec(4, Storage.FLOAT32, narrow_type=None),
        create_elementwise_spec(4, Storage.INT64, narrow_type=None),
        create_reduction_spec("reduce_1", Storage.INT64, Storage.INT64),
        create_byte_gather_spec(4),
    ):
        assert_compiles_cleanly(spec, capability, cuda_version)


@pytest.mark.parametrize("capability", [75, 80, 86, 89, 90, 100, 120])
def test_every_tile_compiles_without_spills(capability):
    device = get_device(capability)
    operands = get_operand_types(device)
    for operand in filter(None, map(operands.get, ["fp16", "fp32"])):
        for tile in list_tiles(operand, device):
            assert_compiles_cleanly(create_gemm_spec(operand, tile), capability)


@pytest.mark.parametrize("cuda_version", [12, 13])
def test_wgmma_target_overrides_cupys(cuda_version):
    tile = next(tile for tile in list_tiles(Storage.TFLOAT32, H100) if tile.wgmma_depth)
    ptx = compile_variant(create_gemm_spec(Storage.TFLOAT32, tile), 90, cuda_version).ptx
    assert ".target sm_90a" in ptx
    assert "wgmma.mma_async" in ptx


def test_compile_source_reports_local_memory():
    text = """extern "C" __global__ void k(int* p) {
      int a[99]; for (int i = 0; i < 99; i++) a[p[i]] = i; *p = a[*p]; }"""
    assert compile_source(text, 90).usage["k"].local_bytes >= 396


@pytest.mark.parametrize("file", ["decode/hex_fixed.cu", "decode/hex_tokens.cu"])
def test_text_is_read_in_16_byte_loads(file):
    assert re.search(r"ld(\.global)?\.v4\.[ub]32", compile_variant(KernelSpec(file, ""), 90).ptx)

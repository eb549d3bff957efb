"""The simulator's asynchronous instructions expose a missing wait in the runner's kernels."""

import pytest

from gpuweights.backends.cuda import runtime, tile_table
from tests.support.cuda import make_integers
from tests.support.environment import run_python
from tests.support.graphs import assert_matches_onnxruntime

MMA_TILE = tile_table.TileConfig(32, 32, warps_m=2, warps_n=2, stages=3, min_blocks=1)
WGMMA_TILE = MMA_TILE._replace(pixels=128, warps_m=8, warps_n=1, wgmma_depth=2)


def check_product(set_attribute, tile, old="", new=""):
    """Run a product of eight K tiles, with `old` replaced by `new` in tensor_core.cu."""
    source = runtime.compiler.read_source
    assert old in source("gemm/tensor_core.cu")
    set_attribute(runtime.compiler, "_kernels", {})
    set_attribute(runtime.compiler, "read_source", lambda file: source(file).replace(old, new))
    set_attribute(tile_table, "select_tile", lambda *_: (tile, 1))
    x, weights = make_integers(128, 512), make_integers(512, 32)
    assert_matches_onnxruntime(
        "cuda", lambda add, x: add("MatMul", x, weights), x, tolerance=0, precision="fp16"
    )


@pytest.mark.parametrize(
    ("tile", "old", "new"),
    [
        (MMA_TILE, "wait_for_copies<PREFETCH_STAGES - 1>", "wait_for_copies<PREFETCH_STAGES>"),
        (MMA_TILE, "% 32;\n    __syncthreads();", "% 32;"),
        (WGMMA_TILE, "(WGMMA_DEPTH == 2 ? 2 : 1)", "1"),
        (WGMMA_TILE, '::"n"(0)', '::"n"(1)'),
    ],
    ids=["copy-wait", "barrier", "stage-reuse", "final-wgmma-wait"],
)
def test_missing_wait_gives_wrong_result(tile, old, new, simulator, monkeypatch):
    with monkeypatch.context() as patch:
        check_product(patch.setattr, tile)
    with pytest.raises(AssertionError, match="Not equal to tolerance"):
        check_product(monkeypatch.setattr, tile, old, new)


def test_kernel_that_ignores_the_previous_one_aborts(simulator):
    code = """
        from tests.simulated_gpu.bindings import install
        install()
        from tests.backends.cuda.test_gemm_faults import MMA_TILE, check_product
        check_product(setattr, MMA_TILE, "  wait_for_previous_kernel();\\n#pragma", "#pragma")
    """
    assert "never waited for the previous kernel" in run_python(code, check=False).stderr

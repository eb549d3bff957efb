"""CuPy's disk cache, when another user fills it or when it cannot be written."""

from tests.support.environment import run_python

PREAMBLE = """
    import os, shutil
    from tests.simulated_gpu.bindings import install
    install()
    del os.environ["CUPY_CACHE_IN_MEMORY"]
    import gpuweights as gw, numpy as np
"""


def test_model_runs_when_cache_cannot_be_written(simulator, tmp_path):
    code = """
    from tests.support.graphs import create_model, build_graph
    graph = build_graph(lambda add, x: add("Neg", x), x := np.arange(3, dtype="f4"))
    model = create_model(graph, "cuda")
    shutil.rmtree(os.environ["CUPY_CACHE_DIR"], ignore_errors=True)
    open(os.environ["CUPY_CACHE_DIR"], "w").close()  # Even root cannot write below a file.
    print(model(x).get().tolist(), "CUPY_CACHE_IN_MEMORY" in os.environ)
    """
    output = run_python(PREAMBLE + code, CUPY_CACHE_DIR=tmp_path / "cache").stdout
    assert output.strip() == "[-0.0, -1.0, -2.0] False"


def test_warmed_entries_are_readable_by_other_users(simulator, tmp_path):
    code = """
    from gpuweights.backends.cpu import precompile as cpu_precompile
    from gpuweights.backends.cuda import precompile
    from gpuweights.backends.cuda.sources import KernelSpec
    cpu_precompile.precompile_kernels = lambda: None
    precompile.iter_kernel_specs = lambda gpu: [KernelSpec("decode/scatter.cu", "scatter")]
    gw.devices(warm=True)
    """
    tmp_path.chmod(0o755)
    run_python(PREAMBLE + code, CUPY_CACHE_DIR=tmp_path)
    assert {entry.stat().st_mode & 0o777 for entry in tmp_path.iterdir()} == {0o644}

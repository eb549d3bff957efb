"""The cache of compiled CPU kernels: in any state, it costs at most a compilation."""

import platform
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.environment import run_python

LOAD = """
    import sys, gpuweights
    print(gpuweights.load(b"1\\nw 9" + b" 3fc00000" * 9)["w"].sum(), "numba" in sys.modules)
"""


def load_compiles(cache_directory, **environment):
    """Load a file in a new process, and return whether that compiled a kernel."""
    result = run_python(LOAD, GPUWEIGHTS_CACHE_DIR=cache_directory, **environment)
    total, has_imported_numba = result.stdout.split()
    assert total == "13.5"
    return has_imported_numba == "True"


@pytest.fixture(scope="module")
def concurrently_filled_cache(tmp_path_factory):
    directory = tmp_path_factory.mktemp("cache")
    with ThreadPoolExecutor(8) as pool:
        assert any(list(pool.map(load_compiles, [directory] * 8)))
    return directory


@pytest.fixture
def warm_cache(concurrently_filled_cache, tmp_path):
    for entry in concurrently_filled_cache.iterdir():
        (tmp_path / entry.name).write_bytes(entry.read_bytes())
    return tmp_path


def test_code_cache_supports_concurrent_writers(warm_cache):
    assert not load_compiles(warm_cache)
    assert not list(warm_cache.glob("*.partial"))


def test_code_cache_recompiles_corrupt_entries(warm_cache):
    first, second, _ = sorted(warm_cache.iterdir())
    second.write_bytes(first.read_bytes())
    first.write_bytes(first.read_bytes()[:-100])
    assert load_compiles(warm_cache)
    assert not load_compiles(warm_cache)


def test_unwritable_code_cache_compiles(tmp_path):
    (tmp_path / "file").touch()
    assert load_compiles(tmp_path / "file" / "cache", NUMBA_DISABLE_JIT=1)


@pytest.mark.skipif(platform.machine() != "x86_64", reason="names an x86 processor")
def test_code_cache_recompiles_for_another_processor(warm_cache):
    assert load_compiles(warm_cache, NUMBA_CPU_NAME="x86-64")

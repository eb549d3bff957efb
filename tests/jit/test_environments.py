"""The CPU back end in restricted or unusual process environments."""

import os
import platform
import stat

import pytest

from gpuweights.backends.cpu.precompile import precompile_kernels
from gpuweights.jit import cache
from tests.support.environment import DEMO, run_python

# 0x3fc00000 is 1.5.
LOAD = """
    import gpuweights as gw
    try:
        print(gw.load(b"1\\nw 9" + b" 3fc00000" * 9)["w"].sum())
    except gw.DeviceError as error:
        print(error)
"""
DENY_WRITE_EXECUTE = """
    import ctypes
    PR_SET_MDWE, PR_MDWE_REFUSE_EXEC_GAIN = 65, 1
    if ctypes.CDLL(None).prctl(PR_SET_MDWE, PR_MDWE_REFUSE_EXEC_GAIN, 0, 0, 0):
        raise SystemExit(print("unsupported"))
"""
CLASSIFY = f"""
    import numpy as np, gpuweights as gw
    from gpuweights.tools.demo import load_sample_digits
    samples = np.load("{DEMO / "digits.npz"}")
    digits, expected = load_sample_digits()[0], samples["pytorch_probabilities"]
    model = gw.load_model("{DEMO / "lenet5.wts"}", arch="lenet5-max", threads=2)
    print(abs(model(digits) - expected).max() < 1e-5)
"""


def run_with_mdwe(code, **environment):
    output = run_python(DENY_WRITE_EXECUTE + code, **environment).stdout.strip()
    if output == "unsupported":
        pytest.skip("PR_SET_MDWE needs Linux 6.3")
    return output


@pytest.fixture(scope="module")
def warm_cache(tmp_path_factory):
    """A cache that a process with default settings has filled by running `LOAD`."""
    directory = tmp_path_factory.mktemp("warm") / "cache"
    run_python(LOAD, GPUWEIGHTS_CACHE_DIR=directory)
    return directory


@pytest.mark.skipif(platform.machine() != "x86_64", reason="only x86-64 links without LLVM")
def test_mdwe_runs_cached_kernels():
    run_python(CLASSIFY)
    assert run_with_mdwe(CLASSIFY) == "True"


def test_mdwe_with_cold_cache_raises_device_error(tmp_path):
    assert "devices --warm" in run_with_mdwe(LOAD, GPUWEIGHTS_CACHE_DIR=tmp_path)


def test_mdwe_with_llvm_linker_raises_device_error(warm_cache):
    use_llvm = """
    from gpuweights.jit import linker
    linker._link_without_llvm = lambda code, symbol: 0
    """
    assert "PR_SET_MDWE" in run_with_mdwe(use_llvm + LOAD, GPUWEIGHTS_CACHE_DIR=warm_cache)


@pytest.mark.parametrize(
    "settings",
    [
        "BOUNDSCHECK=1 DEBUGINFO=1 EXTEND_VARIABLE_LIFETIMES=1 DEBUG_JIT=1 JIT_COVERAGE=1",
        "OPT=0 ENABLE_AVX=0 LOOP_VECTORIZE=0 DISABLE_JIT=1 ENABLE_PROFILING=1",
    ],
)
def test_numba_settings_do_not_affect_kernels_and_are_restored(settings, tmp_path):
    environment = dict(f"NUMBA_{setting}".split("=") for setting in settings.split())
    code = f"""
    import numba
    before = dict(vars(numba.config))
    {LOAD}
    print(before == vars(numba.config))
    """
    result = run_python(code, GPUWEIGHTS_CACHE_DIR=tmp_path, **environment)
    assert result.stdout.split() == ["13.5", "True"]


@pytest.mark.parametrize(
    ("umask", "directory_mode", "file_mode"),
    [(0o022, 0o755, 0o644), (0, 0o755, 0o644), (0o077, 0o700, 0o600)],
)
def test_cache_is_readable_but_not_writable_by_others(
    umask, directory_mode, file_mode, tmp_path, monkeypatch
):
    monkeypatch.setenv("GPUWEIGHTS_CACHE_DIR", str(directory := tmp_path / "cache"))
    previous_umask = os.umask(umask)
    try:
        cache.get_or_create_entry("name", "key", lambda: b"content")
    finally:
        os.umask(previous_umask)
    modes = [stat.S_IMODE(path.stat().st_mode) for path in (directory, *directory.iterdir())]
    assert modes == [directory_mode, file_mode]


@pytest.mark.parametrize(
    "environment",
    [{}, {"XDG_CACHE_HOME": "relative"}, {"GPUWEIGHTS_CACHE_DIR": "~/cache"}],
    ids=str,
)
def test_missing_home_creates_nothing(environment, tmp_path, monkeypatch):
    def fail_lookup(uid):
        raise KeyError(uid)

    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("pwd.getpwuid", fail_lookup)
    for name in ("HOME", "XDG_CACHE_HOME", "GPUWEIGHTS_CACHE_DIR"):
        monkeypatch.delenv(name, raising=False)
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    assert cache.get_or_create_entry("name", "key", lambda: b"content") == b"content"
    with pytest.raises(OSError, match="set GPUWEIGHTS_CACHE_DIR"):
        precompile_kernels()
    assert not list(tmp_path.iterdir())


def test_cache_directory_expands_tilde(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    monkeypatch.setenv("GPUWEIGHTS_CACHE_DIR", "~/kernels")
    assert cache.get_cache_directory() == tmp_path / "kernels"


def test_model_runs_when_no_thread_can_start():
    exceed_address_space = """
    import threading
    threading.stack_size(1 << 60)
    """
    report = """
    from gpuweights.backends.cpu import thread_pool
    pool = thread_pool._get_pool()
    print(pool._affinity_key is not None, threading.active_count(), pool._requests.qsize())
    """
    output = run_python(exceed_address_space + CLASSIFY + report).stdout
    # The result is correct, a worker was requested, none started, and no call stays queued.
    assert output.split() == ["True", "True", "1", "0"]

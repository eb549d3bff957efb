"""The simulated GPU can fail: each fault is planted in a child process, and must be caught."""

import signal

import pytest

from tests.support.environment import run_python

SCRIPT = """
    from tests.simulated_gpu.bindings import install
    install()
    import gpuweights as gw
    from gpuweights.backends.cuda import staging
    from gpuweights.backends.cuda.runtime import compiler
    from tests.support import wts_text
    from tests.support.assertions import assert_tensors_identical
    from tests.support.inputs import make_random_bits

    def edit_kernel(old, new):
        source = compiler.read_source
        assert old in source("decode/hex_fixed.cu")
        compiler.read_source = lambda file: source(file).replace(old, new)

    {fault}
    print("planted", flush=True)
    tensors = dict(w=make_random_bits({element_count}))
    actual = gw.load(wts_text.encode_wts(tensors), device="cuda", route="device", threads=1)
    assert_tensors_identical(actual, tensors)
"""


def run_with_fault(fault, element_count=5000):
    process = run_python(SCRIPT.format(fault=fault, element_count=element_count), check=False)
    assert "planted" in process.stdout, process.stderr
    return process


def test_simulator_accepts_correct_kernel(simulator):
    assert run_with_fault("", 1_500_000).returncode == 0


def test_simulator_detects_missing_barrier(simulator):
    assert (
        "the GPU rejected text that the CPU accepts"
        in run_with_fault('edit_kernel("__syncthreads();", "")').stderr
    )


def test_simulator_detects_missing_event_wait(simulator):
    process = run_with_fault("staging.Slot.wait = lambda self: None", 1_500_000)
    assert "Arrays are not equal" in process.stderr


@pytest.mark.parametrize(
    "fault",
    [
        'edit_kernel("= text[i];", "= text[i + 4096];")',
        'edit_kernel("[first / 4] = make_uint4", "[first / 4 + 16] = make_uint4")',
    ],
    ids=["read", "write"],
)
def test_simulator_detects_out_of_bounds_access(fault, simulator):
    assert run_with_fault(fault).returncode == -signal.SIGSEGV


def test_simulator_detects_misaligned_vector_load(simulator):
    assert (
        "misaligned"
        in run_with_fault('edit_kernel("+ segment.text)", "+ segment.text + 4)")').stderr
    )

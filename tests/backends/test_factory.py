"""The selection of the device and of the route."""

import itertools
import logging

import pytest

import gpuweights as gw
from gpuweights.backends.cuda import runtime
from gpuweights.backends.cuda.routing import select_route
from gpuweights.transfer.records import Encoding
from tests.support.environment import DEMO, run_python


def get_auto_route(**options):
    defaults = {"encoding": Encoding.HEX_FIXED, "nbytes": 1 << 30, "threads": 1, "capability": 90}
    return select_route("auto", **defaults | options)[0]


@pytest.mark.parametrize("encoding", [Encoding.HEX_FIXED, Encoding.HEX_TOKENS])
@pytest.mark.parametrize("capability", [75, 80, 90])
def test_auto_route_changes_once_from_device_to_host_as_threads_increase(encoding, capability):
    options = {"encoding": encoding, "capability": capability}
    routes = [get_auto_route(threads=count, **options) for count in range(1, 257)]
    assert [route for route, _ in itertools.groupby(routes)] == ["device", "host"]


@pytest.mark.parametrize(
    "options", [{"nbytes": None}, {"nbytes": 1000}, {"encoding": Encoding.RAW}]
)
def test_auto_route_is_host_for_streams_small_results_and_binary_data(options):
    assert (get_auto_route(), get_auto_route(**options)) == ("device", "host")


@pytest.mark.parametrize(("route", "launch_count"), [("device", 1), ("host", 0)])
def test_explicit_route_decides_whether_a_kernel_decodes(route, launch_count, simulator):
    gw.load(DEMO / "lenet5.wts", device="cuda", route=route)
    assert simulator.counts["launches"] == launch_count


def test_auto_device_skips_gpu_that_nvrtc_cannot_target(simulator, monkeypatch, caplog):
    monkeypatch.setattr(
        runtime.select_gpu(None), "capability", 37
    )  # Kepler, which CUDA 12 dropped.
    with caplog.at_level(logging.DEBUG, "gpuweights"):
        actual = gw.load(DEMO / "lenet5.wts", device="auto")
    assert type(actual["fc1.bias"]).__module__ == "numpy"
    assert "sm_37" in caplog.text
    assert type(gw.load(DEMO / "lenet5.wts", device="cuda")["fc1.bias"]).__module__ == "cupy"


def test_auto_device_falls_back_if_nvrtc_does_not_load(simulator, monkeypatch):
    def fail():
        raise RuntimeError("libnvrtc.so.13: cannot open shared object file")

    monkeypatch.setattr("cupy.cuda.nvrtc.getSupportedArchs", fail)
    assert type(gw.load(DEMO / "lenet5.wts", device="auto")["fc1.bias"]).__module__ == "numpy"


@pytest.mark.gpu
def test_auto_device_and_route_are_logged_with_reasons(caplog):
    with caplog.at_level(logging.DEBUG, "gpuweights"):
        actual = gw.load(DEMO / "lenet5.wts", device="auto")
    assert type(actual["fc1.bias"]).__module__ == "cupy"
    assert "device cuda:0" in caplog.text
    assert "route host: the result is small enough" in caplog.text


@pytest.mark.parametrize(
    ("setup", "hint"), [("sys.modules['cupy'] = None", "cuda13"), ("", "CUDA is unavailable")]
)
def test_missing_gpu_falls_back_for_auto_and_raises_for_cuda(setup, hint):
    code = f"""
        import sys, gpuweights as gw
        {setup}
        print(type(gw.load(b"1\\nw 1 00000000", device="auto")["w"]).__module__)
        gw.load(b"1\\nw 1 00000000", device="cuda")
    """
    process = run_python(code, check=False, CUDA_VISIBLE_DEVICES="")
    assert process.stdout.strip() == "numpy"
    assert "DeviceError" in process.stderr.splitlines()[-1]
    assert hint in process.stderr.splitlines()[-1]

"""Chooses the GPU that the suite runs on, and gives tests their devices."""

import os
import re
from functools import cache
from importlib.util import find_spec

import pytest
from hypothesis import HealthCheck, settings

from tests.support.gpu_selection import select_gpu

pytest.register_assert_rewrite("tests.support.assertions")

settings.register_profile(
    "quick",
    derandomize=True,
    deadline=None,
    database=None,
    max_examples=60,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("quick")

GPU = pytest.mark.gpu
_SIMULATOR = pytest.StashKey()
_get_gpu_kind = cache(select_gpu)
# The test extra omits these on Python 3.15.
_MISSING_LIBRARY = re.compile(r"No module named \W+(h5py|mat73|onnxruntime|pymatreader)\b")


def pytest_configure(config):
    if _get_gpu_kind() == "simulated":
        from tests.simulated_gpu.bindings import install

        config.stash[_SIMULATOR] = install()


def pytest_report_header():
    return f"gpu: {_get_gpu_kind()}"


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    """Outside CI, skip a test that reached an omitted library through a file or a benchmark."""
    report = yield
    if report.failed and not os.environ.get("CI"):
        match = _MISSING_LIBRARY.search(report.longreprtext + report.capstdout + report.capstderr)
        if match and not find_spec(match[1]):
            report.outcome = "skipped"
            report.longrepr = str(item.path), item.location[1] + 1, f"needs {match[1]}"
    return report


@pytest.fixture
def simulator(request):
    """The simulated GPU, with its counters cleared. Its settings are restored afterwards."""
    if _SIMULATOR not in request.config.stash:
        pytest.skip("needs the simulated GPU, and this run has a real one")
    simulator = request.config.stash[_SIMULATOR]
    simulator.counts.clear()
    settings_before = simulator.eager, simulator.warp_order, simulator.capacity
    yield simulator
    simulator.eager, simulator.warp_order, simulator.capacity = settings_before


@pytest.fixture(scope="session", params=["cpu", pytest.param("cuda", marks=GPU)])
def device(request):
    return request.param


@pytest.fixture(
    scope="session",
    params=[
        pytest.param({"device": "cpu"}, id="cpu"),
        pytest.param({"device": "cuda", "route": "device"}, id="cuda-device", marks=GPU),
        pytest.param({"device": "cuda", "route": "host"}, id="cuda-host", marks=GPU),
    ],
)
def route(request):
    """The arguments of `load` for each device and route."""
    return request.param


@pytest.fixture
def guard_pages(monkeypatch):
    from tests.support import guard_pages

    guard_pages.install_guard_pages(monkeypatch.setattr)

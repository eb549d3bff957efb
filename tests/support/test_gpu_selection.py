"""The suite uses the simulator only on a machine without a GPU, or on request."""

import pytest

from tests.support.gpu_selection import VARIABLE, select_gpu

FAILING_PROBE = "raise RuntimeError('cudaErrorInsufficientDriver')"


@pytest.fixture
def root_with_gpu(tmp_path, monkeypatch):
    monkeypatch.delenv(VARIABLE, raising=False)
    (tmp_path / "dev").mkdir()
    (tmp_path / "dev" / "nvidia3").touch()
    return tmp_path


def test_select_gpu_rejects_unusable_gpu(root_with_gpu):
    with pytest.raises(pytest.UsageError, match=r"(?s)nvidia3 exists.*cudaErrorInsufficientDriver"):
        select_gpu(root_with_gpu, FAILING_PROBE)


def test_select_gpu_uses_working_gpu(root_with_gpu):
    assert select_gpu(root_with_gpu, "pass") == "real"


def test_select_gpu_simulates_without_gpu(root_with_gpu):
    (root_with_gpu / "dev" / "nvidia3").unlink()
    assert select_gpu(root_with_gpu, FAILING_PROBE) == "simulated"


def test_select_gpu_validates_variable(root_with_gpu, monkeypatch):
    monkeypatch.setenv(VARIABLE, "simulated")
    assert select_gpu(root_with_gpu, FAILING_PROBE) == "simulated"
    monkeypatch.setenv(VARIABLE, "simulator")
    with pytest.raises(pytest.UsageError, match="real or simulated"):
        select_gpu(root_with_gpu)

"""Decides whether the suite uses a real GPU or the simulator."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

VARIABLE = "GPUWEIGHTS_TEST_GPU"
# Evidence of a GPU that does not depend on CuPy: on a PC, on Jetson, and in WSL.
_DRIVER_FILES = ("dev/nvidia[0-9]*", "dev/nvgpu", "dev/nvhost-gpu", "usr/lib/wsl/lib/libcuda.so*")
_PROBE = "import cupy; assert cupy.cuda.runtime.getDeviceCount()"


def select_gpu(root=Path("/"), probe=_PROBE):
    """Return "real" or "simulated".

    Raises:
        pytest.UsageError: there is a GPU under `root`, but the code `probe` fails. The simulator
            would hide that.
    """
    if kind := os.environ.get(VARIABLE):
        if kind not in ("real", "simulated"):
            raise pytest.UsageError(f"{VARIABLE} must be real or simulated, not {kind!r}")
        return kind
    # Initializing CUDA in this process would prevent installing the simulator.
    done = subprocess.run([sys.executable, "-c", probe], capture_output=True, text=True)
    if done.returncode == 0:
        return "real"
    if files := [path for pattern in _DRIVER_FILES for path in root.glob(pattern)]:
        raise pytest.UsageError(
            f"{files[0]} exists, but CuPy cannot use a GPU. Repair that, or set "
            f"{VARIABLE}=simulated.\n{done.stderr}"
        )
    return "simulated"

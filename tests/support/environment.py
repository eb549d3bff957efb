"""Paths, optional requirements and child processes."""

import importlib
import os
import subprocess
import sys
import textwrap
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
DATA = ROOT / "tests" / "data"
SHARED = Path(os.environ.get("GPUWEIGHTS_TEST_DATA") or ROOT.parent / "shared" / "data")
DEMO = ROOT / "gpuweights" / "demo"


def skip_or_fail(reason):
    if os.environ.get("CI"):
        pytest.fail(reason)
    pytest.skip(reason, allow_module_level=True)


def get_shared_path(path):
    """Return a path in the directory of external test data."""
    if not SHARED.is_dir():
        skip_or_fail(f"needs the external test data at {SHARED}")
    return SHARED / path


def list_shared_names(pattern):
    """Return a parameter for each matching file. If none match, one remains to skip or fail."""
    return sorted(str(path.relative_to(SHARED)) for path in SHARED.glob(pattern)) or ["absent"]


def import_or_skip(module):
    """Import an optional module."""
    try:
        return importlib.import_module(module)
    except ImportError:
        return skip_or_fail(f"needs {module}")


def run_python(code, *arguments, check=True, timeout=300, **environment):
    """Run code in a new interpreter that imports this checkout."""
    process = subprocess.run(
        [sys.executable, "-c", textwrap.dedent(code), *map(str, arguments)],
        cwd=ROOT,
        env={**os.environ, **{name: str(value) for name, value in environment.items()}},
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    assert not (check and process.returncode), process.stderr
    return process

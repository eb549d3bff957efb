"""The public names, the direction of imports, and what importing starts."""

import shutil

import pytest

import gpuweights as gw
from tests.support.environment import DEMO, ROOT, import_or_skip, run_python


def lint_imports(directory):
    """Check the package in `directory` against the import contracts of `pyproject.toml`."""
    import_or_skip("importlinter")
    code = """
        import os, sys
        from importlinter.cli import lint_imports
        os.chdir(sys.argv[1])
        sys.exit(lint_imports(config_filename=sys.argv[2], no_cache=True))
    """
    return run_python(code, directory, ROOT / "pyproject.toml", check=False, COLUMNS=200)


def test_imports_follow_contracts():
    process = lint_imports(ROOT)
    assert process.returncode == 0, process.stdout + process.stderr


@pytest.mark.parametrize(
    ("file", "statement", "contract"),
    [
        ("compiler/pipeline.py", "from ..backends import factory", "Layers"),
        ("core/dtypes.py", "from ..io import source", "Layers"),
        ("unlisted.py", "", "Layers"),
        ("formats/npz.py", "from .wts import reader", "Formats are independent"),
        ("backends/cuda/backend.py", "from ..cpu import backend", "Back ends"),
        ("runner/model.py", "from ..backends.cuda import backend", "CUDA is reached"),
        ("core/interop.py", "import cupy", "Only the CUDA runtime"),
        ("core/dtypes.py", "import numba", "Only jit"),
        ("tools/demo.py", "from tests import support", "The package"),
    ],
)
def test_import_contracts_reject_violation(file, statement, contract, tmp_path):
    ignore = shutil.ignore_patterns("__pycache__", "_kernels", "demo")
    package = shutil.copytree(ROOT / "gpuweights", tmp_path / "gpuweights", ignore=ignore)
    with open(package / file, "a") as module:
        print(statement, file=module)
    lines = lint_imports(tmp_path).stdout.splitlines()
    assert any(line.startswith(contract) and " BROKEN" in line for line in lines), lines


def test_package_exports_documented_public_names():
    functions = "convert devices diff inspect load load_model open save verify"
    errors = "CastError DeviceError FormatError LimitError MismatchError UnsupportedError"
    classes = "Error Limits Model TensorInfo WeightFile"
    assert set(gw.__all__) == {*functions.split(), *errors.split(), *classes.split()}
    assert all(getattr(gw, name).__doc__ for name in gw.__all__)
    assert all(issubclass(getattr(gw, name), gw.Error) for name in errors.split())
    assert issubclass(gw.FormatError, ValueError)
    with pytest.raises(AttributeError):
        gw.undefined_name  # noqa: B018


def test_load_with_warm_cache_imports_no_heavy_library():
    gw.load(DEMO / "lenet5.wts")
    code = "import sys, gpuweights; gpuweights.load(sys.argv[1]); print(*sys.modules)"
    modules = set(run_python(code, DEMO / "lenet5.wts").stdout.split())
    assert not modules & {"numba", "cupy", "scipy", "h5py", "google.protobuf", "PIL", "logging"}


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_worker_processes_load_and_run_after_parent(method, tmp_path):
    (script := tmp_path / "script.py").write_text(
        """
import multiprocessing, sys, numpy as np, gpuweights as gw
def load_and_run(path):
    weights = gw.load(b"1\\nw 900000" + b" 3f800000" * 900000, threads=2)
    model = gw.load_model(path, arch="lenet5-max", threads=2)
    return weights["w"].sum(), model(np.ones((300, 1, 32, 32))).tolist()
if __name__ == "__main__":
    first = load_and_run(sys.argv[1])
    with multiprocessing.get_context(sys.argv[2]).Pool(2) as pool:
        print(pool.map(load_and_run, [sys.argv[1]] * 2) == [first] * 2, first[0])
"""
    )
    run = "import os, sys; os.execv(sys.executable, [sys.executable, *sys.argv[1:]])"
    process = run_python(run, script, DEMO / "lenet5.wts", method, PYTHONPATH=ROOT)
    assert process.stdout.split() == ["True", "900000.0"]

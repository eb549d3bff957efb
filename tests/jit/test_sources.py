"""The code cache's key covers all source code of a kernel: stale code would give wrong results."""

import ast
import importlib.util
import shutil
from collections import Counter

import pytest

from gpuweights.jit.loader import KERNEL_DIRECTORIES, get_kernel
from gpuweights.jit.sources import list_dependencies
from tests.support.environment import ROOT, run_python

PACKAGE = ROOT / "gpuweights"


def find_imports(path):
    """Yield the project's files that `path` names in any import statement."""
    package = ".".join(path.relative_to(ROOT).parts[:-1])
    for node in ast.walk(ast.parse(path.read_text())):
        modules = []
        if isinstance(node, ast.Import):
            modules = [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            base = importlib.util.resolve_name("." * node.level + (node.module or ""), package)
            modules = [base, *(f"{base}.{alias.name}" for alias in node.names)]
        for module in modules:
            stem = ROOT.joinpath(*module.split("."))
            yield from (p for p in (stem.with_suffix(".py"), stem / "__init__.py") if p.is_file())


@pytest.mark.parametrize("directory", ["jit", *KERNEL_DIRECTORIES])
def test_dependencies_include_every_imported_module(directory):
    dependencies = {PACKAGE / path for path in list_dependencies(directory)}
    assert dependencies >= set((PACKAGE / directory).rglob("*.py"))
    assert PACKAGE / "core/dtypes.py" in dependencies
    for path in dependencies:
        assert set(find_imports(path)) <= dependencies, f"{path} has an import outside the key"


def test_kernel_directories_are_complete_and_unambiguous():
    directories = list(PACKAGE.rglob("kernels"))
    assert set(directories) == {PACKAGE / directory for directory in KERNEL_DIRECTORIES}
    counts = Counter(path.name for directory in directories for path in directory.glob("*.py"))
    assert [name for name, count in counts.items() if count > 1] == ["__init__.py"]


def test_unknown_kernel_module_raises():
    with pytest.raises(ModuleNotFoundError, match="no kernel module 'missing'"):
        get_kernel("missing.function")


def test_source_edit_changes_keys_of_dependent_kernels_only(tmp_path):
    """Each edit is made in a copy of the package. The kernels are looked up, but not compiled."""
    ignore = shutil.ignore_patterns("__pycache__", "_kernels", "demo")
    shutil.copytree(PACKAGE, tmp_path / "gpuweights", ignore=ignore)
    code = """
        import sys
        sys.path.insert(0, sys.argv[1])
        from gpuweights.jit import cache, loader, sources
        loader.get_target = lambda: None
        loader.get_or_create_entry = lambda name, key, create: cache.compute_digest(key)
        loader.link_object = lambda digest, symbol: int(digest, 16)

        def compute_keys():
            for cached in (sources._read_source_file, sources.hash_sources, cache._hash_toolchain):
                cached.cache_clear()
            return {name: loader._load_kernel(f"{name}.f", ()).address for name in ("hex", "gemm")}

        for path in sys.argv[2:]:
            before = compute_keys()
            with open(f"{sys.argv[1]}/gpuweights/{path}", "a") as file:
                file.write("# Edited.")
            print(*(name for name, key in compute_keys().items() if key != before[name]))
    """
    expected = {
        "jit/compiler.py": "hex gemm",
        "core/dtypes.py": "hex gemm",
        "transfer/kernels/cast.py": "hex gemm",
        "transfer/structs.py": "hex",
        "backends/cpu/structs.py": "gemm",
        "plan/opcodes.py": "gemm",
        "runner/model.py": "",
    }
    lines = run_python(code, tmp_path, *expected).stdout.splitlines()
    assert dict(zip(expected, lines, strict=True)) == expected

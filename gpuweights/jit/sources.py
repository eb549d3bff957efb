"""Finds the source files that determine a kernel's machine code, and computes their digest.

This runs at start-up, where `ast` and `pathlib` are too slow. Imports are therefore found by a text
search, which relies on the package importing its own modules with relative `from` statements.
"""

import importlib.util
import os
from functools import cache

_PACKAGE_ROOT = os.path.dirname(os.path.dirname(__file__))
_READ_BYTES = 64 << 10

# The hash of Python's bytecode cache. Importing hashlib takes longer than loading a LeNet.
hash_bytes = importlib.util.source_hash


@cache
def list_source_files(directory: str) -> frozenset[str]:
    """Return the paths of the modules in `directory`. All paths are relative to the package."""
    names = os.listdir(f"{_PACKAGE_ROOT}/{directory}")
    return frozenset(f"{directory}/{name}" for name in names if name.endswith(".py"))


def list_dependencies(directory: str) -> list[str]:
    """Return the modules in `directory` and all that they import, directly or indirectly."""
    paths: set[str] = set()
    pending = list(list_source_files(directory))
    while pending:
        if (path := pending.pop()) not in paths:
            paths.add(path)
            _, imported_paths = _read_source_file(path)
            pending += imported_paths
    return sorted(paths)


@cache
def hash_sources(directory: str) -> bytes:
    """Return the digest of `list_dependencies(directory)`."""
    paths = list_dependencies(directory)
    return hash_bytes(b"".join([_read_source_file(path)[0] for path in paths]))


def read_file(path: str) -> bytes:
    """Return the content of a regular file, with fewer system calls than `open` makes."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        content = b""
        while chunk := os.read(descriptor, _READ_BYTES):
            content += chunk
        return content
    finally:
        os.close(descriptor)


@cache
def _read_source_file(path: str) -> tuple[bytes, list[str]]:
    """Return the digest of the module at `path`, and the paths of the modules that it imports."""
    source = read_file(f"{_PACKAGE_ROOT}/{path}")
    directory, imported_paths = path.rpartition("/")[0], []
    for text in source.split(b"from .")[1:]:
        module, is_import, names = text.partition(b"\n")[0].partition(b" import ")
        if is_import:
            stem, is_module = _resolve_module(directory, module)
            if is_module:
                imported_paths.append(f"{stem}.py")
                continue
            if names.startswith(b"("):
                names = text.partition(b"(")[2].partition(b")")[0]
            for name in ("__init__", *names.decode().replace(",", " ").split()):
                if _is_module(member := os.path.join(stem, name)):
                    imported_paths.append(f"{member}.py")
    return hash_bytes(source), imported_paths


@cache
def _resolve_module(directory: str, module: bytes) -> tuple[str, bool]:
    """Return the path of `.{module}` without a suffix, and whether it is a file, not a package."""
    name = module.decode().lstrip(".")
    parts = directory.split("/")
    parent_count = len(module) - len(name)
    stem = "/".join(filter(None, [*parts[: len(parts) - parent_count], *name.split(".")]))
    return stem, _is_module(stem)


@cache
def _is_module(stem: str) -> bool:
    return os.access(f"{_PACKAGE_ROOT}/{stem}.py", os.F_OK)

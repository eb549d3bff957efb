"""The on-disk cache of object code. Entries have checksums, because corrupt code would crash."""

import contextlib
import importlib.util
import os
from collections.abc import Callable
from functools import cache
from pathlib import Path

from .sources import hash_bytes, hash_sources, read_file

_CHECKSUM_BYTES = 8
# Root may fill the cache for another user. It holds executable code, so only its owner writes it.
_DIRECTORY_MODE, _FILE_MODE = 0o755, 0o644


def get_cache_directory() -> Path | None:
    """Return the cache directory, or None if no variable names one and there is no home."""
    # `expanduser` leaves "~" unchanged if there is no home.
    directory = os.path.expanduser(os.environ.get("GPUWEIGHTS_CACHE_DIR", ""))
    if directory and not directory.startswith("~"):
        return Path(directory)
    # The XDG specification declares a relative path invalid.
    for parent in (os.environ.get("XDG_CACHE_HOME", ""), os.path.expanduser("~/.cache")):
        if os.path.isabs(parent):
            return Path(parent, "gpuweights")
    return None


def create_directory(directory: Path) -> None:
    """Create `directory` so that other users can read it, if the umask allows, but not write it."""
    directory.mkdir(mode=_DIRECTORY_MODE, parents=True, exist_ok=True)


@cache
def _hash_toolchain() -> bytes:
    """Return a digest of `jit`, its imports, and the versions of Numba and llvmlite."""
    parts = [hash_sources("jit")]
    for name in ("numba", "llvmlite"):
        spec = importlib.util.find_spec(name)
        if spec is None or spec.origin is None:
            raise ModuleNotFoundError(f"gpuweights requires the package {name!r}", name=name)
        parts.append(read_file(f"{os.path.dirname(spec.origin)}/_version.py"))
    return hash_bytes(b"".join(parts))


def compute_digest(key: object) -> str:
    """Return a hexadecimal digest of `repr(key)` and of the toolchain."""
    return hash_bytes(_hash_toolchain() + repr(key).encode()).hex()


def get_or_create_entry(name: str, key: object, create_content: Callable[[], bytes]) -> bytes:
    """Return a cached entry. One that is missing or corrupt is created, and stored if possible.

    Args:
        name: The prefix of the entry's file name.
        key: Everything but the toolchain that the content depends on. Its `repr` is hashed.
        create_content: Called on a cache miss.
    """
    if (directory := get_cache_directory()) is None:
        return create_content()
    file_name = f"{name}-{compute_digest(key)}"
    path = f"{directory}/{file_name}"

    def compute_checksum(content: bytes) -> bytes:
        # With the name included, a valid entry that was copied over another is rejected too.
        return hash_bytes(file_name.encode() + content)

    with contextlib.suppress(OSError):
        stored = read_file(path)
        checksum, content = stored[:_CHECKSUM_BYTES], stored[_CHECKSUM_BYTES:]
        if checksum == compute_checksum(content):
            return content
    content = create_content()
    with contextlib.suppress(OSError):  # An unwritable cache costs one compilation per process.
        create_directory(directory)
        _write_atomically(path, compute_checksum(content) + content)
    return content


def _write_atomically(path: str, data: bytes) -> None:
    temporary_path = f"{path}.{os.urandom(8).hex()}.partial"
    descriptor = os.open(temporary_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, _FILE_MODE)
    try:
        with open(descriptor, "wb") as file:
            file.write(data)
        os.replace(temporary_path, path)
    except BaseException:
        with contextlib.suppress(FileNotFoundError):
            os.unlink(temporary_path)
        raise

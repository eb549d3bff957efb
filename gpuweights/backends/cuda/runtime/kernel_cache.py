"""Makes CuPy's disk cache of compiled kernels usable when it is shared or read-only."""

import contextlib
import os
import threading
from collections.abc import Iterator
from pathlib import Path

_IN_MEMORY = "CUPY_CACHE_IN_MEMORY"
_environment_lock = threading.Lock()


@contextlib.contextmanager
def bypass_disk_cache() -> Iterator[None]:
    """Make CuPy compile without writing its cache. It reads the variable at each compilation."""
    with _environment_lock:
        previous = os.environ.get(_IN_MEMORY)
        os.environ[_IN_MEMORY] = "1"
        try:
            yield
        finally:
            del os.environ[_IN_MEMORY]
            if previous is not None:
                os.environ[_IN_MEMORY] = previous


@contextlib.contextmanager
def share_new_entries() -> Iterator[None]:
    """Give the cache entries that the block adds the read permissions of their directory.

    CuPy creates them with mode 0600.
    """
    directory = Path(os.environ.get("CUPY_CACHE_DIR", os.path.expanduser("~/.cupy/kernel_cache")))
    old_entries = set(directory.glob("*.cubin"))
    yield
    for entry in set(directory.glob("*.cubin")) - old_entries:
        with contextlib.suppress(PermissionError):  # Another user's process added it.
            entry.chmod(directory.stat().st_mode & 0o644)

"""Keeps compiler output on disk, so that test processes and later runs share it."""

import hashlib
import os
import threading
from pathlib import Path

CACHE_DIRECTORY = Path(__file__).parents[2] / ".simulator_cache"


def get_cached_file(key, build):
    """Return the path of the file for `key`. If there is none yet, `build(path)` writes it."""
    digest = hashlib.sha256(repr((key, os.uname().machine)).encode()).hexdigest()
    path = CACHE_DIRECTORY / digest[:24]
    if not path.exists():
        CACHE_DIRECTORY.mkdir(exist_ok=True)
        build(temporary_path := path.with_suffix(f".{threading.get_native_id()}"))
        temporary_path.replace(path)
    return path

"""Deflate and gzip from ISA-L, or from the slower standard library if ISA-L is not installed."""

import importlib
from functools import cache
from typing import Any


def import_zlib() -> Any:
    """Return a module with the interface of `zlib`."""
    return _import_with_fallback("isal.isal_zlib", "zlib")


def import_gzip() -> Any:
    """Return a module with the interface of `gzip`."""
    return _import_with_fallback("isal.igzip", "gzip")


@cache
def _import_with_fallback(name: str, fallback_name: str) -> Any:
    try:
        return importlib.import_module(name)
    except ImportError:
        return importlib.import_module(fallback_name)

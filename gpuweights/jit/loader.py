"""Loads CPU kernels by name.

Importing Numba takes longer than decoding a few gigabytes, so each kernel is compiled once per
machine and its object code is cached. Later processes only link that code.
"""

import ctypes
import os
import threading
from collections.abc import Callable
from typing import NamedTuple

from ..core.log import INFO, log
from .cache import compute_digest, get_or_create_entry
from .linker import link_object, require_jit
from .sources import hash_sources, list_source_files
from .target import get_target

KERNEL_DIRECTORIES = ("transfer/kernels", "backends/cpu/kernels")
"""The search path for kernel modules, whose names must be unique across it."""


class Kernel(NamedTuple):
    """Native code that takes four integers and returns one. A call releases the GIL."""

    address: int
    call: Callable[[int, int, int, int], int]


_lock = threading.Lock()
_linked_kernels: dict[tuple[object, ...], Kernel] = {}


def get_kernel(name: str, *parameters: object) -> Kernel:
    """Return a kernel, which is compiled if the cache lacks it.

    Args:
        name: The kernel's factory, as `module.function`, in one of `KERNEL_DIRECTORIES`.
        parameters: The factory's arguments. Their `repr` is part of the cache key.

    Raises:
        DeviceError: The process may not make memory executable.
    """
    key = (name, *parameters)
    if key not in _linked_kernels:
        with _lock:
            if key not in _linked_kernels:
                _linked_kernels[key] = _load_kernel(name, parameters)
    return _linked_kernels[key]


def _find_kernel_directory(module_name: str) -> str:
    for directory in KERNEL_DIRECTORIES:
        if f"{directory}/{module_name}.py" in list_source_files(directory):
            return directory
    raise ModuleNotFoundError(f"no kernel module {module_name!r} in {KERNEL_DIRECTORIES}")


def _load_kernel(name: str, parameters: tuple[object, ...]) -> Kernel:
    directory = _find_kernel_directory(name.partition(".")[0])
    key = name, parameters, get_target(), hash_sources(directory)
    symbol = f"gpuweights_{compute_digest(key)}"

    def compile_object_code() -> bytes:
        require_jit()
        log(INFO, "compiling the CPU kernel %s; later runs reuse it", name)
        from .compiler import compile_kernel

        factory_name = f"gpuweights.{directory.replace('/', '.')}.{name}"
        return compile_kernel(factory_name, parameters, symbol)

    address = link_object(get_or_create_entry(name, key, compile_object_code), symbol)
    return Kernel(address, ctypes.CFUNCTYPE(*[ctypes.c_int64] * 5)(address))


# A child must not inherit the lock, or LLVM's state, in the middle of another thread's compilation.
os.register_at_fork(
    before=_lock.acquire, after_in_parent=_lock.release, after_in_child=_lock.release
)

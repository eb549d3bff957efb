"""Compiles a Numba kernel to an object file that links without Numba."""

import contextlib
import importlib
from collections.abc import Iterator

from llvmlite import binding as llvm
from numba import cfunc, config, types
from numba.core.compiler_lock import global_compiler_lock
from numba.core.registry import cpu_target

from .target import create_target_machine

# Any other symbol belongs to Numba's runtime, and linking it without Numba aborts the process.
_SYSTEM_SYMBOLS = {"pread", "sched_yield", "memcpy", "memmove", "memset"}
# Users set these for their own code. In a kernel they would add calls into Python, or store slower
# code in the shared cache.
_DEFAULT_SETTINGS = {
    "BOUNDSCHECK": None,
    "DEBUG_JIT": 0,
    "DEBUGINFO_DEFAULT": 0,
    "DISABLE_JIT": 0,
    "EXTEND_VARIABLE_LIFETIMES": 0,
    "JIT_COVERAGE": 0,
    "LOOP_VECTORIZE": 1,
    "OPT": type(config.OPT)(3),
    "SLP_VECTORIZE": 0,
}


@contextlib.contextmanager
def _use_default_settings() -> Iterator[None]:
    """Apply `_DEFAULT_SETTINGS`, and block other threads' compilations until they are restored."""
    with global_compiler_lock:
        config.reload_config()  # Otherwise Numba would do it later, if the environment has changed.
        _ = cpu_target.target_context  # This is created once, and must have the user's settings.
        saved = {name: getattr(config, name) for name in _DEFAULT_SETTINGS}
        vars(config).update(_DEFAULT_SETTINGS)
        try:
            yield
        finally:
            vars(config).update(saved)


def compile_kernel(factory_name: str, parameters: tuple[object, ...], symbol: str) -> bytes:
    """Compile the function that a kernel factory returns.

    Args:
        factory_name: The factory's fully qualified name.
        parameters: The factory's arguments.
        symbol: The name under which to export the function.

    Returns:
        A relocatable object file.

    Raises:
        RuntimeError: The kernel calls Numba's runtime, for example because it can raise.
    """
    module_name, _, function_name = factory_name.rpartition(".")
    signature = types.int64(*[types.int64] * 4)
    with _use_default_settings():
        function = getattr(importlib.import_module(module_name), function_name)(*parameters)
        compiled = cfunc(signature, error_model="numpy", boundscheck=False, _nrt=False)(function)

    module = llvm.parse_assembly(compiled.inspect_llvm())
    for value in (*module.functions, *module.global_variables):
        if value.name == compiled.native_name:
            value.name = symbol
        elif not value.is_declaration:
            value.linkage = "internal"
    # With internal linkage, LLVM proves that no callee raises, and removes the calls into Python.
    machine = create_target_machine()
    builder = llvm.create_pass_builder(machine, llvm.create_pipeline_tuning_options(speed_level=2))
    builder.getModulePassManager().run(module, builder)

    undefined_symbols = {
        value.name
        for value in (*module.functions, *module.global_variables)
        if value.is_declaration and not value.name.startswith("llvm.")
    }
    if unsupported := sorted(undefined_symbols - _SYSTEM_SYMBOLS):
        raise RuntimeError(f"the kernel {factory_name} needs symbols outside libc: {unsupported}")
    return bytes(machine.emit_object(module))

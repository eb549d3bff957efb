"""Detects the processor that kernels are compiled for."""

import os
from functools import cache
from typing import Any, NamedTuple

from .cache import get_or_create_entry

_OVERRIDE_VARIABLES = ("NUMBA_CPU_NAME", "NUMBA_CPU_FEATURES")
# The prefixes of the fields that identify an x86, Arm or RISC-V processor, and that do not vary.
_CPUINFO_FIELDS = (
    *(b"vendor", b"cpu family", b"model", b"flags"),
    *(b"Features", b"CPU implementer", b"CPU architecture", b"CPU variant", b"CPU part"),
    b"isa",
)
# llvmlite cannot list a named processor's features. Other names get kernels for 128-bit vectors.
_FEATURES_BY_CPU = dict.fromkeys(
    ("haswell", "broadwell", "skylake", "znver2", "znver3", "x86-64-v3"), "+avx"
)


class Target(NamedTuple):
    """An LLVM target: the host, unless Numba's environment variables override it."""

    triple: str
    cpu: str
    features: str

    @property
    def lanes(self) -> int:
        """The number of float32 values in a vector register."""
        features = f"{self.features},"
        return 16 if "+avx512f," in features else 8 if "+avx," in features else 4

    @property
    def register_count(self) -> int:
        """The number of vector registers."""
        return 16 if self.triple.startswith("x86") and self.lanes < 16 else 32


def _query_llvm_target() -> bytes:
    """Return the fields of `Target`, one per line."""
    from llvmlite import binding as llvm

    cpu, features = map(os.environ.get, _OVERRIDE_VARIABLES)
    if features is None:
        features = _FEATURES_BY_CPU.get(cpu, "") if cpu else llvm.get_host_cpu_features().flatten()
    return "\n".join(
        [llvm.get_process_triple(), cpu or llvm.get_host_cpu_name(), features]
    ).encode()


@cache
def get_target() -> Target:
    """Return the target. To avoid loading LLVM, it is cached under a key from /proc/cpuinfo."""
    try:
        with open("/proc/cpuinfo", "rb") as file:
            first_cpu = file.read(8192).partition(b"\n\n")[0]
    except OSError:  # /proc is not mounted.
        serialized = _query_llvm_target()
    else:
        lines = [line for line in first_cpu.split(b"\n") if line.startswith(_CPUINFO_FIELDS)]
        overrides = map(os.environ.get, _OVERRIDE_VARIABLES)
        key = lines, os.uname().machine, *overrides
        serialized = get_or_create_entry("target", key, _query_llvm_target)
    triple, cpu, features = serialized.decode().split("\n")
    return Target(triple=triple, cpu=cpu, features=features)


def create_target_machine() -> Any:
    """Return an `llvmlite.binding.TargetMachine` for `get_target()`."""
    from llvmlite import binding as llvm

    llvm.initialize_native_target()
    llvm.initialize_native_asmprinter()
    triple, cpu, features = get_target()
    return llvm.Target.from_triple(triple).create_target_machine(cpu, features, opt=3, jit=True)

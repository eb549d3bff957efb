"""Builds CUDA source with g++ against `include/`, and launches its kernels on the CPU."""

import ctypes
import re
import subprocess
from functools import cache
from pathlib import Path

from gpuweights.backends.cuda.sources import list_kernel_names
from tests.simulated_gpu.build_cache import get_cached_file

INCLUDE = Path(__file__).parent / "include"
RUNTIME = Path(__file__).parent / "runtime"
KERNEL_FLAGS = (
    *("-O2", "-fno-strict-aliasing", "-fno-gnu-unique", "-Wl,-Bsymbolic"),
    *("-fsanitize=alignment,bounds,shift,signed-integer-overflow", "-fno-sanitize-recover=all"),
    *("-include", "cuda.h"),
)
_BALANCED = r"(?:[^()]|\([^()]*\))*"


class KernelError(Exception):
    """A kernel would deadlock or fault on a GPU."""


def build_library(source, flags=()):
    """Return the path of a shared library built from the C++ text `source`."""
    options = ["-shared", "-fPIC", "-std=c++17", f"-I{INCLUDE}", f"-I{RUNTIME}"]
    command = ["g++", *options, "-xc++", "-", "-xnone", *flags]

    def build(path):
        subprocess.run([*command, "-o", path], input=source.encode(), check=True)

    headers = [path.read_text() for path in sorted([*INCLUDE.iterdir(), *RUNTIME.iterdir()])]
    return str(get_cached_file((source, command, headers), build))


@cache
def _build_runtime():
    source = "".join(f'#include "{path.name}"\n' for path in sorted(RUNTIME.glob("*.cpp")))
    return build_library(source, ("-O3", "-fno-strict-aliasing", "-fno-semantic-interposition"))


def _translate_shared_declaration(declaration):
    """Blocks run one at a time, so shared memory is a static variable, poisoned for each."""
    names = re.findall(r"(\w+)(?:\[[^]]*\])*\s*(?:,|$)", declaration[1])
    return f"static {declaration[1]};" + "".join(f" SIM_POISON({name})" for name in names)


def _translate_asm(statement):
    """An `asm` statement becomes a call of its instruction's function in `ptx.h`."""
    mnemonic = statement[1]
    operands = re.findall(rf'"[=+]?[rfhln]"\(({_BALANCED})\)', statement[2])
    if mnemonic.startswith("wgmma.mma_async"):
        accumulators = ", ".join(f"&{operand}" for operand in operands[:-2])
        operand_type = mnemonic.rpartition(".")[2]
        return f"ptx::wgmma(ptx::{operand_type}, {{{accumulators}}}, {', '.join(operands[-2:])});"
    return f"ptx::{mnemonic.replace('.', '_')}({', '.join(operands)});" if mnemonic else ";"


class Module:
    def __init__(self, source, flags=()):
        text = re.sub(r"extern __shared__ [^;]+;", "", source)
        text = re.sub(r"__shared__ ([^;]+);", _translate_shared_declaration, text)
        text = re.sub(
            r'asm(?: volatile)?\("([\w.]*)(.*?\));(?=\s)', _translate_asm, text, flags=re.DOTALL
        )
        text += "".join(f"\nSIM_EXPORT({name})" for name in list_kernel_names(source))
        self._library = ctypes.CDLL(build_library(text, (*KERNEL_FLAGS, *flags, _build_runtime())))

    def get_argument_bytes(self, name):
        return ctypes.c_size_t.in_dll(self._library, f"{name}_argument_bytes").value

    def launch(self, name, shape, argument, order):
        """`shape` is as in `sim::launch_grid`, and `order` is the order of warps."""
        function = getattr(self._library, f"{name}_launch")
        function.restype = ctypes.c_char_p
        if fault := function((ctypes.c_uint * 8)(*shape), argument, order):
            raise KernelError(f"{name}: {fault.decode()}")

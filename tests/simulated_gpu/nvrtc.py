"""Compiles CUDA source for a real GPU, which needs no driver, and reads the compiler's report."""

import ctypes
import pickle
import re
from functools import cache
from importlib import metadata
from typing import NamedTuple

from gpuweights.backends.cuda import sources
from tests.simulated_gpu.build_cache import get_cached_file
from tests.support.environment import skip_or_fail

_DISTRIBUTIONS = {12: "nvidia-cuda-nvrtc-cu12", 13: "nvidia-cuda-nvrtc"}
_REPORT = r"entry function '(\w+)'.*?(\d+) bytes stack frame, (\d+) bytes spill.*?Used (\d+) reg"


class ResourceUsage(NamedTuple):
    registers: int
    local_bytes: int
    """Spills, and arrays that could not stay in registers."""


class CompilationResult(NamedTuple):
    ptx: str
    cubin: bytes
    usage: dict[str, ResourceUsage]
    log: str


@cache
def _load_nvrtc(version):
    try:
        files = metadata.files(_DISTRIBUTIONS[version])
    except metadata.PackageNotFoundError:
        skip_or_fail(f"needs {_DISTRIBUTIONS[version]}")
    (library,) = (file for file in files if file.name == f"libnvrtc.so.{version}")
    return ctypes.CDLL(library.locate())


def _read_output(nvrtc, program, name):
    size = ctypes.c_size_t()
    getattr(nvrtc, f"nvrtcGet{name}Size")(program, ctypes.byref(size))
    output = ctypes.create_string_buffer(size.value)
    getattr(nvrtc, f"nvrtcGet{name}")(program, output)
    return output.raw


def _run_compiler(nvrtc, source, flags):
    """Return the log, the PTX and the cubin."""
    program, flags = ctypes.c_void_p(), (ctypes.c_char_p * len(flags))(*map(str.encode, flags))
    nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None)
    try:
        status = nvrtc.nvrtcCompileProgram(program, len(flags), flags)
        log = _read_output(nvrtc, program, "ProgramLog").decode()
        assert not status, log
        return (
            log,
            _read_output(nvrtc, program, "PTX").decode(),
            _read_output(nvrtc, program, "CUBIN"),
        )
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


def compile_source(source, capability, options=(), cuda_version=13):
    """Compile with the options that CuPy would pass, which end with its own -ftz and -arch."""
    nvrtc = _load_nvrtc(cuda_version)
    flags = [*options, "-ftz=true", f"-arch=sm_{capability}", "--ptxas-options=-v"]
    path = get_cached_file(
        (source, flags, metadata.version(_DISTRIBUTIONS[cuda_version])),
        lambda path: path.write_bytes(pickle.dumps(_run_compiler(nvrtc, source, flags))),
    )
    log, ptx, cubin = pickle.loads(path.read_bytes())
    usage = {
        name: ResourceUsage(int(registers), int(stack) + int(spilled))
        for name, stack, spilled, registers in re.findall(_REPORT, log, re.DOTALL)
    }
    return CompilationResult(ptx, cubin, usage, log)


def compile_variant(spec, capability, cuda_version=13):
    text = sources.format_definitions(spec) + sources.read_source(spec.file)
    return compile_source(text, capability, spec.options, cuda_version)

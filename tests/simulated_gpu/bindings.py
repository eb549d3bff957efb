"""Installs the simulator under the real CuPy.

CuPy's compiled modules reach CUDA through two low-level ones, and bind to their functions at import
through Cython's `__pyx_capi__` tables. Replacing those entries first leaves CuPy's arrays, pools,
streams, graphs and NVRTC all running unchanged.
"""

import ctypes
import os
import re
import sys

from gpuweights.backends.cuda.runtime import graph
from tests.simulated_gpu.build_cache import get_cached_file
from tests.simulated_gpu.device import Simulator
from tests.simulated_gpu.graphs import GraphDriver
from tests.simulated_gpu.kernels import build_library

# Of the stable ABI. Many systems have Python without its headers.
_DECLARATIONS = """
struct PyObject;
PyObject* PyObject_CallFunction(PyObject*, const char*, ...);
double PyFloat_AsDouble(PyObject*);
long long PyLong_AsLongLong(PyObject*);
void Py_DecRef(PyObject*);
"""
_FORWARDER = """
PyObject* method_{index};
char signature_{index}[] = "{signature}";
{result} forward_{index}({parameters}) {{
  PyObject* value = PyObject_CallFunction(method_{index}, "({codes})"{arguments});
  {finish}
}}
"""
_FINISH_NUMBER = """if (!value) return {failure};
  {result} number = {unbox}(value);
  Py_DecRef(value);
  return number;"""

_new_capsule = ctypes.PYFUNCTYPE(ctypes.py_object, *[ctypes.c_void_p] * 3)(
    ("PyCapsule_New", ctypes.pythonapi)
)


def _format_forwarder(index, signature):
    """Return C code that calls a Python function. A ctypes callback would lose exceptions."""
    result, parameter_list = re.fullmatch(r"(.*?) ?\((.*)\)", signature).groups()
    # Cython's own trailing parameters, optional arguments included, are dropped.
    types = [
        c_type
        for c_type in parameter_list.split(", ")
        if "__pyx_" not in c_type and c_type != "void"
    ]
    finish = _FINISH_NUMBER.format(
        result=result,
        failure=0 if result == "intptr_t" else -1,
        unbox="PyFloat_AsDouble" if result == "float" else "PyLong_AsLongLong",
    )
    return _FORWARDER.format(
        index=index,
        signature=signature,
        result=result,
        parameters=", ".join(f"{c_type} a{n}" for n, c_type in enumerate(types)),
        codes="".join("O" if "*" in c_type else "L" for c_type in types),
        arguments="".join(
            f", a{n}" if "*" in c_type else f", (long long)a{n}" for n, c_type in enumerate(types)
        ),
        finish="return value;" if "*" in result else finish,
    )


def _wrap_with_lock(simulator, name):
    is_finalizing = sys.is_finalizing

    def call(*arguments):
        if is_finalizing():  # CuPy destroys its handles after the simulator's modules are cleared.
            return 0
        with simulator.lock:
            return getattr(simulator, name)(*arguments)

    return call


def _cache_compilations(nvrtc, simulator):
    """Keep the real NVRTC's images on disk, and tell `simulator` the source of each."""
    create, compile_now, get_image = nvrtc.createProgram, nvrtc.compileProgram, nvrtc.getCUBIN
    sources, images = {}, {}

    def create_program(source, *arguments):
        program = create(source, *arguments)
        sources[program] = source
        return program

    def compile_program(program, options):
        def build(path):
            compile_now(program, options)
            path.write_bytes(get_image(program))

        if not any(option.startswith("-arch=sm_") for option in options):
            compile_now(program, options)  # CuPy compiles an empty program to PTX for its own key.
            return
        key = sources[program], options, nvrtc.getVersion()
        images[program] = get_cached_file(key, build).read_bytes()
        simulator.sources[images[program]] = sources[program]

    nvrtc.createProgram, nvrtc.compileProgram = create_program, compile_program
    nvrtc.getCUBIN = images.pop


def install():
    """Make CuPy see simulated GPUs for the rest of this process, and return the simulator."""
    if "cupy" in sys.modules:
        raise RuntimeError("the simulator must be installed before CuPy is imported")
    os.environ["CUPY_CACHE_IN_MEMORY"] = "1"
    from cupy_backends.cuda.api import driver, runtime
    from cupy_backends.cuda.libs import nvrtc

    simulator = Simulator(runtime.CUDARuntimeError)
    entries = [
        (module, name, repr(capsule).split('"')[1])
        for module in (runtime, driver)
        for name, capsule in module.__pyx_capi__.items()
        if hasattr(Simulator, name)
    ]
    code = "".join(_format_forwarder(index, entry[2]) for index, entry in enumerate(entries))
    source = f'#include <stddef.h>\n#include <stdint.h>\nextern "C" {{{_DECLARATIONS}{code}}}'
    library = ctypes.PyDLL(build_library(source))
    for index, (module, name, _) in enumerate(entries):
        method = _wrap_with_lock(simulator, name)
        ctypes.pythonapi.Py_IncRef(ctypes.py_object(method))  # CuPy still calls it during exit.
        setattr(module, name, method)
        ctypes.py_object.in_dll(library, f"method_{index}").value = method
        function = ctypes.cast(getattr(library, f"forward_{index}"), ctypes.c_void_p)
        signature = ctypes.addressof(ctypes.c_char.in_dll(library, f"signature_{index}"))
        module.__pyx_capi__[name] = _new_capsule(function, signature, None)
    _cache_compilations(nvrtc, simulator)
    graph_driver = GraphDriver(simulator)
    graph.load_driver = lambda: graph_driver
    return simulator

"""Compiles and launches the kernels of `kernels/`."""

from collections.abc import Iterable

from ....core.array_types import HostArray
from ....core.threads import map_in_order, resolve_thread_count
from ....errors import DeviceError
from ..sources import KernelSpec, format_definitions, read_source
from .device import Gpu, import_cupy
from .kernel_cache import bypass_disk_cache
from .stream import Stream

_DEFAULT_SHARED_BYTES = 48 << 10  # More requires a function attribute.


class Kernel:
    """A compiled kernel. It takes one struct, so no Python number can pass as the wrong type."""

    def __init__(self, gpu: Gpu, spec: KernelSpec) -> None:
        self.spec = spec
        text = format_definitions(spec) + read_source(spec.file)
        self._raw = import_cupy().RawKernel(text, spec.name, spec.options)
        try:
            self.handle = self._compile()
        except Exception as error:  # A missing NVRTC or header has no single exception type.
            raise DeviceError(
                f"cannot compile {spec.file} for {gpu.name}; the cuda13 and cuda12 extras "
                f"provide the compiler, and GPUs before Turing need cuda12: {error}"
            ) from error
        if spec.shared_bytes > _DEFAULT_SHARED_BYTES:
            self._raw.max_dynamic_shared_size_bytes = spec.shared_bytes

    def _compile(self) -> int:
        try:
            return int(self._raw.kernel.ptr)
        except OSError:  # The cache directory is read-only or full.
            with bypass_disk_cache():
                return int(self._raw.kernel.ptr)

    def launch(self, grid: tuple[int, ...], arguments: HostArray, stream: Stream) -> None:
        if all(grid):  # CuPy would raise an empty grid to one block.
            block, shared_bytes = (self.spec.threads,), self.spec.shared_bytes
            self._raw(grid, block, (arguments,), shared_mem=shared_bytes, stream=stream.handle)


_kernels: dict[tuple[int, KernelSpec], Kernel] = {}


def load_kernel(gpu: Gpu, spec: KernelSpec) -> Kernel:
    """Return a variant, which is compiled or read from CuPy's cache on first use."""
    if (gpu.index, spec) not in _kernels:
        with gpu.make_current():
            _kernels[gpu.index, spec] = Kernel(gpu, spec)
    return _kernels[gpu.index, spec]


def get_kernel(gpu: Gpu, file: str, name: str) -> Kernel:
    """Return a kernel that has no variants."""
    return load_kernel(gpu, KernelSpec(file, name))


def load_kernels(gpu: Gpu, specs: Iterable[KernelSpec]) -> None:
    """Load several variants, compiling them on all cores."""
    missing = [spec for spec in dict.fromkeys(specs) if (gpu.index, spec) not in _kernels]
    for _ in map_in_order(lambda spec: load_kernel(gpu, spec), missing, resolve_thread_count(None)):
        pass

"""`devices`: lists the CPU and the GPUs, with the reason why any is unavailable."""

from dataclasses import dataclass

from ..backends.cuda import runtime
from ..core.messages import format_count
from ..core.threads import resolve_thread_count
from ..errors import DeviceError
from ..jit import target as processor


@dataclass(frozen=True, kw_only=True)
class DeviceInfo:
    """An entry of the result of `devices`."""

    name: str
    """The value to pass as `device`."""
    available: bool
    detail: str
    """A description of the hardware, or the reason why it is unavailable."""


def devices(*, warm: bool = False) -> list[DeviceInfo]:
    """List the CPU and each GPU.

    Args:
        warm: also compile every kernel for these devices into the code caches.

    Returns:
        The CPU, then each GPU. If CUDA is unavailable, a single entry "cuda" gives the reason.

    Raises:
        DeviceError: `warm` is true, and the CPU kernels cannot be loaded.
    """
    cpu_info = get_cpu_info()
    if warm:
        from ..backends.cpu.precompile import precompile_kernels

        precompile_kernels()
    try:
        gpu_count = runtime.get_device_count()
    except DeviceError as error:
        return [cpu_info, DeviceInfo(name="cuda", available=False, detail=str(error))]
    return [cpu_info, *(_get_gpu_info(index, precompile=warm) for index in range(gpu_count))]


def get_cpu_info() -> DeviceInfo:
    target, threads = processor.get_target(), format_count(resolve_thread_count(None), "thread")
    detail = f"{target.cpu}, {threads}, {32 * target.lanes}-bit vectors"
    return DeviceInfo(name="cpu", available=True, detail=detail)


def _get_gpu_info(index: int, *, precompile: bool) -> DeviceInfo:
    name = f"cuda:{index}"
    try:
        gpu = runtime.select_gpu(index)
        if precompile:
            from ..backends.cuda.precompile import iter_kernel_specs

            with runtime.share_new_entries():
                runtime.load_kernels(gpu, iter_kernel_specs(gpu))
    except DeviceError as error:
        return DeviceInfo(name=name, available=False, detail=str(error))
    detail = f"{gpu.name}, sm_{gpu.capability}, {gpu.memory_bytes / 2**30:.1f} GiB"
    return DeviceInfo(name=name, available=True, detail=detail)

"""Resolves the `device=` argument, and selects the back end that loads or runs on that device."""

import re
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, NamedTuple, cast

from ..core.array_types import Array
from ..core.log import DEBUG, log
from ..errors import DeviceError
from ..transfer.decode import HostExecutor
from ..transfer.execution import execute_transfer
from ..transfer.records import Encoding, TensorRequest, TensorTable
from ..transfer.small_files import read_small_table

if TYPE_CHECKING:
    from ..plan.backend import ExecutionBackend


class Device(NamedTuple):
    """The CPU or one GPU."""

    ordinal: int | None
    """The CUDA device index, or None for the CPU."""
    reason: str
    """Why the device was selected."""

    @property
    def name(self) -> str:
        return "cpu" if self.ordinal is None else f"cuda:{self.ordinal}"


_CPU = Device(None, "as requested")


def resolve_device(device: object) -> Device:
    """Resolve the `device=` argument. CUDA is not initialized for "cpu".

    Args:
        device: "cpu", "cuda", "cuda:N", "auto", or a `torch.device`.

    Returns:
        The device. For "auto", that is the current GPU if it is usable, and otherwise the CPU.

    Raises:
        TypeError: `device` is neither a string nor a `torch.device`.
        ValueError: `device` is none of those strings.
        DeviceError: an explicit CUDA device is unavailable.
    """
    if not isinstance(device, str) and type(device).__module__ != "torch":
        raise TypeError(f"device must be a string, not {type(device).__name__}")
    name = str(device)
    if name == "cpu":
        resolved = _CPU
    elif name == "auto":
        try:
            resolved = _open_gpu(None, is_automatic=True)
        except DeviceError as error:
            resolved = Device(None, str(error))
    elif match := re.fullmatch(r"cuda(?::([0-9]{1,6}))?", name):
        resolved = _open_gpu(int(match[1]) if match[1] else None, is_automatic=False)
    else:
        raise ValueError(f"device must be 'cpu', 'cuda', 'cuda:N' or 'auto', not {device!r}")
    log(DEBUG, "device %s: %s", resolved.name, resolved.reason)
    return resolved


def _open_gpu(ordinal: int | None, *, is_automatic: bool) -> Device:
    from .cuda import runtime
    from .cuda.runtime.startup import create_context_concurrently

    with create_context_concurrently(ordinal):
        gpu = runtime.select_gpu(ordinal)
        if is_automatic:
            gpu.check_compiler_support()
    return Device(gpu.index, f"{gpu.name}, {'the current GPU' if is_automatic else 'as requested'}")


def transfer_tensors(
    tensors: TensorTable | Iterable[TensorRequest],
    *,
    device: Device,
    decode_location: str,
    is_text: bool,
    thread_count: int,
    advance: Callable[[int], None],
) -> dict[str, Array]:
    """Decode stored tensors into the memory of `device`.

    Args:
        tensors: a table, a list of requests, or an iterator of a stream's requests.
        device: the destination.
        decode_location: where hex text for a GPU is decoded: "host", "device" or "auto".
        is_text: the tensors are stored as hex text.
        thread_count: the maximum number of threads.
        advance: receives the source bytes of each completed chunk, on the calling thread.

    Returns:
        A complete array for each name.

    Raises:
        DeviceError: the GPU is out of memory, or reports a fault. See also `decode_chunk`.
    """
    if device.ordinal is None:
        table = cast(TensorTable, tensors) if isinstance(tensors, TensorTable) else None
        if table and (arrays := read_small_table(table, advance)):
            return arrays
        return execute_transfer(tensors, HostExecutor(is_text=is_text), thread_count, advance)
    from .cuda import routing, runtime, upload

    gpu = runtime.select_gpu(device.ordinal)
    nbytes = None
    encoding = Encoding.HEX_TOKENS if is_text else Encoding.RAW
    if isinstance(tensors, TensorTable):
        nbytes = sum(tensors.sizes) * tensors.dtypes[0].itemsize
        encoding = tensors.encoding
    elif isinstance(tensors, list) and tensors:
        nbytes = sum(request.nbytes for request in tensors)
        encoding = tensors[0].record.encoding
    route, reason = routing.select_route(
        decode_location,
        encoding=encoding,
        nbytes=nbytes,
        threads=thread_count,
        capability=gpu.capability,
    )
    log(DEBUG, "route %s: %s", route, reason)
    return upload.load_tensors(
        tensors,
        gpu,
        is_text=is_text,
        on_device=route == "device",
        thread_count=thread_count,
        advance=advance,
    )


def create_backend(device: Device, thread_count: int, precision: str) -> "ExecutionBackend":
    """Create the back end that executes plans on `device`.

    Args:
        device: the result of `resolve_device`.
        thread_count: the number of threads, for the CPU.
        precision: the `precision=` argument of `load_model`, for a GPU.
    """
    if device.ordinal is None:
        from .cpu.backend import CpuBackend

        return CpuBackend(thread_count)
    from .cuda import runtime
    from .cuda.backend import CudaBackend

    return CudaBackend(runtime.select_gpu(device.ordinal), precision)

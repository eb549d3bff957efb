"""The public functions `load` and `open`."""

from collections.abc import Iterable, Mapping
from typing import TYPE_CHECKING, Any

from ..core.array_types import LoadedArray
from ..core.limits import Limits
from ..core.progress import ProgressCallback, ProgressReporter
from .loader import load_tensors, run_with_fallback
from .options import LoadOptions
from .selection import Selection

if TYPE_CHECKING:
    from .weight_file import WeightFile


def load(
    source: Any,
    *,
    weights: Any = None,
    device: str = "cpu",
    dtype: Any = None,
    names: str | Iterable[str] | None = None,
    until: str | None = None,
    verify_checksum: bool = True,
    arch: str | Mapping[str, Any] | None = None,
    layout: str = "oihw",
    copy: bool = True,
    route: str = "auto",
    threads: int | None = None,
    limits: Limits | None = None,
    progress: ProgressCallback | None = None,
) -> dict[str, LoadedArray]:
    """Read a weight file into NumPy or CuPy arrays.

    Args:
        source: a path, a buffer or a binary file object. The format is detected from the content.
        weights: MindIR's external data: a source, or a mapping from location to source.
        device: "cpu", "cuda", "cuda:N", or "auto" for CUDA if it is usable.
        dtype: cast floating-point tensors to float16, bfloat16, float32 or float64.
        names: the names or glob patterns of the tensors to load.
        until: load the tensors in file order, up to the last one of this layer or name.
        verify_checksum: False stops reading at `until`, and skips a checksum that needs bytes
            which the load would not otherwise read.
        arch: shapes for flat tensors: an architecture's name, or a mapping from name to shape
            or array.
        layout: the axis order of MatConvNet's filters: "oihw" or "hwio".
        copy: False allows read-only views of a buffer or a mapped file, on the CPU, for tensors
            that need no decoding.
        route: where hex text for a GPU is decoded: "device", "host" or "auto".
        threads: the number of threads; by default, the cores that this process may use.
        limits: a `Limits` that replaces the default resource limits.
        progress: called with (completed bytes, total bytes), on the calling thread.

    Returns:
        A dict from name to array, in file order.

    Raises:
        FormatError: the file is truncated, corrupt, or not a weight file.
        CastError: a finite value overflows `dtype`.
        MismatchError: the tensors do not match `arch`, or the external data is another model's.
        UnsupportedError: the file uses a feature that is not implemented.
        LimitError: the file exceeds `limits` or the available memory.
        DeviceError: the GPU is unavailable or out of memory.
        KeyError: an entry of `names`, or `until`, matches no tensor.
        OSError: the file cannot be opened or read.

    Example:
        >>> weights = gpuweights.load("lenet5.wts", device="auto", arch="lenet5-max")
    """
    reporter = ProgressReporter(progress)
    options = LoadOptions(
        Selection(names=names, until=until, dtype=dtype, arch=arch),
        weights=weights,
        device=device,
        verify_checksum=verify_checksum,
        layout=layout,
        copy=copy,
        route=route,
        threads=threads,
        limits=limits,
    )
    with options.open_reader(source) as reader:
        arrays = run_with_fallback(reader, lambda: load_tensors(reader, options, reporter))
    reporter.finish()
    return arrays


def open(
    source: Any,
    *,
    weights: Any = None,
    device: str = "cpu",
    dtype: Any = None,
    names: str | Iterable[str] | None = None,
    until: str | None = None,
    verify_checksum: bool = True,
    arch: str | Mapping[str, Any] | None = None,
    layout: str = "oihw",
    copy: bool = True,
    route: str = "auto",
    threads: int | None = None,
    limits: Limits | None = None,
    progress: ProgressCallback | None = None,
) -> "WeightFile":
    """Open a weight file as a read-only mapping that decodes each tensor on access.

    Args:
        source: a path, a buffer or a binary file object. A stream is copied to a temporary file.
        progress: called with (completed bytes, total bytes) during each access. The other
            arguments are those of `load`.

    Returns:
        The open file, which is a context manager.

    Raises:
        Error: as for `load`, except that an error in a tensor's values is raised on access.
        KeyError: an entry of `names`, or `until`, matches no tensor.
        OSError: the file cannot be opened or read.

    Example:
        >>> with gpuweights.open("lenet5.wts") as file:
        ...     bias = file["fc3.bias"]
    """
    from .weight_file import WeightFile

    options = LoadOptions(
        Selection(names=names, until=until, dtype=dtype, arch=arch),
        weights=weights,
        device=device,
        verify_checksum=verify_checksum,
        layout=layout,
        copy=copy,
        route=route,
        threads=threads,
        limits=limits,
    )
    return WeightFile(source, options, progress)

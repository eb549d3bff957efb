"""What the launchers share: their input and output types, and kernel variant definitions."""

from collections.abc import Callable
from functools import cache
from typing import NamedTuple, Protocol

from ....core.arithmetic import ceil_div
from ....core.array_types import HostArray
from ....plan.addresses import AddressResolver
from ....plan.views import Storage, View
from ..sources import DEFAULT_THREADS, KernelSpec

WARP_SIZE = 32
MAX_WARP_ROW = 2048
"""The length of the longest row that is reduced by one warp, or kept in its registers."""
TYPE_NAMES = {
    Storage.FLOAT32: "float",
    Storage.TFLOAT32: "Tf32",
    Storage.FLOAT16: "Half",
    Storage.BFLOAT16: "BFloat",
}
"""The C++ types of `storage.cuh`."""


class DeviceProperties(Protocol):
    """All that the choice of a kernel may depend on."""

    capability: int
    processor_count: int
    shared_memory_bytes: int

    def __hash__(self) -> int: ...


class LaunchContext(NamedTuple):
    device: DeviceProperties
    resolve_address: AddressResolver
    get_partials: Callable[[int], int]
    """Returns the address of that many bytes, which the next primitive may use again."""
    get_counters: Callable[[int], int]
    """The same for bytes that are zero before and after each kernel."""


class Launch(NamedTuple):
    spec: KernelSpec
    block_count: int
    arguments: HostArray


def create_launch(spec: KernelSpec, thread_count: int, arguments: HostArray) -> Launch:
    """Return a launch of enough blocks for `thread_count` threads."""
    return Launch(spec, ceil_div(thread_count, spec.threads), arguments)


@cache
def create_spec(
    file: str,
    name: str,
    x: Storage,
    y: Storage,
    /,
    threads: int = DEFAULT_THREADS,
    **constants: int,
) -> KernelSpec:
    """Return the variant of a kernel that reads the type X and writes the type Y."""
    x = Storage.FLOAT32 if x is Storage.TFLOAT32 else x  # It is read as any other float32.
    types = ("X", TYPE_NAMES[x]), ("Y", TYPE_NAMES[y])
    return KernelSpec(file, name, (*types, *((k, int(v)) for k, v in constants.items())), threads)


def select_vector_width(x: View, y: View) -> int:
    """Return the elements in 16 bytes of the narrower type, or fewer if `x` is not so aligned."""
    widest = 16 // min(x.storage.itemsize, y.storage.itemsize)
    return next(width for width in (widest, 4, 1) if x.is_aligned(width))

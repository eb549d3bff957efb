"""Moves tensors from stored bytes to memory, on any device: plans a load, then executes it.

`layout` assigns each tensor an offset, `planning` builds the table of segments, `chunking` splits
it, and `workers` passes the chunks to a back end's `Executor`.
"""

from collections.abc import Callable, Iterable
from contextlib import AbstractContextManager
from typing import NamedTuple, Protocol, cast

from ..core.array_types import Array, HostArray
from ..core.dtypes import DType
from .chunking import get_target_range, split_segments
from .layout import Slab, SlabLayout
from .planning import TransferPlan, plan_requests, plan_table
from .records import Encoding, TensorRequest, TensorTable
from .structs import SEGMENT
from .workers import WorkerPool

# With several chunks each, the workers finish at nearly the same time.
_CHUNKS_PER_WORKER = 4


class Chunk(NamedTuple):
    """Consecutive segments of a plan, whose destination is one range of one slab."""

    plan: TransferPlan
    slab: Slab
    address: int
    """The address in `slab` that corresponds to `offset`."""
    nominal_bytes: int
    """The size of the plan's full chunks."""
    table_address: int
    """The address of the first of `segments`."""
    first_row: int
    row_count: int
    offset: int
    """The `target` of the first segment."""
    nbytes: int
    source_bytes: int

    @property
    def segments(self) -> HostArray:
        return self.plan.segments[self.first_row : self.first_row + self.row_count]


class Executor(Protocol):
    """The device-specific operations of a load."""

    alignment: int
    min_chunk_bytes: int
    max_chunk_bytes: int
    """Both are powers of two."""
    splits_by_source: bool
    """A chunk's size is that of its source bytes, not of its destination."""

    def allocate(self, nbytes: int) -> Slab:
        """Return `nbytes` of uninitialized memory, aligned to `alignment`."""

    def select_kernels(
        self, encoding: Encoding, stored: DType, target: DType, is_column_major: bool
    ) -> tuple[int, int, int]:
        """See `planning.KernelSelector`."""

    def open_worker(self) -> AbstractContextManager[Callable[[Chunk], int]]:
        """Yield one thread's function that fills a chunk and returns its `source_bytes`.

        The chunks are complete when the context exits.
        """


def execute_transfer(
    tensors: TensorTable | Iterable[TensorRequest],
    executor: Executor,
    thread_count: int,
    advance: Callable[[int], None],
) -> dict[str, Array]:
    """Allocate and fill an array for each of `tensors`.

    Args:
        tensors: a table, a list of requests, or an iterator of a stream's requests.
        executor: allocates the memory, and fills each chunk.
        thread_count: the maximum number of threads, including the calling one.
        advance: receives the source bytes of each completed chunk, on the calling thread.

    Returns:
        The arrays by name, in the order of `tensors`.

    Raises:
        Exception: the first error in file order, whether `executor` or `tensors` raised it.
    """
    layout = SlabLayout(executor.allocate, executor.alignment)
    plans: Iterable[TransferPlan]
    if isinstance(tensors, TensorTable):
        plans = [plan_table(cast(TensorTable, tensors), layout, executor.select_kernels)]
    else:
        plans = plan_requests(tensors, layout, executor.select_kernels)
        if isinstance(tensors, list) and all(type(x.record.spans) is tuple for x in tensors):
            plans = list(plans)  # No span is produced on demand, so there is one plan.
    if isinstance(plans, list) and len(layout.starts) == 1 and len((plan := plans[0]).segments):
        start, end = get_target_range(plan.segments)
        is_small = end <= min(executor.min_chunk_bytes, executor.max_chunk_bytes)
        if is_small and not (start or executor.splits_by_source):
            return _execute_single_chunk(plan, end, layout, executor, advance)
    arrays: dict[str, Array] = {}
    with WorkerPool(executor.open_worker, thread_count, advance) as pool:
        for plan in plans:
            if len(plan.segments):
                _submit_chunks(plan, layout, executor, thread_count, pool)
            new_arrays = layout.create_arrays(plan.offsets, plan.shapes, plan.dtypes)
            arrays.update(zip(plan.names, new_arrays, strict=True))
            if plan.is_partial:
                pool.limit_backlog()
            if pool.has_failed:
                break
    return arrays


def _execute_single_chunk(
    plan: TransferPlan,
    nbytes: int,
    layout: SlabLayout,
    executor: Executor,
    advance: Callable[[int], None],
) -> dict[str, Array]:
    """Execute the only plan of `layout` without a worker pool, whose setup would dominate."""
    slab, _, _ = layout.get_slab(0)
    segments = plan.segments
    chunk = Chunk(
        plan=plan,
        slab=slab,
        address=slab.address,
        nominal_bytes=nbytes,
        table_address=segments.ctypes.data,
        first_row=0,
        row_count=len(segments),
        offset=0,
        nbytes=nbytes,
        source_bytes=sum(segments["nbytes"].tolist()),
    )
    with executor.open_worker() as run_chunk:
        advance(run_chunk(chunk))
    arrays = layout.create_arrays(plan.offsets, plan.shapes, plan.dtypes)
    return dict(zip(plan.names, arrays, strict=True))


def _submit_chunks(
    plan: TransferPlan,
    layout: SlabLayout,
    executor: Executor,
    thread_count: int,
    pool: WorkerPool[Chunk],
) -> None:
    """Submit each slab's chunks as soon as it is allocated."""
    start, end = get_target_range(plan.segments)
    chunk_bytes = executor.max_chunk_bytes
    if not plan.is_partial:  # A window is about one chunk already.
        balanced_bytes = max(
            (end - start) // (_CHUNKS_PER_WORKER * thread_count), executor.min_chunk_bytes
        )
        chunk_bytes = min(1 << (balanced_bytes.bit_length() - 1), chunk_bytes)
    segments, ranges = split_segments(
        plan.segments, (start, end), layout.starts, chunk_bytes, by_source=executor.splits_by_source
    )
    if segments is not plan.segments:
        plan = plan._replace(segments=segments)
    table_address, nominal_bytes = segments.ctypes.data, min(chunk_bytes, end - start)
    index = 0
    while index < len(ranges):
        slab, slab_start, slab_end = layout.get_slab(ranges[index][2])
        chunks = []
        while index < len(ranges) and ranges[index][2] < slab_end:
            first_row, _, offset, _, _ = chunk_range = ranges[index]
            address = slab.address + offset - slab_start
            row_address = table_address + first_row * SEGMENT.itemsize
            chunks.append(Chunk(plan, slab, address, nominal_bytes, row_address, *chunk_range))
            index += 1
        pool.submit(chunks, len(ranges) - index)

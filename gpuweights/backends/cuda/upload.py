"""Executes a segment table on a GPU. Each worker fills one pinned slot while its other is sent.

On the host route the CPU decodes a chunk into a slot that mirrors the chunk's destination, so one
copy delivers it; column-major data goes through a kernel. On the device route a slot carries hex
text, and a kernel decodes it into the result.
"""

import contextlib
import ctypes
import itertools
from collections.abc import Callable, Iterable, Iterator
from functools import cache
from typing import Any

import numpy as np

from ...core.arithmetic import ceil_div, round_up
from ...core.array_types import HostArray
from ...core.dtypes import DType
from ...core.limits import MAX_ELEMENT_COUNT
from ...core.structs import fill_struct, order_fields
from ...errors import DeviceError
from ...plan.structs import DEVICE_TYPES
from ...transfer import decode
from ...transfer.execution import Chunk, execute_transfer
from ...transfer.records import HEX_STRIDE, Encoding, TensorRequest, TensorTable
from ...transfer.structs import PERMUTATION, make_permutation
from .runtime import ALIGNMENT, DeviceSlab, Gpu, get_kernel
from .staging import MAX_WORKERS, Slot, borrow_slots
from .transfer_structs import DEVICE_SEGMENT, SCATTER, SCATTER_TILE, SLOT_BATCH, SLOT_HEADER

# For each encoding: its file of kernels, those to launch in turn, and the bytes of text per block.
_TEXT_KERNELS = {
    Encoding.HEX_FIXED: ("decode/hex_fixed.cu", ("decode_fixed",), 1024 * HEX_STRIDE),
    Encoding.HEX_TOKENS: ("decode/hex_tokens.cu", ("count_tokens", "decode_tokens"), 4096),
}
_TEXT_ALIGNMENT = 16
_IDENTITY = make_permutation(((MAX_ELEMENT_COUNT, 1),)).tobytes()
_ERROR_FLAG = np.dtype("uint32")
# This many threads copy binary data faster than PCIe 5 carries it. More would only pin memory.
MAX_BINARY_WORKERS = 12


def load_tensors(
    tensors: TensorTable | Iterable[TensorRequest],
    gpu: Gpu,
    *,
    is_text: bool,
    on_device: bool,
    thread_count: int,
    advance: Callable[[int], None],
) -> dict[str, Any]:
    """Decode `tensors` into device memory. The arrays are complete on return."""
    executor = DeviceRouteExecutor(gpu) if on_device else HostRouteExecutor(gpu)
    max_workers = MAX_WORKERS if is_text and not on_device else MAX_BINARY_WORKERS
    with gpu.make_current():
        try:
            return execute_transfer(tensors, executor, min(thread_count, max_workers), advance)
        finally:
            # Any other error is later in the file than a chunk that was already sent.
            executor.raise_deferred_error()


class _CudaExecutor:
    """The worker loop that the two routes share."""

    alignment = ALIGNMENT
    min_chunk_bytes = 1 << 20
    max_chunk_bytes = 4 << 20

    def __init__(self, gpu: Gpu) -> None:
        self._gpu = gpu

    def allocate(self, nbytes: int) -> DeviceSlab:
        return DeviceSlab(nbytes)

    def send_chunk(self, chunk: Chunk, slot: Slot, scratch: int) -> None:
        """Fill `slot`, and enqueue the work that takes it to the destination of `chunk`."""
        raise NotImplementedError

    def collect_status(self, slot: Slot) -> None:
        """Take note of an error in the work that `slot` has completed."""

    def raise_deferred_error(self) -> None:
        """Raise the first error that `collect_status` has found."""

    @contextlib.contextmanager
    def open_worker(self) -> Iterator[Callable[[Chunk], int]]:
        def run_chunk(chunk: Chunk) -> int:
            slot = next(slots)
            slot.wait()
            self.collect_status(slot)
            self.send_chunk(chunk, slot, scratch)
            slot.record_event()
            return chunk.source_bytes

        with (
            self._gpu.make_current(),
            decode.ScratchBuffer() as scratch,
            borrow_slots(self._gpu) as pair,
        ):
            slots = itertools.cycle(pair.slots)
            try:
                yield run_chunk
            finally:
                pair.stream.synchronize()
                for slot in pair.slots:
                    self.collect_status(slot)


class HostRouteExecutor(_CudaExecutor):
    """Decodes on the CPU, and sends the values."""

    splits_by_source = False

    def select_kernels(
        self, encoding: Encoding, stored: DType, target: DType, is_column_major: bool
    ) -> tuple[int, int, int]:
        return decode.select_decode_kernels(encoding, stored, target, False)

    def send_chunk(self, chunk: Chunk, slot: Slot, scratch: int) -> None:
        if chunk.plan.permutations and chunk.segments["permutation"].any():
            self._send_column_major(chunk, slot, scratch)
            return
        slot.reserve(max(chunk.nbytes, chunk.nominal_bytes))
        decode.decode_chunk(chunk, slot.host.address - chunk.offset, scratch)
        slot.stream.upload(chunk.address, slot.host.address, chunk.nbytes)

    def _send_column_major(self, chunk: Chunk, slot: Slot, scratch: int) -> None:
        """Send a table and the chunk to the slot's device memory, and scatter from there."""
        table_end = round_up(SLOT_HEADER + chunk.row_count * SCATTER.itemsize, ALIGNMENT)
        data_start = table_end + chunk.offset % ALIGNMENT  # Keeps every element aligned.
        slot.reserve(data_start + max(chunk.nbytes, chunk.nominal_bytes))
        decode.decode_chunk(chunk, slot.host.address + data_start - chunk.offset, scratch)
        table = slot.host.create_array(SLOT_HEADER, (chunk.row_count,), SCATTER)
        tile_count = _fill_scatter_table(table, chunk, data_start)
        slot.stream.upload(slot.device_address, slot.host.address, data_start + chunk.nbytes)
        arguments = fill_struct(
            SLOT_BATCH, slot=slot.device_address, segments=chunk.row_count, tile_counts=0
        )
        get_kernel(self._gpu, "decode/scatter.cu", "scatter").launch(
            (tile_count,), arguments, slot.stream
        )


def _fill_scatter_table(table: HostArray, chunk: Chunk, data_start: int) -> int:
    """Describe `chunk`, which is staged `data_start` bytes into a slot. Return its tile count."""
    segments = chunk.segments
    offsets, lengths = segments["target"] - chunk.offset, segments["length"]
    table["source"] = offsets + data_start
    table["target"] = offsets + chunk.address - segments["first"] * segments["target_itemsize"]
    table["first"], table["length"] = segments["first"], lengths
    table["itemsize"] = segments["target_itemsize"]
    tile_counts = (lengths + (SCATTER_TILE - 1)) // SCATTER_TILE
    tile_ends = tile_counts.cumsum()
    table["first_tile"] = tile_ends - tile_counts
    addresses = segments["permutation"].tolist()
    structs = [ctypes.string_at(x, PERMUTATION.itemsize) if x else _IDENTITY for x in addresses]
    permutations = np.frombuffer(b"".join(structs), PERMUTATION)
    for name in PERMUTATION.names or ():
        table[name] = permutations[name]
    return int(tile_ends[-1])


@cache
def _get_type_index(dtype: DType) -> int:
    return DEVICE_TYPES.index(dtype.type.__name__)


class DeviceRouteExecutor(_CudaExecutor):
    """Sends hex text, and decodes it on the GPU."""

    splits_by_source = True

    def __init__(self, gpu: Gpu) -> None:
        super().__init__(gpu)
        self._rejected_chunks: list[Chunk] = []

    def select_kernels(
        self, encoding: Encoding, stored: DType, target: DType, is_column_major: bool
    ) -> tuple[int, int, int]:
        return 0, 0, 0

    def send_chunk(self, chunk: Chunk, slot: Slot, scratch: int) -> None:
        if any(rejected.offset < chunk.offset for rejected in self._rejected_chunks):
            raise DeviceError("the GPU rejected an earlier chunk")  # Stops the other workers.
        nbytes, tile_count = self.stage_text(chunk, slot, scratch)
        slot.stream.upload(slot.device_address, slot.host.address, nbytes)
        self.launch_decoder(chunk, slot, tile_count)
        slot.stream.download(slot.host.address, slot.device_address, _ERROR_FLAG.itemsize)
        slot.unverified_chunk = chunk

    def stage_text(self, chunk: Chunk, slot: Slot, scratch: int) -> tuple[int, int]:
        """Fill `slot` with the table and text of `chunk`. Return the byte and tile counts."""
        segments = chunk.segments.copy()
        tile_bytes = _TEXT_KERNELS[segments[0]["encoding"]][2]
        offset = round_up(SLOT_HEADER + len(segments) * DEVICE_SEGMENT.itemsize, _TEXT_ALIGNMENT)
        rows, tile_count = [], 0
        fields = ["origin", "target", "nbytes", "length"]
        for origin, target, nbytes, length in segments[fields].tolist():
            stored_type, target_type = map(_get_type_index, chunk.plan.get_dtypes(origin))
            row = order_fields(
                DEVICE_SEGMENT,
                text=offset,
                nbytes=nbytes,
                length=length,
                target=chunk.address + target - chunk.offset,
                stored_type=stored_type,
                target_type=target_type,
                first_tile=tile_count,
            )
            rows.append(row)
            offset += round_up(nbytes, _TEXT_ALIGNMENT)
            tile_count += ceil_div(nbytes, tile_bytes)
        slot.reserve(max(offset, chunk.nominal_bytes))
        slot.host.create_array(0, (), _ERROR_FLAG)[()] = 0
        table = slot.host.create_array(SLOT_HEADER, (len(rows),), DEVICE_SEGMENT)
        table[:] = rows
        # With no kernels, a RAW segment is a copy of its source bytes.
        segments["encoding"], segments["target"] = int(Encoding.RAW), table["text"]
        decode.decode_chunk(chunk, slot.host.address, scratch, segments)
        return offset, tile_count

    def launch_decoder(self, chunk: Chunk, slot: Slot, tile_count: int) -> None:
        """Decode the text that has been sent to the device memory of `slot`."""
        file, names, _ = _TEXT_KERNELS[chunk.segments[0]["encoding"]]
        device = slot.device_address
        arguments = fill_struct(
            SLOT_BATCH, slot=device, segments=chunk.row_count, tile_counts=device + slot.host.nbytes
        )
        for name in names:
            get_kernel(self._gpu, file, name).launch((tile_count,), arguments, slot.stream)

    def collect_status(self, slot: Slot) -> None:
        chunk, slot.unverified_chunk = slot.unverified_chunk, None
        if chunk and slot.host.create_array(0, (), _ERROR_FLAG):
            self._rejected_chunks.append(chunk)

    def raise_deferred_error(self) -> None:
        """Decode the first rejected chunk on the CPU, so that the error is the CPU's own."""
        if not self._rejected_chunks:
            return
        chunk = min(self._rejected_chunks, key=lambda chunk: chunk.offset)
        segments = chunk.segments.copy()
        for segment in segments:
            dtypes = chunk.plan.get_dtypes(int(segment["origin"]))
            kernels = decode.select_decode_kernels(Encoding(segment["encoding"]), *dtypes, False)
            segment["decoder"], segment["caster"], _ = kernels
        discarded = np.empty(chunk.nbytes, np.uint8)
        with decode.ScratchBuffer() as scratch:
            decode.decode_chunk(chunk, discarded.ctypes.data - chunk.offset, scratch, segments)
        raise DeviceError("the GPU rejected text that the CPU accepts; did the input change?")

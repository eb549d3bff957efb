"""Indexes the tensors of an open reader, and decodes them into arrays."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from operator import mul

import numpy as np

from ..backends.factory import Device, transfer_tensors
from ..core.array_types import Array, HostArray
from ..core.progress import ProgressReporter
from ..formats.base import Reader
from ..transfer.records import DecodeError, Encoding, TensorRequest, TensorTable, get_itemsize
from ..transfer.validation import is_valid_table, validate_records
from .options import LoadOptions


def run_with_fallback[Result](reader: Reader, attempt: Callable[[], Result]) -> Result:
    """Return `attempt()`, retrying with the fallback parser of `reader` after a `DecodeError`.

    Raises:
        FormatError: the fallback parser fails too.
    """
    while True:
        try:
            return attempt()
        except DecodeError as error:
            failure = error.with_traceback(None)  # Its frames reference the attempt's arrays.
        reader.enable_fallback_parser(failure)


def index_tensors(reader: Reader, options: LoadOptions) -> list[TensorRequest]:
    """Return a request for each selected tensor, in file order, without decoding any.

    Raises:
        FormatError: the file's structure is truncated or corrupt.
        LimitError: the file exceeds `options.limits`.
        KeyError: a selected name or layer matches no tensor.
    """

    def read_requests() -> list[TensorRequest]:
        seen: dict[str, TensorRequest] = {}
        with _open_requests(reader, options, seen) as requests:
            deque(requests, maxlen=0)
        return _resolve_requests(reader, options, seen)

    return run_with_fallback(reader, read_requests)


def load_tensors(
    reader: Reader, options: LoadOptions, progress: ProgressReporter
) -> dict[str, Array]:
    """Return the selected tensors in file order. Call it through `run_with_fallback`."""
    if reader.is_streaming:
        return _load_stream(reader, options, progress)
    selection, device = options.selection, options.device
    # A table needs no record per tensor, which would take longer to create than to decode.
    needs_records = not selection.is_identity or (options.allows_views and device.ordinal is None)
    if (
        not needs_records
        and (table := reader.get_table())
        and is_valid_table(table, options.limits)
    ):
        if progress.has_callback:
            is_external = table.source is not reader.source
            data_bytes = sum(map(mul, table.sizes, map(get_itemsize, table.dtypes)))
            progress.start(max(reader.seekable_source.size, data_bytes if is_external else 0))
        return _transfer(reader, options, table, progress, device)
    requests = index_tensors(reader, options)
    min_total_bytes = reader.seekable_source.size if selection.selects_all else 0
    return decode_requests(reader, options, requests, progress, device, min_total_bytes)


def decode_requests(
    reader: Reader,
    options: LoadOptions,
    requests: list[TensorRequest],
    progress: ProgressReporter,
    device: Device,
    min_total_bytes: int = 0,
) -> dict[str, Array]:
    """Decode requests from `index_tensors`. Call it through `run_with_fallback`.

    Args:
        reader: the open file.
        options: the options that it was indexed with.
        requests: the tensors to decode.
        progress: restarted with the size of `requests` in the source.
        device: the destination.
        min_total_bytes: a lower bound for the total that `progress` reports.

    Returns:
        An array for each request, in order; or a view of the source, if the options allow it.
    """
    if progress.has_callback:
        source_bytes = sum(request.record.source_bytes for request in requests)
        progress.start(max(min_total_bytes, source_bytes))
    if not (options.allows_views and device.ordinal is None):
        return _transfer(reader, options, requests, progress, device)
    views = {request.name: _create_view(request) for request in requests}
    remaining = [request for request in requests if views[request.name] is None]
    arrays = _transfer(reader, options, remaining, progress, device)
    return {name: arrays[name] if view is None else view for name, view in views.items()}


def _load_stream(
    reader: Reader, options: LoadOptions, progress: ProgressReporter
) -> dict[str, Array]:
    """Decode each record as it is read. The final shapes are known only after the last one."""
    seen: dict[str, TensorRequest] = {}
    progress.track_stream(reader.get_progress)
    with _open_requests(reader, options, seen) as requests:
        arrays = _transfer(reader, options, requests, progress, options.device)
    return {
        request.name: arrays[request.name].reshape(request.shape)
        for request in _resolve_requests(reader, options, seen)
    }


@contextlib.contextmanager
def _open_requests(
    reader: Reader, options: LoadOptions, seen: dict[str, TensorRequest]
) -> Iterator[Iterator[TensorRequest]]:
    with contextlib.closing(reader.iter_records()) as records:
        yield options.selection.filter_records(
            validate_records(records, reader.source.name, options.limits),
            seen,
            reader,
            stop_early=not options.verify_checksum,
        )


def _resolve_requests(
    reader: Reader, options: LoadOptions, seen: dict[str, TensorRequest]
) -> list[TensorRequest]:
    layer_names = [layer.name for layer in reader.layers]
    return options.selection.resolve_requests(reader.source.name, seen, layer_names)


def _transfer(
    reader: Reader,
    options: LoadOptions,
    tensors: TensorTable | Iterable[TensorRequest],
    progress: ProgressReporter,
    device: Device,
) -> dict[str, Array]:
    arrays = transfer_tensors(
        tensors,
        device=device,
        decode_location=options.decode_location,
        is_text=reader.is_text,
        thread_count=options.thread_count,
        advance=progress.advance,
    )
    reader.check_unchanged()
    return arrays


def _create_view(request: TensorRequest) -> HostArray | None:
    """Return the tensor as a view of its source, or None if it needs decoding or is unaligned."""
    record = request.record
    if (
        record.encoding is not Encoding.RAW
        or record.scatter_axes
        or record.dtype != request.dtype
        or not (record.size and isinstance(record.spans, tuple) and len(record.spans) == 1)
    ):
        return None
    source, offset, nbytes, _ = record.spans[0]
    array = np.frombuffer(source.get_view(offset, nbytes), request.dtype)
    return array.reshape(request.shape) if array.flags.aligned else None

"""An open weight file, and iteration over its tensors in bounded memory."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from types import MappingProxyType
from typing import TYPE_CHECKING, Any, Self

from ..backends.factory import resolve_device
from ..core.array_types import LoadedArray
from ..core.locks import ForkSafeLock
from ..core.progress import ProgressCallback, ProgressReporter
from ..core.tensor_info import TensorInfo
from ..transfer.records import TensorRequest, slice_request
from .loader import decode_requests, index_tensors, run_with_fallback
from .options import LoadOptions
from .selection import get_tensor_infos, make_not_found_error

if TYPE_CHECKING:
    from ..graph.ir import Graph

_MAX_BATCH_BYTES = 16 << 20


class WeightFile(Mapping[str, LoadedArray]):
    """An open weight file. Each access decodes a new array, which outlives the file.

    Attributes:
        format: "wts", "mat", "mindir", "ckpt", "safetensors" or "npz".
        dialect: the variant of the format, or None if it has no variants.
        metadata: the file's data other than tensors.
        info: the `TensorInfo` of each tensor.
        source_name: the file's name in error messages.
    """

    def __init__(
        self, source: Any, options: LoadOptions, progress: ProgressCallback | None
    ) -> None:
        ProgressReporter(progress)  # Validates the argument before the file is opened.
        self._options = options
        self._progress = progress
        self._lock = ForkSafeLock()
        self._is_closed = False
        with contextlib.ExitStack() as stack:
            self._reader = stack.enter_context(
                options.open_reader(source, random_access=True, read_metadata=True)
            )
            self._build_index()
            self._stack = stack.pop_all()
        self.format = self._reader.format
        self.dialect = self._reader.dialect
        self.metadata = self._reader.metadata
        self.source_name = self._reader.source.name

    def _build_index(self) -> None:
        requests = index_tensors(self._reader, self._options)
        self._requests = {request.name: request for request in requests}
        self.info: Mapping[str, TensorInfo] = MappingProxyType(get_tensor_infos(requests))

    def __getitem__(self, name: str) -> LoadedArray:
        return self.read([name])[name]

    def read(self, names: Iterable[str], *, device: str | None = None) -> dict[str, LoadedArray]:
        """Decode several tensors in one transfer, which is faster than indexing small ones.

        Args:
            names: exact tensor names.
            device: overrides the device that the file was opened with.

        Returns:
            A dict from name to array, in the order of `names`.

        Raises:
            KeyError: the file has no tensor with one of `names`.
            ValueError: the file is closed.
            FormatError: a tensor is corrupt, or the file has changed since it was opened.
            CastError: a finite value overflows the `dtype` that the file was opened with.
        """
        names = list(names)
        for name in names:
            if name not in self.info:
                raise make_not_found_error(self.source_name, str(name), self.info)
        return self._decode(lambda: [self._requests[name] for name in names], device)

    def read_range(self, name: str, start: int, stop: int, device: str) -> LoadedArray | None:
        """Decode a part of a tensor.

        Args:
            name: an exact tensor name.
            start, stop: a range of flat indices, in C order.
            device: the destination.

        Returns:
            The elements, or None if the tensor can only be decoded as a whole.

        Raises:
            IndexError: the range is not within the tensor. Other errors are those of `read`.
        """

        if not 0 <= start <= stop <= (size := self.info[name].size):
            raise IndexError(f"the range {start}:{stop} is not within the tensor's {size} elements")

        def list_requests() -> list[TensorRequest]:
            request = slice_request(self._requests[name], start, stop)
            return [] if request is None else [request]

        return self._decode(list_requests, device).get(name)

    def _decode(
        self, list_requests: Callable[[], list[TensorRequest]], device: str | None
    ) -> dict[str, LoadedArray]:
        target_device = self._options.device if device is None else resolve_device(device)
        reporter = ProgressReporter(self._progress)
        is_retry = False

        def decode_tensors() -> dict[str, LoadedArray]:
            nonlocal is_retry
            if is_retry:
                self._build_index()
            is_retry = True
            requests = list_requests()
            return decode_requests(self._reader, self._options, requests, reporter, target_device)

        with self._lock:  # After a concurrent close, the descriptor could refer to another file.
            if self._is_closed:
                raise ValueError(f"{self.source_name} is closed")
            arrays = run_with_fallback(self._reader, decode_tensors)
        reporter.finish()
        return arrays

    def import_graph(self) -> "Graph | None":
        """Convert the file's network.

        Returns:
            The graph, or None if the file has none.

        Raises:
            FormatError: the graph is corrupt.
            UnsupportedError: the graph uses a feature that is not implemented.
        """
        return self._reader.import_graph(self)

    def __contains__(self, name: object) -> bool:
        return name in self.info

    def __iter__(self) -> Iterator[str]:
        return iter(self.info)

    def __len__(self) -> int:
        return len(self.info)

    def __repr__(self) -> str:
        return f"<WeightFile {self.source_name}: {self.format}, {len(self)} tensors>"

    def close(self) -> None:
        """Close the file, after any read in progress. Arrays that were read stay valid."""
        with self._lock:
            self._is_closed = True
            self._stack.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def iter_tensors(file: WeightFile, names: Sequence[str]) -> Iterator[LoadedArray]:
    """Yield the array of each of the distinct `names`, keeping no reference to it afterwards.

    Consecutive small tensors are decoded in one transfer.
    """
    start = 0
    while start < len(names):
        stop = start + 1
        batch_bytes = file.info[names[start]].nbytes
        while stop < len(names):
            batch_bytes += file.info[names[stop]].nbytes
            if batch_bytes > _MAX_BATCH_BYTES:
                break
            stop += 1
        batch = file.read(names[start:stop])
        for name in names[start:stop]:
            yield batch.pop(name)
        start = stop

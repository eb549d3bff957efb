"""Selects the tensors to load, and determines their dtypes and shapes."""

import fnmatch
import itertools
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from typing import TYPE_CHECKING, Any

from ..core.dtypes import FLOAT32, DType, is_floating, needs_widening, resolve_cast_dtype
from ..core.messages import format_suggestions, quote
from ..core.names import NameDeduplicator, is_step_counter
from ..errors import UnsupportedError
from ..formats.base import Reader
from ..transfer.records import TensorRecord, TensorRequest

if TYPE_CHECKING:
    from ..core.tensor_info import TensorInfo

type NamedRecord = tuple[str, TensorRecord]


def make_not_found_error(source_name: str, name: str, candidates: Iterable[str]) -> KeyError:
    """Return the error for a `name` that matches none of `candidates`, with suggestions."""
    suggestions = format_suggestions(name, candidates)
    return KeyError(f"{source_name}: no tensor matches {quote(name)}{suggestions}")


class Selection:
    """The validated `names`, `until`, `dtype` and `arch` arguments of `load`.

    Attributes:
        stop_after: the `until` argument.
        selects_all: every tensor is selected.
        is_identity: every tensor is selected, in its stored dtype and shape.

    Raises:
        TypeError: an argument has the wrong type.
        ValueError: `dtype` or `arch` is unknown.
    """

    def __init__(
        self, *, names: Any = None, until: str | None = None, dtype: Any = None, arch: Any = None
    ) -> None:
        self._names: list[str] | None = None
        if names is not None:
            self._names = [names] if isinstance(names, str) else list(names)
            if not all(isinstance(name, str) for name in self._names):
                raise TypeError("names must be a string or a sequence of strings")
        if until is not None and not isinstance(until, str):
            raise TypeError(f"until must be a string, not {type(until).__name__}")
        self.stop_after = until
        self._dtype = resolve_cast_dtype(dtype)
        self._shape_schema = None
        if arch is not None:
            from ..architectures.registry import resolve_shape_schema

            self._shape_schema = resolve_shape_schema(arch)
        self.selects_all = names is None and until is None
        self.is_identity = self.selects_all and dtype is None and arch is None

    def filter_records(
        self,
        records: Iterable[NamedRecord],
        seen: dict[str, TensorRequest],
        reader: Reader,
        *,
        stop_early: bool,
    ) -> Iterator[TensorRequest]:
        """Yield a request, with the stored shape, for each selected record as it is read.

        Args:
            records: the result of `validate_records`.
            seen: receives the request of every record up to `stop_after`, for `resolve_requests`.
            reader: the origin of `records`.
            stop_early: read a file that has no index only to the first tensor after `stop_after`.

        Raises:
            UnsupportedError: a dtype has no cast, or `stop_after` cannot be applied to a stream.
        """
        exact_names = set(self._names or ())
        globs = [fnmatch.translate(name) for name in exact_names if re.search(r"[*?\[]", name)]
        pattern = re.compile("|".join(globs)) if globs else None
        if self.stop_after is not None:
            records = _take_through_layer(self.stop_after, records, reader, stop_early)
        for name, record in records:
            dtype = record.dtype
            if self._dtype is not None:
                dtype = _select_dtype(name, dtype, self._dtype)
                if dtype != record.dtype and needs_widening(record.dtype):
                    record = _widen_to_float32(record)
            request = TensorRequest(name, record, dtype, record.shape, record.size * dtype.itemsize)
            seen[name] = request
            if self._names is None or name in exact_names or (pattern and pattern.match(name)):
                yield request

    def resolve_requests(
        self, source_name: str, seen: dict[str, TensorRequest], layer_names: Sequence[str]
    ) -> list[TensorRequest]:
        """Return the selected requests with their final shapes, once `filter_records` has ended.

        Args:
            source_name: the file's name in error messages.
            seen: as filled by `filter_records`.
            layer_names: the names in the file's layer table.

        Raises:
            KeyError: a name, a pattern or `stop_after` matches nothing.
            MismatchError: the tensors do not match the architecture.
        """
        if (layer := self.stop_after) is not None:
            candidates = (*layer_names, *seen)
            if not any(_is_in_layer(name, layer) for name in candidates):
                raise make_not_found_error(source_name, layer, candidates)
        selected = list(seen.values())
        if self._names is not None:
            selected_names: set[str] = set()
            for name in self._names:
                matches = [name] if name in seen else fnmatch.filter(seen, name)
                if not matches:
                    raise make_not_found_error(source_name, name, seen)
                selected_names.update(matches)
            selected = [request for request in selected if request.name in selected_names]
        if self._shape_schema is None:
            return selected
        shapes = self._shape_schema.resolve_shapes(
            source_name,
            get_tensor_infos(seen.values()),
            None if self.selects_all else get_tensor_infos(selected),
        )
        return [request._replace(shape=shapes[request.name]) for request in selected]


def get_tensor_infos(requests: Iterable[TensorRequest]) -> "dict[str, TensorInfo]":
    """Return the `TensorInfo` of each of `requests`, by name."""
    from ..core.tensor_info import TensorInfo  # Defining its dataclasses would delay each `load`.

    return {name: TensorInfo(name, shape, dtype) for name, _, dtype, shape, _ in requests}


def _select_dtype(name: str, stored: DType, requested: DType) -> DType:
    if not is_floating(stored) or is_step_counter(name):
        return stored
    if stored.itemsize > 8:
        raise UnsupportedError(f"tensor {quote(name)} is {stored}, for which there is no cast")
    return requested


def _widen_to_float32(record: TensorRecord) -> TensorRecord:
    from ..formats.spans import ConvertedSpans

    spans = ConvertedSpans(record.spans, lambda block: block.view(record.dtype).astype(FLOAT32))
    return record._replace(dtype=FLOAT32, spans=spans)


def _is_in_layer(name: str, layer: str) -> bool:
    return f"{name}.".startswith(f"{layer}.")


def _take_through_layer(
    layer: str, records: Iterable[NamedRecord], reader: Reader, stop_early: bool
) -> Iterator[NamedRecord]:
    """Yield `records` up to the last tensor of `layer`, whose tensors need not be adjacent.

    Unless `stop_early`, the remaining records are consumed too, so that the reader verifies the
    checksum at the end of its data.
    """
    records = iter(records)
    if (stored_names := reader.list_names()) is not None:
        names = enumerate(map(NameDeduplicator().make_unique, stored_names), 1)
        count = max((number for number, name in names if _is_in_layer(name, layer)), default=None)
        yield from itertools.islice(records, count)
        if not stop_early:
            deque(records, maxlen=0)
        return
    is_reached = False
    pending: list[NamedRecord] = []
    for name, record in records:
        is_member = _is_in_layer(name, layer)
        if is_member and pending and reader.is_streaming:
            raise UnsupportedError(
                f"{reader.source.name}: until={quote(layer)} cannot be applied to a stream in "
                f"which {quote(name)} follows {quote(pending[0][0])}, a tensor of another layer; "
                "use names=, or gpuweights.open"
            )
        if is_member or not is_reached or reader.applies_stop_after:
            is_reached |= is_member
            yield from pending
            pending.clear()
            yield name, record
            if stop_early and name == layer and not reader.applies_stop_after:
                return
        elif stop_early:
            return
        elif not (pending and reader.is_streaming):  # A stream's record would retain its buffer.
            pending.append((name, record))

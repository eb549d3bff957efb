"""Traverses nested MATLAB values, and records those that do not become tensors."""

from collections.abc import Callable, Iterator
from typing import Any

from ...core.array_types import HostArray
from ...core.names import NameDeduplicator
from .values import (
    CellArray,
    LimitTracker,
    NumericArray,
    OpaqueValue,
    StructArray,
    Value,
    accept_any_field,
)

type ValuePath = tuple[str, ...]
"""Components in MATLAB's syntax: `.field`, `{index}` and `(index)`."""
type Leaf = NumericArray | OpaqueValue | str | list[str]


def format_path(path: ValuePath) -> str:
    """Return `path` as a MATLAB expression, such as `net.layers{1}.weights`."""
    return "".join(path).removeprefix(".")


def iter_children(value: Value) -> Iterator[tuple[ValuePath, Value]]:
    """Yield the members of a cell or struct, each with its path relative to `value`."""
    if isinstance(value, CellArray):
        for number, item in enumerate(value.iter_items(), 1):
            yield (f"{{{number}}}",), item
    elif isinstance(value, StructArray):
        for number, fields in enumerate(value.iter_elements(accept_any_field), 1):
            subscript = (f"({number})",) if value.size > 1 else ()
            for name, field in fields:
                yield (*subscript, f".{name}"), field


def iter_leaves(path: ValuePath, value: Value) -> Iterator[tuple[ValuePath, Leaf]]:
    """Yield the values at or below `path` that are not cells or structs, in file order."""
    if isinstance(value, CellArray | StructArray):
        for subpath, child in iter_children(value):
            yield from iter_leaves((*path, *subpath), child)
    else:
        yield path, value


class Inventory:
    """Gives tensors unique names, and lists everything else in the file's `metadata`."""

    def __init__(self, metadata: dict[str, Any], tracker: LimitTracker) -> None:
        self._metadata = metadata
        self._tracker = tracker
        self.make_unique_name: Callable[[str], str] = NameDeduplicator().make_unique

    def add_skipped(self, name: str, reason: str) -> None:
        self._add_entry("skipped", name, reason)

    def add_setting(self, name: str, array: HostArray) -> None:
        self._add_entry("settings", name, array)

    def add_text(self, name: str, text: str | list[str]) -> None:
        self._add_entry("text", name, text)

    def _add_entry(self, key: str, name: str, value: Any) -> None:
        self._tracker.add_usage("structure_bytes", len(name))
        self._metadata.setdefault(key, {})[name] = value

"""Describes how a file's tensors differ from a schema. A matching file never imports this."""

import math
from collections import Counter
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

from ..core.messages import format_list, quote
from ..core.tensor_info import Shape
from .shape_check import (
    TensorInfos,
    is_compatible,
    list_differences,
    list_prefixes,
    remove_prefix,
)

_MAX_NAME_COMPARISONS = 100_000
# A name is suggested despite a different size only if it is at least this similar.
_MIN_NAME_SIMILARITY = 0.85


@dataclass(frozen=True)
class WrongSize:
    name: str
    expected: Shape
    actual: Shape

    def __str__(self) -> str:
        actual = f"{self.actual[0]} values" if len(self.actual) == 1 else f"shape {self.actual}"
        expected = f"{math.prod(self.expected)} values of shape {self.expected}"
        return f"{quote(self.name)} has {actual}, expected {expected}"


@dataclass(frozen=True)
class Mismatch:
    """The differences between a file's tensors and a schema. An empty instance is falsy."""

    missing: tuple[str, ...] = ()
    extra: tuple[str, ...] = ()
    wrong_size: tuple[WrongSize, ...] = ()
    near_matches: dict[str, str] = field(default_factory=dict)
    """For a missing name, the most similar extra name."""
    prefix: str | None = None
    """An unexpected prefix of most names. The other fields compare the names without it."""

    def __bool__(self) -> bool:
        return bool(self.missing or self.extra or self.wrong_size or self.prefix)

    def format_findings(self) -> dict[str, list[str]]:
        """Return a description of each difference, grouped by category. No group is empty."""
        suggestions = {
            name: f" (the file has {quote(match)})" for name, match in self.near_matches.items()
        }
        findings = {
            "prefix": [f"names start with {quote(self.prefix)}"] if self.prefix else [],
            "missing": [quote(name) + suggestions.get(name, "") for name in self.missing],
            "extra": [quote(name) for name in self.extra],
            "wrong size": [str(difference) for difference in self.wrong_size],
        }
        return {category: items for category, items in findings.items() if items}

    def __str__(self) -> str:
        findings = self.format_findings().items()
        return "; ".join(f"{category}: {format_list(items)}" for category, items in findings)


def find_mismatch(
    get_shapes: Callable[[TensorInfos], Mapping[str, Shape]], tensors: TensorInfos
) -> Mismatch:
    prefix = _find_unexpected_prefix(get_shapes(tensors), tensors)
    if prefix:
        tensors = remove_prefix(tensors, prefix)
    shapes = get_shapes(tensors)
    missing, extra, misshapen = list_differences(shapes, tensors)
    wrong_size = [WrongSize(x, expected=shapes[x], actual=tensors[x].shape) for x in misshapen]
    near_matches = {}
    if extra:
        extra_tensors = {name: tensors[name] for name in extra}
        for name in missing[: _MAX_NAME_COMPARISONS // len(extra)]:
            if (match := _find_similar_name(name, shapes[name], extra_tensors)) is not None:
                near_matches[name] = match
    return Mismatch(
        missing=tuple(missing),
        extra=tuple(extra),
        wrong_size=tuple(wrong_size),
        near_matches=near_matches,
        prefix=prefix,
    )


def _find_similar_name(name: str, shape: Shape, candidates: TensorInfos) -> str | None:
    """Return the candidate that is most similar to `name`, preferring those that match `shape`."""
    from difflib import get_close_matches

    compatible = [other for other, info in candidates.items() if is_compatible(info, shape)]
    matches = get_close_matches(name, compatible, n=1) or get_close_matches(
        name, candidates, n=1, cutoff=_MIN_NAME_SIMILARITY
    )
    return matches[0] if matches else None


def _find_unexpected_prefix(shapes: Mapping[str, Shape], tensors: TensorInfos) -> str | None:
    """Return a prefix, such as DataParallel's `module.`, whose removal makes most names match."""
    prefix_counts: Counter[str] = Counter()
    for name in tensors:
        if name in shapes:
            continue
        for prefix in list_prefixes(name):
            if name.removeprefix(prefix) in shapes:
                prefix_counts[prefix] += 1
                break
    return next(
        (prefix for prefix, count in prefix_counts.items() if 2 * count > len(tensors)), None
    )

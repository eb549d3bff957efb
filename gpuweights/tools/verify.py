"""`verify`: reads every byte of a file, and reports corruption and suspicious values."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field
from typing import Any

from ..architectures.mismatch import Mismatch
from ..architectures.registry import resolve_shape_schema
from ..core.limits import Limits
from ..core.progress import ProgressCallback, ProgressReporter
from ..errors import FormatError, MismatchError
from ..io.opening import get_source_name
from ..loading import api
from ..loading.weight_file import iter_tensors
from .inspect import get_skipped
from .value_checks import count_suspicious_values

_FAILING_CHECKS = ("nan", "inf", "negative_variance", "float16_bits")


@dataclass(frozen=True, kw_only=True)
class Verification:
    """The result of `verify`. Each value check maps tensor names to counts of affected elements."""

    file: str
    ok: bool
    """No check failed. `float16_overflow`, `repeated_names` and `skipped` are only notes."""
    tensor_count: int = 0
    element_count: int = 0
    error: str | None = None
    """Why the file cannot be loaded. Checking stops at the first such error."""
    nan: dict[str, int] = field(default_factory=dict)
    inf: dict[str, int] = field(default_factory=dict)
    float16_overflow: dict[str, int] = field(default_factory=dict)
    mismatch: Mismatch | None = None
    """How the tensors differ from `arch`; None if they match, or `arch` is None."""
    negative_variance: dict[str, int] = field(default_factory=dict)
    """Negative values in a batch norm's variance or standard deviation."""
    float16_bits: dict[str, int] = field(default_factory=dict)
    """float32 tensors whose values are all 16-bit patterns, which read as denormals."""
    repeated_names: dict[str, int] = field(default_factory=dict)
    """The number of copies of each name that is stored more than once."""
    skipped: dict[str, str] = field(default_factory=dict)
    """The entries that were neither loaded nor checked, each with the reason."""
    format: str | None = None
    """None if the file could not be opened."""


def verify(
    source: Any,
    *,
    weights: Any = None,
    arch: str | Mapping[str, Any] | None = None,
    threads: int | None = None,
    limits: Limits | None = None,
    progress: ProgressCallback | None = None,
) -> Verification:
    """Check a file's structure, its values and, with `arch`, its names and sizes.

    Args:
        source: a path, a buffer or a binary file object.
        weights: MindIR's external data, as for `load`.
        arch: the name of an architecture, or a mapping of shapes as for `load`.
        threads: the number of worker threads; by default, the cores that this process may use.
        limits: the limits on input; by default, `Limits()`.
        progress: called with (completed bytes, total bytes).

    Returns:
        A record of the findings. Corruption is reported in its field `error`, and is not raised.

    Raises:
        ValueError: `arch` is not the name of an architecture.
        UnsupportedError: the file uses a feature of its format that is not implemented.
        LimitError: the file exceeds `limits`.
        OSError: the file cannot be read.
    """
    schema = None if arch is None else resolve_shape_schema(arch)
    reporter = ProgressReporter(progress)
    counts: defaultdict[str, dict[str, int]] = defaultdict(dict)
    error_message = mismatch = format = None
    sizes: list[int] = []
    repeated_names: dict[str, int] = {}
    skipped: dict[str, str] = {}
    try:
        with api.open(source, weights=weights, threads=threads, limits=limits) as file:
            format, skipped = file.format, get_skipped(file.metadata)
            sizes = [info.size for info in file.info.values()]
            repeated_names = _count_repeated_names(file.info)
            mismatch = (schema.find_mismatch(file.info) or None) if schema else None
            reporter.start(sum(info.nbytes for info in file.info.values()))
            arrays = iter_tensors(file, list(file))
            for name in file:
                tensor_counts = count_suspicious_values(name, next(arrays), format, reporter)
                for check, count in tensor_counts.items():
                    counts[check][name] = count
            reporter.finish()
    except (FormatError, MismatchError) as error:
        error_message = str(error)
    has_invalid_values = any(counts[check] for check in _FAILING_CHECKS)
    return Verification(
        file=get_source_name(source),
        ok=not (error_message or mismatch or has_invalid_values),
        tensor_count=len(sizes),
        element_count=sum(sizes),
        error=error_message,
        mismatch=mismatch,
        repeated_names=repeated_names,
        skipped=skipped,
        format=format,
        **counts,
    )


def _count_repeated_names(names: Collection[str]) -> dict[str, int]:
    """Count the copies of each stored name that was loaded as `name`, `name#2` and so on."""
    counts: dict[str, int] = {}
    for name in names:
        stored_name, _, copy_number = name.rpartition("#")
        if copy_number.isdecimal() and "#" in name and stored_name in names:
            counts[stored_name] = counts.get(stored_name, 1) + 1
    return counts

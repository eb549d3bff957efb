"""Results go to standard output; messages and progress bars go to standard error."""

import contextlib
import dataclasses
import enum
import json
import logging
import math
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, TextIO

from ..core.messages import escape_unprintable, format_list, quote

_MAX_COLUMN_WIDTH = 60


class ExitStatus(enum.IntEnum):
    SUCCESS = 0
    FAILURE = 1
    """An invalid file, a difference between files, or NaN in an output."""
    USAGE = 2
    NO_DEVICE = 3


def _print_escaped(text: str, stream: TextIO) -> None:
    encoding = stream.encoding or "utf-8"
    print(
        escape_unprintable(text).encode(encoding, "backslashreplace").decode(encoding), file=stream
    )


def print_stdout(*lines: str) -> None:
    """Print `lines` with control characters escaped, since any may contain text from a file."""
    for line in lines:
        _print_escaped(line, sys.stdout)


def print_stderr(text: str) -> None:
    _print_escaped(text, sys.stderr)


def print_error(message: str) -> None:
    print_stderr(f"gpuweights: error: {message}")


def print_inferred_arch(arch: str, *, has_graph: bool) -> None:
    """Print an inferred architecture, with the limits of inference if `has_graph` is true."""
    caveat = ", which cannot show strides or activations" if has_graph else ""
    print_stderr(f"architecture: {arch} (inferred from tensor names and sizes{caveat})")


def format_skipped(skipped: Mapping[str, str]) -> str:
    return format_list([f"{quote(name)} ({reason:.80})" for name, reason in skipped.items()])


def print_json(result: Any) -> None:
    print(json.dumps(_to_json_value(result), indent=2, allow_nan=False))


def _to_json_value(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        return {
            field.name: _to_json_value(getattr(value, field.name))
            for field in dataclasses.fields(value)
        }
    if hasattr(value, "_asdict"):
        value = value._asdict()
    if isinstance(value, dict):
        return {key: _to_json_value(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_to_json_value(item) for item in value]
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)  # JSON has no NaN or infinity.
    if isinstance(value, str | int | float | None):
        return value
    return _to_json_value(value.tolist()) if hasattr(value, "tolist") else str(value)


def format_table(rows: Sequence[Sequence[str]], right_aligned: Sequence[int] = ()) -> list[str]:
    """Format `rows` as lines with aligned columns. `right_aligned` holds column indices."""
    widths = [min(max(map(len, column)), _MAX_COLUMN_WIDTH) for column in zip(*rows, strict=True)]
    return [
        "  ".join(
            cell.rjust(width) if index in right_aligned else cell.ljust(width)
            for index, (cell, width) in enumerate(zip(row, widths, strict=True))
        ).rstrip()
        for row in rows
    ]


def format_shape(shape: Sequence[int]) -> str:
    return "x".join(map(str, shape)) or "scalar"


@contextlib.contextmanager
def open_progress_bar(title: str) -> Iterator[Callable[[int, int], None] | None]:
    """Yield a `progress` callback that draws a bar, or None if stderr is not a terminal."""
    if not sys.stderr.isatty():
        yield None
        return
    from tqdm import tqdm

    with tqdm(desc=title, unit="B", unit_scale=True, leave=False) as bar:

        def update_bar(completed: int, total: int) -> None:
            bar.total = total
            bar.update(completed - bar.n)

        yield update_bar


class _CompilationNoticeHandler(logging.Handler):
    has_printed = False

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno == logging.INFO and not self.has_printed:
            self.has_printed = True
            print_stderr("compiling kernels for this machine; later runs reuse them")


@contextlib.contextmanager
def report_compilation() -> Iterator[None]:
    """Print one notice if kernels are compiled inside the block, which delays the command."""
    logger, handler = logging.getLogger("gpuweights"), _CompilationNoticeHandler()
    level = logger.level
    logger.setLevel(min(logger.getEffectiveLevel(), logging.INFO))
    logger.addHandler(handler)
    try:
        yield
    finally:
        logger.removeHandler(handler)
        logger.setLevel(level)

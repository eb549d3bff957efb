"""Prints the results of `run` as text."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ..core.messages import format_count, quote
from .console import format_shape, format_table, print_error, print_stderr, print_stdout

if TYPE_CHECKING:
    from ..tools.run_summary import ClassScore, OutputSummary, RunReport


def print_report(report: "RunReport") -> None:
    """Print the `results` of `report`, and the `seconds` of each layer if it has them."""
    for summary in report["results"]:
        print_stdout(*_format_summary(summary))
    if layer_seconds := report.get("seconds"):
        total = sum(layer_seconds.values())
        rows = [
            (name, f"{1e3 * seconds:.3f}", f"{seconds / total:.1%}")
            for name, seconds in (*layer_seconds.items(), ("all", total))
        ]
        print_stdout("", *format_table([("layer", "ms", "of total"), *rows], right_aligned=(1, 2)))


def print_nan_errors(report: "RunReport") -> None:
    """Print an error for each output that contains NaN."""
    for summary in report["results"]:
        if summary["nan_count"]:
            print_error(
                f"{summary['input']}: output {quote(summary['output'])} has "
                f"{format_count(summary['nan_count'], 'NaN value')}; "
                "`gpuweights verify` checks the weights"
            )


def print_conversions(file: Any, conversions: Sequence[str]) -> None:
    """Print the `conversions` that were made to `file`, a path or a file object, if any."""
    if conversions:
        print_stderr(f"{getattr(file, 'name', file)}: {', '.join(conversions)}")


def _format_summary(summary: "OutputSummary") -> list[str]:
    heading = f"{summary['input']}: {summary['output']}"
    if "top" in summary:
        return [
            f"{heading}[{index}]: {', '.join(map(_format_class, classes)) or 'NaN scores'}"
            for index, classes in enumerate(summary["top"])
        ]
    if "values" in summary:
        text = " ".join(map(_format_value, summary["values"]))
    else:
        text = f"min {summary['min']:.6g}, mean {summary['mean']:.6g}, max {summary['max']:.6g}"
    return [f"{heading} ({format_shape(summary['shape'])}): {text}"]


def _format_value(value: float) -> str:
    return str(value) if isinstance(value, int) else f"{value:.7g}"


def _format_class(entry: "ClassScore") -> str:
    name = f" {entry['name']}" if entry.get("name") else ""
    return f"class {entry['class']}{name} ({entry['score']:.4g})"

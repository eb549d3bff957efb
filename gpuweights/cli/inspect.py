"""Show a file's format, its tensors and which network it is."""

import argparse
from typing import TYPE_CHECKING, Any

from ..core.messages import format_list
from . import options
from .console import ExitStatus, format_shape, format_table, print_json, print_stdout

if TYPE_CHECKING:
    from ..architectures.network_info import NetworkInfo
    from ..tools.inspect import Inspection

_MAX_PRINTED_ELEMENTS = 8
_MAX_PRINTED_STRINGS = 3
_MAX_VALUE_LENGTH = 200


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_file(parser)
    options.add_resources(parser)


def run_command(arguments: argparse.Namespace) -> ExitStatus:
    from ..tools.inspect import inspect

    result = inspect(arguments.file, **options.get_resource_options(arguments))
    if arguments.json:
        print_json(result)
    else:
        _print_inspection(result)
    return ExitStatus.SUCCESS


def _print_inspection(result: "Inspection") -> None:
    if result.layers:
        print_stdout(*format_table([("layer", "type", ""), *result.layers]), "")
    tensor_rows = [("name", "type", "shape", "values")]
    tensor_rows += [
        (info.name, str(info.dtype), format_shape(info.shape), f"{info.size:,}")
        for info in result.tensors
    ]
    print_stdout(*format_table(tensor_rows, right_aligned=(2, 3)), "")
    # The summary is printed last, so that it stays on the screen after a long table.
    totals = f"{result.element_count:,} values in {result.nbytes:,} bytes"
    summary_rows = [
        ("file", result.file),
        ("format", f"{result.format} ({result.dialect})" if result.dialect else result.format),
        ("tensors", f"{len(result.tensors)}, with {totals}"),
        *(("metadata", f"{key}: {_format_value(value)}") for key, value in result.metadata.items()),
        *(_format_network(result.network) if result.network else [("network", "unknown")]),
    ]
    print_stdout(*format_table(summary_rows))


def _format_value(value: Any) -> str:
    """Abbreviate a metadata value to one line."""
    if getattr(value, "size", 0) > _MAX_PRINTED_ELEMENTS:
        return f"an array of {format_shape(value.shape)}"
    if isinstance(value, list) and all(isinstance(item, str) for item in value):
        value = format_list(value, _MAX_PRINTED_STRINGS)
    return str(value)[:_MAX_VALUE_LENGTH]


def _format_network(network: "NetworkInfo") -> list[tuple[str, str]]:
    properties = [network.family]
    if network.size:
        properties.append(f"size {network.size}")
    if network.p6:
        properties.append("P6")
    if network.task:
        properties.append(network.task)
    if network.classes:
        properties.append("1 class" if network.classes == 1 else f"{network.classes} classes")
    rows = [
        ("network", ", ".join(properties)),
        ("arch", " or ".join(network.architectures)),
        ("config.h", ", ".join(f"{name} = {value}" for name, value in network.config.items())),
        ("build", network.build or ""),
        *(("note", note) for note in network.notes),
    ]
    return [(heading, text) for heading, text in rows if text]

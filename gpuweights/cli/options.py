"""Arguments that several commands share."""

import argparse
import os
import sys
from dataclasses import asdict
from typing import Any

from ..core.limits import Limits
from .console import print_stderr


def parse_source(text: str) -> Any:
    return sys.stdin.buffer if text == "-" else text


def parse_target(text: str) -> Any:
    return sys.stdout.buffer if text == "-" else text


def is_standard_output(target: Any) -> bool:
    """Return whether data written to `target` goes to the same stream as the printed results."""
    from ..tools.overwrite import stat_file

    if target is sys.stdout.buffer:
        return True
    status, stdout_status = stat_file(target), stat_file(sys.stdout)
    if status is None or stdout_status is None:
        return False
    return os.path.samestat(status, stdout_status) and not os.path.samefile(target, os.devnull)


def check_standard_output(arguments: argparse.Namespace, *targets: Any) -> bool:
    """Return whether one of `targets` is standard output, which then cannot carry `--json`."""
    is_used = any(is_standard_output(target) for target in targets if target is not None)
    if is_used and arguments.json:
        raise ValueError("--json cannot be used when the output file is standard output")
    return is_used


def check_standard_input(*sources: Any) -> None:
    """Raise `ValueError` if more than one of `sources` is the argument `-`."""
    if sum(hasattr(source, "read") for source in sources) > 1:
        raise ValueError("standard input (-) can be read only once")


def parse_positive_int(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"expected a positive integer, not {text!r}")
    return int(text)


def add_file(parser: argparse.ArgumentParser, name: str = "file") -> None:
    parser.add_argument(name, type=parse_source, help="a weight file, or - for standard input")


def add_weights(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--weights",
        dest="external_data",
        type=parse_source,
        metavar="DATA",
        help="MindIR's data file, if it is not in the graph's directory",
    )


def add_layer(parser: argparse._ActionsContainer) -> None:
    parser.add_argument(
        "--layer", action="append", help="output this layer instead of the last; may be repeated"
    )


def add_checksum(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--no-verify-checksum",
        dest="verify_checksum",
        action="store_false",
        help="stop reading at the last --layer, and skip a checksum that needs more of the file",
    )


def _parse_limit(text: str) -> tuple[str, int]:
    name, _, value = text.partition("=")
    if name not in (defaults := asdict(Limits())):
        raise argparse.ArgumentTypeError(f"expected one of {', '.join(defaults)}, not {name!r}")
    return name, parse_positive_int(value)


def add_resources(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--threads", type=parse_positive_int, help="default: the cores this process may use"
    )
    parser.add_argument(
        "--limit",
        type=_parse_limit,
        action="append",
        metavar="NAME=N",
        help="change a limit on input",
    )


def get_resource_options(arguments: argparse.Namespace) -> dict[str, Any]:
    """Return the keyword arguments `threads` and `limits` for a library function."""
    return {"threads": arguments.threads, "limits": Limits(**dict(arguments.limit or ()))}


def add_device(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--device", default="auto", help="cpu, cuda, cuda:N or auto (the default)")


def select_device(arguments: argparse.Namespace) -> str:
    """Resolve `--device`, and print the selected device with the reason."""
    from ..backends.factory import resolve_device

    device = resolve_device(arguments.device)
    print_stderr(f"device: {device.name} ({device.reason})")
    return device.name

"""Compare two weight files, of any formats: names, sizes and the largest error."""

import argparse
from typing import TYPE_CHECKING

from ..core.messages import format_count, quote
from . import options
from .console import ExitStatus, format_shape, open_progress_bar, print_json, print_stdout

if TYPE_CHECKING:
    from ..tools.diff import Difference


def add_arguments(parser: argparse.ArgumentParser) -> None:
    options.add_file(parser, "a")
    options.add_file(parser, "b")
    parser.add_argument("--atol", type=float, default=0.0, help="the absolute tolerance")
    parser.add_argument("--rtol", type=float, default=0.0, help="the tolerance relative to b")
    options.add_resources(parser)


def run_command(arguments: argparse.Namespace) -> ExitStatus:
    from ..tools.diff import diff

    options.check_standard_input(arguments.a, arguments.b)
    with open_progress_bar("diff") as progress:
        result = diff(
            arguments.a,
            arguments.b,
            atol=arguments.atol,
            rtol=arguments.rtol,
            progress=progress,
            **options.get_resource_options(arguments),
        )
    if arguments.json:
        print_json(result)
    else:
        _print_difference(result)
    return ExitStatus.SUCCESS if result.same else ExitStatus.FAILURE


def _print_difference(result: "Difference") -> None:
    compared = format_count(result.compared_count, "tensor")
    print_stdout(
        *(f"only in {result.a}: {quote(name)}" for name in result.only_in_a),
        *(f"only in {result.b}: {quote(name)}" for name in result.only_in_b),
        *(
            f"size: {quote(entry.name)} is {format_shape(entry.a)} against {format_shape(entry.b)}"
            for entry in result.sizes
        ),
        *(
            f"values: {quote(entry.name)} differs in {entry.count:,} of {entry.size:,}, "
            f"by up to {entry.max_error:.6g} (at index {entry.index})"
            for entry in result.values
        ),
        f"{'same' if result.same else 'different'}: {compared} compared, "
        f"largest error {result.max_error:.6g}",
    )

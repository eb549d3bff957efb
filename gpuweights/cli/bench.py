"""Time loading a file on each route, and with its format's reference reader."""

import argparse

from . import options
from .console import ExitStatus, format_table, print_json, print_stdout


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("file", help="a weight file")
    parser.add_argument(
        "--rounds", type=options.parse_positive_int, default=3, help="runs of each method (3)"
    )
    options.add_device(parser)
    options.add_resources(parser)


def run_command(arguments: argparse.Namespace) -> ExitStatus:
    from ..tools.bench import benchmark_file

    result = benchmark_file(
        arguments.file,
        device=options.select_device(arguments),
        rounds=arguments.rounds,
        **options.get_resource_options(arguments),
    )
    if arguments.json:
        print_json(result)
        return ExitStatus.SUCCESS
    reference_seconds = result.timings[0].seconds or 1
    rows = [("method", "ms", "GB/s", "relative time", "")]
    for timing in (*result.timings, *result.baseline_timings):
        cells = ("", "", "")
        if seconds := timing.seconds:
            cells = (
                f"{1e3 * seconds:.2f}",
                f"{result.nbytes / seconds / 1e9:.2f}",
                f"{seconds / reference_seconds:.2f}",
            )
        rows.append((timing.method, *cells, timing.note))
    print_stdout(f"{result.file}: {result.nbytes:,} bytes, page cache warm", *result.devices, "")
    print_stdout(*format_table(rows, right_aligned=(1, 2, 3)))
    return ExitStatus.SUCCESS

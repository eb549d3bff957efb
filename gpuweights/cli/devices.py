"""List the available devices, and the reason why any other is unavailable."""

import argparse

from .console import ExitStatus, format_table, print_json, print_stderr, print_stdout


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--warm",
        dest="precompile",
        action="store_true",
        help="compile every kernel into the code caches now",
    )


def run_command(arguments: argparse.Namespace) -> ExitStatus:
    from ..jit.cache import get_cache_directory
    from ..tools.devices import devices

    device_infos = devices(warm=arguments.precompile)
    if arguments.precompile:
        print_stderr(f"the CPU kernels are in {get_cache_directory()}")
    if arguments.json:
        print_json(device_infos)
    else:
        rows = [
            (info.name, "available" if info.available else "unavailable", info.detail)
            for info in device_infos
        ]
        print_stdout(*format_table(rows))
    return ExitStatus.SUCCESS

"""The command line. Each command is a module with `add_arguments` and `run_command`."""

import argparse
import os
import signal
import sys
from collections.abc import Sequence

from .. import __version__
from ..errors import DeviceError, Error
from . import bench, convert, demo, devices, diff, inspect, run, verify
from .console import ExitStatus, print_error, report_compilation
from .signals import exit_on_termination


def main(argv: Sequence[str] | None = None) -> int:
    """Run a command.

    Args:
        argv: the arguments after the program name; by default, those of the process.

    Returns:
        An `ExitStatus`, or 128 plus the number of the signal that interrupted the command.

    Raises:
        SystemExit: the arguments are invalid or request help, or a termination signal arrived.
    """
    arguments = _build_parser().parse_args(argv)
    try:
        with exit_on_termination(), report_compilation():
            status = int(arguments.run_command(arguments))
        sys.stdout.flush()
    except BrokenPipeError:
        # The read end is closed, so Python's flush at exit would raise the same error again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        return 128 + signal.SIGPIPE
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except DeviceError as error:
        return _report_error(error, ExitStatus.NO_DEVICE)
    except (Error, OSError, MemoryError) as error:
        return _report_error(error, ExitStatus.FAILURE)
    except (KeyError, ValueError) as error:
        return _report_error(error, ExitStatus.USAGE)
    return status


def _build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="gpuweights", description="Load, check, convert and run network weights."
    )
    parser.add_argument("--version", action="version", version=f"gpuweights {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for module in (demo, inspect, verify, diff, convert, run, devices, bench):
        name = module.__name__.rpartition(".")[2]
        command = commands.add_parser(name, help=module.__doc__, description=module.__doc__)
        module.add_arguments(command)
        command.add_argument("--json", action="store_true", help="print the result as JSON")
        command.set_defaults(run_command=module.run_command)
    return parser


def _report_error(error: Exception, status: ExitStatus) -> int:
    from .error_messages import format_error

    print_error(format_error(error))
    return int(status)

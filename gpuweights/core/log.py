"""The `gpuweights` logger, without the milliseconds that importing `logging` costs."""

import sys

DEBUG = 10
INFO = 20


def log(level: int, message: str, *arguments: object) -> None:
    """Log at a `level` below WARNING, which has no handler unless `logging` has been imported."""
    if "logging" in sys.modules:
        import logging

        logging.getLogger("gpuweights").log(level, message, *arguments, stacklevel=2)

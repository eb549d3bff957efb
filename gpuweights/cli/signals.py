"""Turns termination signals into exceptions, so that a command removes its temporary files."""

import contextlib
import signal
from collections.abc import Iterator
from types import FrameType

_TERMINATION_SIGNALS = (signal.SIGHUP, signal.SIGQUIT, signal.SIGTERM, signal.SIGXCPU)


@contextlib.contextmanager
def exit_on_termination() -> Iterator[None]:
    """Raise `SystemExit(128 + signal_number)` on a termination signal inside the block.

    A signal that is ignored, as SIGHUP is under `nohup`, or that has a handler is left unchanged.
    """
    handled = [
        number for number in _TERMINATION_SIGNALS if signal.getsignal(number) == signal.SIG_DFL
    ]

    def raise_exit(signal_number: int, frame: FrameType | None) -> None:
        # A closing terminal sends SIGHUP twice, and the second must not interrupt the cleanup.
        for number in handled:
            signal.signal(number, lambda *_: None)
        raise SystemExit(128 + signal_number)

    for number in handled:
        signal.signal(number, raise_exit)
    try:
        yield
    finally:
        for number in handled:
            signal.signal(number, signal.SIG_DFL)

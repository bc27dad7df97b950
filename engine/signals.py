"""Requests to save and stop. Imports no torch, so that the handlers are in place before the slow imports."""

import signal
from types import FrameType

SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
_received: list[int] = []


class Stopped(Exception):
    """A signal ended the run early, after a checkpoint."""

    def __init__(self, number: int, step: int) -> None:
        super().__init__(f"{signal.Signals(number).name}: saved step {step}; run the same command to go on")
        self.exit_code = 128 + number


def _note(number: int, _: FrameType | None) -> None:
    _received.append(number)


def listen() -> None:
    for number in SIGNALS:
        signal.signal(number, _note)


def received() -> int:
    """The first signal that this rank got, or 0."""
    return _received[0] if _received else 0

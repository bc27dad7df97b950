"""Requests to save and stop."""

import os
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

import psutil

from pmoe.data.shards import download

SIGNALS = (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1)
ECHO_SECONDS = 1
"""One Ctrl-C reaches a rank twice: from the terminal, and from its launcher."""
_received: list[tuple[int, float]] = []
_launchers: list[int] = []


def _note(number: int, _: FrameType | None) -> None:
    if number == signal.SIGINT and _received and time.monotonic() - _received[0][1] > ECHO_SECONDS:
        os._exit(128 + number)
    _received.append((number, time.monotonic()))


def listen() -> None:
    """From now on a signal asks `train` to save and stop. A second Ctrl-C ends the process at once."""
    for number in SIGNALS:
        signal.signal(number, _note)
    download.stop_signal = received


@contextmanager
def listening() -> Iterator[None]:
    """As `listen`, for a program that goes on afterwards. Only the main thread can have handlers."""
    is_main = threading.current_thread() is threading.main_thread()
    before = {number: signal.getsignal(number) for number in SIGNALS if is_main}
    if is_main:
        listen()
    try:
        yield
    finally:
        for number, handler in before.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)
        _received.clear()


def hear_of(number: int) -> None:
    """Another rank's signal counts here too, so that it ends a download that holds all ranks up."""
    if number and not _received:
        _received.append((number, time.monotonic()))


def follow(launchers: list[int]) -> None:
    """The end of this rank's parent, or of that one's parent, counts as SIGTERM. Nearest first."""
    _launchers[:] = launchers


def _orphaned() -> bool:
    try:
        children = [None, *_launchers]
        return any(
            psutil.Process(child).ppid() != pid for child, pid in zip(children, _launchers, strict=False)
        )
    except psutil.NoSuchProcess:
        return True


def received() -> int:
    """The first signal that this rank got, or 0."""
    return _received[0][0] if _received else signal.SIGTERM * _orphaned()

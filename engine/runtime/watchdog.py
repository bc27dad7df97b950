"""How a job ends: with one message and one exit status on all ranks, whichever of them met the fault.

The training thread may be stuck in a collective, so a thread of its own on each rank keeps in touch with the
others. It answers however slow its rank is, so silence means a dead rank or a cut link.
"""

import os
import platform
import re
import signal
import sys
import tempfile
import threading
import traceback
from contextlib import suppress
from datetime import timedelta
from pathlib import Path
from typing import NamedTuple, NoReturn

from pmoe.address import without_credentials
from pmoe.engine.runtime import signals
from pmoe.engine.runtime.rendezvous import Rendezvous, meet
from pmoe.errors import NotFinite, Stopped, UserError

BEAT_SECONDS = 0.5
GRACE_SECONDS = 2
"""After a fault, for the other ranks to meet it too, and for rank 0 to close its log."""


class Ending(NamedTuple):
    code: int
    text: str = ""


def ending_of(error: BaseException) -> Ending:
    if isinstance(error, Stopped):
        return Ending(128 + error.number, str(error))
    if isinstance(error, KeyboardInterrupt):
        return Ending(128 + signal.SIGINT, "interrupted")
    if isinstance(error, SystemExit):
        return Ending(1, error.code) if isinstance(error.code, str) else Ending(error.code or 0)
    if isinstance(error, NotFinite):
        return Ending(1, f"{error}; lower optim.lr, or set optim.clip")
    if isinstance(error, UserError | OSError):
        return Ending(1, str(error))
    text = str(error)
    if isinstance(error, MemoryError) or re.search("out of memory|can't allocate memory", text):
        remedy = "raise train.accumulate, parallel.zero or parallel.expert_ranks, or use more ranks"
        return Ending(1, f"{text.partition('. GPU')[0] or 'out of memory'}; {remedy}")
    if re.search("gloo.*(Timed out|Connect timeout)|wait timeout after", text):
        return Ending(1, "a rank is alive, but kept the others waiting; find it, or raise parallel.patience")
    if type(error).__name__ in ("InductorError", "BackendCompilerFailed", "TritonMissing"):
        cause = text.partition("Set TORCHDYNAMO_VERBOSE")[0].strip()
        remedy = "Each node needs a C and a C++ compiler and Python.h; or set train.compile=false"
        return Ending(1, f"could not compile the step: {cause}\n{remedy}")
    return Ending(1, "".join(traceback.format_exception(error)).rstrip())


def say(text: str) -> None:
    if text:
        sys.stderr.write(f"pmoe: {without_credentials(text)}\n")


def leave(code: int) -> NoReturn:
    """At once, since other threads may be waiting for ranks that are gone."""
    for stream in (sys.stdout, sys.stderr):
        with suppress(OSError):
            stream.flush()
    os._exit(code)


class Beat(NamedTuple):
    """What some ranks tell the others."""

    running: bool
    failure: tuple[int, Ending] | None
    """The lowest rank that failed, and how."""
    signal: int

    def merged(self, other: "Beat") -> "Beat":
        failure = min(filter(None, (self.failure, other.failure)), default=None)
        return Beat(self.running or other.running, failure, max(self.signal, other.signal))


class Watchdog(threading.Thread):
    def __init__(self, rendezvous: Rendezvous, seconds: float) -> None:
        import torch.distributed as dist

        from pmoe.engine.runtime.channel import Channel

        super().__init__(name="pmoe-watch", daemon=True)
        self.rendezvous, self.seconds = rendezvous, seconds
        self.ending, self.ended = Ending(0), threading.Event()
        store, timeout = dist.PrefixStore("watch", rendezvous.store), timedelta(seconds=seconds)
        self.channel = Channel(dist.ProcessGroupGloo(store, rendezvous.rank, rendezvous.size, timeout))
        # The first message makes the connections.
        self._beat(0)

    def finish(self, ending: Ending) -> None:
        """Returns only when all ranks have ended well."""
        self.ending = ending
        self.ended.set()
        self.join()
        # This waits for gloo's threads, which abort the process if they are still at work as Python ends.
        del self.channel

    def run(self) -> None:
        try:
            while (beat := self._beat(min(BEAT_SECONDS, self.seconds / 4))).running or beat.failure:
                if beat.failure:
                    self._fail()
        except RuntimeError:
            self._lost()

    def _beat(self, seconds: float) -> Beat:
        """Not by the store, which may have died with the launcher."""
        ended, rank = self.ended.wait(seconds), self.rendezvous.rank
        code, text = self.ending
        where = f"rank {rank} on {platform.node()}: " if rank and text else ""
        failure = (rank, Ending(code % 256, where + text)) if code else None
        beat = self.channel.all_reduce(Beat(not ended, failure, signals.received()), Beat.merged)
        signals.hear_of(beat.signal)
        return beat

    def _fail(self) -> NoReturn:
        failure = self._beat(min(GRACE_SECONDS, self.seconds / 4)).failure
        assert failure is not None
        _, ending = failure
        if self.rendezvous.rank == 0:
            say(ending.text)
        # A launcher kills all ranks when one exits, so none does before the message is out.
        with suppress(RuntimeError):
            self._beat(0)
        leave(ending.code)

    def _lost(self) -> NoReturn:
        # The ranks can no longer agree on who speaks, so the first on each node does.
        try:
            (Path(tempfile.gettempdir()) / f"pmoe-lost-{self.rendezvous.name}").touch(exist_ok=False)
        except FileExistsError:
            leave(1)
        except OSError:
            pass
        say(
            f"rank {self.rendezvous.rank} on {platform.node()} lost another rank, "
            "which died or was silent for "
            f"parallel.timeout={self.seconds:g} s; run the same command to go on from the last checkpoint"
        )
        leave(1)


class Job:
    """How far this process has come."""

    guarded = False
    tried_to_meet = False
    watchdog: Watchdog | None = None


def meet_and_watch(seconds: float) -> Rendezvous:
    """Meets the other ranks and, inside `guarded`, keeps in touch with them."""
    Job.tried_to_meet = True
    rendezvous = meet(seconds)
    if Job.guarded and rendezvous.size > 1:
        try:
            Job.watchdog = Watchdog(rendezvous, seconds)
        except RuntimeError as error:
            raise UserError(
                f"rank {rendezvous.rank} cannot connect to the other ranks ({str(error).splitlines()[0]}); "
                "set GLOO_SOCKET_IFNAME to an interface on which all nodes reach each other"
            ) from error
        Job.watchdog.start()
    return rendezvous

"""Starting local ranks, or joining those of a launcher."""

import argparse
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from pmoe.engine.runtime.rendezvous import STORE_FILE, world_size
from pmoe.engine.runtime.signals import SIGNALS
from pmoe.errors import UserError

if TYPE_CHECKING:
    from pmoe.engine.config.sections import Config, ParallelConfig
    from pmoe.engine.runtime.world import World

MAX_RANKS = 64
LINGER_SECONDS = 5
"""How long the other ranks get to end by themselves after one has failed."""


def add_ranks_option(parser: argparse.ArgumentParser) -> None:
    """For a command that calls `on_ranks`."""
    parser.add_argument("--ranks", type=int, default=1, help="start this many local ranks")


def check_layout(args: argparse.Namespace, config: "Config") -> None:
    """Refuses, before any rank starts, a recipe that cannot be spread over the ranks."""
    from pmoe.engine.config import layout

    layout.check_expert_ranks(config.moe.experts, config.parallel.expert_ranks, _count(args))
    layout.check_batch(config)


def _count(args: argparse.Namespace) -> int:
    if not 1 <= args.ranks <= MAX_RANKS:
        raise UserError(f"--ranks {args.ranks}: use 1 to {MAX_RANKS}, or a launcher for more")
    if world_size() > 1 and args.ranks not in (1, world_size()):
        raise UserError(f"--ranks {args.ranks} under a launcher that started {world_size()}; leave it out")
    return max(args.ranks, world_size())


def on_ranks(args: argparse.Namespace, parallel: "ParallelConfig") -> "World":
    """Joins this job's ranks. With `--ranks N` it runs the command on N new ones instead, and exits."""
    if _count(args) > world_size():
        sys.exit(start_ranks(args.ranks, args.argv))
    # Until there is something to save, Ctrl-C ends a rank at once, even inside a call that waits for others.
    signal.signal(signal.SIGINT, signal.SIG_DFL)
    from pmoe.engine.runtime.world import join

    return join(parallel)


def start_ranks(count: int, argv: Sequence[str], module: str = "pmoe") -> int:
    """Runs `python -m MODULE ARGV` on local ranks, passes signals on, and gives the job's exit status.

    The ranks get torchrun's variables, but spare its import of torch and its report of every failure.
    """
    ranks: list[subprocess.Popen] = []
    signalled: list[int] = []

    def pass_on(number: int, _: object) -> None:
        signalled.append(number)
        for rank in ranks:
            rank.send_signal(number)

    # The ranks import what this process would, and nothing more from the current folder.
    path = os.pathsep.join(filter(None, [sys.path[0] or ".", os.environ.get("PYTHONPATH")]))
    with tempfile.TemporaryDirectory(prefix="pmoe-") as folder:
        shared = {STORE_FILE: str(Path(folder) / "store"), "WORLD_SIZE": str(count), "PYTHONPATH": path}
        handlers = {number: signal.signal(number, pass_on) for number in SIGNALS}
        try:
            for rank in map(str, range(count)):
                env = os.environ | shared | {"RANK": rank, "LOCAL_RANK": rank}
                ranks.append(subprocess.Popen([sys.executable, "-P", "-m", module, *argv], env=env))
            codes = _await(ranks)
        finally:
            for process in ranks:
                process.kill()
                process.wait()
            for number, handler in handlers.items():
                signal.signal(number, handler)
    if killed := [(rank, -code) for rank, code in enumerate(codes) if code and code < 0]:
        index, cause = killed[0]
        if not signalled:
            hint = "; it may have run out of memory" if cause == signal.SIGKILL else ""
            print(f"pmoe: rank {index} was ended by {signal.Signals(cause).name}{hint}", file=sys.stderr)
        return 128 + cause
    return max(code or 0 for code in codes)


def _await(ranks: list[subprocess.Popen]) -> list[int | None]:
    deadline = float("inf")
    while None in (codes := [rank.poll() for rank in ranks]) and time.monotonic() < deadline:
        if any(codes):
            deadline = min(deadline, time.monotonic() + LINGER_SECONDS)
        time.sleep(0.02)
    return codes

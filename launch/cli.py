"""The command line. Commands import what is heavy when they run, so that help and mistakes come at once."""

import argparse
import io
import os
import sys
from collections.abc import Sequence
from typing import NoReturn

from pmoe.address import without_credentials
from pmoe.engine.runtime.rendezvous import world_size
from pmoe.engine.runtime.watchdog import leave
from pmoe.engine.watch import guarded
from pmoe.launch import (
    data_commands,
    discovery,
    export_commands,
    keys_command,
    plan_command,
    scale_command,
    study_commands,
    train_commands,
)

COMMANDS = (
    train_commands,
    plan_command,
    data_commands,
    export_commands,
    study_commands,
    scale_command,
    keys_command,
)


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        super().error(without_credentials(message))


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = _Parser("pmoe", description="Train patch-level mixture-of-experts vision models.")
    # Launchers add this flag, in either spelling; the environment says the same.
    parser.add_argument("--local_rank", "--local-rank", help=argparse.SUPPRESS)
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    for module in COMMANDS:
        module.add_commands(commands)
    args, rest = parser.parse_known_args(argv)
    # argparse stops filling a list of positionals at the first option.
    if rest and (not hasattr(args, "overrides") or any(word.startswith("-") for word in rest)):
        parser.error(f"unrecognized arguments: {' '.join(rest)}")
    if rest:
        args.overrides += rest
    args.argv = list(argv)
    return args


def main(argv: Sequence[str] | None = None) -> None:
    if isinstance(sys.stdout, io.TextIOWrapper):
        # A class's name must not end a command on a terminal that lacks its letters.
        sys.stdout.reconfigure(errors="backslashreplace")
    args = parse(sys.argv[1:] if argv is None else argv)
    # Or torch's C++ would print a stack on every rank for what ends in one message here.
    os.environ.setdefault("TORCH_CPP_LOG_LEVEL", "ERROR")
    # The profiler would announce itself on every rank, and call a machine with no GPU an error.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    on_ranks = "ranks" in args
    with guarded(on_ranks):
        if on_ranks:
            discovery.adopt()
        args.run(args)
    if on_ranks and world_size() > 1:
        # All is written. DeepSpeed keeps its groups, whose threads could abort Python's own shutdown.
        leave(0)

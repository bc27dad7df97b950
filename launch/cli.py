"""The command line. Commands import what is heavy when they run, so that help and mistakes come at once."""

import argparse
import sys
from collections.abc import Sequence

from pmoe.engine.signals import Stopped
from pmoe.errors import UserError
from pmoe.launch import data_commands, study_commands, train_commands

COMMANDS = (train_commands, data_commands, study_commands)


def parse(argv: Sequence[str]) -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        "pmoe", description="Train patch-level mixture-of-experts vision models."
    )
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
    args = parse(sys.argv[1:] if argv is None else argv)
    try:
        args.run(args)
    except (UserError, Stopped) as error:
        print(f"pmoe: {error}", file=sys.stderr)
        sys.exit(error.exit_code if isinstance(error, Stopped) else 1)

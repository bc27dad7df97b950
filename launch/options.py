"""Options that several commands share, and their types."""

import argparse
import math
from collections.abc import Callable
from pathlib import Path

from pmoe.address import Address
from pmoe.processes import cores


def local_path(text: str) -> Path:
    if Address(text).scheme:
        raise argparse.ArgumentTypeError(f"{Address(text)} is a URL; give a path on this machine")
    return Path(text).expanduser()


def count(least: int = 1, most: int = 2**31) -> Callable[[str], int]:
    def whole_number(text: str) -> int:
        if not text.strip().isdecimal() or not least <= int(text) <= most:
            raise argparse.ArgumentTypeError(f"{text!r} is not a whole number from {least} to {most}")
        return int(text)

    return whole_number


def positive(text: str) -> float:
    if not 0 < float(text) < math.inf:
        raise argparse.ArgumentTypeError(f"{text} is not a positive number")
    return float(text)


def add_workers_option(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--workers", type=count(), default=cores(), help="processes; default: one a core")


def add_stored_options(parser: argparse.ArgumentParser, exports_too: bool = False) -> None:
    """For a command that opens stored weights."""
    parser.add_argument(
        "folder",
        metavar="model" if exports_too else "run",
        type=local_path,
        help=("an export, " if exports_too else "") + "a run folder, or one checkpoint's",
    )
    parser.add_argument("--best", action="store_true", help="a run's best checkpoint on validation")
    parser.add_argument(
        "--trust-code", action="store_true", help="import the network, router or task that it names"
    )

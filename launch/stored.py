"""The options of every command that opens stored weights."""

import argparse
from pathlib import Path


def add_stored_options(parser: argparse.ArgumentParser, exports_too: bool = False) -> None:
    parser.add_argument(
        "folder",
        metavar="model" if exports_too else "run",
        type=lambda text: Path(text).expanduser(),
        help="an export, " * exports_too + "a run folder, or one checkpoint's",
    )
    parser.add_argument("--best", action="store_true", help="a run's best checkpoint on validation")
    parser.add_argument("--trust-code", action="store_true", help="import a network that is not built in")

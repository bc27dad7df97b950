"""The commands that study runs: `sweep`, `report` and `hessian`."""

import argparse
import json
from collections.abc import Callable
from pathlib import Path
from typing import TYPE_CHECKING

from pmoe.errors import UserError
from pmoe.launch.stored import add_stored_options

if TYPE_CHECKING:
    from pmoe.studies.trained import Trained


def _at_least(least: int) -> Callable[[str], int]:
    def count(text: str) -> int:
        if int(text) < least:
            raise argparse.ArgumentTypeError(f"use {least} or more")
        return int(text)

    return count


def add_commands(commands: argparse._SubParsersAction) -> None:
    positive = _at_least(1)
    sweep = commands.add_parser("sweep", help="run, or resume, a grid of models, training sizes and seeds")
    sweep.add_argument("study", help="a YAML file, or the name of a shipped study")
    sweep.add_argument("overrides", nargs="*", metavar="key=value", default=[])
    sweep.add_argument("--out", type=Path, required=True, help="the folder for runs and results")
    sweep.add_argument("--jobs", type=positive, help="runs side by side; default: one a GPU, or one a core")
    sweep.set_defaults(run=_sweep)
    report = commands.add_parser("report", help="write a run's curves and routing as one HTML page")
    report.set_defaults(run=_report)
    hessian = commands.add_parser("hessian", help="measure the curvature of a run's loss")
    hessian.add_argument("--top", type=positive, default=5, help="eigenvalues to find; default: 5")
    hessian.add_argument("--probes", type=_at_least(2), default=100, help="for the trace; default: 100")
    hessian.add_argument("--batch-size", type=positive, default=50, help="images at once; default: 50")
    hessian.set_defaults(run=_hessian)
    for parser in (report, hessian):
        add_stored_options(parser)
        parser.add_argument("--images", type=positive, default=1000, help="of each split; default: 1000")
        parser.add_argument("--shards", help="where the run's data is now, if it has moved")
        parser.add_argument("--out", type=Path, help="the folder to write in; default: the run's")


def _sweep(args: argparse.Namespace) -> None:
    from pmoe.engine import signals
    from pmoe.studies.study import load_study
    from pmoe.studies.sweep import sweep

    study = load_study(args.study, args.out.expanduser(), args.overrides)
    signals.listen()
    print(f"{sweep(study, args.jobs)}\n\nwrote {study.out / 'results.csv'}")


def _open(args: argparse.Namespace) -> tuple["Trained", Path]:
    """The run, and a folder that has proved writable before the long work starts."""
    import tempfile

    from pmoe.engine.checkpoint import find, refuse_code
    from pmoe.engine.config import ParallelConfig
    from pmoe.engine.world import join
    from pmoe.studies.trained import Trained

    config, out = find(args.folder, args.best).config, args.out or args.folder
    refuse_code(args.folder, config.model, args.trust_code)
    try:
        out.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=out).close()
    except OSError as error:
        raise UserError(f"cannot write in {out}: {error.strerror}; give another folder with --out") from error
    data = config.data.model_copy(update={"shards": args.shards or config.data.shards})
    return Trained(args.folder, join(ParallelConfig()).device, args.best, data), out


def _report(args: argparse.Namespace) -> None:
    from pmoe.studies.report import write_report

    print(write_report(*_open(args), args.images))


def _hessian(args: argparse.Namespace) -> None:
    from pmoe.studies.hessian import analyse

    run, out = _open(args)
    result = analyse(run, out, args.images, args.top, args.probes, args.batch_size)
    for split in ("train", "test"):
        del result[split]["line"]
    print(f"wrote {out / 'hessian.json'} and {out / 'hessian.png'}\n{json.dumps(result)}")

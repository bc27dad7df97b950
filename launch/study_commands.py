"""The commands that study runs: `sweep`, `report` and `hessian`."""

import argparse
import json
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

from pmoe import folders
from pmoe.engine.config.run_files import RUN
from pmoe.errors import UserError
from pmoe.launch.options import add_stored_options, count, local_path

if TYPE_CHECKING:
    from pmoe.studies.trained import Trained

RESULTS = {"report": "report.html", "hessian": "hessian.json"}
SIGNATURES = {"report.html": b": pmoe</title>", "hessian.json": b'"trace_error"'}


def add_commands(commands: argparse._SubParsersAction) -> None:
    positive = count()
    sweep = commands.add_parser("sweep", help="run, or resume, a grid of models, training sizes and seeds")
    sweep.add_argument("study", help="a YAML file, or the name of a shipped study")
    sweep.add_argument("overrides", nargs="*", metavar="key=value", default=[])
    sweep.add_argument("--out", type=local_path, required=True, help="the folder for runs and results")
    sweep.add_argument("--jobs", type=positive, help="runs side by side; default: one a GPU, or one a core")
    sweep.set_defaults(run=_sweep)
    report = commands.add_parser("report", help="write a run's curves and routing as one HTML page")
    report.set_defaults(run=_report)
    hessian = commands.add_parser("hessian", help="measure the curvature of a run's loss")
    hessian.add_argument("--top", type=positive, default=5, help="eigenvalues to find; default: 5")
    hessian.add_argument("--probes", type=count(2), default=100, help="for the trace; default: 100")
    hessian.add_argument("--batch-size", type=positive, default=50, help="images at once; default: 50")
    hessian.set_defaults(run=_hessian)
    for parser in (report, hessian):
        add_stored_options(parser)
        parser.add_argument(
            "--images",
            type=positive,
            default=1000,
            help="of each split, for routing and curvature; default: 1000",
        )
        parser.add_argument("--shards", help="where the run's data is now, if it has moved")
        parser.add_argument("--out", type=local_path, help="the folder to write in; default: the run's")


def _sweep(args: argparse.Namespace) -> None:
    from pmoe.engine.runtime import signals
    from pmoe.studies.sweep.runner import sweep
    from pmoe.studies.sweep.study import load_study

    study = load_study(args.study, args.out, args.overrides)
    signals.listen()
    print(f"{sweep(study, args.jobs)}\n\nwrote {study.out / 'results.csv'}")


@contextmanager
def _opened(args: argparse.Namespace, command: str) -> Iterator[tuple["Trained", Path]]:
    """The run, and the folder to write in, which is claimed before the long work starts."""
    from pmoe.engine.checkpoints.stored import open_run
    from pmoe.engine.config.sections import ParallelConfig
    from pmoe.engine.runtime.world import join
    from pmoe.studies.trained import Trained

    def is_ours(file: Path) -> bool:
        return file.is_file() and SIGNATURES[file.name] in file.read_bytes()

    def is_for_analyses(folder: Path) -> bool:
        marked = any((folder / f".pmoe-{other}").exists() for other in RESULTS)
        names = {path.name for path in folder.glob("[!.]*")}
        made = names <= {*SIGNATURES, "hessian.png", "tb"} and any(
            is_ours(folder / name) for name in SIGNATURES
        )
        return folder.samefile(args.folder) or marked or made

    # Another run's folder is no place for these, whatever has been written there before.
    out = args.out or args.folder
    if RUN.holds(out) and out.resolve() != args.folder.resolve():
        raise UserError(f"--out {out} holds another run; choose a new or empty folder")
    if not is_ours(out / RESULTS[command]):
        folders.refuse_to_replace(out, [RESULTS[command]])
    stored = open_run(
        args.folder, args.best, args.trust_code, {"data.shards": args.shards} if args.shards else {}
    )
    with folders.claim(out, folders.Output(command, is_for_analyses)):
        world = join(ParallelConfig(device="cpu" if stored.config.parallel.device == "cpu" else "auto"))
        run = Trained(stored, world.device)
        # Lets a live job delete the checkpoint again.
        del stored
        yield run, out


def _report(args: argparse.Namespace) -> None:
    from pmoe.studies.report.page import write_report

    with _opened(args, "report") as (run, out):
        print(write_report(run, out, args.images))


def _hessian(args: argparse.Namespace) -> None:
    from pmoe.studies.hessian import analyse

    with _opened(args, "hessian") as (run, out):
        result = analyse(run, out, args.images, args.top, args.probes, args.batch_size)
    for split in ("train", "test"):
        del result[split]["line"]
    print(f"wrote {out / 'hessian.json'} and {out / 'hessian.png'}\n{json.dumps(result)}")

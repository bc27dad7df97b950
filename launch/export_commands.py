"""The commands that take a trained model elsewhere: `export` and `predict`."""

import argparse
import gc
import json
import os
import sys
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import TYPE_CHECKING

from pmoe.engine.config import run_files
from pmoe.errors import UserError
from pmoe.launch.options import add_stored_options, add_workers_option, count, local_path

if TYPE_CHECKING:
    from pmoe.data.info import DataInfo


def add_commands(commands: argparse._SubParsersAction) -> None:
    export = commands.add_parser("export", help="write a run's weights as model.safetensors and config.json")
    add_stored_options(export)
    export.add_argument("--out", type=local_path, required=True, help="a new folder, or an export to replace")
    export.add_argument("--onnx", action="store_true", help="also write model.onnx, for any batch size")
    export.set_defaults(run=_export)
    predict = commands.add_parser("predict", help="classify images or folders of them, to JSON lines or CSV")
    add_stored_options(predict, exports_too=True)
    predict.add_argument(
        "images", nargs="+", metavar="image", type=_image, help="a file, or a folder to search"
    )
    predict.add_argument("--top", type=count(), default=5, help="classes to list in JSON; default: 5")
    predict.add_argument("--csv", type=local_path, metavar="FILE", help="write a table, in place of printing")
    predict.add_argument("--jsonl", type=local_path, metavar="FILE", help="write the JSON lines here")
    predict.add_argument(
        "--draw", type=local_path, metavar="DIR", help="a new folder for pictures of the routing"
    )
    predict.add_argument(
        "--batch-size", type=count(most=4096), default=32, help="images at once; default: 32"
    )
    add_workers_option(predict)
    predict.set_defaults(run=_predict)


def _image(text: str) -> str:
    """As typed, since the output repeats it."""
    local_path(text)
    return text


def _export(args: argparse.Namespace) -> None:
    from pmoe.engine.checkpoints.export import export

    export(args.folder, args.out, args.best, args.onnx, args.trust_code)
    print(f"exported {args.folder} to {args.out}", file=sys.stderr)


def _files(given: list[str]) -> list[str]:
    from pmoe.data.sources.folder import image_files

    paths = []
    for path in given:
        if not Path(path).is_dir():
            paths.append(path)
            continue
        files, others = image_files(Path(path), Path())
        paths += [f"{path.rstrip('/')}/{file.name}" for file in files]
        if others:
            print(
                f"Note: left out {len(others):,} files that are not named as images, such as {others[0]}.",
                file=sys.stderr,
            )
    return paths


def _glimpse(folder: Path) -> "DataInfo | None":
    """What the model takes, read without torch. Any fault is left for opening the model to explain."""
    from pmoe.data.info import DataInfo

    for file in (
        folder / "config.json",
        *(own / run_files.MANIFEST for own in (folder, *run_files.listed(folder)[-1:])),
    ):
        with suppress(OSError, ValueError, KeyError, TypeError, RecursionError), file.open("rb") as text:
            return DataInfo.model_validate(json.loads(text.read(2**24))["data"])
    return None


@contextmanager
def _without_collecting() -> Iterator[None]:
    """What torch makes as it is imported is no garbage, and would be searched many times, up to the exit."""
    gc.disable()
    try:
        yield
    finally:
        gc.freeze()
        gc.enable()


def _predict(args: argparse.Namespace) -> None:
    from pmoe.data.decoding import Decoder
    from pmoe.processes import process_pool
    from pmoe.studies.prediction.outputs import csv_output, json_output

    if args.csv and args.jsonl and args.csv.resolve() == args.jsonl.resolve():
        raise UserError("--csv and --jsonl name the same file; give each its own")
    paths = _files(args.images)
    with ExitStack() as stack:
        outputs = [stack.enter_context(csv_output(args.csv))] if args.csv else []
        if args.jsonl or not args.csv:
            outputs.append(stack.enter_context(json_output(args.jsonl)))
        pool = stack.enter_context(process_pool(min(args.workers, -(-len(paths) // args.batch_size))))
        # Importing torch takes one core a few seconds, in which the others decode.
        early = (info := _glimpse(args.folder)) and Decoder(pool, paths, info, args.batch_size)
        # Between its ops, torch's threads would spin on the cores that decode.
        os.environ.setdefault("OMP_WAIT_POLICY", "PASSIVE")
        with _without_collecting():
            from pmoe.studies.prediction.predictor import Predictor

        predictor = Predictor(args.folder, args.best, args.trust_code, args.top)
        batches = (
            early
            if early and info == predictor.info
            else Decoder(pool, paths, predictor.info, args.batch_size)
        )
        skipped = predictor.run(batches, len(paths), outputs, args.draw)
    for file in filter(None, (args.csv, args.jsonl, args.draw)):
        print(f"wrote {len(paths) - skipped:,} predictions to {file}", file=sys.stderr)
    if skipped:
        raise UserError(f"skipped {skipped} of the {len(paths)} files, as said above")

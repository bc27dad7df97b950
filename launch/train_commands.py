"""The commands that run on ranks: `train` and `eval`."""

import argparse
import json
import os
import sys
from pathlib import Path


def add_commands(commands: argparse._SubParsersAction) -> None:
    train = commands.add_parser("train", help="train, or resume the run in run.dir")
    train.add_argument("recipe", help="a YAML file, or the name of a shipped recipe")
    train.set_defaults(run=_train)
    evaluate = commands.add_parser("eval", help="evaluate a run's last checkpoint")
    evaluate.add_argument("folder", metavar="run", type=Path, help="a run folder, or one checkpoint's")
    evaluate.add_argument("--split", help="default: test")
    evaluate.add_argument("--best", action="store_true", help="the best checkpoint on validation")
    evaluate.set_defaults(run=_evaluate)
    for parser in (train, evaluate):
        parser.add_argument("overrides", nargs="*", metavar="key=value", default=[])
        parser.add_argument("--ranks", type=int, default=1, help="start this many local ranks")


def _started_ranks(args: argparse.Namespace) -> bool:
    if args.ranks == 1 or "RANK" in os.environ:
        return False
    from torch.distributed import run
    from torch.distributed.elastic.multiprocessing.errors import ChildFailedError

    os.environ.setdefault("OMP_NUM_THREADS", "1")
    try:
        run.main(
            [
                "--standalone",
                "--local-addr=127.0.0.1",
                f"--nproc-per-node={args.ranks}",
                "-m",
                "--",
                "pmoe",
                *args.argv,
            ]
        )
    except ChildFailedError:
        sys.exit(1)
    return True


def _train(args: argparse.Namespace) -> None:
    from pmoe.engine import layout, signals
    from pmoe.engine.recipe import load_recipe

    config = load_recipe(args.recipe, args.overrides)
    ranks = int(os.environ.get("WORLD_SIZE", args.ranks))
    layout.expert_ranks(config, ranks, ranks)
    layout.batch_rows(config, 0, ranks)
    if _started_ranks(args):
        return
    signals.listen()
    from pmoe.engine.world import join

    world = join(config.parallel)
    from pmoe.engine.loop import train

    result = train(config, world)
    if world.rank == 0:
        print(json.dumps(result))


def _evaluate(args: argparse.Namespace) -> None:
    from pmoe.engine.recipe import make_config, parse_overrides

    overrides = parse_overrides(args.overrides)
    if _started_ranks(args):
        return
    from pmoe.engine.checkpoint import find
    from pmoe.engine.evaluate import evaluate_checkpoint
    from pmoe.engine.world import join

    saved = find(args.folder, args.best)
    config = make_config(
        saved.manifest.config, {"parallel.expert_ranks": None, "parallel.threads": None}, overrides
    )
    world = join(config.parallel)
    result = evaluate_checkpoint(saved, config, args.split, world)
    if world.rank == 0:
        print(json.dumps(result))

"""The commands that run on ranks, `train`, `eval` and `check`, and the batch script for them."""

import argparse
import json
from pathlib import Path

from pmoe.engine import signals
from pmoe.launch.ranks import add_ranks_option, check_layout, on_ranks
from pmoe.launch.stored import add_stored_options


def add_commands(commands: argparse._SubParsersAction) -> None:
    train = commands.add_parser("train", help="train, or resume the run in run.dir")
    train.set_defaults(run=_train)
    evaluate = commands.add_parser("eval", help="evaluate a run's last checkpoint")
    add_stored_options(evaluate)
    evaluate.add_argument("--split", help="default: test")
    evaluate.set_defaults(run=_evaluate)
    check = commands.add_parser("check", help="before a long job: try its data, folder, memory and layout")
    check.set_defaults(run=_check)
    for parser in (train, check):
        parser.add_argument("recipe", help="a YAML file, or the name of a shipped recipe")
    for parser in (train, evaluate, check):
        parser.add_argument("overrides", nargs="*", metavar="key=value", default=[])
        add_ranks_option(parser)
    script = commands.add_parser("sbatch", help="print a Slurm script that saves and requeues")
    script.set_defaults(run=lambda _: print(Path(__file__).with_name("train.sbatch").read_text(), end=""))


def _train(args: argparse.Namespace) -> None:
    from pmoe.engine.recipe import load_recipe

    config = load_recipe(args.recipe, args.overrides)
    check_layout(args, config)
    world = on_ranks(args, config.parallel)
    from pmoe.engine.loop import train

    signals.listen()
    result = train(config, world)
    if world.rank == 0:
        print(json.dumps(result))


def _check(args: argparse.Namespace) -> None:
    from pmoe.engine.recipe import load_recipe

    config = load_recipe(args.recipe, args.overrides)
    check_layout(args, config)
    world = on_ranks(args, config.parallel)
    from pmoe.engine.check import check

    for line in check(config, world):
        if world.rank == 0:
            print(line, flush=True)


def _evaluate(args: argparse.Namespace) -> None:
    from pmoe.engine.recipe import make_config, parse_overrides

    overrides = parse_overrides(args.overrides)
    # The layout is this job's, not the one that the run was trained on.
    layout = {key: value for key, value in overrides.items() if key.startswith("parallel.")}
    parallel = make_config({"train.steps": 1}, layout).parallel
    world = on_ranks(args, parallel)
    from pmoe.engine.evaluate import evaluate_run

    result = evaluate_run(args.folder, args.best, args.trust_code, args.split, overrides, world)
    if world.rank == 0:
        print(json.dumps(result))

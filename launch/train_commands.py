"""The commands that run on ranks, `train`, `eval` and `check`, and the batch script for them."""

import argparse
import itertools
import json
import shlex
from pathlib import Path
from typing import TYPE_CHECKING

from pmoe.address import without_credentials
from pmoe.engine.config import run_files
from pmoe.engine.runtime import signals
from pmoe.errors import NotFinite, UserError
from pmoe.launch.options import add_stored_options
from pmoe.launch.ranks import add_ranks_option, check_layout, on_ranks

if TYPE_CHECKING:
    from pmoe.engine.config.sections import Config

STABLE_LR = {"sgd": 0.01, "adamw": 1e-4}


def add_commands(commands: argparse._SubParsersAction) -> None:
    train = commands.add_parser("train", help="train, or resume the run in run.dir")
    train.set_defaults(run=_train)
    evaluate = commands.add_parser("eval", help="evaluate a run's last checkpoint")
    add_stored_options(evaluate)
    evaluate.add_argument("--split", default="test", help="default: test")
    evaluate.set_defaults(run=_evaluate)
    check = commands.add_parser("check", help="before a long job: try its links, data, step and saving")
    check.set_defaults(run=_check)
    for parser in (train, check):
        parser.add_argument("recipe", help="a YAML file, or the name of a shipped recipe")
        parser.add_argument(
            "--amend",
            action="store_true",
            help="resume with other optim keys or another schedule, and record it",
        )
    for parser in (train, evaluate, check):
        parser.add_argument("overrides", nargs="*", metavar="key=value", default=[])
        add_ranks_option(parser)
    script = commands.add_parser("sbatch", help="print a Slurm script that saves and requeues")
    script.set_defaults(run=lambda _: print(Path(__file__).with_name("train.sbatch").read_text(), end=""))


def _train(args: argparse.Namespace) -> None:
    from pmoe.engine.config.recipe import load_recipe

    config = load_recipe(args.recipe, args.overrides)
    check_layout(args, config)
    world = on_ranks(args, config.parallel)
    from pmoe.engine.training.job import train

    signals.listen()
    try:
        result = train(config, world, amend=args.amend)
    except NotFinite as error:
        raise UserError(f"{error}. {_after_diverging(args, config, error.steps_done)}") from None
    if world.rank == 0:
        print(json.dumps(result))


def _after_diverging(args: argparse.Namespace, config: "Config", steps_done: int | None) -> str:
    """A command that can work, which depends on what the run has saved."""
    if steps_done == 0:
        return (
            "No weight had been updated yet, so check train.init, and the scales among the model and moe keys"
        )
    run = Path(config.run.dir).expanduser()
    saved = list(map(run_files.step_of, run_files.listed(run)))
    gentler = {"optim.lr": f"{min(config.optim.lr / 10, STABLE_LR[config.optim.name]):.3g}"}
    gentler["optim.clip"] = f"{min(config.optim.clip or 1, 1):g}"
    flags = [f"--ranks={args.ranks}"] if args.ranks > 1 else []
    if not saved:
        advice = "Start again with a lower learning rate"
    elif saved[-1] == steps_done:
        advice = f"The weights of step {steps_done}, the last checkpoint, have diverged already. Start again"
        others = (f"{run.resolve()}-{number}" for number in itertools.count(2))
        gentler["run.dir"] = next(other for other in others if not Path(other).exists())
    else:
        advice = f"Go on from the checkpoint of step {saved[-1]} with a lower learning rate"
        flags.append("--amend")
    if config.data.shards.has_credentials:
        advice += ", putting the credentials back in data.shards"
    kept = [without_credentials(word) for word in args.overrides if word.partition("=")[0] not in gentler]
    words = [
        "pmoe",
        "train",
        args.recipe,
        *kept,
        *(f"{key}={value}" for key, value in gentler.items()),
        *flags,
    ]
    return f"{advice}: {shlex.join(words)}"


def _check(args: argparse.Namespace) -> None:
    from pmoe.engine.config.recipe import load_recipe

    config = load_recipe(args.recipe, args.overrides)
    check_layout(args, config)
    world = on_ranks(args, config.parallel)
    from pmoe.engine.training.check import check

    for topic, found in check(config, world, args.amend):
        if world.rank == 0:
            print(f"{topic:<11}{found}", flush=True)


def _evaluate(args: argparse.Namespace) -> None:
    from pmoe.engine.config.recipe import make_config, parse_overrides

    overrides = parse_overrides(args.overrides)
    # The layout is this job's, not the one that the run was trained on.
    layout = {key: value for key, value in overrides.items() if key.startswith("parallel.")}
    parallel = make_config({"train.steps": 1}, layout).parallel
    world = on_ranks(args, parallel)
    from pmoe.engine.training.evaluate import evaluate_run

    result = evaluate_run(args.folder, args.best, args.trust_code, args.split, overrides, world)
    if world.rank == 0:
        print(json.dumps(result))

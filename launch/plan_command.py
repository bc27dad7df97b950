"""`pmoe plan`: each layout's memory, traffic and step time, with no cluster at hand."""

import argparse
import json
from pathlib import Path
from typing import TYPE_CHECKING

from pmoe.data.config import DERIVED_TASKS
from pmoe.launch.options import count, positive

if TYPE_CHECKING:
    from pmoe.data.info import DataInfo
    from pmoe.engine.config.sections import Config
    from pmoe.engine.parallel.planning.hardware import Hardware
    from pmoe.studies.scaling.layouts import Job

FIGURES = {
    "tflops": "what a rank sustains in forward and backward",
    "memory_gb": "a rank's memory",
    "node_gbit": "a rank's speed to the others of its node, each way",
    "link_gbit": "the same to other nodes",
}
PUBLISHED = {"shards/cifar10": (32, 10, 50_000), "shards/celeba": (64, 2, 162_770)}
"""The side, classes and training images of the shipped recipes' data, for a plan before it is prepared."""
TIMED_STEPS = 5


def add_commands(commands: argparse._SubParsersAction) -> None:
    plan = commands.add_parser("plan", help="estimate each layout's memory and step time, with no cluster")
    plan.set_defaults(run=_plan)
    add = plan.add_argument
    add("recipe", help="a YAML file, or the name of a shipped recipe")
    add("overrides", nargs="*", metavar="key=value", default=[])
    add("--nodes", type=count(most=65536), default=1, help="default: 1")
    add("--node-ranks", type=count(most=1024), default=8, help="ranks on each node; default: 8")
    for name, meaning in FIGURES.items():
        add(f"--{name.replace('_', '-')}", type=positive, help=f"{meaning}; default: an H100's")
    add("--measure", action="store_true", help="plan for this machine's device, by timing one rank's steps")
    add("--json", action="store_true", help="print the rows as JSON")


def _plan(args: argparse.Namespace) -> None:
    from pmoe.engine.config.layout import check_batch
    from pmoe.engine.config.recipe import load_recipe

    config = load_recipe(args.recipe, args.overrides)
    check_batch(config)
    job, hardware = _job_and_hardware(config, args)
    hardware = hardware._replace(**{name: getattr(args, name) for name in FIGURES if getattr(args, name)})
    from pmoe.studies.scaling.layouts import table
    from pmoe.studies.tables import as_text

    workload = job.workload(hardware.device_type)
    rows = table(job, workload, hardware)
    if args.json:
        print(json.dumps(rows))
        return
    print(
        f"An estimate for {job.steps:,} steps in {job.config.train.precision}, on {job.nodes} x "
        f"{job.node_ranks} ranks with {_images_each(job)} images each.\n"
        f"A rank has {hardware.tflops:.3g} TFLOP/s, {hardware.memory_gb:,.0f} GB, "
        f"{hardware.node_gbit:,.4g} Gbit/s inside its node and {hardware.link_gbit:,.4g} to others. "
        "Memory and bytes are one rank's.\n"
    )
    print(as_text(rows))
    if all(row["verdict"] != "best" for row in rows):
        print("\nNothing fits. Add nodes, or raise parallel.zero or train.accumulate.")
    if hardware.device_type == "cuda" and min(row["step_ms"] for row in rows) < 10 and not args.measure:
        print("\nKernel launches are not counted, and would bind a step this short. Raise train.batch_size.")
    if workload.batch_norms and job.ranks > 1 and config.parallel.batch_norm == "global":
        print(
            f"\nBatchNorm adds {2 * workload.batch_norms} blocking all-reduces to each micro-batch, which "
            "are not counted. parallel.batch_norm=local drops them, but then the layout changes the result."
        )


def _images_each(job: "Job") -> int:
    from pmoe.engine.config.layout import micro_batch

    return micro_batch(job.config, job.ranks) * job.config.train.accumulate


def _job_and_hardware(config: "Config", args: argparse.Namespace) -> tuple["Job", "Hardware"]:
    from pmoe.engine.runtime.world import join

    # First, as DeepSpeed chooses its device when it is imported.
    world = join(config.parallel) if args.measure else None
    from pmoe.engine.parallel.planning import hardware as speeds
    from pmoe.studies.scaling.layouts import Job, fitted

    if world:
        hardware = speeds.described(world.device, args.node_ranks)
    else:
        hardware = speeds.cpu(args.node_ranks) if config.parallel.device == "cpu" else speeds.H100
    config = config.with_default_precision(hardware.device_type)
    job = Job(config, *_data(config), args.nodes, args.node_ranks)
    if not world:
        return job, hardware
    from pmoe.studies.scaling.measure import measure

    train = config.train.model_copy(update={"batch_size": _images_each(job)})
    parallel = config.parallel.model_copy(update={"expert_ranks": 1})
    alone = config.model_copy(update={"train": train, "parallel": parallel})
    step_ms = measure(alone, world, TIMED_STEPS)["step_ms"]
    return job, fitted(hardware._replace(memory_gb_per_s=speeds.memory_rate(world.device)), job, step_ms)


def _data(config: "Config") -> tuple["DataInfo", int]:
    """Its description, and the number of training images."""
    from pmoe.data.info import DataInfo
    from pmoe.data.loading.dataset import open_dataset, sized

    data = config.data
    if data.shards not in PUBLISHED or Path(data.shards).exists() or data.task in DERIVED_TASKS:
        dataset = open_dataset(data, config.run.seed)
        return dataset.info, dataset.counts["train"]
    side, classes, images = PUBLISHED[data.shards]
    names = list(map(str, range(classes)))
    info = DataInfo(channels=3, height=side, width=side, classes=names, mean=[0] * 3, std=[1] * 3)
    return sized(info, data), data.samples or images - data.validation

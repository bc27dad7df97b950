"""Whole bf16 steps at pmoe's defaults on two nodes, beside tuned peers, the floor and `pmoe plan`.

Run alone, it makes the links of `--mbit` between two ranks. Under torchrun it times the link that is there.
"""

import itertools
import math
import os
import statistics
import tempfile
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import ExitStack
from functools import partial

import torch

import pmoe
from benchmarks.layer import Case, cases
from benchmarks.memory import measured_memory
from benchmarks.peers import Tuning, ddp, deepspeed_step, plain_loop_step
from benchmarks.timing import Row, interleaved, timed
from benchmarks.vit import images_for, recipe
from benchmarks.wire import RATE, across_link
from benchmarks.work import TrainingStep, Work, joined
from pmoe.engine.checkpoints.checkpoint import shape_of
from pmoe.engine.config.sections import Config
from pmoe.engine.monitoring.metrics import Metrics
from pmoe.engine.parallel.planning.hardware import measure
from pmoe.engine.training.job import Given, train
from pmoe.models.config import expert_group_sizes
from pmoe.studies.scaling.layouts import Job, fitted, table

MBITS = (200, 800, 0)
UNTUNED, UNTUNED_MBIT = Case(20, 640, 2, images=20, width=320), 150
"""Nothing was tuned to these."""


def _recipe(case: Case, *overrides: str) -> Config:
    """Four blocks, as each further pair only adds the same again to all sides."""
    return recipe(case, "model.depth=4", "train.precision=bf16", *overrides)


def _fastest(makers: Mapping[str, Callable[[], Work]]) -> tuple[str, Work]:
    """By the better of two steps, on a GPU after one that compiles."""
    device, least = joined().device, math.inf
    for name, make in makers.items():
        work = make()
        if (seconds := min(timed(work, device) for _ in range(2 + (device.type == "cuda")))) < least:
            least, fastest = seconds, (name, work)
    return fastest


def _peers(case: Case, layouts: list[int]) -> tuple[dict[str, Work], Row]:
    config, on_gpu = _recipe(case), joined().device.type == "cuda"
    shape = shape_of(images_for(config, case).info)
    plain = [Tuning(size, compiled=on_gpu) for size in layouts]
    tuned = [each._replace(bf16_wire=True, zero=zero) for each, zero in itertools.product(plain, range(3))]
    works, settings = {"ddp": plain_loop_step(config, shape, ddp)}, {}
    for kind, tunings in {"deepspeed": plain, "deepspeed_tuned": tuned}.items():
        makers = {str(each): partial(deepspeed_step, config, shape, case, each) for each in tunings}
        settings[kind], works[kind] = _fastest(makers)
    return works, settings


class _StepTimes(pmoe.Logger):
    def __init__(self) -> None:
        self.times: list[float] = []

    def log(self, step: int, metrics: Metrics) -> None:
        self.times.append(metrics["perf/step_ms"])


def _whole_run_ms(case: Case) -> float:
    """The median step that a run of `pmoe train` logs. Its folder is made where all ranks should see it."""
    world, logger = joined(), _StepTimes()
    with ExitStack() as stack:
        folder = world.control.first(lambda: stack.enter_context(tempfile.TemporaryDirectory(dir=".")))
        config = _recipe(case, "train.steps=8", "log.every=1", "eval.every=0", f"run.dir={folder}")
        train(config, world, quiet=True, given=Given(dataset=images_for(config, case), loggers=[logger]))
    return world.control.first(lambda: statistics.median(logger.times[1:]))


def compare(name: str, case: Case, every_interface: bool = False) -> Row:
    world, config = joined(), _recipe(case)
    dataset, layouts = images_for(config, case), expert_group_sizes(case.experts, world.size)
    works, settings = _peers(case, layouts)
    works["ours"] = ours = TrainingStep(config, dataset)
    chosen, shape = ours.trainer.context.experts.size, shape_of(dataset.info)
    for size in layouts:
        if size != chosen:
            works[f"ours_over_{size}"] = TrainingStep(_recipe(case, f"parallel.expert_ranks={size}"), dataset)
        # With a rank's share of the experts and as many slots, it has a rank's computing and update.
        works[f"alone_{size}"] = plain_loop_step(_recipe(case._replace(experts=case.experts // size)), shape)
    if every_interface:
        example = torch.empty(case.images, *shape[:3])
        library = partial(pmoe.parallelize, example=example, bf16_gradients=True)
        works["ours_plain_loop"] = plain_loop_step(config, shape, library)
    times = interleaved(works, world.device, seconds=15)
    if every_interface:
        times["ours_whole_run_ms"] = _whole_run_ms(case)

    hardware = measure(world.device, bf16=True)
    if mbit := int(os.environ.get(RATE, 0)):
        hardware = hardware._replace(link_gbit=mbit / 1000)
    job = Job(config, dataset.info, config.train.batch_size, world.size // world.node_ranks, world.node_ranks)
    planned = table(job, job.workload(world.device.type), fitted(hardware, job, times["alone_1_ms"]))
    plan = planned[layouts.index(chosen)]
    bytes_ms = [8 * row["between_nodes_mb"] / hardware.link_gbit for row in planned]
    alone_ms = [times.pop(f"alone_{size}_ms") for size in layouts]
    floor_ms, computing_ms, sending_ms = min(
        (max(pair), *pair) for pair in zip(alone_ms, bytes_ms, strict=True)
    )
    state_gb, activations_gb = measured_memory(partial(TrainingStep, config, dataset))
    return {
        "case": name,
        "peer_ms": min(times[f"{peer}_ms"] for peer in ("deepspeed", "deepspeed_tuned", "ddp")),
        "floor_ms": floor_ms,
        **times,
        "computing_ms": computing_ms,
        "sending_ms": sending_ms,
        "expert_ranks": chosen,
        "planned_ms": plan["step_ms"],
        "state_gb": state_gb,
        "planned_state_gb": plan["state_gb"],
        "activations_gb": activations_gb,
        "planned_activations_gb": plan["activations_gb"],
        **settings,
    }


def run(device: torch.device, mbits: Sequence[int] = (*MBITS, UNTUNED_MBIT)) -> Iterator[Row]:
    if joined().size == 1:
        for mbit in mbits:
            yield from across_link("cluster", mbit)
        return
    mbit = int(os.environ.get(RATE, -1))
    link = {-1: "this link", 0: "loopback"}.get(mbit, f"{mbit} Mbit/s")
    if mbit == UNTUNED_MBIT:
        yield compare(f"untuned, {link}", UNTUNED, every_interface=True)
        return
    coarse, fine = cases(device).values()
    models = {"few large": coarse, "many large": coarse._replace(experts=32), "many small": fine}
    for name, case in models.items():
        yield compare(f"{name}, {link}", case)

"""What `pmoe check` tries before a long job: all that would otherwise end it late, or slow it unseen."""

import operator
import resource
import shutil
import sys
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import torch

from pmoe.data.loading.dataset import Dataset, open_dataset
from pmoe.engine.checkpoints import run_folder
from pmoe.engine.checkpoints.checkpoint import Checkpoint, shape_of
from pmoe.engine.checkpoints.saver import Saver
from pmoe.engine.checkpoints.tensor_shards import TensorShard
from pmoe.engine.config.resume import History
from pmoe.engine.config.run_files import folder_of
from pmoe.engine.config.schedule import Schedule
from pmoe.engine.config.sections import Config
from pmoe.engine.monitoring.survey import Line, survey
from pmoe.engine.runtime.world import World
from pmoe.engine.training.evaluate import default_split, try_metrics
from pmoe.engine.training.fine_tuning import freeze
from pmoe.engine.training.gradient_check import check_gradients
from pmoe.engine.training.job import with_precision
from pmoe.engine.training.layouts import choose_expert_ranks
from pmoe.engine.training.trainer import Trainer
from pmoe.errors import UserError
from pmoe.models.networks.build import create


def check(config: Config, world: World, amend: bool = False) -> Iterator[Line]:
    """A line for each thing that passed; the first that fails raises. All ranks call it."""
    dataset = open_dataset(config.data, config.run.seed)
    with torch.device("meta" if config.model.builds_on_meta else "cpu"):
        network = freeze(
            create(config.model, config.moe, shape_of(dataset.info), config.run.seed), config.train
        )
    experts = choose_expert_ranks(network, with_precision(config, world), dataset.info, world, None, False)
    del network
    # The shrunken model of the gradient check would choose another.
    config = config.model_copy(
        update={"parallel": config.parallel.model_copy(update={"expert_ranks": experts})}
    )
    apart = " (across nodes)" if world.node_ranks % experts else ""
    ranks = f"{world.size} x {world.device.type}, experts over {experts}{apart}"
    yield "layout", f"{ranks}, ZeRO {config.parallel.zero}, {torch.get_num_threads()} threads a rank"
    yield from survey(world, experts)

    run_folder.check_data(dataset, world)
    steps = Schedule(config, dataset.counts["train"]).steps
    for split in {"train", default_split(dataset)}:
        with closing(dataset.eval_batches(split, 1, world.rank, world.size)) as batches:
            next(batches)
    counts = ", ".join(f"{count:,} {split}" for split, count in dataset.counts.items())
    yield "data", f"{counts}; every rank reads the same data; {steps:,} steps"

    folder = Path(config.run.dir).expanduser()
    with run_folder.claim(folder, world):
        saved, damaged = run_folder.last_good(folder, world)
        config = with_precision(config, world, saved)
        if saved:
            run_folder.check_resume(saved, config, dataset, amend)
        start = f"resumes at step {saved.metadata.step}" if saved else "starts a new run"
        yield "folder", f"all ranks see {folder}; {'; '.join([start, *damaged.values()])}"
        yield from _rehearse(config, dataset, folder, world)

    error = check_gradients(config, dataset, world)
    yield "gradients", f"equal one rank's to {error:.0e}, on a shrunken model in fp32"


def _amount(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"


def _rehearse(config: Config, dataset: Dataset, folder: Path, world: World) -> Iterator[Line]:
    """Steps, a report, an evaluation and a save of the whole model, which use every group that a run does."""
    train = config.train.model_copy(update={"router_epochs": 0})
    trainer = Trainer(config.model_copy(update={"train": train}), dataset, world)
    with (
        closing(trainer.engine),
        closing(dataset.train_batches(train.batch_size, trainer.rows, 0)) as batches,
    ):
        # The second has the optimizer's moments beside its activations, and records any CUDA graph.
        for _ in range(2):
            trainer.step(next(batches), report=True)
        try_metrics(trainer.network, trainer.task, dataset, world)
        state = trainer.state()
    how = "compiled" if trainer.is_compiled else "not compiled"
    how += ", as a CUDA graph" if trainer.is_graphed else ""
    yield "step", f"the whole model trains in {config.train.precision}, {how}, and evaluates"

    held = world.control.all_reduce(sum(shard.values.nbytes for shard in state), max)
    peak = world.control.all_reduce(_peak_bytes(world.device), max)
    yield "memory", f"{_amount(held)} of state and {_amount(peak)} at the peak, on the fullest rank"

    share = sum(shard.values.nbytes / len(shard.holders) for shard in state)
    yield "disk", _check_space(world.control.all_reduce(share, operator.add), config, dataset, folder, world)

    with run_folder.scratch(folder, world) as scratch:
        saver = Saver(scratch, 1, world)
        with saver.pool:
            saver.save(state, trainer.metadata(dataset, None, History()))
            saver.wait()
        world.control.each(lambda: _reopen(Checkpoint(folder_of(scratch, trainer.steps_done)), state, world))
    yield "checkpoint", "saved by all ranks, and read back equal"


def _peak_bytes(device: torch.device) -> int:
    if device.type == "cuda":
        return torch.cuda.max_memory_allocated()
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)


def _check_space(size: float, config: Config, dataset: Dataset, folder: Path, world: World) -> str:
    # One more while it is written, and the best.
    count = config.checkpoint.keep + 1 + ("validation" in dataset.counts)
    free = world.control.first(lambda: shutil.disk_usage(folder).free)
    used = world.control.first(lambda: sum(f.stat().st_size for f in folder.glob("checkpoints/step-*/*")))
    if count * size > free + used:
        raise UserError(
            f"run.dir={folder} has {_amount(free)} free, and {count} checkpoints need "
            f"{_amount(count * size)}; choose another disk, or lower checkpoint.keep"
        )
    return f"{_amount(size)} a checkpoint, up to {count} at once, {_amount(free)} free"


def _reopen(saved: Checkpoint, state: list[TensorShard], world: World) -> None:
    saved.verify(world.rank, world.size)
    for shard in state:
        read = shard._replace(values=torch.empty_like(shard.values))
        saved.fill([read])
        if not torch.equal(read.values, shard.values):
            raise UserError(
                f"rank {world.rank} read {shard.name} back from a checkpoint, and it is not what that rank "
                "holds; in your own network, keep every parameter and buffer the same on all ranks"
            )

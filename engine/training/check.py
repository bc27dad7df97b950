"""What `pmoe check` tries before a long job: data, folder, memory, and the layout's gradients."""

import resource
import shutil
import sys
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

import torch

from pmoe import noise
from pmoe.data.loading.dataset import Batch, Dataset, open_dataset
from pmoe.engine.checkpoints import run_folder
from pmoe.engine.checkpoints.checkpoint import shape_of
from pmoe.engine.checkpoints.tensor_shards import shards_of
from pmoe.engine.config.keys import keys_of
from pmoe.engine.config.recipe import make_config
from pmoe.engine.config.schedule import Schedule
from pmoe.engine.config.sections import Config
from pmoe.engine.runtime.world import World
from pmoe.engine.training.evaluate import default_split, try_metrics
from pmoe.engine.training.job import with_precision
from pmoe.engine.training.layouts import choose_expert_ranks
from pmoe.engine.training.trainer import Trainer
from pmoe.errors import UserError
from pmoe.models.layer import aux_loss
from pmoe.models.networks.build import build, create
from pmoe.models.step import Step, share_clock

TOLERANCE = 1e-3
SEEDS = 3
"""Rounding can flip a ReLU or a routing choice with one seed. A wrong layout fails with all."""
RATE = 1024.0
"""So large that a weight's own rounding is lost in its change, from which the gradient is read."""


def check(config: Config, world: World, amend: bool = False) -> Iterator[str]:
    """A line for each thing that passed; the first that fails raises. All ranks call it."""
    dataset = open_dataset(config.data, config.run.seed)
    with torch.device("meta" if config.model.builds_on_meta else "cpu"):
        network = create(config.model, config.moe, shape_of(dataset.info), config.run.seed)
    experts = choose_expert_ranks(network, with_precision(config, world), dataset.info, world, None, False)
    del network
    # The shrunken model below would choose another.
    config = config.model_copy(
        update={"parallel": config.parallel.model_copy(update={"expert_ranks": experts})}
    )
    apart = " (across nodes)" if world.node_ranks % experts else ""
    yield (
        f"layout     {world.size} x {world.device.type}, experts over {experts}{apart}, "
        f"ZeRO {config.parallel.zero}, {torch.get_num_threads()} threads a rank"
    )

    run_folder.check_data(dataset, world)
    steps = Schedule(config, dataset.counts["train"]).steps
    for split in {"train", default_split(dataset)}:
        with closing(dataset.eval_batches(split, 1, world.rank, world.size)) as batches:
            next(batches)
    counts = ", ".join(f"{count:,} {split}" for split, count in dataset.counts.items())
    yield f"data       {counts}; every rank reads the same data; {steps:,} steps"

    folder = Path(config.run.dir).expanduser()
    with run_folder.claim(folder, world):
        saved, damaged = run_folder.last_good(folder, world)
        config = with_precision(config, world, saved)
        if saved:
            run_folder.check_resume(saved, config, dataset, amend)
        free = world.control.first(lambda: shutil.disk_usage(folder).free)
    start = f"resumes at step {saved.metadata.step}" if saved else "starts a new run"
    yield f"folder     all ranks see {folder}; {'; '.join([start, *damaged.values()])}"

    state, size, peak = _one_step(config, dataset, world)
    yield f"memory     {_amount(state)} of state and {_amount(peak)} at the peak, on the fullest rank"
    # One more while it is written, and the best.
    count = config.checkpoint.keep + 1 + ("validation" in dataset.counts)
    held = world.control.first(lambda: sum(f.stat().st_size for f in folder.glob("checkpoints/step-*/*")))
    if count * size > free + held:
        raise UserError(
            f"run.dir={folder} has {_amount(free)} free, and {count} checkpoints need "
            f"{_amount(count * size)}; choose another disk, or lower checkpoint.keep"
        )
    yield f"disk       {_amount(size)} a checkpoint, up to {count} at once, {_amount(free)} free"

    errors = []
    for seed in range(SEEDS):
        errors.append(_gradient_error(_shrunken(config, world, seed), dataset, world))
        if errors[-1][0] < TOLERANCE:
            yield f"gradients  equal one rank's to {errors[-1][0]:.0e}, on a shrunken model in fp32"
            return
    error, part = min(errors)
    raise UserError(
        f"on this layout the gradients of the {part} differ from one rank's by {error:.0e} of their norm; "
        "in your own network, use pmoe.Dropout and pmoe.BatchNorm in place of torch's, "
        "and keep a router's state the same on all ranks"
    )


def _amount(size: float) -> str:
    return f"{size / 1e9:,.1f} GB" if size >= 1e9 else f"{size / 1e6:,.1f} MB"


def _one_step(config: Config, dataset: Dataset, world: World) -> tuple[int, int, int]:
    """With the whole model: the bytes of a rank's state, of a checkpoint, and of a rank's peak."""
    train = config.train.model_copy(update={"compile": False, "cuda_graphs": False, "router_epochs": 0})
    trainer = Trainer(config.model_copy(update={"train": train}), dataset, world)
    with (
        closing(trainer.engine),
        closing(dataset.train_batches(train.batch_size, trainer.rows, 0)) as batches,
    ):
        trainer.step(next(batches))
        trainer.check_finite()
        try_metrics(trainer.network, trainer.task, dataset, world)
        state = trainer.state()
    if world.device.type == "cuda":
        peak = torch.cuda.max_memory_allocated()
    else:
        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    mine = sum(p.values.nbytes for p in state), sum(p.values.nbytes / len(p.holders) for p in state), peak
    states, shares, peaks = zip(*world.control.gather(mine), strict=True)
    return max(states), round(sum(shares)), max(peaks)


def _shrunken(config: Config, world: World, seed: int) -> Config:
    """The recipe's router, experts, losses and layout, for one step of plain SGD on a small batch."""
    keys = {key: value for key, value in keys_of(config).items() if not key.startswith("optim.")}
    accumulate = min(config.train.accumulate, 2)
    rows = min(
        config.train.batch_size // (config.train.accumulate * world.size), 2 * config.moe.images_per_group
    )
    step = {
        "run.seed": seed,
        "optim.lr": RATE,
        "train.batch_size": rows * accumulate * world.size,
        "train.accumulate": accumulate,
        "train.precision": "fp32",
        "train.compile": False,
        "train.cuda_graphs": False,
        "train.router_epochs": 0,
        "train.ema": 0,
        "train.init": None,
        "parallel.batch_norm": "global",
    }
    return make_config(keys | step | dict(config.model.shrunken))


def _gradient_error(config: Config, dataset: Dataset, world: World) -> tuple[float, str]:
    """The worst of any rank's experts, routers and other weights, against one plain PyTorch process."""
    size, parts, device = config.train.batch_size, config.train.accumulate, world.device
    with closing(dataset.train_batches(size, range(size), 0)) as batches:
        batch = next(batches)
    trainer = Trainer(config, dataset, world)
    plain = build(config.model, config.moe, shape_of(dataset.info), config.run.seed).to(device)
    seeds_B, task = noise.image_seeds(config.run.seed, 0, torch.arange(size, device=device)), trainer.task
    images, targets = trainer.augment(batch.images.to(device), task.targets(batch.labels.to(device)), seeds_B)
    start, clock, phase = torch.zeros((), device=device), share_clock(plain), task.phases(plain)[-1]
    trained = [parameter for parameter in phase.parameters if parameter.requires_grad]
    for x, y, seeds in zip(images.chunk(parts), targets.chunk(parts), seeds_B.chunk(parts), strict=True):
        clock.step = Step(seeds, start, start)
        loss = phase.loss(plain, x, y, seeds).mean() + aux_loss(plain)
        (loss / parts).backward(inputs=trained)

    weights = shards_of(trainer.network, trainer.engine.parameters)
    before = [shard.values.clone() for shard in weights]
    with closing(trainer.engine):
        trainer.step(Batch(*(field[trainer.rows] for field in batch)))
    squares: dict[str, torch.Tensor] = {}
    for shard, old in zip(weights, before, strict=True):
        grad = plain.get_parameter(shard.name).grad
        wanted = old * 0 if grad is None else grad.flatten()[shard.start :][: len(old)]
        found = (old - shard.values) / RATE
        part = "experts" if shard.name in trainer.engine.sharded else "other weights"
        part = "routers" if ".router." in shard.name else part
        squares[part] = squares.get(part, 0) + torch.stack([found - wanted, wanted]).double().square().sum(1)
    errors = [
        (float(wrong / whole.clamp(min=1e-20)) ** 0.5, part) for part, (wrong, whole) in squares.items()
    ]
    return world.control.all_reduce(max(errors), max)

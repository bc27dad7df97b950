"""One step on this job's layout, held to plain PyTorch in one process."""

from contextlib import closing

import torch

from pmoe import noise
from pmoe.data.loading.dataset import Batch, Dataset
from pmoe.engine.checkpoints.checkpoint import shape_of
from pmoe.engine.checkpoints.tensor_shards import shards_of
from pmoe.engine.config.keys import keys_of
from pmoe.engine.config.layout import batch_unit, rows_together
from pmoe.engine.config.recipe import make_config
from pmoe.engine.config.sections import Config
from pmoe.engine.runtime.world import World
from pmoe.engine.training.fine_tuning import freeze
from pmoe.engine.training.trainer import Trainer
from pmoe.errors import UserError
from pmoe.models.layer import aux_loss
from pmoe.models.networks.build import build
from pmoe.models.step import Step, share_clock

TOLERANCE = 1e-3
SEEDS = 3
"""Rounding can flip a ReLU or a routing choice with one seed. A wrong layout fails with all."""
RATE = 1024.0
"""So large that a weight's own rounding is lost in its change, from which the gradient is read."""


def check_gradients(config: Config, dataset: Dataset, world: World) -> float:
    """Gives their error, as a share of their norm. All ranks call it."""
    errors = []
    for seed in range(SEEDS):
        errors.append(_gradient_error(_shrunken(config, world, seed), dataset, world))
        if errors[-1][0] < TOLERANCE:
            return errors[-1][0]
    error, part = min(errors)
    raise UserError(
        f"on this layout the gradients of the {part} differ from one rank's by {error:.0e} of their norm; "
        "in your own network, use pmoe.Dropout and pmoe.BatchNorm in place of torch's, "
        "and keep a router's state the same on all ranks"
    )


def _shrunken(config: Config, world: World, seed: int) -> Config:
    """The recipe's router, experts, losses and layout, for one step of plain SGD on a small batch."""
    keys = {key: value for key, value in keys_of(config).items() if not key.startswith("optim.")}
    accumulate = min(config.train.accumulate, 2)
    # At most two groups a rank, and as uneven as the job's own batch.
    groups = config.train.batch_size // batch_unit(config)
    groups = min(groups, world.size + (groups % world.size or world.size))
    step = {
        "run.seed": seed,
        "optim.lr": RATE,
        "train.batch_size": groups * rows_together(config) * accumulate,
        "train.accumulate": accumulate,
        "train.precision": "fp32",
        "train.compile": False,
        "train.cuda_graphs": False,
        "train.router_epochs": 0,
        "train.ema": 0,
        "train.init": None,
        "train.redraw": 0,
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
    freeze(plain, config.train)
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

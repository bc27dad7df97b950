"""Evaluation that counts every image once, on any layout. B images."""

import math
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor, nn

from pmoe.data.augment import normalise
from pmoe.data.info import DataInfo
from pmoe.data.loading.dataset import Batch, Dataset, eval_share
from pmoe.engine.checkpoints.run_folder import check_data
from pmoe.engine.checkpoints.stored import open_run
from pmoe.engine.config.keys import Keys
from pmoe.engine.config.sections import TrainConfig
from pmoe.engine.monitoring.metrics import Metrics
from pmoe.engine.runtime import signals
from pmoe.engine.runtime.world import World
from pmoe.engine.training.assembly import network_to_evaluate
from pmoe.engine.training.task import Task, evaluation_seeds, make_task
from pmoe.errors import Stopped, UserError
from pmoe.models.weights import keeping_modes

MIN_BATCH = 16
MAX_LOGGED_CLASSES = 100


class Evaluated(NamedTuple):
    figures: dict[str, Any]
    """The task's metrics and summary, the count, and its own metric for each group that the data has."""
    collected: dict[str, Tensor]
    """What the task collects, for all of the split's images in their order."""


def default_split(dataset: Dataset) -> str:
    """The one that is evaluated during training."""
    return "validation" if "validation" in dataset.counts else "test"


def rows_at_once(train: TrainConfig, world: World) -> int:
    return max(MIN_BATCH, math.ceil(train.batch_size / (train.accumulate * world.size)))


def _batches(dataset: Dataset, split: str, size: int, world: World) -> Iterator[Batch]:
    """After a signal has ended a download, padding keeps the ranks in step."""
    left = math.ceil(len(dataset.split(split)) / (world.size * size))
    with suppress(Stopped), closing(dataset.eval_batches(split, size, world.rank, world.size)) as batches:
        for batch in batches:
            left -= 1
            yield batch
    for _ in range(left):
        yield dataset.padding(split, size)


@contextmanager
def _evaluating(network: nn.Module) -> Iterator[None]:
    with keeping_modes(network), torch.no_grad():
        network.eval()
        yield


def _metrics(network: nn.Module, task: Task, batch: Batch, info: DataInfo) -> dict[str, Tensor]:
    """With 0 for the rows that are padding, for which the task is shown a target of 0."""
    real_B = batch.ids >= 0
    labels = batch.labels.masked_fill(~real_B.view(-1, *[1] * (batch.labels.ndim - 1)), 0)
    values = task.metrics(
        network, normalise(batch.images, info), task.targets(labels), evaluation_seeds(batch.ids)
    )
    name = type(task).__name__
    if task.metric not in values or "count" in values:
        raise UserError(
            f"{name}.metrics gives {', '.join(values)}; it needs its metric, {task.metric}, and no count"
        )
    averaged = {metric: value for metric, value in values.items() if metric not in task.collected}
    if wrong := [
        metric for metric, value in averaged.items() if getattr(value, "shape", None) != real_B.shape
    ]:
        raise UserError(
            f"{name} must give its {wrong[0]} as a tensor of one value an image; take no mean over them"
        )
    return values | {name: value.double().where(real_B, 0) for name, value in averaged.items()}


def try_metrics(network: nn.Module, task: Task, dataset: Dataset, world: World) -> None:
    """So that a fault in a user's task shows before the training, and not after it."""
    with _evaluating(network):
        _metrics(network, task, dataset.padding("train", 2).to(world.device), dataset.info)


def evaluate(
    network: nn.Module, task: Task, dataset: Dataset, split: str, rows: int, world: World
) -> Metrics:
    """The figures that a run logs. All ranks call it."""
    by_class = len(dataset.info.classes) <= MAX_LOGGED_CLASSES
    return {
        name: value
        for name, value in evaluate_fully(network, task, dataset, split, rows, world).figures.items()
        if isinstance(value, int | float) and (by_class or "/" not in name or name.startswith("group/"))
    }


def evaluate_fully(
    network: nn.Module, task: Task, dataset: Dataset, split: str, rows: int, world: World
) -> Evaluated:
    """All ranks call it."""
    parts: dict[str, list[Tensor]] = {}
    size, groups = min(rows, max(MIN_BATCH, len(dataset.split(split)))), dataset.info.groups
    sums = torch.zeros((), dtype=torch.float64, device=world.device)
    with _evaluating(network):
        # A rank with only padding still runs the network, or its peers would wait forever.
        for batch in (batch.to(world.device) for batch in _batches(dataset, split, size, world)):
            values = _metrics(network, task, batch, dataset.info) | {"count": (batch.ids >= 0).double()}
            for name in (name for name in task.collected if name in values):
                parts.setdefault(name, []).append(values.pop(name))
            # A row for each group; row 0 is for images in none.
            by_group = sums.new_zeros(1 + len(groups), len(values))
            sums = sums + by_group.index_add_(0, batch.groups + 1, torch.stack([*values.values()], 1))
    if world.size > 1:
        torch.distributed.all_reduce(sums)
    totals, *each_group = (dict(zip(values, row.tolist(), strict=True)) for row in (sums.sum(0), *sums[1:]))
    if (count := totals.pop("count")) < dataset.counts[split]:
        raise Stopped(world.control.all_reduce(signals.received(), max), "stopped during an evaluation")
    result = {name: total / count for name, total in totals.items()} | {"count": int(count)}
    collected = _gathered(parts, dataset.counts[split], world)
    # A subclass may give other metrics than those that its base class summarises.
    if collected.keys() == set(task.collected):
        result |= task.summarise(dataset.info.classes, collected)
    scores = {
        f"group/{name}": own[task.metric] / own["count"]
        for name, own in zip(groups, each_group, strict=True)
        if own["count"]
    }
    worst = min if task.higher_is_better else max
    return Evaluated(
        result | ({"worst_group": worst(scores.values()), **scores} if scores else {}), collected
    )


def _gathered(parts: dict[str, list[Tensor]], count: int, world: World) -> dict[str, Tensor]:
    """All ranks' values, without the padding that ends each one's."""
    own, gathered = len(eval_share(count, world.rank, world.size)), {}
    for name, values in parts.items():
        mine = torch.cat(values)[:own].cpu()
        # As arrays, since a pickled tensor carries all of its storage.
        arrays = world.control.gather((mine.float() if mine.is_floating_point() else mine).numpy())
        gathered[name] = torch.from_numpy(np.concatenate(arrays))
    return gathered


def evaluate_run(
    folder: Path, best: bool, trust_code: bool, split: str, overrides: Keys, world: World
) -> dict[str, Any]:
    """A run's last or best checkpoint. The result names the split, and any data that is not the run's."""
    run = open_run(folder, best, trust_code, overrides, world)
    dataset, named = run.dataset("data.shards=PATH", other_allowed=True), {"split": split}
    check_data(dataset, world)
    if dataset.fingerprint != run.saved.metadata.data_fingerprint:
        named["data"] = run.config.data.shards
        note = world.control.each(lambda: run.leave_out_trained(dataset, split))
        if world.control.first_unlike_rank_0(note):
            raise UserError(f"only some ranks find the run's own data, {run.own_data.shards}; use one rank")
        if world.rank == 0:
            print(f"Note: {named['data']} is not the run's data; {note}.", file=sys.stderr)
    info = run.saved.metadata.data
    network = run.saved.fill_weights(network_to_evaluate(run.config, info, world)).to(world.device)
    rows = rows_at_once(run.config.train, world)
    return named | evaluate_fully(network, make_task(run.config, info), dataset, split, rows, world).figures

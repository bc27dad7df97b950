"""Evaluation that counts every image once, on any layout. B images."""

import math
import sys
from collections.abc import Iterator
from contextlib import closing, suppress
from pathlib import Path
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional as F

from pmoe.data.augment import normalise
from pmoe.data.loading.dataset import Dataset
from pmoe.engine.checkpoints.checkpoint import shape_of
from pmoe.engine.checkpoints.run_folder import check_data
from pmoe.engine.checkpoints.stored import open_run
from pmoe.engine.config.recipe import Keys
from pmoe.engine.config.sections import Config
from pmoe.engine.monitoring.metrics import Metrics
from pmoe.engine.parallel.dispatcher import make_context
from pmoe.engine.runtime import signals
from pmoe.engine.runtime.world import World
from pmoe.errors import Stopped, UserError
from pmoe.models.networks.build import Network

MIN_BATCH = 16


def default_split(dataset: Dataset) -> str:
    """The one that is evaluated during training."""
    return "validation" if "validation" in dataset.counts else "test"


def _batches(dataset: Dataset, split: str, size: int, world: World) -> Iterator[tuple[Tensor, ...]]:
    """Images, labels and groups. After a signal has ended a download, padding keeps the ranks in step."""
    left = math.ceil(len(dataset.split(split)) / (world.size * size))
    with suppress(Stopped), closing(dataset.eval_batches(split, size, world.rank, world.size)) as batches:
        for batch in batches:
            left -= 1
            yield batch.images, batch.labels, batch.groups
    for _ in range(left):
        yield torch.zeros(size, *shape_of(dataset.info)[:3]), torch.full((size,), -1), torch.full((size,), -1)


@torch.no_grad()
def evaluate(network: Network, dataset: Dataset, split: str, config: Config, world: World) -> Metrics:
    """Accuracy, loss and count, and each group's accuracy where the task has groups. All ranks call it."""
    size = max(MIN_BATCH, config.train.batch_size // (config.train.accumulate * world.size))
    size = min(size, max(MIN_BATCH, len(dataset.split(split))))
    names = dataset.info.groups
    # Count, hits and loss for each group; row 0 is for images in none.
    sums = torch.zeros(1 + len(names), 3, dtype=torch.float64, device=world.device)
    training = network.training
    network.eval()
    for batch in _batches(dataset, split, size, world):
        images, labels_B, groups_B = (value.to(world.device, non_blocking=True) for value in batch)
        # A rank with only padding still runs the network, or its peers would wait forever.
        logits = network(normalise(images, dataset.info))
        loss_B = F.cross_entropy(logits, labels_B, ignore_index=-1, reduction="none")
        columns = [labels_B >= 0, logits.argmax(1) == labels_B, loss_B]
        sums.index_add_(0, groups_B + 1, torch.stack([column.double() for column in columns], 1))
    network.train(training)
    torch.distributed.all_reduce(sums)
    count, hits, loss = sums.sum(0).tolist()
    if count < dataset.counts[split]:
        raise Stopped(max(world.control.gather(signals.received())), "stopped during an evaluation")
    result = {"accuracy": hits / count, "loss": loss / count, "count": int(count)}
    by_group = {
        f"group/{name}": hit / n for name, (n, hit, _) in zip(names, sums[1:].tolist(), strict=True) if n
    }
    return result | ({"worst_group": min(by_group.values()), **by_group} if by_group else {})


def evaluate_run(
    folder: Path, best: bool, trust_code: bool, split: str, overrides: Keys, world: World
) -> dict[str, Any]:
    """A run's last or best checkpoint. The result names the split, and any data that is not the run's."""
    run = open_run(folder, best, trust_code, overrides, world)
    dataset, named = run.dataset("data.shards=PATH", other_allowed=True), {"split": split}
    check_data(dataset, world)
    if dataset.fingerprint != run.saved.manifest.data_fingerprint:
        named["data"] = run.config.data.shards
        notes = world.control.each(lambda: run.leave_out_trained(dataset, split))
        if len(set(notes)) > 1:
            raise UserError(f"only some ranks find the run's own data, {run.own_data.shards}; use one rank")
        if world.rank == 0:
            print(f"Note: {named['data']} is not the run's data; {notes[0]}.", file=sys.stderr)
    network = run.saved.network(run.config, make_context(run.config, world)).to(world.device)
    return named | evaluate(network, dataset, split, run.config, world)

"""Evaluation that counts every image once, on any layout. B images."""

from contextlib import closing
from pathlib import Path

import torch
from torch.nn import functional as F

from pmoe.data.augment import normalise
from pmoe.data.dataset import Dataset, open_dataset
from pmoe.engine.checkpoint import Checkpoint, find, refuse_code, shape_of
from pmoe.engine.config import Config
from pmoe.engine.exchange import make_ranks
from pmoe.engine.metrics import Metrics
from pmoe.engine.recipe import Keys, make_config
from pmoe.engine.run_folder import check_data, damage
from pmoe.engine.world import World
from pmoe.errors import UserError
from pmoe.models.network import Network

MIN_BATCH = 16


def usual_split(dataset: Dataset) -> str:
    """Validation where there is one, and the training images only if there are no others."""
    return next(split for split in ("validation", "test", "train") if split in dataset.counts)


@torch.no_grad()
def evaluate(network: Network, dataset: Dataset, split: str, config: Config, world: World) -> Metrics:
    """Accuracy, loss and count, and each group's accuracy where the task has groups. All ranks call it."""
    size = max(MIN_BATCH, config.train.batch_size // (config.train.accumulate * world.size))
    names = dataset.info.groups
    # Count, hits and loss for each group; row 0 is for images in none.
    sums = torch.zeros(1 + len(names), 3, dtype=torch.float64, device=world.device)
    training = network.training
    network.eval()
    with closing(dataset.eval_batches(split, size, world.rank, world.size)) as batches:
        for batch in batches:
            images, labels_B, groups_B = (
                value.to(world.device, non_blocking=True)
                for value in (batch.images, batch.labels, batch.groups)
            )
            # A rank with only padding still runs the network, or its peers would wait forever.
            logits = network(normalise(images, dataset.info))
            loss_B = F.cross_entropy(logits, labels_B, ignore_index=-1, reduction="none")
            columns = [labels_B >= 0, logits.argmax(1) == labels_B, loss_B]
            sums.index_add_(0, groups_B + 1, torch.stack([column.double() for column in columns], 1))
    network.train(training)
    torch.distributed.all_reduce(sums)
    count, hits, loss = sums.sum(0).tolist()
    result = {"accuracy": hits / count, "loss": loss / count, "count": int(count)}
    by_group = {
        f"group/{name}": hit / n for name, (n, hit, _) in zip(names, sums[1:].tolist(), strict=True) if n
    }
    return result | ({"worst_group": min(by_group.values()), **by_group} if by_group else {})


def evaluate_run(
    folder: Path, best: bool, trust_code: bool, split: str | None, overrides: Keys, world: World
) -> Metrics:
    """A run's last or best checkpoint, on the test split unless another is named."""
    # Rank 0 chooses, as a live job may add a checkpoint meanwhile.
    saved = Checkpoint(world.control.first(lambda: find(folder, best).path))
    if fault := damage(saved, world):
        raise UserError(f"{fault}; give another checkpoint's folder in place of the run")
    config = make_config(saved.manifest.config, {"parallel.expert_ranks": None}, overrides)
    refuse_code(folder, config.model, trust_code)
    dataset = open_dataset(config.data, config.run.seed)
    check_data(dataset, world)
    trained = saved.manifest.data
    if shape_of(dataset.info) != shape_of(trained) or dataset.info.classes != trained.classes:
        raise UserError(
            f"data.shards={config.data.model_dump()['shards']} has other classes or sizes than the run's"
        )
    # Other images are normalised as the training images were.
    dataset.info = dataset.info.model_copy(update={"mean": trained.mean, "std": trained.std})
    network = saved.network(config, make_ranks(config, world)).to(world.device)
    split = split or ("test" if "test" in dataset.counts else usual_split(dataset))
    return evaluate(network, dataset, split, config, world)

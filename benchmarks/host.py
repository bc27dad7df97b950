"""A rank's host time for a step, at 8 and at 1,024 ranks: python -m benchmarks.host

One process plays rank 0 on torch's fake process group, with the same batch a rank. The model is tiny and
the loader has no thread, so that any work that grows with the job, the data order included, would show.
"""

import statistics
import time

import numpy as np
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from pmoe.data.info import DataInfo
from pmoe.data.loading.dataset import Dataset
from pmoe.data.splits import InMemory, Samples
from pmoe.engine.config.recipe import load_recipe
from pmoe.engine.parallel.groups import set_node_ranks
from pmoe.engine.runtime.world import World
from pmoe.engine.training.trainer import Trainer
from tests.ranks import run_ranks

SIZES = (8, 1024)
NODE_RANKS, ROWS, IMAGES, STEPS, ROUNDS = 8, 128, 1_281_167, 200, 5


def step_ms(world: World, ranks: int) -> float:
    dist.destroy_process_group()
    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    set_node_ranks(NODE_RANKS)
    model = ["data.pad_to=null", "model.patch=4", "moe.experts=8", f"parallel.expert_ranks={NODE_RANKS}"]
    config = load_recipe("tiny-vit", [*model, f"train.batch_size={ROWS * ranks}", "train.steps=100000"])
    split = InMemory(Samples(np.ones((IMAGES, 1, 8, 8), np.uint8), np.zeros(IMAGES, np.int64)))
    info = DataInfo(channels=1, height=8, width=8, classes=["a", "b"], mean=[0.5], std=[0.3])
    dataset = Dataset(config.data, 0, info, {"train": split, "test": split}, "")
    trainer = Trainer(config, dataset, World(0, ranks, NODE_RANKS, world.device, world.control))
    batches = dataset.train_batches(ROWS * ranks, trainer.rows, 0)
    trainer.step(next(batches))
    start = time.perf_counter()
    for _ in range(STEPS):
        trainer.step(next(batches))
    return 1000 * (time.perf_counter() - start) / STEPS


def main() -> None:
    rounds = [[run_ranks(1, step_ms, ranks)[0] for ranks in SIZES] for _ in range(ROUNDS)]
    few, many = map(statistics.median, zip(*rounds, strict=True))
    print(f"{few:.2f} ms a step at {SIZES[0]} ranks, {many:.2f} at {SIZES[1]:,}: {many / few:.2f}x")


if __name__ == "__main__":
    main()

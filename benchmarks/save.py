"""How long a checkpoint holds up training: in the background, against blocking until it is on disk."""

import tempfile
import time
from contextlib import closing
from pathlib import Path
from statistics import median

import torch

from benchmarks.timing import Row, interleaved
from pmoe.data.loading.dataset import open_dataset
from pmoe.engine.checkpoints.checkpoint import Metadata
from pmoe.engine.checkpoints.saver import Saver
from pmoe.engine.config.keys import keys_of
from pmoe.engine.config.recipe import load_recipe
from pmoe.engine.config.sections import ParallelConfig
from pmoe.engine.runtime.world import join
from pmoe.engine.training.trainer import Trainer

MODEL = (
    "model.dim=384 model.heads=6 model.depth=4 model.patch=16 moe.experts=40 optim.name=adamw optim.lr=1e-4"
)


def run(device: torch.device) -> list[Row]:
    """The stall is the time that a save adds to the steps that run until it is complete."""
    world = join(ParallelConfig(threads=torch.get_num_threads()))
    config = load_recipe("tiny-vit", [*MODEL.split(), f"train.batch_size={8 * world.size}"])
    dataset = open_dataset(config.data, config.run.seed)
    trainer = Trainer(config, dataset, world)
    batches = dataset.train_batches(config.train.batch_size, trainer.rows, 0)
    pauses: list[float] = []
    # In the current folder, as the temporary one is often in memory.
    with closing(trainer.engine), tempfile.TemporaryDirectory(prefix="pmoe-save-", dir=".") as folder:
        saver = Saver(world.control.first(lambda: Path(folder)), 1, world)

        def save() -> None:
            metadata = Metadata(
                step=len(pauses),
                steps=0,
                config=keys_of(config),
                data=dataset.info,
                data_fingerprint=dataset.fingerprint,
                best=None,
            )
            start = time.perf_counter()
            saver.save(trainer.state(), metadata)
            pauses.append(time.perf_counter() - start)

        def blocking() -> None:
            save()
            saver.wait()

        def steps() -> None:
            for _ in range(count):
                trainer.step(next(batches))

        def background() -> None:
            save()
            steps()
            saver.wait()

        count = 1
        alone = interleaved({"save": blocking, "step": steps}, device, seconds=0, rounds=1)
        count = int(1.3 * alone["save_ms"] / alone["step_ms"]) + 1
        contenders = {"steps": steps, "background": background, "blocking": blocking}
        times = interleaved(contenders, device, seconds=0, rounds=5)
        shapes = {piece.name: piece.shape for piece in trainer.state() if piece.name.startswith("model/")}
    parameters = sum(torch.Size(shape).numel() for shape in shapes.values())
    return [
        {
            "case": f"checkpoint stall, {parameters / 1e6:.0f}M parameters with AdamW, {world.size} rank(s)",
            # Noise must not make a save look cheaper than the call itself.
            "ours_ms": max(times["background_ms"] - times["steps_ms"], 1000 * median(pauses)),
            "peer_ms": times["blocking_ms"],
            "floor_ms": 1000 * median(pauses),
            "first_pause_ms": 1000 * pauses[0],
            "steps": count,
            "steps_ms": times["steps_ms"],
        }
    ]

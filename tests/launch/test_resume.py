"""A run goes on exactly, on its own layout, and to rounding on any other."""

import itertools
import shutil

import pytest
import torch

from pmoe.data.loading.dataset import open_dataset
from pmoe.engine.checkpoints import checkpoint
from pmoe.engine.monitoring import metrics
from pmoe.engine.training import job
from pmoe.engine.training.trainer import Trainer
from tests.launch.runs import losses, recipe, stored, trained
from tests.ranks import run_ranks

VIT = (
    "tiny-vit moe.router=top_k moe.bias_rate=0.01 moe.input_dropout=0.1 model.drop_path=0.2 data.flip=true "
    "data.mixup=0.2 train.ema=0.9 optim.name=adamw optim.lr=1e-3 optim.schedule=cosine"
)
WRN = "tiny-wrn data.pad_to=null data.resize=16 data.flip=true train.ema=0.9 moe.router_std=0.1"


def broken_and_unbroken(world, folder, line):
    job.train(recipe(folder / "unbroken", line), world, quiet=True)
    for stop in ("train.stop_at=2", "train.stop_at=null"):
        job.train(recipe(folder / "broken", line, stop), world, quiet=True)


def training_metrics(run):
    return [
        {k: v for k, v in line.items() if not k.startswith(("perf", "eval"))} for line in metrics.read(run)
    ]


@pytest.mark.parametrize(
    ("ranks", "line"),
    [
        (1, VIT),
        (2, f"{VIT} parallel.zero=1 train.accumulate=2 parallel.expert_ranks=2"),
        (2, f"{VIT} parallel.zero=2 train.precision=bf16 parallel.expert_ranks=2"),
        (4, f"{WRN} parallel.zero=2 parallel.expert_ranks=2"),
    ],
    ids=["alone", "ZeRO 1", "bf16", "WRN"],
)
def test_a_resume_on_the_same_layout_is_exact(tmp_path, ranks, line):
    run_ranks(ranks, broken_and_unbroken, tmp_path, line)
    broken, unbroken = tmp_path / "broken", tmp_path / "unbroken"
    torch.testing.assert_close(stored(broken, 4), stored(unbroken, 4), rtol=0, atol=0)
    assert training_metrics(broken) == training_metrics(unbroken)
    assert metrics.read(broken)[-1]["eval/loss"] == metrics.read(unbroken)[-1]["eval/loss"]


def test_local_batch_norm_resumes_with_exact_weights_and_averaged_statistics(tmp_path):
    run_ranks(2, broken_and_unbroken, tmp_path, f"{WRN} parallel.batch_norm=local parallel.expert_ranks=1")
    broken, unbroken = stored(tmp_path / "broken", 4), stored(tmp_path / "unbroken", 4)
    for name, values in unbroken.items():
        tolerance = 1e-5 * ("running_" in name)
        torch.testing.assert_close(broken[name], values, rtol=tolerance, atol=tolerance)


@pytest.fixture(scope="module")
def origins(tmp_path_factory):
    """Runs with checkpoints of steps 3 and 4, made on two layouts that cut the state up differently."""
    folder = tmp_path_factory.mktemp("origins")
    run_ranks(4, save_origins, folder)
    return folder


def save_origins(world, folder):
    for name, layout in {"4 4 0": (4, 0), "4 2 2": (2, 2)}.items():
        keys = f"parallel.expert_ranks={layout[0]}", f"parallel.zero={layout[1]}", "checkpoint.every=3"
        job.train(recipe(folder / name, VIT, *keys), world, quiet=True)


def load_and_step(world, origins, folder, expert_ranks):
    for zero, origin in zip(range(3), itertools.cycle(sorted(origins.iterdir())), strict=False):
        run = folder / str(zero)
        config = recipe(run, VIT, f"parallel.expert_ranks={expert_ranks}", f"parallel.zero={zero}")
        saved, whole = checkpoint.folder_of(origin, 3), stored(origin, 3)
        trainer = Trainer(config, open_dataset(config.data, 0), world, checkpoint.Checkpoint(saved))
        state = trainer.state()
        for name, _, start, values, _ in state:
            assert torch.equal(values, whole[name][start : start + len(values)]), name
        held = sum(world.control.gather(sum(len(p.values) / len(p.holders) for p in state)))
        assert held == sum(map(len, whole.values()))
        assert {float(each["step"]) for each in trainer.engine.optimizer.state.values()} == {3}
        trainer.engine.close()

        if world.rank == 0:
            shutil.copytree(saved, checkpoint.folder_of(run, 3))
        job.train(config, world, quiet=True)
        assert losses(run) == pytest.approx(losses(origin)[3:], rel=1e-5)
        ours, theirs = stored(run, 4), stored(origin, 4)
        for name in theirs:
            # Adam turns the rounding of a gradient that is truly zero, as the keys' bias has, into a step.
            loose = name.startswith(("model", "ema")) and name.endswith("qkv.bias")
            torch.testing.assert_close(ours[name], theirs[name], rtol=1e-4, atol=1e-3 if loose else 2e-6)


@pytest.mark.parametrize(("ranks", "expert_ranks"), [(1, 1), (2, 1), (2, 2), (4, 2), (4, 4)])
def test_any_layout_loads_the_same_state_and_takes_the_same_step(origins, tmp_path, ranks, expert_ranks):
    run_ranks(ranks, load_and_step, origins, tmp_path, expert_ranks)


def global_batches(ended):
    batches = {}
    for step, rows in ended.batches:
        # A rank's padding repeats rows of the batch.
        batches[step] = batches.get(step, set()) | set(map(tuple, rows))
    return batches


def test_a_run_stopped_mid_epoch_on_two_ranks_goes_on_with_one_and_with_three(tmp_path):
    # An epoch is 4 steps, so the resumed jobs also cross into the next.
    keys = "train.steps=6", "data.samples=70"
    unbroken = global_batches(trained(tmp_path / "unbroken", *keys, ranks=2))
    trained(tmp_path / "stopped", *keys, "train.stop_at=3", ranks=2)
    for ranks in (1, 3):
        run = shutil.copytree(tmp_path / "stopped", tmp_path / str(ranks))
        assert global_batches(trained(run, *keys, ranks=ranks)) == {
            step: unbroken[step] for step in (4, 5, 6)
        }
        assert losses(run) == pytest.approx(losses(tmp_path / "unbroken"), rel=1e-5)

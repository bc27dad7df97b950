"""What a job refuses to do to a run folder."""

import functools
import os
import shutil
import signal

import pytest
import torch

from pmoe.data.loading.dataset import open_dataset
from pmoe.data.shards.prepare import prepare
from pmoe.engine.checkpoints import checkpoint, run_folder
from pmoe.engine.training.trainer import Trainer
from pmoe.errors import UserError
from tests.jobs import Rank, run_job
from tests.launch.runs import (
    contents,
    endless,
    losses,
    recipe,
    saved_steps,
    stored,
    the_message,
    train,
    trained,
)
from tests.ranks import run_ranks


@pytest.fixture(scope="module")
def stopped(tmp_path_factory):
    run = tmp_path_factory.mktemp("stopped")
    trained(run, "train.stop_at=2")
    return run


@pytest.fixture
def run(stopped, tmp_path):
    return shutil.copytree(stopped, tmp_path / "run")


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    """Two folders, in each of which `shards` is another data set."""
    folders = [tmp_path_factory.mktemp("node") for _ in range(2)]
    for folder, validation in zip(folders, (100, 200), strict=True):
        prepare("digits", folder / "shards", None, validation=validation, workers=1)
    return folders


def test_a_live_job_keeps_its_folder_and_a_dead_one_does_not(tmp_path):
    with endless(tmp_path, "checkpoint.every=1", ranks=1) as first:
        first.until_steps(3)
        assert "another job is running" in the_message(train(tmp_path, ranks=2))
        first.until_steps(first.steps_begun() + 1)
        first.signal(0, signal.SIGKILL)
        first.end()
    (tmp_path / ".shared-left-by-a-kill").mkdir()
    stop = saved_steps(tmp_path)[-1] + 1
    trained(tmp_path, "train.steps=100000", f"train.stop_at={stop}")
    assert len(losses(tmp_path)) == stop
    assert not list(tmp_path.glob(".shared-*"))


@pytest.mark.parametrize("name", ["config.yaml", "checkpoints/step-100/model.pt"])
def test_a_folder_that_is_not_a_run_is_not_touched(tmp_path, name):
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_text("mine")
    assert "not a pmoe run" in the_message(train(tmp_path, ranks=2))
    assert contents(tmp_path) == {tmp_path / name: b"mine"}


def test_a_file_is_not_a_run_folder(tmp_path):
    (tmp_path / "file").touch()
    assert "cannot use run.dir" in the_message(train(tmp_path / "file"))


def on_node(folder):
    os.chdir(folder)
    run_folder.SHARING_SECONDS = 0.2


def test_a_folder_that_is_not_shared_is_caught_before_the_first_step(tmp_path):
    (tmp_path / "other").mkdir()
    ranks = [Rank(before=functools.partial(on_node, folder)) for folder in (tmp_path, tmp_path / "other")]
    ended = train("run", ranks=ranks)
    assert "does not see rank 0's run.dir" in the_message(ended)
    assert not ended.batches


def test_nodes_with_different_copies_of_the_data_are_refused(tmp_path, shards):
    ranks = [Rank(before=functools.partial(on_node, folder)) for folder in shards]
    assert "rank 1 finds other data" in the_message(train(tmp_path, "data.shards=shards", ranks=ranks))


def test_data_may_move_but_not_change(tmp_path, shards):
    run = tmp_path / "run"
    trained(run, f"data.shards={shards[0] / 'shards'}", "train.stop_at=2")
    assert "other data at data.shards" in the_message(train(run, f"data.shards={shards[1] / 'shards'}"))
    trained(run, f"data.shards={shutil.copytree(shards[0] / 'shards', tmp_path / 'moved')}")


@pytest.mark.parametrize(
    "change",
    [
        *("optim.lr=0.01", "run.seed=1", "train.batch_size=32", "moe.experts=2", "data.flip=True"),
        *("train.precision=bf16", "train.ema=0.5", "parallel.batch_norm=local", "moe.losses.z=0.1"),
    ],
)
def test_a_key_that_alters_the_result_is_refused_by_name(stopped, change):
    saved, config = checkpoint.find(stopped), recipe(stopped, "tiny-vit", change)
    with pytest.raises(UserError, match=f"cannot resume .* with {change} "):
        run_folder.check_resume(saved, config, open_dataset(config.data, 0), amend=False)


def test_a_refused_resume_changes_nothing(run):
    before = contents(run)
    assert "giving 3 steps (it was 4)" in the_message(train(run, "train.steps=3", ranks=2))
    assert contents(run) == before


def test_layout_logging_and_a_longer_schedule_may_change(run):
    free = "parallel.zero=2 train.accumulate=2 log.every=3 eval.every=0 checkpoint.keep=1 data.workers=0"
    trained(run, *free.split(), "train.steps=6", ranks=2)
    assert saved_steps(run) == [6]


def test_a_run_keeps_its_precision_on_a_device_with_another_default(tmp_path):
    trained(tmp_path, "train.precision=bf16", "train.stop_at=1")
    assert ", bf16" in trained(tmp_path, "train.precision=null", "train.stop_at=2").err


def test_the_resolved_config_resumes_its_own_run(run):
    ended = run_job(["train", run / "config.yaml", f"run.dir={run}", "train.stop_at=null"])
    assert [step for step, _ in ended.batches] == [3, 4]


def spoil_one_gradient(world, folder, expert_ranks):
    for zero, value in [(0, "nan"), (1, "nan"), (2, "nan"), (0, "inf"), (2, "inf")]:
        keys = f"parallel.zero={zero}", f"parallel.expert_ranks={expert_ranks}", "optim.name=adamw"
        config = recipe(folder, "tiny-vit optim.lr=1e-3 train.ema=0.5", *keys)
        dataset = open_dataset(config.data, 0)
        trainer = Trainer(config, dataset, world)
        batches = dataset.train_batches(16, trainer.rows, 0)
        trainer.step(next(batches))
        # The moving average goes on towards the same weights, but no checkpoint is saved after such a step.
        before = {p.name: p.values.clone() for p in trainer.state() if not p.name.startswith("ema/")}
        if world.rank == world.size - 1:
            *_, weight = next(iter(trainer.layers.values())).experts.parameters()
            hook = weight.register_hook(
                lambda grad, value=value: grad.put(torch.tensor(-1), torch.tensor(float(value)))
            )
        with pytest.raises(UserError, match="step 2 is not finite"):
            trainer.step(next(batches))
            # At ZeRO 0 the host hears of it later, and the steps in between must change nothing either.
            if world.rank == world.size - 1:
                hook.remove()
            trainer.step(next(batches), report=True)
        after = {piece.name: piece.values for piece in trainer.state()}
        assert all(torch.equal(values, after[name]) for name, values in before.items()), (zero, value)
        trainer.engine.close()


@pytest.mark.parametrize(("ranks", "expert_ranks"), [(2, 2), (4, 2)])
def test_one_bad_gradient_in_one_rank_s_experts_stops_all_before_any_update(tmp_path, ranks, expert_ranks):
    run_ranks(ranks, spoil_one_gradient, tmp_path, expert_ranks)


def test_a_run_that_diverges_leaves_only_finite_checkpoints(tmp_path):
    ended = train(tmp_path, "optim.lr=1e12", "train.steps=50", "checkpoint.every=1", ranks=2)
    assert "not finite" in the_message(ended)
    assert saved_steps(tmp_path)
    for step in saved_steps(tmp_path):
        assert all(values.isfinite().all() for values in stored(tmp_path, step).values())


def test_weights_that_overflow_from_a_finite_gradient_are_not_saved(tmp_path):
    ended = train(tmp_path, "optim.lr=3e38", "optim.weight_decay=1000", "train.stop_at=1", ranks=2)
    assert "could not save step 1" in the_message(ended)
    assert not list((tmp_path / "checkpoints").iterdir())

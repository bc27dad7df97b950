"""What is kept, what happens when it is damaged, and the format."""

import json
import os
import shutil
import subprocess
from pathlib import Path

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

from pmoe.engine.checkpoints import checkpoint
from pmoe.engine.monitoring import metrics
from pmoe.engine.training import loop
from pmoe.errors import UserError
from tests.jobs import Rank
from tests.launch.runs import contents, losses, saved_steps, stored, the_message, train, trained

VERSION_1 = Path(__file__).parent / "version-1"


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    run = tmp_path_factory.mktemp("finished")
    return run, trained(run, "checkpoint.every=1", ranks=2)


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished[0], tmp_path / "run")


def test_the_newest_three_are_kept_and_nothing_else(run):
    assert sorted(path.name for path in (run / "checkpoints").iterdir()) == [
        f"step-0000000{n}" for n in (2, 3, 4)
    ]


def test_each_rank_writes_only_its_own_experts(run):
    tensors = checkpoint.find(run).metadata.tensors
    experts = [entry for name, entry in tensors.items() if ".experts." in name]
    assert experts
    for entry in experts:
        half = torch.Size(entry.shape).numel() // 2
        assert entry.runs == [("rank-00000.safetensors", 0, half), ("rank-00001.safetensors", half, 2 * half)]


def test_the_files_are_json_and_safetensors_that_sha256sum_can_check(run):
    folder = checkpoint.folder_of(run, 4)
    files = ["checkpoint.json", "rank-00000.safetensors", "rank-00001.safetensors"]
    assert sorted(os.listdir(folder)) == ["SHA256SUMS", *files]  # noqa: PTH208
    if shutil.which("sha256sum"):
        checked = subprocess.check_output(["sha256sum", "-c", "SHA256SUMS"], cwd=folder, text=True)
        assert sorted(checked.splitlines()) == [f"{file}: OK" for file in files]


def share_with_the_group():
    os.umask(0o027)


def test_all_files_follow_the_umask(tmp_path):
    trained(tmp_path, ranks=[Rank(before=share_with_the_group)])
    assert {path.stat().st_mode & 0o777 for path in contents(tmp_path)} == {0o640}


def test_checkpoints_come_by_minutes_too(tmp_path):
    trained(tmp_path, "checkpoint.minutes=1e-9", "checkpoint.keep=9", ranks=2)
    assert saved_steps(tmp_path) == [1, 2, 3, 4]


def flip_a_byte(path):
    data = bytearray(path.read_bytes())
    data[-2] ^= 1
    path.write_bytes(data)


@pytest.mark.parametrize(
    ("name", "harm"),
    [
        ("rank-00001.safetensors", flip_a_byte),
        ("rank-00000.safetensors", Path.unlink),
        ("checkpoint.json", flip_a_byte),
        ("SHA256SUMS", Path.unlink),
    ],
)
def test_a_damaged_newest_checkpoint_is_named_and_set_aside(finished, run, name, harm):
    harm(path := checkpoint.folder_of(run, 4) / name)
    ended = trained(run, ranks=2)
    assert len(ended.messages) == 1
    assert str(path) in ended.messages[0]
    assert {step for step, _ in ended.batches} == {4}
    assert len(list(run.glob("checkpoints/damaged-step-00000004-*"))) == 1
    torch.testing.assert_close(stored(run, 4), stored(finished[0], 4), rtol=0, atol=0)


def test_steps_that_run_again_are_logged_once(finished, run):
    shutil.rmtree(checkpoint.folder_of(run, 4))
    shutil.rmtree(checkpoint.folder_of(run, 3))
    with (run / "metrics.jsonl").open("ab") as file:
        file.write(b'{"step": 5, "tra\0\0')
    trained(run, ranks=2)
    assert losses(run) == losses(finished[0])
    board = EventAccumulator(str(run / "tb")).Reload().Scalars("train/loss")
    assert [event.step for event in board] == [1, 2, 3, 4]
    assert [event.value for event in board] == pytest.approx(losses(run))


def test_a_run_whose_checkpoints_are_all_damaged_is_left_as_it_is(run):
    for folder in checkpoint.listed(run):
        flip_a_byte(folder / "rank-00000.safetensors")
    before = contents(run)
    assert "no checkpoint in" in the_message(train(run, ranks=2))
    assert contents(run) == before


@pytest.mark.parametrize("stop", ["null", 4, 1])
def test_a_run_with_nothing_left_to_do_only_evaluates(finished, run, stop):
    before = contents(run / "checkpoints"), metrics.read(run)
    ended = trained(run, f"train.stop_at={stop}")
    assert not ended.batches
    assert "evaluating only" in ended.err
    assert json.loads(ended.out) == pytest.approx(json.loads(finished[1].out))
    assert (contents(run / "checkpoints"), metrics.read(run)) == before


def peak_at_the_second_evaluation():
    accuracies = iter([0.3, 0.9, 0.9, 0.2, 0.1])
    loop.evaluate = lambda *_: {"accuracy": next(accuracies), "loss": 1, "count": 20}


def test_the_best_outlives_newer_ones_and_is_replaced_if_damaged(tmp_path):
    keys = "data.validation=20", "eval.every=1", "checkpoint.keep=1", "train.steps=6"
    trained(tmp_path, *keys, "train.stop_at=4", ranks=[Rank(before=peak_at_the_second_evaluation)])
    assert saved_steps(tmp_path) == [2, 4]
    trained(tmp_path, *keys, "train.stop_at=5")
    assert saved_steps(tmp_path) == [2, 5]
    assert checkpoint.find(tmp_path, best=True).metadata.step == 2

    flip_a_byte(checkpoint.folder_of(tmp_path, 2) / "rank-00000.safetensors")
    assert "step-00000002" in trained(tmp_path, *keys, "train.stop_at=5").messages[0]
    with pytest.raises(UserError, match="set aside"):
        checkpoint.find(tmp_path, best=True)
    trained(tmp_path, *keys)
    assert checkpoint.find(tmp_path, best=True).metadata.step == 6


def test_the_test_split_never_chooses_a_best(run):
    with pytest.raises(UserError, match="validation"):
        checkpoint.find(run, best=True)


def test_a_later_format_is_refused_and_not_taken_for_damage(run):
    manifest = checkpoint.folder_of(run, 4) / "checkpoint.json"
    manifest.write_text(json.dumps({"version": checkpoint.VERSION + 1}))
    manifest.with_name("SHA256SUMS").write_text(f"{checkpoint.sha256(manifest)}  checkpoint.json\n")
    assert "upgrade pmoe" in the_message(train(run))
    assert saved_steps(run) == [2, 3, 4]


def test_a_checkpoint_of_format_1_still_resumes(tmp_path):
    """Written by 0.1.0 on two ranks at ZeRO 1: never write it again. Its run went on with these losses."""
    run = shutil.copytree(VERSION_1, tmp_path / "run")
    keys = (
        "model.dim=8 model.patch=16 moe.hidden=4 moe.experts=2 optim.name=adamw optim.lr=0.01 train.ema=0.5"
    )
    trained(run, *keys.split())
    assert losses(run) == pytest.approx([2.3692153, 2.2466803], rel=1e-4)

"""`pmoe check` passes a sound job, fails an unsound one, and leaves nothing behind."""

import shutil
from types import SimpleNamespace

import pytest

from pmoe.engine.training.adapter import Engine
from tests.jobs import Rank, run_job
from tests.launch.runs import QUICK, SHARDED, contents, the_message, trained


def check(run, *words, ranks=2, recipe="tiny-vit"):
    return run_job(["check", recipe, f"run.dir={run}", *QUICK, *words], ranks)


@pytest.mark.parametrize(
    ("recipe", "ranks", "keys"),
    [
        ("tiny-wrn", 2, "model.width=2 train.ema=0.9 parallel.zero=1 parallel.batch_norm=local"),
        (
            "tiny-vit",
            4,
            "model.dim=64 parallel.expert_ranks=2 parallel.zero=2 train.accumulate=2 data.mixup=0.2",
        ),
        ("tiny-vit", 1, "moe.router=top_k moe.group=4 optim.name=adamw train.precision=bf16"),
    ],
)
def test_a_sound_job_passes(tmp_path, recipe, ranks, keys):
    ended = check(tmp_path / "run", *keys.split(), ranks=ranks, recipe=recipe)
    assert not any(ended.codes), ended.err
    topics = [line.split()[0] for line in ended.out.splitlines()]
    assert topics == ["layout", "data", "folder", "memory", "disk", "gradients"]
    assert not list(tmp_path.iterdir())


def test_it_foretells_a_resume_and_the_size_of_a_checkpoint(tmp_path):
    trained(tmp_path, "train.stop_at=2", ranks=2)
    before = contents(tmp_path)
    lines = dict(line.split(maxsplit=1) for line in check(tmp_path).out.splitlines())
    assert "resumes at step 2" in lines["folder"]
    size = sum(path.stat().st_size for path in tmp_path.rglob("*.safetensors"))
    assert lines["disk"].startswith(f"{size / 1e6:.1f} MB")
    assert "optim.lr=0.3" in the_message(check(tmp_path, "optim.lr=0.3"))
    assert contents(tmp_path) == before


def scale_expert_gradients_by_the_expert_ranks():
    backward = Engine.backward

    def wrong(engine, loss):
        backward(engine, loss)
        for name in engine.sharded:
            engine.parameters[name].grad *= engine.expert_ranks

    Engine.backward = wrong


def test_wrong_expert_gradients_on_one_rank_are_found(tmp_path):
    ended = check(tmp_path, SHARDED, ranks=[Rank(), Rank(before=scale_expert_gradients_by_the_expert_ranks)])
    assert "gradients of the experts differ" in the_message(ended)


def leave_a_megabyte():
    shutil.disk_usage = lambda _: SimpleNamespace(free=10**6)


def test_a_disk_too_small_for_the_checkpoints_is_found(tmp_path):
    assert "4 checkpoints need" in the_message(check(tmp_path, ranks=[Rank(before=leave_a_megabyte)]))

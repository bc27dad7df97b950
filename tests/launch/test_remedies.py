"""A remedy that a message names works. Each test reads it from the message, and follows it."""

import re
import shlex
import shutil

import pytest

from pmoe.data.shards.index import index
from pmoe.engine.checkpoints import checkpoint
from pmoe.engine.monitoring import metrics
from pmoe.errors import UserError
from tests.jobs import run_job
from tests.launch.runs import argv, contents, refused, saved_steps, succeeded, the_message, train, trained


def found(pattern, message):
    return re.search(pattern, message)[1]


def command_in(message):
    return shlex.split(message.rpartition(": pmoe ")[2])


def test_a_run_that_diverged_goes_on_from_its_checkpoint_and_records_the_change(tmp_path):
    # The rate rises until the run diverges, long after its last checkpoint.
    keys = "optim.lr=1e9", "optim.warmup_steps=1000000000", "train.steps=60", "eval.every=0"
    trained(tmp_path, *keys, "train.stop_at=1")
    message = the_message(train(tmp_path, *keys, ranks=2))
    assert "is not finite. Go on from the checkpoint of step 1" in message
    ended = succeeded(*command_in(message), ranks=2)
    assert min(step for step, _ in ended.batches) == 2
    amended = {each.key: (each.step, each.before) for each in checkpoint.find(tmp_path).metadata.amendments}
    assert amended == {"optim.lr": (1, 1e9), "optim.clip": (1, 0)}
    assert (tmp_path / "config.yaml").read_text().startswith("# Amended after step 1: optim.lr=0.01")
    assert "evaluating only" in succeeded("train", tmp_path / "config.yaml", ranks=2).err


@pytest.mark.parametrize(
    "keys",
    [
        "optim.lr=1e12",
        "optim.lr=1e12 checkpoint.every=1",
        "optim.lr=3e38 optim.weight_decay=9 train.stop_at=1",
    ],
)
def test_a_run_with_no_checkpoint_that_could_go_on_starts_again(tmp_path, keys):
    message = the_message(train(tmp_path / "run", "train.steps=12", *keys.split()))
    assert "Start again" in message
    before = contents(tmp_path / "run/checkpoints")
    succeeded(*command_in(message))
    assert contents(tmp_path / "run/checkpoints").items() >= before.items()


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    trained(run := tmp_path_factory.mktemp("finished"), "optim.schedule=cosine")
    return run


@pytest.fixture
def run(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "run")


def test_a_longer_schedule_that_alters_past_rates_needs_a_flag_and_keeps_the_finished_model(run):
    words = argv(run, "optim.schedule=cosine", "train.steps=9", "checkpoint.every=1", "checkpoint.keep=1")
    before = contents(run)
    flag = found(r"add (--\w+)", refused(*words))
    assert contents(run) == before
    assert "resumes at step 4" in succeeded("check", *words[1:], flag).out
    succeeded(*words, flag, "train.stop_at=6")
    succeeded(*words)
    assert saved_steps(run) == [4, 9]
    assert "# Amended after step 4: train.steps=9 (it was 4)" in (run / "config.yaml").read_text()


@pytest.mark.parametrize(
    ("keys", "needs_flag"),
    [
        ("optim.schedule=cosine optim.warmup_steps=3", False),
        ("optim.schedule=step optim.milestones=[0.9]", False),
        ("optim.schedule=step optim.milestones=[0.25]", True),
        ("moe.router=top_k moe.noise_decay=true", True),
    ],
)
def test_only_a_change_to_the_past_needs_the_flag(tmp_path, keys, needs_flag):
    trained(tmp_path, *keys.split(), "train.stop_at=3")
    ended = train(tmp_path, *keys.split(), "train.steps=8")
    assert ("--amend" in ended.err, ended.codes) == (needs_flag, [needs_flag])


def test_the_remedies_for_a_refused_resume(tmp_path):
    trained(run := tmp_path / "run", "train.stop_at=1")
    assert "change that back, or set another run.dir" in the_message(train(run, "moe.experts=2", "--amend"))
    trained(tmp_path / "another", "moe.experts=2")
    trained(run, found(r"set (train\.stop_at=\d+)", the_message(train(run, "train.steps=2"))))
    assert saved_steps(run) == [1, 2]
    fallen_back = trained(run, "train.stop_at=3", "parallel.expert_ranks=2", ranks=3)
    assert "parallel.expert_ranks=2 does not divide the 3 ranks" in fallen_back.err
    trained(run, "optim.lr=0.5", found(r"add (--\w+)", the_message(train(run, "optim.lr=0.5"))))
    assert [line["train/lr"] for line in metrics.read(run)] == [0.05, 0.05, 0.05, 0.5]


@pytest.mark.parametrize(
    ("keys", "pattern", "remedy"),
    [
        ("train.batch_size=16 train.accumulate=3", r"such as (\d+)", "train.batch_size={}"),
        ("train.batch_size=64 data.samples=51 data.mixup=0.2", r"at most (\S+)", "{}"),
        ("parallel.expert_ranks=3", r"use (\d+)", "parallel.expert_ranks={}"),
        ("data.samples=9000", r"at most (\d+)", "data.samples={}"),
        ("data.validation=4000", r"fewer than ([\d,]+)", "data.validation=3900"),
        ("model.patch=5", r"one of \[.*, (\d+)\]", "model.patch={}"),
    ],
)
def test_the_remedies_for_a_size(tmp_path, keys, pattern, remedy):
    message = the_message(train(tmp_path, *keys.split(), ranks=2))
    trained(tmp_path, *keys.split(), remedy.format(found(pattern, message)), ranks=2)


@pytest.mark.parametrize("size", [128, 3840])
def test_a_scaling_study_names_one_size_that_works(tmp_path, size):
    words = ["scale", "tiny-vit", "moe.router=top_k", "moe.group=8", f"train.batch_size={size}"]
    options = ["--ranks", "8,24", "--node-ranks", "8", "--out", tmp_path]
    succeeded(*words, found(r"use (train\.batch_size=\d+)$", refused(*words, *options)), *options)
    assert (tmp_path / "24-ranks.sbatch").exists()


def test_a_network_too_large_for_memory_is_refused_before_it_is_built(tmp_path):
    message = the_message(train(tmp_path, "moe.hidden=1000000", "moe.experts=65536"))
    assert re.search(r"needs [\d,]+ GB.* lower moe\.hidden=1000000 or moe\.experts=65536", message)
    trained(tmp_path, "moe.hidden=100", "moe.experts=16")


def test_routers_are_fitted_with_mixup(tmp_path):
    keys = "data.shards=digits data.mixup=0.2 data.test_samples=20 train.router_epochs=2 train.steps=2"
    assert run_job(
        ["train", "collage-separate", f"run.dir={tmp_path}", "log.every=1", *keys.split()]
    ).codes == [0]
    assert metrics.read(tmp_path)[29]["train/loss"] < -1


@pytest.mark.parametrize(
    ("start", "told"),
    [
        (b"PAR1", "a Parquet file"),
        (b"PK\3\4", "a zip archive"),
        (b"\x89HDF", "an HDF5"),
        (b"a,b\n", "not a tar"),
    ],
)
def test_a_file_that_is_no_shard_is_called_what_it_is(tmp_path, start, told):
    (file := tmp_path / "train-0.tar").write_bytes(start + b"x" * 2000)
    with pytest.raises(UserError, match=f"is {told}"):
        index({"train": [str(file)]}, tmp_path / "out")

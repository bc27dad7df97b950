"""However a job ends, all its ranks do, with one message. No launcher helps them here."""

import functools
import os
import resource
import signal
import time

import pytest
import torch

from pmoe.data.shards.prepare import prepare
from pmoe.engine import watch
from pmoe.engine.monitoring import metrics
from pmoe.engine.runtime import signals
from pmoe.engine.training.trainer import Trainer
from pmoe.errors import UserError
from tests.faults import Trial
from tests.jobs import Job, Rank, run_job
from tests.launch.runs import argv, endless, losses, saved_steps, stored, the_message, train, trained
from tests.namespaces import Unavailable, system


def at_step(step, action):
    original = Trainer.step

    def patched(trainer, *args):
        if trainer.steps_done + 1 == step:
            action()
        return original(trainer, *args)

    Trainer.step = patched


def rank_that(action, step=3):
    return Rank(before=functools.partial(at_step, step, action))


@pytest.mark.parametrize(("number", "rank"), [(signal.SIGTERM, 1), (signal.SIGINT, 0), (signal.SIGUSR1, 3)])
def test_a_signal_to_one_rank_makes_all_save_the_same_step(tmp_path, number, rank):
    with endless(tmp_path, ranks=2 if rank < 2 else 4) as job:
        job.until_steps(2)
        job.signal(rank, number)
        ended = job.end()
    (step,) = saved_steps(tmp_path)
    assert f"{number.name}: saved step {step};" in the_message(ended, 128 + number)
    assert step == max(begun for begun, _ in ended.batches) == len(losses(tmp_path))


def test_a_run_that_a_signal_stopped_resumes_exactly(tmp_path):
    stop = rank_that(functools.partial(signal.raise_signal, signal.SIGTERM), step=1)
    message = the_message(train(tmp_path / "a", ranks=[Rank(), stop]), 143)
    assert "saved step 1;" in message or "saved step 2;" in message
    for run in "ab":
        trained(tmp_path / run, ranks=2)
    torch.testing.assert_close(stored(tmp_path / "a", 4), stored(tmp_path / "b", 4), rtol=0, atol=0)


def signal_early():
    signals.listen()
    signal.raise_signal(signal.SIGUSR1)


def test_a_signal_before_the_first_step_does_not_wait_for_it(tmp_path):
    ended = train(tmp_path, ranks=[Rank(), Rank(before=signal_early)])
    assert "before the first step" in the_message(ended, 128 + signal.SIGUSR1)
    assert not ended.batches


def press_ctrl_c_twice():
    signal.raise_signal(signal.SIGINT)
    time.sleep(signals.ECHO_SECONDS + 0.1)
    signal.raise_signal(signal.SIGINT)


def test_a_second_ctrl_c_does_not_wait_for_a_save(tmp_path):
    assert train(tmp_path, ranks=[rank_that(press_ctrl_c_twice)]).codes == [130]
    assert not saved_steps(tmp_path)


@pytest.mark.parametrize(
    ("override", "told"),
    [
        ("optim.lrr=1", "did you mean optim.lr"),
        ("parallel.expert_ranks=3", "use 1, 2 or 4"),
        ("--ranks=2", "--ranks"),
    ],
)
def test_a_mistake_that_all_ranks_find_is_told_once(tmp_path, override, told):
    message = the_message(train(tmp_path, override, ranks=4))
    assert told in message
    assert not message.startswith("pmoe: rank")


def test_a_recipe_that_one_node_lacks_ends_the_others_too(tmp_path):
    (tmp_path / "mine.yaml").write_text("base: tiny-vit")
    ranks = [Rank(before=functools.partial(os.chdir, tmp_path)), Rank()]
    message = the_message(run_job(["train", "mine.yaml"], ranks))
    assert message.startswith("pmoe: rank 1 on ")
    assert "no recipe mine.yaml" in message


def test_a_damaged_sample_on_one_rank_is_named_and_ends_all(tmp_path):
    prepare("digits", tmp_path / "shards", None, workers=1)
    shard = sorted(tmp_path.glob("shards/test*.tar"))[-1]
    data = bytearray(shard.read_bytes())
    data[len(data) * 3 // 4] ^= 1
    shard.write_bytes(data)
    keys = f"data.shards={tmp_path / 'shards'}", "data.test_samples=null", "checkpoint.every=3"
    message = the_message(train(tmp_path / "run", *keys, ranks=2))
    assert message.startswith("pmoe: rank 1 on ")
    assert shard.name in message
    assert saved_steps(tmp_path / "run") == [3]


def fail(error):
    raise error


def test_a_bug_on_one_rank_gives_its_traceback_alone_and_without_credentials(tmp_path):
    bug = KeyError("no https://ann:hunter2@127.0.0.1/shards?token=hunter3 here")
    ended = train(tmp_path, ranks=[Rank(), rank_that(functools.partial(fail, bug))])
    assert ended.codes == [1, 1]
    assert ended.err.count("Traceback") == 1
    assert "https://127.0.0.1/shards" in ended.err
    assert "hunter" not in ended.err


@pytest.mark.parametrize(
    "word", ["data.shards:s3://key:hunter2@bucket/x", "--shards=s3://key:hunter2@bucket/x"]
)
def test_a_mistyped_override_is_not_echoed_with_its_credentials(tmp_path, word):
    ended = train(tmp_path, word)
    assert "s3://bucket/x" in ended.err
    assert "hunter2" not in ended.err


def test_running_out_of_memory_gives_remedies():
    with pytest.raises(RuntimeError) as caught:
        torch.empty(2**58)
    assert "train.accumulate" in watch.ending_of(caught.value).text
    assert "Traceback" not in watch.ending_of(UserError("mine")).text


def limit_files(size):
    resource.setrlimit(resource.RLIMIT_FSIZE, (size, size))


def test_a_checkpoint_that_one_rank_cannot_write_ends_all_and_keeps_the_last(tmp_path):
    trained(tmp_path, "train.steps=100000", "train.stop_at=1", "checkpoint.keep=1")
    ranks = [Rank(), Rank(before=functools.partial(limit_files, 100_000))]
    with endless(tmp_path, "checkpoint.every=2", "checkpoint.keep=1", ranks=ranks) as job:
        assert "could not save step 2" in the_message(job.end())
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-00000001"]


def test_metrics_that_cannot_be_written_end_all_ranks_and_leave_a_run_that_resumes(tmp_path):
    ranks = [rank_that(functools.partial(limit_files, 10_000), step=1), Rank()]
    with endless(tmp_path, ranks=ranks) as job:
        assert f"cannot write {tmp_path / 'metrics.jsonl'}" in the_message(job.end())
    trained(tmp_path)
    assert [line["step"] for line in metrics.read(tmp_path)] == [1, 2, 3, 4]


@pytest.mark.parametrize("victim", [0, 2])
def test_a_dead_rank_ends_the_others(tmp_path, victim):
    with endless(tmp_path, ranks=4) as job:
        job.until_steps(2)
        job.signal(victim, signal.SIGKILL)
        ended = job.end()
    assert ended.codes.pop(victim) == -signal.SIGKILL
    assert "lost another rank" in the_message(ended)


def test_a_frozen_rank_is_given_up_but_a_slow_one_is_not(tmp_path):
    timeout = 8
    slow = [Rank(), rank_that(functools.partial(time.sleep, timeout + 2))]
    with (
        Job(argv(tmp_path / "slow", f"parallel.timeout={timeout}"), slow) as waiting,
        endless(tmp_path / "frozen", f"parallel.timeout={timeout}") as job,
    ):
        job.until_steps(2)
        job.signal(1, signal.SIGSTOP)
        job.until(lambda: job.processes[0].exitcode == 1)
        assert f"parallel.timeout={timeout} s" in job.read("err")
        assert waiting.end().codes == [0, 0]


def stall_before_deepspeed_reduces():
    from pmoe.engine.training.adapter import Engine

    # With no sharded experts and no BatchNorm, the next collective is on one of DeepSpeed's own groups.
    Engine.backward = lambda *_: time.sleep(600)


def test_a_rank_that_hangs_is_given_up_after_parallel_patience(tmp_path):
    ranks = [Rank(), Rank(before=stall_before_deepspeed_reduces)]
    ended = train(tmp_path, "parallel.patience=4", "parallel.expert_ranks=1", ranks=ranks)
    assert "raise parallel.patience" in the_message(ended)


def test_a_rank_that_never_starts_is_not_waited_for(tmp_path):
    ended = train(tmp_path, "parallel.timeout=1", ranks=[Rank({"WORLD_SIZE": "2"})])
    assert "could not meet all 2 ranks" in the_message(ended)


def test_a_run_survives_kills_and_a_truncated_file_on_changing_layouts(tmp_path):
    trial = Trial(tmp_path, faults=4, seed=1)
    for moment in ("train", "save", "start", "save"):
        trial.kill(moment)
    trial.truncate()
    assert trial.finish() < 0.05


def test_a_run_survives_a_full_disk_and_a_cut_link(tmp_path):
    (tmp_path / "run").mkdir()
    try:
        system("mount", "-t", "tmpfs", "-o", "size=16m", "tmpfs", tmp_path / "run")
        trial = Trial(tmp_path, faults=2, seed=2)
        trial.fill_disk()
        trial.cut_link()
        assert trial.finish() < 0.05
    except Unavailable as error:
        pytest.skip(str(error))
    finally:
        if (tmp_path / "run").is_mount():
            system("umount", "--lazy", tmp_path / "run")

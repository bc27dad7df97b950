"""Any number of ranks, and many of them."""

import functools
import resource
import shutil
import threading
import time

import psutil
import pytest
import torch

from pmoe.data.loading.dataset import Dataset
from pmoe.engine.runtime.channel import Channel
from pmoe.engine.training import job
from pmoe.engine.training.trainer import Trainer
from tests.engine.test_parity import NETWORKS, ROUTERS
from tests.faults import ELASTIC_FAULTS, Trial
from tests.jobs import Job, Rank
from tests.launch.runs import QUICK, argv, losses, recipe, stored, succeeded, trained
from tests.launch.test_resume import global_batches
from tests.namespaces import Unavailable
from tests.ranks import run_ranks


def control_messages_by_step(world, run):
    """Those of the training thread."""
    send, step, sent, by_step = Channel._send, Trainer.step, [], []

    def counted(*args):
        if threading.current_thread() is threading.main_thread():
            sent.append(args)
        send(*args)

    def noted(*args):
        by_step.append(len(sent))
        return step(*args)

    Channel._send, Trainer.step = counted, noted
    job.train(recipe(run, "tiny-vit train.steps=12 checkpoint.every=5"), world, quiet=True)
    return by_step


def test_no_step_waits_for_the_control_group_even_to_log_or_save(tmp_path):
    for by_step in run_ranks(2, control_messages_by_step, tmp_path):
        assert len(by_step) == 12 and by_step[0] == by_step[-1] > 0


def slow_down(owner, name):
    work = getattr(owner, name)
    setattr(owner, name, lambda *args: time.sleep(0.08) or work(*args))


def read_slowly():
    batches = Dataset.train_batches
    Dataset.train_batches = lambda *args: (time.sleep(0.08) or batch for batch in batches(*args))


@pytest.mark.parametrize(
    ("fault", "cause"),
    [(read_slowly, "it waits"), (functools.partial(slow_down, Trainer, "_prepare"), "it computes")],
    ids=["data", "computing"],
)
def test_a_rank_that_holds_the_others_back_is_named_with_the_cause(tmp_path, fault, cause):
    keys = "train.steps=56", "eval.every=0", "log.every=100", "model.depth=1", "moe.blocks=[0]"
    ended = trained(tmp_path, *keys, ranks=[Rank(), Rank(before=fault)])
    (warning,) = [line for line in ended.err.splitlines() if "holds the others back" in line]
    assert warning.startswith("warning: rank 1 on ") and cause in warning


HEAD = "data.shards=digits data.pad_to=32 data.validation=0 optim.lr=0.01 moe.uniform_steps=1"
RESUMED = {
    "wrn": NETWORKS["wrn"],
    **{f"{head} head": f"cifar10-resnet18-{head} {HEAD}" for head in ("mixture", "sparse")},
    **{name: line for name, line in ROUTERS.items() if line.startswith("tiny-vit") and name != "in chunks"},
}


def distance(state, other):
    return sum(float((state[name] - other[name]).double().square().sum()) for name in other) ** 0.5


@pytest.mark.slow
@pytest.mark.parametrize("case", RESUMED)
def test_a_batch_of_128_goes_on_with_2_3_7_1_and_5_ranks(tmp_path, case):
    name, *keys = RESUMED[case].split()
    keys += [
        "train.batch_size=128",
        "train.steps=6",
        "log.every=1",
        "checkpoint.every=1",
        "checkpoint.keep=6",
    ]

    def run(folder, ranks, *more):
        return succeeded("train", name, *QUICK, *keys, f"run.dir={tmp_path / folder}", *more, ranks=ranks)

    # Among a ResNet's millions of ReLUs rounding always flips a few, on an even split too.
    is_resnet = "resnet" in name
    unbroken = global_batches(run("unbroken", 1))
    run("resumed", 4, "train.stop_at=1", "parallel.expert_ranks=2")
    for step, ranks in enumerate((2, 3, 7, 1, 5), 2):
        # Rounding grows from step to step, so one rank takes this step from the same state.
        shutil.copytree(tmp_path / "resumed", tmp_path / f"alone-{step}")
        run(f"alone-{step}", 1, f"train.stop_at={step}")
        ended = run("resumed", ranks, f"train.stop_at={step}", "parallel.expert_ranks=2")
        assert global_batches(ended) == {step: unbroken[step]}
        ours, theirs = (stored(tmp_path / folder, step) for folder in ("resumed", f"alone-{step}"))
        error = distance(ours, theirs) / distance(stored(tmp_path / "resumed", step - 1), theirs)
        assert error < (2e-3 if is_resnet else 2e-5)
        assert losses(tmp_path / "resumed") == pytest.approx(losses(tmp_path / f"alone-{step}"), rel=1e-5)
        if not is_resnet:
            torch.testing.assert_close(ours, stored(tmp_path / "unbroken", step), rtol=1e-3, atol=1e-4)
    drift = 1e-3 if is_resnet else 1e-5
    assert losses(tmp_path / "resumed") == pytest.approx(losses(tmp_path / "unbroken"), rel=drift)


@pytest.mark.slow
def test_a_node_is_lost_and_comes_back_under_elastic_torchrun(tmp_path):
    trial = Trial(tmp_path, ELASTIC_FAULTS, seed=0)
    try:
        trial.lose_a_node()
    except Unavailable as error:
        pytest.skip(str(error))
    assert trial.finish() < 0.05


def few_files():
    resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))


def open_files(run, ranks, *keys):
    """For each rank in mid-run, on nodes of 4: the ranks that it is connected to, and its other files."""
    places = [Rank({"LOCAL_RANK": str(rank % 4)}, few_files) for rank in range(ranks)]
    keys = "train.steps=12", "train.batch_size=64", "checkpoint.every=6", "parallel.expert_ranks=4", *keys
    with Job(argv(run, *keys), places, hold=4) as held:
        held.until_steps(4)
        processes = [psutil.Process(process.pid) for process in held.processes]
        sockets = [[each for each in process.net_connections() if each.raddr] for process in processes]
        others = [process.num_fds() - len(own) for process, own in zip(processes, sockets, strict=True)]
        held.release()
        ended = held.end()
    assert not any(ended.codes), ended.err
    owner = {(each.laddr, each.raddr): rank for rank, own in enumerate(sockets) for each in own}
    return [{owner[each.raddr, each.laddr] for each in own} for own in sockets], others


@pytest.mark.slow
def test_32_ranks_train_save_and_resume_on_24_with_256_open_files(tmp_path):
    _, others_on_8 = open_files(tmp_path / "few", 8)
    peers, others = open_files(tmp_path / "many", 32, "train.stop_at=6")
    open_files(tmp_path / "many", 24)
    assert losses(tmp_path / "many") == pytest.approx(losses(tmp_path / "few"), rel=1e-5)
    # Rank 0 hosts the store.
    assert set(others[1:]) == set(others_on_8[1:])
    for rank in range(1, 32):
        experts_and_gradients = {
            other for other in range(32) if other // 4 == rank // 4 or other % 4 == rank % 4
        }
        tree = {0, (rank - 1) // 2, 2 * rank + 1, 2 * rank + 2}
        ring = {rank - 1, rank + 1}
        assert peers[rank] <= experts_and_gradients | tree | ring

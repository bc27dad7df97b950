"""`pmoe check` passes a sound job, fails an unsound one, and leaves nothing behind."""

import functools
import shutil
from types import SimpleNamespace

import pytest

from pmoe.engine.checkpoints import saver
from pmoe.engine.monitoring.survey import Link, judge_links, judge_ranks
from pmoe.engine.training.adapter import Engine
from tests.jobs import Rank, run_job
from tests.launch.runs import QUICK, SHARDED, contents, the_message, trained
from tests.namespaces import ADDRESSES, Unavailable, enter, linked_nodes, throttle


def check(run, *words, ranks=2, recipe="tiny-vit"):
    return run_job(["check", recipe, f"run.dir={run}", *QUICK, *words], ranks)


@pytest.mark.parametrize(
    ("recipe", "ranks", "keys"),
    [
        ("tiny-wrn", 3, "model.width=2 train.ema=0.9 parallel.zero=1 parallel.batch_norm=local moe.group=8"),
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
    topics = [line.split()[0] for line in ended.out.splitlines() if not line.startswith("warning")]
    links = ["links", "bandwidth"] if ranks > 1 else []
    rehearsed = ["step", "memory", "disk", "checkpoint"]
    assert topics == ["layout", "computing", *links, "data", "folder", *rehearsed, "gradients"]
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


def test_a_node_without_a_compiler_is_found_only_if_the_job_would_compile(tmp_path):
    bare = [Rank({"TORCHINDUCTOR_CACHE_DIR": str(tmp_path / "cache")}, forget_compiler)]
    assert check(tmp_path / "run", ranks=bare).codes == [0]
    ended = check(tmp_path / "run", "train.compile=true", ranks=bare)
    assert "could not compile" in the_message(ended) and "train.compile=false" in ended.err


def forget_compiler():
    from torch._inductor import config

    config.cpp.cxx = (None, "/no/compiler")


def write_other_values():
    save_file = saver.save_file
    saver.save_file = lambda tensors, path: save_file({k: v * 0 for k, v in tensors.items()}, path)


def test_a_checkpoint_that_reads_back_wrong_is_found(tmp_path):
    assert "back from a checkpoint" in the_message(check(tmp_path, ranks=[Rank(before=write_other_values)]))
    assert not list(tmp_path.iterdir())


def test_the_node_behind_a_throttled_link_is_named(tmp_path):
    try:
        with linked_nodes(3) as nodes:
            throttle(nodes[1], 50)
            env = {"MASTER_ADDR": ADDRESSES[0], "LOCAL_RANK": "0"}
            ended = check(tmp_path, ranks=[Rank(env, functools.partial(enter, node)) for node in nodes])
    except Unavailable as error:
        pytest.skip(str(error))
    assert ended.codes == [0] * 3, ended.err
    assert "2 slow links across nodes, and all are those of rank 1 on" in ended.out


NAMES = list("ABCD")


@pytest.mark.parametrize(
    ("rates", "warnings"),
    [
        ({(0, 1): 90, (0, 2): 40, (1, 2): 100}, []),
        ({(0, 1): 90, (0, 2): 9, (1, 2): 100}, ["9 Gbit/s between A and C"]),
        ({(0, 1): 9, (2, 3): 8, (1, 2): 100, (0, 3): 99}, ["between C and D", "between A and B"]),
        ({(0, 1): 0.2}, ["0.2 Gbit/s between A and B"]),
        ({(0, 1): 10}, []),
    ],
)
def test_slow_links_are_those_far_below_the_others_or_below_any_clusters(rates, warnings):
    links = sorted(Link(gbit, ranks) for ranks, gbit in rates.items())
    _, *found = judge_links(links, "across nodes", 1, NAMES)
    assert all(text.endswith(end) for (_, text), end in zip(found, warnings, strict=True))


def test_a_slow_rank_is_named():
    _, (topic, text) = judge_ranks([700, 690, 400, 650], NAMES)
    assert topic == "warning" and text.startswith("C computes at 400")

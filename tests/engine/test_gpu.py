"""The CUDA and NCCL path, on as many GPUs as there are. Run with `make test-gpu`."""

import itertools

import pytest
import torch

from pmoe.data.loading.dataset import open_dataset
from pmoe.engine.config.recipe import load_recipe
from pmoe.engine.training.evaluate import evaluate_run
from pmoe.engine.training.job import train
from pmoe.engine.training.trainer import Trainer
from tests.engine import test_fine_tuning
from tests.engine.test_compile import GRAPHS, compiled_training
from tests.engine.test_fine_tuning import shards  # noqa: F401  A fixture.
from tests.engine.test_parity import (
    MAIN,
    NETWORKS,
    ROUTERS,
    assert_plain_steps,
    config_of,
    trajectories,
    trajectory,
    whole_state,
)
from tests.library import loops
from tests.library.test_parallelize import three_steps
from tests.ranks import run_ranks

pytestmark = pytest.mark.gpu


def need(gpus):
    if torch.cuda.device_count() < gpus:
        pytest.skip(f"needs {gpus} GPUs")


@pytest.mark.parametrize(("ranks", "expert_ranks"), [(1, 1), (2, 1), (2, 2), (4, 2)])
def test_a_step_on_gpus_equals_one_on_cpu(ranks, expert_ranks):
    need(ranks)
    cases = MAIN | ROUTERS
    for name, path in run_ranks(ranks, trajectories, cases, expert_ranks, device="cuda")[0].items():
        # Other kernels round otherwise, which can flip a ReLU.
        assert_plain_steps(config_of(cases[name]), path, tolerance=1e-3)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("network", NETWORKS)
def test_the_default_bf16_compiled_step_has_no_graph_break_and_is_near_fp32(network, ranks):
    need(ranks)
    path, graphs, breaks = run_ranks(
        ranks, compiled_training, f"{NETWORKS[network]} train.precision=bf16", device="cuda"
    )[0]
    assert (graphs, breaks) == (GRAPHS, {})
    assert_plain_steps(config_of(NETWORKS[network]), path, tolerance=0.1)


def own_loops(world):
    cases = itertools.product(loops.ROUTERS, (False, True))
    return {case: three_steps(case[0], world.size, case[1]) for case in cases}


@pytest.mark.parametrize("ranks", [1, 2])
def test_a_users_loop_on_gpus_equals_one_on_cpu_with_and_without_fsdp(ranks):
    need(ranks)
    for (router, _), weights in run_ranks(ranks, own_loops, device="cuda")[0].items():
        torch.testing.assert_close(weights, loops.alone(router), rtol=0, atol=1e-3)


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("router", ROUTERS)
def test_every_router_compiled_takes_the_cpus_step(router, ranks):
    need(ranks)
    config = config_of(ROUTERS[router], "train.compile=true", f"parallel.expert_ranks={ranks}")
    path = run_ranks(ranks, trajectory, config, device="cuda")[0]
    assert_plain_steps(config_of(ROUTERS[router]), path, tolerance=1e-3)


AUGMENTED = "tiny-vit data.randaugment=2 data.mixup=0.2 train.ema=0.9 optim.name=adamw optim.clip=1"
GRAPHED = {
    "wrn": f"{NETWORKS['wrn']} optim.momentum=0.9 optim.warmup_steps=4",
    "vit": f"{AUGMENTED} optim.lr=1e-4 optim.schedule=cosine train.accumulate=2 train.steps=9",
    "bias": ROUTERS["bias"],
    "two phases": "collage-separate data.shards=digits data.samples=64 train.router_epochs=1",
}


def with_and_without_graphs(world, line):
    # Else cuDNN's atomic adds differ from run to run, and a flipped ReLU grows over the steps.
    torch.backends.cudnn.deterministic, torch.backends.cudnn.benchmark = True, False
    results = []
    for graphs in (True, False):
        config = config_of(line, "train.compile=true", f"train.cuda_graphs={graphs}")
        dataset = open_dataset(config.data, 0)
        trainer = Trainer(config, dataset, world)
        batches = dataset.train_batches(config.train.batch_size, trainer.rows, 0)
        metrics = [trainer.step(next(batches), report=step % 3 == 2) for step in range(9)]
        assert trainer.is_graphed == graphs
        results.append((metrics, whole_state(trainer)))
        trainer.engine.close()
    return results


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("case", GRAPHED)
def test_cuda_graphs_change_nothing(case, ranks):
    need(ranks)
    replayed, launched = run_ranks(ranks, with_and_without_graphs, GRAPHED[case], device="cuda")[0]
    torch.testing.assert_close(replayed, launched, rtol=1e-3, atol=1e-4)


def steps_with_syncs_forbidden(world, line):
    config = config_of(line, "train.precision=bf16", "train.compile=true", "train.cuda_graphs=false")
    dataset = open_dataset(config.data, 0)
    trainer = Trainer(config, dataset, world)
    batches = dataset.train_batches(config.train.batch_size, trainer.rows, 0)
    # The first step may sync, to choose its kernels.
    for mode in ("default", "error", "error"):
        torch.cuda.set_sync_debug_mode(mode)
        trainer.step(next(batches))
    torch.cuda.set_sync_debug_mode("default")
    trainer.check_finite()


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("case", [*NETWORKS, "v-moe", "soft", "augmented"])
def test_a_step_never_waits_for_the_device(case, ranks):
    need(ranks)
    line = (NETWORKS | ROUTERS | {"augmented": AUGMENTED})[case]
    run_ranks(ranks, steps_with_syncs_forbidden, line, device="cuda")


def stopped_and_resumed(world, folder, zero):
    def run(name, *more):
        keys = ["train.steps=12", "train.ema=0.5", "eval.every=4", "checkpoint.every=4", "log.every=2"]
        keys.append("train.compile=null")
        config = load_recipe("tiny-vit", [*keys, f"parallel.zero={zero}", f"run.dir={folder / name}", *more])
        return train(config, world, quiet=True)

    unbroken = run("unbroken")
    run("resumed", "train.stop_at=6")
    return unbroken, run("resumed"), evaluate_run(folder / "resumed", False, False, "test", {}, world)


def evaluated(world, folder):
    return evaluate_run(folder, False, False, "test", {}, world)


def check_loop(folder, ranks, zero, device):
    unbroken, resumed, again = run_ranks(ranks, stopped_and_resumed, folder, zero, device=device)[0]
    assert resumed["loss"] == pytest.approx(unbroken["loss"], rel=0.01)
    assert again["loss"] == pytest.approx(resumed["loss"], rel=1e-5)
    on_cpu = run_ranks(1, evaluated, folder / "resumed")[0]
    assert (on_cpu["loss"], on_cpu["count"]) == pytest.approx((resumed["loss"], resumed["count"]), rel=1e-3)


@pytest.mark.parametrize(("ranks", "zero"), [(1, 0), (1, 2), (2, 0), (2, 1)])
def test_the_default_loop_saves_resumes_and_evaluates_as_the_cpu_does(tmp_path, ranks, zero):
    need(ranks)
    check_loop(tmp_path, ranks, zero, "cuda")


def fine_tuned(world, folder):
    lines = {case: test_fine_tuning.line_of(case, folder, 1, 0) for case in test_fine_tuning.CASES}
    return {case: trajectory(world, config_of(line, "train.compile=true")) for case, line in lines.items()}


def test_multi_label_frozen_and_timm_runs_compiled_take_the_cpus_step(shards):  # noqa: F811
    for case, path in run_ranks(1, fine_tuned, shards, device="cuda")[0].items():
        config = config_of(test_fine_tuning.line_of(case, shards, 1, 0))
        for step, ((_, before), (_, after)) in enumerate(itertools.pairwise(path)):
            expected = test_fine_tuning.plain_step(case, config, before, step)[1]
            torch.testing.assert_close(after, expected, rtol=1e-3, atol=1e-3)

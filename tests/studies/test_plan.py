"""The cost model, the layout that a job chooses by it, and `pmoe plan`."""

import json
from unittest.mock import patch

import pytest
import torch

import pmoe
from pmoe.data.loading.dataset import open_dataset
from pmoe.engine.config.recipe import load_recipe
from pmoe.engine.parallel import groups
from pmoe.engine.parallel.planning import choice
from pmoe.engine.parallel.planning.cost import Update, costs
from pmoe.engine.parallel.planning.hardware import H100
from pmoe.engine.parallel.planning.workload import Stage, Workload
from pmoe.engine.training.trainer import Trainer
from pmoe.launch import cli
from tests.jobs import run_job
from tests.ranks import run_ranks

SLOW_LINK = ["--nodes", "2", "--node-ranks", "1", "--tflops", "0.25", "--link-gbit", "0.2"]
VIT = ["cifar10-vit-moe", "model.depth=4"]


@pytest.fixture
def plan(capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(*argv):
        args = cli.parse(["plan", *argv])
        args.run(args)
        out = capsys.readouterr().out
        return json.loads(out) if "--json" in argv else out

    return run


def best_of(rows):
    return [row["expert_ranks"] for row in rows if row["verdict"] == "best"]


def test_gradients_hide_behind_backward_until_the_link_binds():
    stages = [Stage(dense_flops=10**11, dense_size=10**9) for _ in range(10)]
    hardware = H100._replace(tflops=1, memory_gb_per_s=float("inf"))

    def cost(gbit):
        return costs(Workload(True, stages), 2, 1, hardware._replace(link_gbit=gbit), Update())[0]

    # A second forward and two backward, and 20 GB in bf16.
    assert (cost(1600).compute_ms, cost(1600).between_nodes_mb) == pytest.approx((3000, 20_000))
    assert cost(1600).step_ms == pytest.approx(3000, rel=0.001)
    assert cost(16).step_ms == pytest.approx(1000 + 10_000, rel=0.001)


@pytest.mark.parametrize(("experts", "expert_ranks"), [(8, 1), (32, 2)])
def test_few_experts_are_replicated_and_many_sharded_with_no_data_at_hand(plan, experts, expert_ranks):
    assert best_of(plan(*VIT, f"moe.experts={experts}", *SLOW_LINK, "--json")) == [expert_ranks]


def test_memory_overrules_speed_and_hours_count_every_rank(plan):
    replicated, sharded = plan(*VIT, *SLOW_LINK, "--json")
    between = sum(row["state_gb"] + row["activations_gb"] for row in (replicated, sharded)) / 2
    assert sharded["state_gb"] + sharded["activations_gb"] < between
    assert best_of(plan(*VIT, *SLOW_LINK, "--json", "--memory-gb", str(between / 0.85))) == [2]
    assert "Nothing fits" in plan(*VIT, *SLOW_LINK, "--memory-gb", "0.01")
    assert replicated["gpu_hours"] == pytest.approx(2 * 100 * (50_000 // 128) * replicated["step_ms"] / 3.6e6)


def test_a_plan_names_batch_norms_all_reduces_and_pads_a_batch_that_the_ranks_do_not_divide(plan):
    assert "BatchNorm adds 14 blocking all-reduces" in plan("cifar10-wrn-pmoe", "--nodes", "2")
    assert "3 x 8 ranks with 6 images each" in plan("cifar10-wrn-pmoe", "--nodes", "3")


def held_bytes(world):
    config = load_recipe("tiny-vit", ["parallel.expert_ranks=2", "parallel.device=cpu", "train.ema=0.9"])
    dataset, saved = open_dataset(config.data, 0), {}
    trainer = Trainer(config, dataset, world)

    def note(tensor):
        saved[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        trainer.step(next(dataset.train_batches(config.train.batch_size, trainer.rows, 0)))
    weights = {p.untyped_storage().data_ptr(): p.nbytes for p in trainer.network.parameters()}
    state = sum(shard.values.nbytes for shard in trainer.state()) + sum(weights.values())
    return state, sum(size for address, size in saved.items() if address not in weights)


def test_planned_memory_is_what_a_rank_holds():
    state, activations = run_ranks(2, held_bytes)[0]
    ended = run_job(["plan", "tiny-vit", "train.ema=0.9", "--node-ranks", "2", "--measure", "--json"])
    row = json.loads(ended.out)[1]
    assert row["state_gb"] == pytest.approx(state / 1e9, rel=0.01)
    assert row["activations_gb"] == pytest.approx(activations / 1e9, rel=0.2)


class ReadsValues(torch.nn.Module):
    def forward(self, x):
        return x if x.sum() > 0 else -x


def chosen_in_a_plain_loop(world):
    def choose(images, *more):
        model = torch.nn.Sequential(pmoe.MoE(64, 256, experts=8), *more)
        return pmoe.parallelize(model, example=torch.empty(images, 64, 64))[0].context.experts.size

    groups.set_node_ranks(1)
    measured = choice.measure(world.device, False)
    with patch.object(choice, "measure", lambda *_: measured._replace(link_gbit=0.01)):
        return measured, [choose(1), choose(512), choose(1, ReadsValues())]


def test_a_plain_loop_shards_for_a_small_batch_and_replicates_for_a_large_one():
    (measured, chosen), other = run_ranks(2, chosen_in_a_plain_loop)
    assert chosen == [2, 1, 1]
    assert (measured, chosen) == other and measured.link_gbit > 0

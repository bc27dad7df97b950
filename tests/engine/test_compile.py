"""The trainer under `torch.compile` takes the plain step, and compiles once."""

import pytest
import torch
from torch._dynamo.utils import counters

from tests.engine.test_parity import NETWORKS, ROUTERS, assert_plain_steps, config_of, trajectory
from tests.ranks import run_ranks, without_code_generation

GRAPHS = 2
"""Augmentation, and the loss."""


def compiled_training(world, line):
    path = trajectory(world, config_of(line, "train.compile=true", f"parallel.expert_ranks={world.size}"))
    return path, counters["stats"]["unique_graphs"], dict(counters["graph_break"])


@pytest.mark.slow
@pytest.mark.parametrize(
    "line",
    [
        NETWORKS["wrn"],
        f"{ROUTERS['patches sent once']} model.depth=1 moe.blocks=[0] parallel.zero=2",
    ],
    ids=["wrn", "vit"],
)
def test_inductor_trains_sharded_experts_with_the_same_graphs_for_all_steps(line):
    path, graphs, breaks = run_ranks(2, compiled_training, line)[0]
    assert (graphs, breaks) == (GRAPHS, {})
    assert_plain_steps(config_of(line), path, tolerance=1e-4)


def runs_in_one_process(world):
    without_code_generation("eager")
    torch._dynamo.config.recompile_limit = 1
    for size in (8, 16):
        trajectory(world, config_of("tiny-vit train.compile=true", f"train.batch_size={size}"), steps=1)
    return counters["stats"]["unique_graphs"]


def test_later_runs_of_a_sweep_are_compiled_too():
    assert run_ranks(1, runs_in_one_process) == [2 * GRAPHS]


def two_phases(world, compiled):
    without_code_generation()
    line = "collage-separate data.shards=digits data.samples=32 train.router_epochs=1"
    return trajectory(world, config_of(line, f"train.compile={compiled}"))[-1]


def test_a_run_in_two_phases_compiles():
    torch.testing.assert_close(run_ranks(1, two_phases, True), run_ranks(1, two_phases, False))

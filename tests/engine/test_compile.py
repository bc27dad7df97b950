"""Both networks compile whole, alone and with sharded experts, and compute what they do eagerly."""

import pytest
import torch
from torch._dynamo.utils import counters

from pmoe.engine.parallel.groups import make_context
from pmoe.models.layer import aux_loss
from pmoe.models.networks.build import Shape, build
from pmoe.models.step import Step, share_clock
from tests.engine.test_parity import NETWORKS, ROUTERS, assert_plain_steps, config_of, trajectory
from tests.ranks import run_ranks, without_code_generation

TRACED = NETWORKS | {name: ROUTERS[name] for name in ("v-moe", "soft", "patches sent once", "bias")}
GRAPHS = 2
"""Augmentation, and the loss."""


def traced_whole(world):
    """Through Dynamo and AOTAutograd, where a graph could break, without the cost of generating code."""
    for name, line in TRACED.items():
        config = config_of(line)
        network = build(config.model, config.moe, Shape(1, 32, 32, 10), 0, make_context(world.size))
        images = torch.randn(4, 1, 32, 32, generator=torch.Generator().manual_seed(world.rank))
        step = Step(torch.arange(4), torch.tensor(3.0), torch.tensor(0.5))
        results = []
        torch.compiler.reset()
        share_clock(network).step = step
        for run in (network, torch.compile(network, fullgraph=True, backend="aot_eager")):
            logits = run(images)
            loss = logits.square().mean() + aux_loss(network)
            results.append((logits, torch.autograd.grad(loss, list(network.parameters()))))
        torch.testing.assert_close(
            *results, rtol=1e-4, atol=1e-5, msg=lambda text, name=name: f"{name}: {text}"
        )


@pytest.mark.parametrize("ranks", [1, 2])
def test_networks_trace_with_no_graph_break(ranks):
    run_ranks(ranks, traced_whole)


def compiled_training(world, line):
    path = trajectory(world, config_of(line, "train.compile=true", f"parallel.expert_ranks={world.size}"))
    return path, counters["stats"]["unique_graphs"], dict(counters["graph_break"])


@pytest.mark.parametrize(
    "line",
    [NETWORKS["wrn"], f"{ROUTERS['patches sent once']} model.depth=1 moe.blocks=[0] parallel.zero=2"],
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

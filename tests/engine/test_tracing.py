"""Both networks trace whole, alone and with sharded experts, and compute what they do eagerly."""

import pytest
import torch

from pmoe.engine.parallel.groups import make_context
from pmoe.models.layer import aux_loss
from pmoe.models.networks.build import Shape, build
from pmoe.models.step import Step, share_clock
from tests.engine.test_parity import NETWORKS, ROUTERS, config_of
from tests.ranks import run_ranks

TRACED = NETWORKS | {name: ROUTERS[name] for name in ("v-moe", "soft", "patches sent once", "bias")}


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

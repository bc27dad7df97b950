"""Metadata about routing, small enough to work out on paper."""

import math

import pytest
import torch

from pmoe.errors import UserError
from pmoe.models.layer import MoE
from pmoe.models.monitor import gates, summarise
from tests.models.cases import run, step_for


def layer_of(patches, experts=4, **keys):
    """A patch is its own logits."""
    layer = MoE(experts, 2, experts, patches=patches, **keys)
    layer.router.weight.data = torch.eye(experts)
    return layer


def routed(logits, step=None, **keys):
    layer = layer_of(*logits.shape[1:], **keys)
    return run(layer, logits, step or step_for(len(logits)))[1][0]


def takers(stats):
    """For each patch of the first image, the experts that took it."""
    return [row.nonzero().flatten().tolist() for row in gates(stats)[0]]


def test_equal_scores_go_to_the_lowest_index():
    assert takers(routed(torch.zeros(1, 4, 2), capacity=2)) == [[0, 1], [0, 1], [], []]
    assert takers(routed(torch.zeros(1, 2, 4), router="top_k", noise=0, dropless=True)) == [[0, 1]] * 2
    assert takers(routed(torch.tensor([[[-0.0], [0.0]]]), capacity=1, gate="one")) == [[0], []]


def test_first_choices_are_served_before_second_choices():
    logits = torch.tensor([[[2.0, 1, 0], [1, 2, 0], [9, 0, 1]]])
    keys = {"router": "top_k", "noise": 0, "capacity": 1}
    assert takers(routed(logits, **keys)) == [[0], [1], [2]]
    assert takers(routed(logits, **keys, priority=True)) == [[], [1], [0, 2]]


def test_capacity_is_not_rounded_up_by_floating_point_error():
    assert math.ceil(25 * 2.2 / 5) == 12
    assert sum(map(len, takers(routed(torch.zeros(1, 25, 5), capacity_factor=2.2)))) == 5 * 11


def test_balanced_routing_has_the_losses_floor():
    losses = dict.fromkeys(("importance", "load", "switch", "kl", "capacity"), 1)
    stats = routed(3 * torch.eye(4)[None], router="top_k", k=1, noise=0, losses=losses)
    expected = dict.fromkeys(losses, 0) | {"switch": 1}
    assert {name: float(value) for name, value in stats.losses.items()} == pytest.approx(expected, abs=1e-6)


@pytest.mark.parametrize(
    ("keys", "weights"),
    [
        ({"router": "expert_choice"}, {}),
        ({"router": "top_k"}, {"importance": 0.005, "load": 0.005}),
        ({"router": "top_k", "form": "shazeer"}, {"importance": 0.1, "load": 0.1}),
        ({"router": "top_k", "losses": {"load": 0, "z": 0.5}}, {"importance": 0.005, "z": 0.5}),
        ({"router": "top_k", "bias_rate": 0.001}, {}),
        ({"router": "mixture"}, {"kl": 0.01}),
    ],
)
def test_each_router_has_its_usual_losses(keys, weights):
    stats = routed(torch.arange(24.0).view(1, 6, 4).sin(), **keys)
    assert stats.losses.keys() == weights.keys()
    assert stats.aux_loss.item() == pytest.approx(sum(float(stats.losses[n]) * w for n, w in weights.items()))


@pytest.mark.parametrize("form", ["vmoe", "shazeer"])
def test_a_router_that_is_sure_has_finite_losses_and_gradients(form):
    losses = dict.fromkeys(("importance", "load", "switch", "kl", "z", "capacity"), 1)
    layer = layer_of(3, router="top_k", form=form, losses=losses, renormalise=True, capacity=1)
    y, (stats,) = run(layer, torch.tensor([500.0, 0, -500, -900]).expand(1, 3, 4), step_for(1))
    (y.sum() + stats.aux_loss).backward()
    assert all(p.grad.isfinite().all() for p in layer.parameters())


@pytest.mark.parametrize(
    ("keys", "std"),
    [({}, 1 / 2), ({"form": "shazeer"}, math.log(2) + 0.01), ({"noise": 2, "noise_decay": True}, 0.75)],
)
def test_the_noise_has_the_stated_spread(keys, std):
    pairs = gates(routed(torch.zeros(100, 100, 2), router="top_k", **keys)).log()
    assert (pairs[..., 0] - pairs[..., 1]).std().item() == pytest.approx(std * 2**0.5, rel=0.03)


@pytest.mark.parametrize("keys", [{"router": "top_k", "k": 1, "dropless": True}, {"capacity": 1}])
def test_the_warm_up_ignores_the_router_and_then_releases_it(keys):
    logits = 9 * torch.eye(4).expand(1000, 4, 4)
    for number, share in ((9.0, 1 / 4), (20.0, 1)):
        taken = gates(routed(logits, step_for(1000, number), uniform_steps=10, **keys)) > 0
        assert taken.float().mean(0).diag().tolist() == pytest.approx([share] * 4, abs=0.06)


def test_the_bias_steps_against_the_counts_of_all_micro_batches():
    layer = layer_of(4, router="top_k", k=1, noise=0, bias_rate=0.5)
    micro_batches = [torch.eye(4)[rows][None] for rows in ([0, 0, 0, 1], [0, 1, 2, 0])]
    for x in micro_batches:
        run(layer, x, step_for(1))
    layer.finish_step()
    assert layer.state_dict()["router.bias"].tolist() == [-0.5, 0, 0.5, 0.5]
    # It moves the choice, and not the gate.
    gate = gates(run(layer.eval(), micro_batches[0])[1][0])[0, 0]
    assert gate.tolist() == pytest.approx([0, 0, 1 / (math.e + 3), 0])


def test_the_bias_alone_evens_out_a_skewed_router():
    layer = layer_of(64, router="top_k", k=1, bias_rate=0.01)
    x = torch.randn(8, 64, 4, generator=torch.Generator().manual_seed(0)) + torch.tensor([2.0, 0, 0, -1])
    uses = []
    for seed in range(100):
        _, (stats,) = run(layer, x, step_for(8, seed=seed))
        layer.finish_step()
        uses.append(summarise(stats)["use"])
    assert uses[0][0] > 0.7
    assert uses[-1].tolist() == pytest.approx([0.25] * 4, abs=0.06)


def test_monitoring_counts_choices_drops_and_uncovered_patches():
    logits = torch.tensor([[6.0, 2, 1, 1]] * 3 + [[1.0, 2, 6, 1]]).log()[None]
    summary = summarise(routed(logits, router="top_k", noise=0, capacity=2))
    assert summary["use"].tolist() == [3 / 8, 4 / 8, 1 / 8, 0]
    assert (summary["dropped"], summary["uncovered"]) == (3 / 8, 1 / 4)
    assert float(summary["entropy"]) == pytest.approx(-sum(p * math.log(p) for p in (0.6, 0.2, 0.1, 0.1)))


def test_an_offset_that_the_gate_ignores_is_not_reported_as_uneven_use():
    logits = torch.tensor([[[1.0, 1], [0, 0], [-1, -1]]]) + torch.tensor([20, 0])
    assert summarise(routed(logits, gate="patches", capacity=1))["use"].tolist() == pytest.approx([0.5, 0.5])
    assert summarise(routed(logits, gate="experts", capacity=1))["use"].tolist() == pytest.approx(
        [1, 0], abs=1e-6
    )


def test_a_batch_that_does_not_fill_its_groups_is_refused():
    with pytest.raises(UserError, match=r"3 images do not fill groups of moe\.group=2"):
        routed(torch.zeros(3, 4, 4), group=2)

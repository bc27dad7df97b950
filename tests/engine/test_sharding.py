"""A rank's own experts only, bf16 and AdamW across ranks, and the cheaper form of the exchange."""

import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from pmoe.data.info import DataInfo
from pmoe.engine.parallel.collectives import TorchGroup, traffic
from pmoe.engine.parallel.dispatcher import AllToAllDispatcher
from pmoe.engine.parallel.groups import make_context
from pmoe.engine.parallel.planning.cost import Update, costs
from pmoe.engine.parallel.planning.hardware import H100
from pmoe.engine.training.layouts import workload_of
from pmoe.models.context import ParallelContext
from pmoe.models.networks.build import Shape, build
from tests.engine.test_parity import NETWORKS, ROUTERS, config_of, trajectory
from tests.ranks import run_ranks

DIGITS = DataInfo(channels=1, height=32, width=32, classes=list("0123456789"), mean=[0], std=[1])


class LargestTensor(TorchDispatchMode):
    values = 0

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        result = function(*args, **kwargs or {})
        tensors = [leaf for leaf in tree_leaves(result) if type(leaf) is torch.Tensor]
        sizes = [tensor.numel() for tensor in tensors if not tensor.is_meta]
        self.values = max(self.values, *sizes, 0)
        return result


@pytest.mark.parametrize(
    ("line", "name"),
    [
        ("tiny-vit moe.experts=8 moe.hidden=1024", "blocks.1.mlp.experts.w1"),
        ("tiny-wrn moe.experts=8 moe.kernel=7", "blocks.2.moe.experts.weight"),
    ],
)
def test_a_rank_never_holds_more_than_its_own_experts(line, name):
    config, shape = config_of(line), Shape(1, 32, 32, 10)
    whole = build(config.model, config.moe, shape, 0).state_dict()[name]
    assert len({float(expert.sum()) for expert in whole}) == 8
    for rank in range(4):
        with LargestTensor() as largest:
            part = build(
                config.model,
                config.moe,
                shape,
                0,
                ParallelContext(AllToAllDispatcher(TorchGroup(4, rank, ""))),
            ).state_dict()[name]
        assert torch.equal(part, whole[2 * rank : 2 * rank + 2])
        assert largest.values == whole.numel() // 4


CURVES = {
    f"{network}, {options}, ZeRO {zero}": f"{NETWORKS[network]} {options} parallel.zero={zero}"
    for network, options in [
        ("vit", "train.precision=bf16"),
        ("wrn", "train.precision=bf16"),
        ("vit", "optim.name=adamw optim.lr=0.003 optim.clip=1"),
    ]
    for zero in range(3)
}


def curves(world, names):
    paths = {
        name: trajectory(world, config_of(CURVES[name], f"parallel.expert_ranks={world.size}"), steps=10)[1:]
        for name in names
    }
    return {name: [(m["train/loss"], m["train/grad_norm"]) for m, _ in path] for name, path in paths.items()}


def test_bf16_and_adamw_on_two_ranks_follow_one_rank_at_every_zero_stage():
    alone = run_ranks(1, curves, [name for name in CURVES if name.endswith("0")])[0]
    for name, curve in run_ranks(2, curves, list(CURVES))[0].items():
        expected = torch.tensor(alone[name[:-1] + "0"])
        tolerance = 0.03 if "bf16" in name else 1e-4
        torch.testing.assert_close(torch.tensor(curve)[:, 0], expected[:, 0], rtol=tolerance, atol=0)
        torch.testing.assert_close(torch.tensor(curve)[0, 1], expected[0, 1], rtol=tolerance, atol=0)


def sent_bytes(world, lines):
    results = []
    for config in map(config_of, lines):
        network = build(config.model, config.moe, Shape(1, 32, 32, 10), 0, make_context(world.size))
        before = traffic["bytes"]
        network(torch.randn(8, 1, 32, 32)).sum().backward()
        results.append(traffic["bytes"] - before)
    return results


def test_the_exchange_sends_the_smaller_of_slots_and_patches_and_as_counted():
    lines = ["tiny-vit moe.capacity_factor=1", ROUTERS["patches sent once"]]
    few_slots, many_slots = run_ranks(2, sent_bytes, lines)[0]
    patches, row = 8 * 16, 32 * 4
    # There and back, in forward and in backward.
    assert few_slots == 4 * (patches // 2) * row
    # An index, a gate and the gate's gradient for each slot on the other rank.
    assert many_slots == 4 * patches * row + (patches * 8 // 2) * (8 + 4 + 4)
    counted = [
        costs(workload_of(config_of(line), DIGITS, 8, "cpu"), 2, 2, H100, Update())[1] for line in lines
    ]
    assert [cost.all_to_all_mb for cost in counted] == [few_slots / 1e6, many_slots / 1e6]

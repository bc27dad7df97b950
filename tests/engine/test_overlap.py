"""Communication: its two forms, its two levels, its precision, and what runs while it is under way."""

import functools
from unittest.mock import patch

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils._python_dispatch import TorchDispatchMode

import pmoe
from pmoe.engine.parallel import buckets, graph_order, groups, reducer, transport
from pmoe.engine.parallel.collectives import TorchGroup
from pmoe.engine.parallel.late_gradients import schedule_weight_gradients
from pmoe.engine.parallel.planning.cost import Update, costs
from pmoe.engine.parallel.planning.hardware import H100
from pmoe.engine.training.layouts import workload_of
from pmoe.models.networks.build import Shape, build
from tests.engine.test_parity import MAIN, ROUTERS, assert_plain_steps, config_of, trajectories, trajectory
from tests.engine.test_sharding import DIGITS
from tests.ranks import run_ranks, without_code_generation

FINE = ROUTERS["patches sent once"]
CASES = {
    "patches, then patches": FINE,
    "patches, then slots": "tiny-vit moe.experts=8 moe.capacity_factor=3",
    "top-k": "tiny-vit moe.experts=8 moe.router=top_k moe.k=4 parallel.zero=2",
    "slots": MAIN["wrn, ZeRO 1, clip and accumulate"],
}


def averaged_in_bf16(world):
    values = torch.full((8,), 256.0 if world.rank == 0 else 1.0, dtype=torch.bfloat16)
    transport.start_average(values, [groups.torch_group(groups.strided_group(4))], 1)()
    return values


def bytes_between_nodes(world):
    config, sent, start = config_of(FINE), [], TorchGroup.all_to_all
    network = build(config.model, config.moe, Shape(1, 32, 32, 10), 0, groups.make_context(4))

    def counted(group, x_R):
        ranks = torch.distributed.get_process_group_ranks(groups.torch_group(group))
        sent.append(
            x_R[0].nbytes * sum(rank // 2 != world.rank // 2 for rank in ranks) * (1 + x_R.requires_grad)
        )
        return start(group, x_R)

    with patch.object(TorchGroup, "all_to_all", counted):
        network(torch.randn(8, 1, 32, 32))
    return sum(sent)


def as_two_nodes(world):
    groups.set_node_ranks(2)
    results = {"gloo": trajectories(world, CASES, 4), "replicas": trajectories(world, {"vit": FINE}, 1)}
    with patch.object(transport, "is_native", lambda *_: True):
        results["native"] = trajectories(world, CASES, 4)
    return results | {"mean": averaged_in_bf16(world), "bytes": bytes_between_nodes(world)}


@functools.cache
def on_two_nodes():
    return run_ranks(4, as_two_nodes)[0]


@pytest.mark.parametrize("case", CASES)
def test_two_nodes_of_two_ranks_take_the_plain_step_and_the_same_one_with_nccls_collectives(case):
    path = on_two_nodes()["gloo"][case]
    assert_plain_steps(config_of(CASES[case]), path)
    torch.testing.assert_close(on_two_nodes()["native"][case][-1][1], path[-1][1], rtol=0, atol=0)


def test_gradients_are_averaged_inside_nodes_and_then_across():
    assert_plain_steps(config_of(FINE), on_two_nodes()["replicas"]["vit"])


def test_bf16_gradients_are_added_in_fp32():
    # In bf16, 256 + 1 is 256.
    assert on_two_nodes()["mean"].tolist() == [torch.tensor(259 / 4).bfloat16().item()] * 8


def test_a_patch_crosses_to_a_node_once_and_as_planned():
    patches, row = 8 * 16, 32 * 4
    # There and back, in both passes; and an index, a gate and its gradient for each slot over there.
    all_to_alls = 4 * patches * row + (patches * 8 // 2) * (8 + 4 + 4)
    assert on_two_nodes()["bytes"] == all_to_alls
    workload = workload_of(config_of(FINE), DIGITS, 8, "cpu")
    # A rank's half of the node's dense gradients goes out half-summed and comes back whole.
    gradients = workload.dense_bytes / 2
    assert costs(workload, 4, 2, H100, Update())[-1].between_nodes_mb * 1e6 == pytest.approx(
        all_to_alls + gradients
    )


class Events(TorchDispatchMode):
    """A letter for each op of these kinds, in order."""

    def __init__(self, **letters):
        super().__init__()
        self.letters, self.text = letters, ""

    def __torch_dispatch__(self, function, types, args=(), kwargs=None):
        self.text += self.letters.get(function._overloadpacket.__name__, "")
        return function(*args, **kwargs or {})


def reductions_begun_before_the_last_matmul(world):
    begun, backward = {}, torch.autograd.backward
    buckets.BUCKET_VALUES["cpu"] = 4096
    without_code_generation()

    def watched(*args, **kwargs):
        with Events(mm="m", _foreach_copy_="r") as events:
            backward(*args, **kwargs)
        begun[options] = events.text.rpartition("m")[0].count("r")

    for options in (*(f"parallel.zero={zero}" for zero in range(3)), "train.compile=true"):
        with patch.object(torch.autograd, "backward", watched):
            trajectory(world, config_of("tiny-vit parallel.expert_ranks=1", options), steps=2)
    return begun


def events_of_backward(world):
    config, texts = config_of("tiny-vit model.depth=2 moe.blocks=[0]"), []
    network = build(config.model, config.moe, Shape(1, 32, 32, 10), 0, groups.make_context(2))
    for change in (lambda _: None, schedule_weight_gradients):
        change(network)
        loss = network(torch.randn(8, 1, 32, 32)).sum()
        with Events(mm="m", send="(", receive=")") as events:
            loss.backward()
        texts.append(events.text)
    return texts


class Branching(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.moe, self.branch = pmoe.MoE(8, 8, experts=2), torch.nn.Linear(8, 8)

    def forward(self, x, branches):
        return self.branch(self.moe(x)) if branches else self.moe(x)


def branch_on_one_rank(world):
    """With collectives that block, which like NCCL's need one order on all ranks."""
    buckets.BUCKET_VALUES["cpu"], gradients = 1, []
    with (
        patch.object(transport, "is_native", lambda *_: True),
        patch.object(reducer, "is_native", lambda *_: True),
    ):
        for options in ({"expert_ranks": 1}, {"expert_ranks": 2, "find_unused_parameters": True}):
            model = pmoe.parallelize(Branching(), **options)
            for branches in (True, world.rank == 0, False):
                model.zero_grad()
                model(torch.ones(1, 4, 8), branches).sum().backward()
                gradients.append(None if (grad := model.branch.bias.grad) is None else grad[0].item())
        model = pmoe.parallelize(Branching(), expert_ranks=2)
        model(torch.ones(1, 4, 8), True).sum().backward()
        with pytest.raises(pmoe.UserError, match=r"branch\..* find_unused_parameters=True"):
            model(torch.ones(1, 4, 8), False).sum().backward()
    return gradients


def test_a_parameter_that_only_some_ranks_use_cannot_deadlock():
    assert run_ranks(2, branch_on_one_rank, timeout=60) == [[4, 2, None] * 2] * 2


def both(world):
    return reductions_begun_before_the_last_matmul(world), events_of_backward(world)


def test_gradients_leave_during_backward_and_dense_layers_work_during_its_all_to_all():
    begun, (plain, delayed) = run_ranks(2, both)[0]
    assert min(begun.values()) >= 2, begun
    # The weight gradients of the second block's four linear layers, and of the head.
    assert "()" in plain and "(mmmmm)" in delayed and plain.count("m") == delayed.count("m")


def test_a_compiled_graph_chains_its_collectives_and_works_while_it_waits():
    def passes(x, weight):
        spare = x.T @ weight
        first, second = (TorchGroup(2, 0, "").all_to_all(part) for part in (x @ weight, x + 1))
        return spare, first.wait(), second.wait()

    graph = make_fx(passes, tracing_mode="fake")(torch.ones(2, 2), torch.ones(2, 2)).graph
    graph_order._InOrder(None)(graph)
    graph.lint()
    nodes = [node for node in graph.nodes if node.name.startswith(("mm", "send", "receive"))]
    assert [node.name for node in nodes] == ["mm_1", "send", "send_1", "mm", "receive", "receive_1"]
    collectives = [node for node in nodes if not node.name.startswith("mm")]
    assert [node.args[-1] for node in collectives] == [None, *collectives[:-1]]

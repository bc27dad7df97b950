"""What a step asks of the host, on any number of ranks of the fake process group."""

import itertools
from collections import Counter
from unittest.mock import patch

import pytest
import torch
import torch.distributed as dist
from torch.testing._internal.distributed.fake_pg import FakeStore

from pmoe.data.loading.dataset import open_dataset
from pmoe.engine.config.recipe import load_recipe
from pmoe.engine.parallel.groups import set_node_ranks
from pmoe.engine.runtime.world import World
from pmoe.engine.training.trainer import Trainer
from tests.ranks import run_ranks, without_code_generation

READS = {"item", "is_nonzero", "_local_scalar_dense", "nonzero", "equal", "_unique2", "masked_select"}
"""On a GPU these wait for the device."""
FREE = {"empty", "empty_like", "new_empty", "empty_strided", "view_as", "detach_", "result_type"}


def _launches(event):
    """Whether an op would start a kernel or a collective."""
    space, _, name = event.name.partition("::")
    if name in ("to", "_to_copy", "contiguous", "reshape"):
        return bool(event.cpu_children) and any(map(_launches, event.cpu_children))
    packet = getattr(getattr(torch.ops, space), name)
    return name not in FREE and not any(getattr(packet, each).is_view for each in packet.overloads())


def _outermost(events, compiled=False):
    """The ops that Python or autograd called, each with whether that was from compiled code."""
    for event in events:
        if event.name.startswith(("aten::", "c10d::", "pmoe::")):
            yield event, compiled
        else:
            inside = event.name.startswith(("Torch-Compiled Region", "CompiledFunction"))
            yield from _outermost(event.cpu_children, compiled or inside)


def ops_of_a_step(world, ranks):
    dist.destroy_process_group()
    dist.init_process_group("fake", rank=0, world_size=ranks, store=FakeStore())
    set_node_ranks(node_ranks := min(ranks, 8))
    without_code_generation()
    keys = ["data.shards=digits", "data.pad_to=32", "train.compile=true", "train.precision=bf16"]
    sizes = [f"train.batch_size={2 * ranks}", f"parallel.expert_ranks={node_ranks}"]
    config = load_recipe("cifar10-vit-moe", keys + sizes)
    dataset = open_dataset(config.data, 0)
    trainer = Trainer(config, dataset, World(0, ranks, node_ranks, world.device, None))
    first, second = itertools.islice(dataset.train_batches(2 * ranks, trainer.rows, 0), 2)
    trainer.step(first)
    # These two read a tensor without an op.
    with patch.multiple(torch.Tensor, tolist=None, numpy=None), torch.profiler.profile() as profile:
        trainer.step(second)
    ops = list(_outermost(event for event in profile.events() if event.cpu_parent is None))
    outside = Counter(event.name for event, compiled in ops if not compiled and _launches(event))
    return outside, {event.name.partition("::")[2] for event, _ in ops}


@pytest.mark.parametrize("ranks", [1, 64])
def test_a_step_never_reads_the_device_and_leaves_few_ops_outside_compiled_code(ranks):
    outside, every = run_ranks(1, ops_of_a_step, ranks)[0]
    assert not every & READS
    assert "aten::_fused_adamw_" in outside and ("c10d::alltoall_base_" in outside) == (ranks > 1)
    assert outside.total() <= 60, outside

"""The process groups of a layout. An expert group is consecutive ranks; replicas hold the same experts."""

import weakref
from typing import Any, cast

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from pmoe.engine.parallel.collectives import TorchGroup, process_group
from pmoe.engine.parallel.dispatcher import AllToAllDispatcher
from pmoe.models.context import Dispatcher, Group, ParallelContext

# Groups last as long as the job, so each is made once: by the default group, and then by size.
_MADE: "weakref.WeakKeyDictionary[Any, dict[int, list[TorchGroup]]]" = weakref.WeakKeyDictionary()


def _groups(expert_ranks: int) -> list[TorchGroup]:
    made = _MADE.setdefault(dist.group.WORLD, {})
    if expert_ranks not in made:
        table = torch.arange(dist.get_world_size(), device="cpu").view(-1, expert_ranks)
        made[expert_ranks] = [
            TorchGroup(cast(dist.ProcessGroup, dist.new_subgroups_by_enumeration(rows.tolist())[0]))
            for rows in (table, table.T)
        ]
    return made[expert_ranks]


def make_context(expert_ranks: int) -> ParallelContext:
    """All ranks must call it together."""
    return _context(*_groups(expert_ranks))


def context_of_mesh(mesh: DeviceMesh) -> ParallelContext:
    """For a mesh of replicas by expert ranks."""
    return _context(TorchGroup(mesh.get_group(1)), TorchGroup(mesh.get_group(0)))


def _context(experts: TorchGroup, replicas: TorchGroup) -> ParallelContext:
    dispatcher = (
        AllToAllDispatcher(experts.size, experts.rank, experts.name) if experts.size > 1 else Dispatcher()
    )
    # Not the default group, so that the model's collectives never queue behind those of DeepSpeed or FSDP2.
    world = _groups(1)[1]
    return ParallelContext(dispatcher, world, experts, replicas)


def torch_group(group: Group) -> dist.ProcessGroup:
    assert isinstance(group, TorchGroup)
    return process_group(group.name)


def mesh_of(context: ParallelContext, device_type: str) -> DeviceMesh:
    """Replicas by expert ranks, on the groups that exist already."""
    groups = [torch_group(context.replicas), torch_group(context.experts)]
    table = torch.arange(context.world.size, device="cpu").view(-1, context.experts.size)
    return DeviceMesh.from_group(groups, device_type, table, mesh_dim_names=("replicas", "experts"))


def default_device_type() -> str:
    """That of the tensors which the default group sends."""
    return "cuda" if "nccl" in dist.get_backend_config() else "cpu"

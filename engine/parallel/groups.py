"""The process groups of a layout. An expert group is consecutive ranks; replicas hold the same experts."""

import math
import os
import socket
import weakref
from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Any, cast

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from pmoe.engine.parallel.collectives import TorchGroup, process_group
from pmoe.engine.parallel.dispatcher import AllToAllDispatcher
from pmoe.models.context import Dispatcher, Group, ParallelContext


@dataclass
class _Job:
    """What lasts as long as the default group."""

    groups: dict[tuple[int, int, str], TorchGroup] = field(default_factory=dict)
    node_ranks: int = 0


_JOBS: "weakref.WeakKeyDictionary[Any, _Job]" = weakref.WeakKeyDictionary()


def _job() -> _Job:
    return _JOBS.setdefault(dist.group.WORLD, _Job())


def this_node(rank: int) -> tuple[str, str]:
    """The host, and what tells apart a launcher's nodes on one host."""
    first_on_node = rank - int(os.environ.get("LOCAL_RANK", rank))
    return socket.gethostname(), os.environ.get("GROUP_RANK", str(first_on_node))


def ranks_together(nodes: Sequence[object]) -> int:
    """The most consecutive ranks that always share a node, from each rank's node."""
    return math.gcd(len(nodes), *(rank for rank in range(1, len(nodes)) if nodes[rank] != nodes[rank - 1]))


def set_node_ranks(ranks: int) -> None:
    _job().node_ranks = ranks


def node_ranks() -> int:
    """This job's `ranks_together`. All ranks must call it together."""
    if not _job().node_ranks:
        nodes: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(nodes, this_node(dist.get_rank()))
        set_node_ranks(ranks_together(nodes))
    return _job().node_ranks


def connected(group: dist.ProcessGroup) -> dist.ProcessGroup:
    """NCCL takes a group's memory at its first use, by when torch may hold it all. So that is now."""
    if group.size() > 1 and default_device_type() == "cuda":
        dist.all_reduce(torch.zeros(1, device="cuda"), group=group)
    return group


def strided_group(size: int, stride: int = 1, use: str = "model") -> TorchGroup:
    """This rank's group of `size` ranks that are `stride` apart. All ranks must call it together.

    A group runs its collectives in turn, so each `use` has its own. None is the default group, on which they
    would queue behind those of DeepSpeed or FSDP2.
    """
    groups, key = _job().groups, (size, stride, use)
    if key not in groups:
        table = torch.arange(dist.get_world_size(), device="cpu").view(-1, size, stride).mT.flatten(0, 1)
        made = dist.new_subgroups_by_enumeration(table.tolist())[0]
        groups[key] = TorchGroup.of(connected(cast(dist.ProcessGroup, made)))
    return groups[key]


def level_sizes(ranks: int, node_ranks: int, expert_ranks: int) -> tuple[int, int]:
    """The ranks that hold the same experts: how many are inside a node, and how many such sets there are."""
    inside = 1 if node_ranks % expert_ranks else node_ranks // expert_ranks
    return inside, ranks // expert_ranks // inside


def gradient_levels(expert_ranks: int) -> list[TorchGroup]:
    """Over which a gradient is averaged in turn. Dense weights are like experts that are not sharded."""
    inside, across = level_sizes(dist.get_world_size(), node_ranks(), expert_ranks)
    levels = (inside, expert_ranks), (across, expert_ranks * inside)
    return [strided_group(size, stride, "gradients") for size, stride in levels if size > 1]


def make_context(expert_ranks: int) -> ParallelContext:
    """All ranks must call it together."""
    replicas = dist.get_world_size() // expert_ranks
    return _context(strided_group(expert_ranks), strided_group(replicas, expert_ranks))


def context_of_mesh(mesh: DeviceMesh) -> ParallelContext:
    """For a mesh of replicas by expert ranks."""
    return _context(TorchGroup.of(mesh.get_group(1)), TorchGroup.of(mesh.get_group(0)))


def _context(experts: TorchGroup, replicas: TorchGroup) -> ParallelContext:
    dispatcher, inside, nested = Dispatcher(), math.gcd(experts.size, node_ranks()), None
    if 1 < inside < experts.size:
        nested = strided_group(experts.size // inside, inside), strided_group(inside)
    if experts.size > 1:
        dispatcher = AllToAllDispatcher(experts, default_device_type(), nested)
    return ParallelContext(dispatcher, strided_group(dist.get_world_size(), use="world"), experts, replicas)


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

"""The ranks of this job, and how they agree."""

import functools
import math
import os
import socket
from collections import Counter
from collections.abc import Callable
from dataclasses import dataclass, field
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from pmoe.engine.config import ParallelConfig
from pmoe.engine.tuning import tune
from pmoe.errors import UserError

T = TypeVar("T")


class Channel:
    """A gloo group of all ranks for small messages. Each thread that talks to other ranks needs its own."""

    def __init__(self, timeout: timedelta) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.group = dist.new_group(backend="gloo", timeout=timeout)

    def gather(self, value: T) -> list[T]:
        values: list[Any] = [value] * self.size
        if self.size > 1:
            dist.all_gather_object(values, value, self.group)
        return values

    def each(self, work: Callable[[], T]) -> list[T]:
        """Every rank's result of `work`. If it fails on any rank, all raise the same `UserError`."""
        result: Any
        try:
            result = work()
        except (UserError, OSError) as error:
            result = UserError(str(error))
        results = self.gather(result)
        for result in results:
            if isinstance(result, UserError):
                raise result
        return results

    def first(self, work: Callable[[], T]) -> T:
        """As `each`, but only rank 0 works."""
        results: list[Any] = self.each(work if self.rank == 0 else lambda: None)
        return results[0]


@dataclass(frozen=True, eq=False)
class World:
    rank: int
    size: int
    node_ranks: int
    """The most consecutive ranks that always share a node."""
    device: torch.device
    timeout: timedelta
    control: Channel
    saving: Channel
    _groups: dict[int, tuple[dist.ProcessGroup, dist.ProcessGroup]] = field(default_factory=dict)

    def groups(self, expert_ranks: int) -> tuple[dist.ProcessGroup, dist.ProcessGroup]:
        """This rank's expert group, which is consecutive ranks, and the ranks that hold the same experts."""
        if expert_ranks not in self._groups:
            table = torch.arange(self.size).view(-1, expert_ranks)
            experts, replicas = (
                dist.new_subgroups_by_enumeration(rows.tolist(), self.timeout)[0] for rows in (table, table.T)
            )
            self._groups[expert_ranks] = experts, replicas
        return self._groups[expert_ranks]


def join(config: ParallelConfig) -> World:
    """Joins the ranks that torchrun's environment variables describe, or makes a world of one."""
    world, cores = _connect(config.timeout) if not _JOINED else _JOINED[0]
    _JOINED[:] = [(world, cores)]
    torch.set_num_threads(config.threads or cores)
    return world


_JOINED: list[tuple[World, int]] = []


def _connect(seconds: float) -> tuple[World, int]:
    size, timeout = int(os.environ.get("WORLD_SIZE", 1)), timedelta(seconds=seconds)
    # DeepSpeed reads the local rank from the environment.
    device = _device(int(os.environ.setdefault("LOCAL_RANK", "0")))
    os.environ["DS_ACCELERATOR"] = device.type
    start = functools.partial(dist.init_process_group, "nccl" if device.type == "cuda" else "gloo")
    if size == 1:
        start(store=dist.HashStore(), rank=0, world_size=1, timeout=timeout)
    else:
        start(timeout=timeout)
    tune(device)
    control = Channel(timeout)
    host, cores = socket.gethostname(), os.sched_getaffinity(0)
    places = control.gather((host, int(os.environ["LOCAL_RANK"]), cores))
    # A node starts wherever the host changes or the local ranks start again.
    starts = [r for r in range(1, size) if places[r][0] != places[r - 1][0] or places[r][1] == 0]
    sharers = Counter(core for other, _, theirs in places if other == host for core in theirs)
    share = max(1, round(sum(1 / sharers[core] for core in cores) - 0.49))
    world = World(control.rank, size, math.gcd(size, *starts), device, timeout, control, Channel(timeout))
    return world, share


def _device(local_rank: int) -> torch.device:
    if os.environ.get("DS_ACCELERATOR") == "cpu" or not torch.cuda.is_available():
        return torch.device("cpu")
    torch.cuda.set_device(local_rank)
    return torch.device("cuda", local_rank)

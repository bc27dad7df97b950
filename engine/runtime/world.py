"""The ranks of this job, and how they agree."""

import atexit
import os
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist

from pmoe.engine.config.sections import ParallelConfig
from pmoe.engine.parallel.groups import default_device_type, set_node_ranks
from pmoe.engine.runtime import devices
from pmoe.engine.runtime.backend_flags import tune
from pmoe.engine.runtime.watchdog import meet_and_watch
from pmoe.errors import UserError

T = TypeVar("T")


class Channel:
    """A gloo group of all ranks for small messages. Each thread that talks to other ranks needs its own."""

    def __init__(self, timeout: timedelta) -> None:
        self.rank, self.size = dist.get_rank(), dist.get_world_size()
        self.group = cast(dist.ProcessGroup, dist.new_group(backend="gloo", timeout=timeout))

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
            result = error if isinstance(error, UserError) else UserError(str(error))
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
    control: Channel
    saving: Channel


_JOINED: list[tuple[World, int]] = []


def join(config: ParallelConfig) -> World:
    """Joins the ranks that torchrun's environment variables describe, or makes a world of one.

    A process group that is there already is used. A process joins once; later calls only set its threads.
    """
    if not _JOINED or not dist.is_initialized():
        _JOINED[:] = [_connect(config)]
    world, cores = _JOINED[0]
    torch.set_num_threads(config.threads or cores)
    return world


def _connect(config: ParallelConfig) -> tuple[World, int]:
    adopted = dist.is_initialized()
    if adopted:
        store: Any = dist.PrefixStore("pmoe", dist.distributed_c10d._get_default_store())
        rank, size, wanted = dist.get_rank(), dist.get_world_size(), default_device_type()
    else:
        (store, rank, size, _), wanted = meet_and_watch(config.timeout), config.device
    device, patience = devices.pick_device(wanted), timedelta(seconds=config.patience)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    store.set_timeout(patience)
    store.set(f"place/{rank}", devices.here(rank, device).model_dump_json())
    places = [devices.Place.model_validate_json(store.get(f"place/{other}")) for other in range(size)]
    devices.check_gpus(places)

    # DeepSpeed takes its device from these, and insists that Open MPI's local rank agrees.
    os.environ["DS_ACCELERATOR"], os.environ["LOCAL_RANK"] = device.type, str(device.index or 0)
    os.environ.pop("OMPI_COMM_WORLD_LOCAL_RANK", None)
    # Its groups, and those of the experts, get torch's default timeouts.
    dist.distributed_c10d.default_pg_timeout = dist.distributed_c10d.default_pg_nccl_timeout = patience
    if not adopted:
        dist.init_process_group(
            "nccl" if device.type == "cuda" else "gloo", store=store, rank=rank, world_size=size
        )
    if size == 1:
        # Or NCCL would warn. Several ranks do this in `guarded`, once they know that all are done.
        atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
    tune(device)
    channels = Channel(patience), Channel(patience)
    world = World(rank, size, devices.node_ranks(places), device, *channels)
    set_node_ranks(world.node_ranks)
    return world, devices.threads(places, rank)

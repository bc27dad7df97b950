"""The ranks of this job, and how they agree."""

import atexit
import os
from dataclasses import dataclass
from datetime import timedelta
from typing import Any, cast

import torch
import torch.distributed as dist

from pmoe.engine.config.sections import ParallelConfig
from pmoe.engine.parallel.groups import connected, default_device_type, set_node_ranks
from pmoe.engine.runtime import devices
from pmoe.engine.runtime.backend_flags import tune
from pmoe.engine.runtime.channel import Channel
from pmoe.engine.runtime.rendezvous import spare_open_files
from pmoe.engine.runtime.watchdog import meet_and_watch
from pmoe.processes import set_rank_cores


@dataclass(frozen=True, eq=False)
class World:
    rank: int
    size: int
    node_ranks: int
    """The most consecutive ranks that always share a node."""
    device: torch.device
    control: Channel

    @classmethod
    def alone(cls, device: torch.device) -> "World":
        """For evaluating a whole network, which needs no process group."""
        return cls(0, 1, 1, device, Channel(None))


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
        spare_open_files()
        store: Any = dist.PrefixStore("pmoe", dist.distributed_c10d._get_default_store())
        rank, size, wanted = dist.get_rank(), dist.get_world_size(), default_device_type()
    else:
        (store, rank, size, _), wanted = meet_and_watch(config.timeout), config.device
    device, patience = devices.pick_device(wanted), timedelta(seconds=config.patience)
    if device.type == "cuda":
        torch.cuda.set_device(device)
    store.set_timeout(patience)
    control = Channel(dist.ProcessGroupGloo(dist.PrefixStore("control", store), rank, size, patience))
    places = control.collect(devices.here(rank, device))
    control.first(lambda: devices.check_gpus(places))
    node_ranks, shares = control.first(lambda: (devices.node_ranks(places), devices.core_shares(places)))

    # DeepSpeed takes its device from these, and insists that Open MPI's local rank agrees.
    os.environ["DS_ACCELERATOR"], os.environ["LOCAL_RANK"] = device.type, str(device.index or 0)
    os.environ.pop("OMPI_COMM_WORLD_LOCAL_RANK", None)
    # Its groups, and those of the experts, get torch's default timeouts.
    dist.distributed_c10d.default_pg_timeout = dist.distributed_c10d.default_pg_nccl_timeout = patience
    if not adopted:
        dist.init_process_group(
            "nccl" if device.type == "cuda" else "gloo", store=store, rank=rank, world_size=size
        )
        connected(cast(dist.ProcessGroup, dist.group.WORLD))
    if size == 1:
        # Or NCCL would warn. Several ranks do this in `guarded`, once they know that all are done.
        atexit.register(lambda: dist.destroy_process_group() if dist.is_initialized() else None)
    tune(device)
    set_node_ranks(node_ranks)
    set_rank_cores(devices.usable_cores(*shares[rank]))
    return World(rank, size, node_ranks, device, control), devices.threads(*shares[rank])

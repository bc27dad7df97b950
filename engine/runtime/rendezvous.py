"""How the ranks that torchrun's environment variables describe find each other. Imports torch late."""

import os
import re
import resource
import secrets
import socket
import sys
import time
from datetime import timedelta
from typing import TYPE_CHECKING, NamedTuple

import psutil

from pmoe.errors import UserError

if TYPE_CHECKING:
    from torch.distributed import Store

STORE_FILE = "PMOE_STORE_FILE"
"""In place of MASTER_ADDR and MASTER_PORT, for local ranks: they then listen on the loopback only."""
OWN_STORE = "TORCH_DISABLE_SHARE_RDZV_TCP_STORE"
"""Without it, torchrun's agents never tell one that joins later where their store is, and all time out."""


class Rendezvous(NamedTuple):
    store: "Store"
    rank: int
    size: int
    name: str
    """Random, and the same on all ranks."""


def world_size() -> int:
    return int(os.environ.get("WORLD_SIZE", 1)) if "RANK" in os.environ else 1


def spare_open_files() -> None:
    """gloo would connect every pair of ranks in every group. The store's host does need one file a rank."""
    os.environ.setdefault("TORCH_GLOO_LAZY_INIT", "1")
    _, most = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most, most))


def _warn_if_no_node_could_join() -> None:
    """Only the launcher's own environment can mend it, and only its command line shows a range of nodes."""
    if os.environ.get("TORCHELASTIC_USE_AGENT_STORE") != "True":
        return
    words = " ".join([f"--nnodes={os.environ.get('PET_NNODES')}", *psutil.Process(os.getppid()).cmdline()])
    if any(least != most for least, most in re.findall(r"--nnodes[= ](\d+):(\d+)", words)):
        print(
            f"warning: a node that joins would end this job; start torchrun with {OWN_STORE}=1",
            file=sys.stderr,
        )


def meet(seconds: float) -> Rendezvous:
    import torch.distributed as dist

    if os.environ.get("RANK") == "0":
        _warn_if_no_node_could_join()
    if (size := world_size()) == 1:
        return Rendezvous(dist.HashStore(), 0, 1, "alone")
    spare_open_files()
    rank, timeout = int(os.environ["RANK"]), timedelta(seconds=seconds)
    host, port = os.environ.get("MASTER_ADDR"), os.environ.get("MASTER_PORT")
    store: Store
    try:
        if path := os.environ.get(STORE_FILE):
            store, host = dist.FileStore(path, -1), "127.0.0.1"
        elif host and port:
            store = next(dist.rendezvous("env://", rank, size, timeout=timeout))[0]
        else:
            raise UserError(f"RANK and WORLD_SIZE={size} are set; set MASTER_ADDR and MASTER_PORT too")
        store.set_timeout(timeout)
        name = _fresh_name(store, rank, size, seconds)
        store = dist.PrefixStore(name, store)
        if interface := _interface(store, host, is_last=rank == size - 1):
            os.environ.setdefault("GLOO_SOCKET_IFNAME", interface)
            if path:
                os.environ.setdefault("NCCL_SOCKET_IFNAME", interface)
    except (RuntimeError, OSError, ValueError) as error:
        raise UserError(
            f"rank {rank} could not meet all {size} ranks at {host}:{port} ({str(error).splitlines()[0]}); "
            "check that all started, and that MASTER_ADDR is rank 0's host and MASTER_PORT is free"
        ) from error
    return Rendezvous(store, rank, size, name)


def _fresh_name(store: "Store", rank: int, size: int, seconds: float) -> str:
    """A restarted job may get torchrun's old store, where it would read its dead peers' addresses.

    The count of restarts is no remedy, as each node has its own. So each rank draws a ticket that was
    never drawn before, and rank 0 answers every ticket with a new name.
    """
    if rank:
        name = store.get(f"pmoe/answer/{store.add('pmoe/tickets', 1)}").decode()
        store.add(name, 1)
        return name
    name, answered, deadline = secrets.token_hex(8), 0, time.monotonic() + seconds
    while (arrived := 1 + store.add(name, 0)) < size:
        if time.monotonic() > deadline:
            raise TimeoutError(f"{arrived} arrived in {seconds:g} s")
        while answered < store.add("pmoe/tickets", 0):
            answered += 1
            store.set(f"pmoe/answer/{answered}", name)
        time.sleep(0.005)
    return name


def _address_towards(host: str) -> str:
    family, kind, _, _, address = socket.getaddrinfo(host, 1, type=socket.SOCK_DGRAM)[0]
    with socket.socket(family, kind) as probe:
        # This sends nothing: it only looks up the route.
        probe.connect(address)
        return probe.getsockname()[0]


def _interface(store: "Store", host: str, is_last: bool) -> str | None:
    """The one that leads to the other ranks. gloo would go by the host name, which is often the loopback."""
    mine = _address_towards(host)
    if is_last:
        store.set("address", mine)
    if mine.startswith("127.") or mine == "::1":
        mine = _address_towards(store.get("address").decode())
    interfaces = psutil.net_if_addrs().items()
    return next((name for name, entries in interfaces if any(e.address == mine for e in entries)), None)

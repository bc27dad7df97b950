"""Which node, GPU and share of the cores each rank has."""

import os
import socket
import warnings
from collections import Counter
from pathlib import Path

import torch
from pydantic import BaseModel

from pmoe.engine.parallel.groups import ranks_together, this_node
from pmoe.errors import UserError

SYSTEM = Path("/sys")


class Place(BaseModel):
    """What a rank tells the others about where it runs."""

    host: str
    node: str
    """Tells apart a launcher's nodes on one host."""
    cores: set[str]
    gpu: str | None
    """Its UUID, which does not depend on the GPUs that a rank is shown."""


def pick_device(wanted: str) -> torch.device:
    if wanted == "auto":
        hidden = os.environ.get("DS_ACCELERATOR") == "cpu" or os.environ.get("CUDA_VISIBLE_DEVICES") in (
            "",
            "-1",
        )
        wanted = "cuda" if not hidden and _has_usable_gpu() else "cpu"
    if wanted == "cpu":
        return torch.device("cpu")
    if not torch.cuda.is_available():
        raise UserError(
            "parallel.device=cuda, but torch sees no GPU; check nvidia-smi and CUDA_VISIBLE_DEVICES"
        )
    # A scheduler may show each rank only its own GPU. `check_gpus` finds ranks that ended up on the same one.
    return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())


def _has_usable_gpu() -> bool:
    """Refuses a GPU that CUDA cannot start on, as training on the CPU instead would waste the job."""
    with warnings.catch_warnings(record=True, action="always") as caught:
        if torch.cuda.is_available():
            return True
        # This asks the driver's management library, which answers whatever its version.
        gpus = torch.cuda.device_count()
    causes = [str(each.message) for each in caught or () if "CUDA initialization" in str(each.message)]
    if gpus or causes:
        cause = (
            causes[0].partition(". ")[0] if causes else "its driver may be too old for this build of torch"
        )
        raise UserError(
            f"{socket.gethostname()} has a GPU that torch cannot use ({cause}); update the driver, "
            "install torch for its CUDA, or use the CPU with parallel.device=cpu or CUDA_VISIBLE_DEVICES=-1"
        )
    return False


def here(rank: int, device: torch.device) -> Place:
    host, node = this_node(rank)
    cpus = os.sched_getaffinity(0) if hasattr(os, "sched_getaffinity") else range(os.cpu_count() or 1)
    return Place(
        host=host,
        node=node,
        cores={
            _read(f"devices/system/cpu/cpu{cpu}/topology/thread_siblings_list") or str(cpu) for cpu in cpus
        },
        gpu=str(torch.cuda.get_device_properties(device).uuid) if device.type == "cuda" else None,
    )


def _read(name: str) -> str:
    return (SYSTEM / name).read_text().strip() if (SYSTEM / name).exists() else ""


def check_gpus(places: list[Place]) -> None:
    gpus = [place for place in places if place.gpu]
    if gpus and (other := next((place for place in places if not place.gpu), None)):
        raise UserError(
            f"a rank on {other.host} sees no GPU while others do; give each one, or set parallel.device=cpu"
        )
    distinct = Counter(host for host, _ in {(place.host, place.gpu) for place in gpus})
    for host, ranks in Counter(place.host for place in gpus).items():
        if ranks > distinct[host]:
            raise UserError(
                f"{host} has {ranks} ranks for {distinct[host]} GPU{'s' * (distinct[host] > 1)}; "
                "start one rank for each GPU, or set parallel.device=cpu"
            )


def node_ranks(places: list[Place]) -> int:
    return ranks_together([(place.host, place.node) for place in places])


def core_shares(places: list[Place]) -> list[tuple[float, int]]:
    """For each rank: its share of the physical cores that it may use, and the ranks on its host."""
    sharers = Counter((place.host, core) for place in places for core in place.cores)
    on_host = Counter(place.host for place in places)
    return [(sum(1 / sharers[p.host, core] for core in p.cores), on_host[p.host]) for p in places]


def threads(cores: float, ranks_on_host: int) -> int:
    asked = os.environ.get("OMP_NUM_THREADS", "")
    # torchrun sets 1 where the user set nothing.
    if asked.isdecimal() and int(asked) > ("TORCHELASTIC_RUN_ID" in os.environ):
        return int(asked)
    return usable_cores(cores, ranks_on_host)


def usable_cores(cores: float, ranks_on_host: int) -> int:
    """A rank's share of the cores, within a container's quota."""
    quota, _, period = _read("fs/cgroup/cpu.max").partition(" ")
    if quota.isdecimal():
        cores = min(cores, int(quota) / int(period) / ranks_on_host)
    return max(1, int(cores + 1e-6))

"""The speeds that a plan assumes, and a quick measurement of them on the ranks of a job."""

import time
from collections.abc import Callable
from functools import cache
from typing import NamedTuple

import psutil
import torch
import torch.distributed as dist
from torch.nn import functional as F

from pmoe.engine.parallel.groups import gradient_levels, node_ranks, strided_group, torch_group
from pmoe.engine.parallel.transport import AllToAll, start_average

Clock = Callable[[], float]
SECONDS = 0.03
"""A measurement doubles its work until it takes this long, or is as large as it may be."""


class Hardware(NamedTuple):
    """Of one rank."""

    device_type: str
    tflops: float
    """Sustained over forward and backward."""
    memory_gb: float
    memory_gb_per_s: float
    """Which binds the optimizer."""
    node_gbit: float
    """To the other ranks of its node, in each direction. On CPU it is what a core can send, to anywhere."""
    link_gbit: float
    """The same to other nodes."""
    transfer_ms: float
    """What starting and finishing a transfer costs, whatever its size."""


H100 = Hardware("cuda", 0.4 * 989, 80, 2500, 3600, 400, 0.03)
"""From NVIDIA's data sheets, with NVLink and a port for each GPU, at 40% of the peak."""


def cpu(ranks_on_host: int) -> Hardware:
    """A server's cores, on gloo."""
    memory_gb = psutil.virtual_memory().total / ranks_on_host / 1e9
    return Hardware("cpu", 0.12 * torch.get_num_threads(), memory_gb, 25, 10, 10, 0.25)


def slowest(value: float, device: torch.device) -> float:
    """The largest value on any rank. It also waits for the device, and for all ranks."""
    largest = torch.tensor(value, device=device)
    dist.all_reduce(largest, dist.ReduceOp.MAX)
    return float(largest)


def _rate(
    prepare: Callable[[int], Callable[[], float]],
    sizes: range,
    device: torch.device,
    clock: Clock = time.perf_counter,
) -> float:
    """Work a second. `prepare` takes a power of two, and gives what does work and says how much."""
    for size in sizes:
        work, times = prepare(2**size), []
        # The first run may connect or choose kernels, and either may be disturbed.
        for _ in range(2):
            slowest(0.0, device)
            start, amount = clock(), work()
            if device.type == "cuda":
                torch.cuda.synchronize(device)
            times.append(slowest(clock() - start, device))
        if min(times) > SECONDS:
            break
    return amount / min(times)


def _message_sizes(device: torch.device) -> range:
    return range(17, 29 if device.type == "cuda" else 22, 2)


def all_to_all_gbit(size: int, stride: int, device: torch.device, clock: Clock = time.perf_counter) -> float:
    """What a rank sends, with all such groups sending at once, as in training."""
    group = torch_group(strided_group(size, stride, "gradients"))

    def prepare(count: int) -> Callable[[], float]:
        outbox_R = torch.zeros(size, count // size, dtype=torch.uint8, device=device)
        return lambda: AllToAll(outbox_R, group).wait()[1:].nbytes

    return 8 * _rate(prepare, _message_sizes(device), device, clock) / 1e9


def all_reduce_gbit(device: torch.device) -> float:
    """Of averaging gradients over all ranks. It is the bus bandwidth, as nccl-tests count it."""
    levels, ranks = [torch_group(level) for level in gradient_levels(1)], dist.get_world_size()

    def prepare(count: int) -> Callable[[], float]:
        values = torch.zeros(count // 4 // ranks * ranks, device=device)

        def average() -> float:
            start_average(values, levels, 0)()
            return 2 * values.nbytes * (ranks - 1) / ranks

        return average

    return 8 * _rate(prepare, _message_sizes(device), device) / 1e9


def _tflops(device: torch.device, bf16: bool) -> float:
    """Of a block's MLP in forward and backward. A bare matmul's rate says little of the work around it."""
    width = 1024 if device.type == "cuda" else 256
    weight = torch.zeros(4 * width, width, device=device, requires_grad=True)

    def prepare(rows: int) -> Callable[[], float]:
        x = torch.zeros(rows, width, device=device, requires_grad=True)

        def passes() -> float:
            with torch.enable_grad(), torch.autocast(device.type, torch.bfloat16, enabled=bf16):
                y = x + F.gelu(F.linear(F.layer_norm(x, (width,)), weight)) @ weight
            torch.autograd.grad(y, (x, weight), x)
            return 3 * 4 * rows * weight.numel()

        return passes

    return _rate(prepare, range(9, 17 if device.type == "cuda" else 13), device) / 1e12


def memory_rate(device: torch.device) -> float:
    """GB a second, read and written, of more values than a cache holds."""

    def prepare(count: int) -> Callable[[], float]:
        values = torch.zeros(count, device=device)
        return lambda: 2 * values.add_(1).nbytes

    size = 27 if device.type == "cuda" else 24
    return _rate(prepare, range(size, size + 1), device) / 1e9


def described(device: torch.device, ranks_on_host: int) -> Hardware:
    """With this machine's memory, and typical speeds."""
    if device.type == "cuda":
        return H100._replace(memory_gb=torch.cuda.get_device_properties(device).total_memory / 1e9)
    return cpu(ranks_on_host)


@cache
def _measured(job: object, inside: int, device: torch.device, bf16: bool) -> Hardware:
    nodes = dist.get_world_size() // inside
    hardware = described(device, inside)
    hardware = hardware._replace(memory_gb=-slowest(-hardware.memory_gb, device))
    # On one host a transfer is more work for the same cores, so the best layout does not depend on their
    # speed. Left unmeasured, the same command makes the same choice, and repeats its result to the bit.
    if device.type == "cpu" and nodes == 1:
        return hardware
    hardware = hardware._replace(tflops=_tflops(device, bf16), memory_gb_per_s=memory_rate(device))
    if device.type == "cpu":
        hardware = hardware._replace(node_gbit=all_to_all_gbit(nodes, inside, device, time.process_time))
    elif inside > 1:
        hardware = hardware._replace(node_gbit=all_to_all_gbit(inside, 1, device))
    return hardware._replace(link_gbit=all_to_all_gbit(nodes, inside, device)) if nodes > 1 else hardware


def measure(device: torch.device, bf16: bool) -> Hardware:
    """This job's slowest rank and links, in about a second. All ranks must call it together."""
    return _measured(dist.group.WORLD, node_ranks(), device, bf16)

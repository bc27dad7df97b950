"""For `pmoe check`: the speed of each rank and of the links between them, and which of them are slow."""

import platform
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.distributed as dist

from pmoe.engine.parallel.groups import strided_group, torch_group
from pmoe.engine.parallel.planning.hardware import all_reduce_gbit, all_to_all_gbit
from pmoe.engine.runtime.world import World

ROUNDS = 16
"""In each a rank has one partner. So all pairs are tried of up to this many nodes, or ranks in a node."""
SLOW_LINK = 1 / 4
"""Of the upper quartile of its kind, since one bad port slows all links of its node."""
SLOW_NETWORK_GBIT = 1
"""Between nodes this is slow, even with no faster link to compare it with."""
SLOW_RANK = 2 / 3
"""Of the median."""
MOST_NAMED = 4

Line = tuple[str, str]
"""A topic, and what was found."""


class Link(NamedTuple):
    gbit: float
    ranks: tuple[int, int]


def _best_seconds(work: Callable[[], object], tries: int, device: torch.device) -> float:
    times = []
    for _ in range(tries):
        start = time.perf_counter()
        work()
        if device.type == "cuda":
            torch.cuda.synchronize(device)
        times.append(time.perf_counter() - start)
    return min(times)


def _exchange_gbit(partner: int, group: dist.ProcessGroup, device: torch.device) -> float:
    """In both directions at once."""
    size = 2**26 if device.type == "cuda" else 2**21
    inbox, outbox = torch.zeros(2, size, dtype=torch.uint8, device=device)
    both = [dist.P2POp(dist.irecv, inbox, partner, group), dist.P2POp(dist.isend, outbox, partner, group)]
    seconds = _best_seconds(lambda: [request.wait() for request in dist.batch_isend_irecv(both)], 4, device)
    return 8 * size / seconds / 1e9


def _links(size: int, stride: int, world: World) -> list[Link]:
    """On rank 0, slowest first, those within each group of `size` ranks that are `stride` apart."""
    group, place = torch_group(strided_group(world.size, use="world")), world.rank // stride % size
    mine = []
    for turn in range(min(size, ROUNDS)):
        partner = world.rank + ((turn - place) % size - place) * stride
        world.control.all_reduce(turn, max)
        if partner != world.rank:
            pair = min(world.rank, partner), max(world.rank, partner)
            mine.append(Link(_exchange_gbit(partner, group, world.device), pair))
    # A sender is done once its bytes are buffered, so the slower end counts.
    by_pair: dict[tuple[int, int], Link] = {}
    for link in sorted(link for links in world.control.collect(mine) for link in links):
        by_pair.setdefault(link.ranks, link)
    return list(by_pair.values())


def judge_links(links: list[Link], kind: str, least_gbit: float, names: list[str]) -> list[Line]:
    """`links` are sorted, and `names` are those of the ranks."""

    def described(link: Link) -> str:
        return f"{link.gbit:,.3g} Gbit/s between {names[link.ranks[0]]} and {names[link.ranks[1]]}"

    usual = links[3 * len(links) // 4].gbit
    lines = [("links", f"{usual:,.3g} Gbit/s {kind}; the slowest has {described(links[0])}")]
    if not (slow := [link for link in links if link.gbit < SLOW_LINK * usual]):
        slow = [link for link in links[:1] if link.gbit < least_gbit]
    shared = set.intersection(*(set(link.ranks) for link in slow)) if slow else set()
    if len(shared) == 1:
        found = f"{len(slow)} slow links {kind}, and all are those of {names[shared.pop()]}"
        return [*lines, ("warning", f"{found}; check its port and its cable")]
    lines += [("warning", f"a slow link {kind}: {described(link)}") for link in slow[:MOST_NAMED]]
    if len(slow) > MOST_NAMED:
        lines.append(("warning", f"{len(slow) - MOST_NAMED} more slow links {kind}"))
    return lines


def _matmul_tflops(device: torch.device) -> float:
    size, dtype = (4096, torch.bfloat16) if device.type == "cuda" else (384, torch.float32)
    square = torch.randn(size, size, dtype=dtype, device=device)
    return 2 * size**3 / _best_seconds(lambda: square @ square, 50, device) / 1e12


def judge_ranks(tflops: list[float], names: list[str]) -> list[Line]:
    usual = statistics.median_high(tflops)
    slowest = sorted(zip(tflops, names, strict=True))[:MOST_NAMED]
    return [("computing", f"{usual:,.3g} TFLOP/s a rank in a matmul")] + [
        ("warning", f"{name} computes at {rate:,.3g} TFLOP/s; check its clocks, and what else runs there")
        for rate, name in slowest
        if rate < SLOW_RANK * usual
    ]


def survey(world: World, expert_ranks: int) -> list[Line]:
    """All ranks call it, and rank 0 gets the lines."""
    names = world.control.collect(f"rank {world.rank} on {platform.node()}")
    rates = world.control.collect(_matmul_tflops(world.device))
    lines = judge_ranks(rates, names) if world.rank == 0 else []
    inside, nodes = world.node_ranks, world.size // world.node_ranks
    kinds = ("inside a node", inside, 1, 0), ("across nodes", nodes, inside, SLOW_NETWORK_GBIT)
    for kind, size, stride, least_gbit in kinds:
        if links := _links(size, stride, world):
            lines += judge_links(links, kind, least_gbit, names)
    if world.size > 1:
        # With replicated experts, the widest all-to-all is the one that scatters gradients.
        size, stride = (nodes, inside) if nodes > 1 else (inside, 1)
        if expert_ranks > 1:
            size, stride = expert_ranks, 1
        reduced, sent = all_reduce_gbit(world.device), all_to_all_gbit(size, stride, world.device)
        found = f"{reduced:,.3g} Gbit/s a rank in an all-reduce, {sent:,.3g} in an all-to-all of {size} ranks"
        lines.append(("bandwidth", found))
    return lines

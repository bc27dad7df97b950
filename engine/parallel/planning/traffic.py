"""The bytes that a layout sends. Those of the all-to-alls are counted by running the dispatcher on meta."""

import math
from typing import NamedTuple

import numpy as np
from torch import Tensor

from pmoe.engine.parallel.collectives import TorchGroup, Transfer
from pmoe.engine.parallel.dispatcher import AllToAllDispatcher
from pmoe.engine.parallel.groups import level_sizes
from pmoe.engine.parallel.planning.workload import Call, as_in_training, meta_copy
from pmoe.models.context import ParallelContext

ByLink = np.ndarray
"""Two figures: for inside a node, and between nodes."""


class Layout(NamedTuple):
    ranks: int
    node_ranks: int
    expert_ranks: int


class Sharded(NamedTuple):
    """One rank's figures for a call of the experts."""

    forward: ByLink
    backward: ByLink
    transfers: int
    chunks: int
    saved_bytes: int


class _Counting(TorchGroup):
    """Ranks of which `near` share this rank's node, itself included."""

    def __init__(self, size: int, near: int, sent: list[tuple[ByLink, Tensor]]) -> None:
        super().__init__(size, 0, "")
        self.near, self.sent = near, sent

    def all_to_all(self, x_R: Tensor) -> Transfer:
        self.sent.append((x_R[0].nbytes * np.array([self.near - 1, self.size - self.near]), x_R))
        return super().all_to_all(x_R)


def of_experts(call: Call, layout: Layout, bf16: bool, device_type: str) -> Sharded:
    size, inside = layout.expert_ranks, math.gcd(layout.expert_ranks, layout.node_ranks)
    sent: list[tuple[ByLink, Tensor]] = []
    experts, chunks = meta_copy(call.experts), 1
    if size > 1:
        nested = _Counting(size // inside, 1, sent), _Counting(inside, inside, sent)
        dispatcher = AllToAllDispatcher(
            _Counting(size, inside, sent), device_type, nested if 1 < inside < size else None
        )
        experts.set_context(ParallelContext(dispatcher))
    with as_in_training(experts, bf16) as saved:
        experts(call.x_GSD, call.plan)
    if sent and experts.additive:
        # Each chunk of patches goes there and comes back; the plan's tensors have other widths.
        chunks = max(1, sum(x.shape[-1] == call.x_GSD.shape[-1] and x.ndim > 3 for _, x in sent) // 2)
    forward = sum((each for each, _ in sent), np.zeros(2))
    backward = sum((each for each, x in sent if x.requires_grad), np.zeros(2))
    return Sharded(forward, backward, len(sent), chunks, saved.bytes)


def all_reduce(size: float, layout: Layout, expert_ranks: int) -> ByLink:
    """For gradients of this many bytes, held by one rank in every `expert_ranks`."""
    inside, across = level_sizes(layout.ranks, layout.node_ranks, expert_ranks)
    return 2 * size * np.array([1 - 1 / inside, (1 - 1 / across) / inside])

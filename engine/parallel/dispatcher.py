"""The all-to-all exchange between the ranks of an expert group.

R ranks, E experts, L = E / R on each, G routing groups, S patches a group, C slots, D width.
"""

from collections.abc import Callable, Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.profiler import record_function

from pmoe.engine.config.layout import expert_ranks
from pmoe.engine.config.sections import Config
from pmoe.engine.parallel.collectives import TorchGroup, Transfer, register
from pmoe.engine.runtime.world import World
from pmoe.models.context import Dispatcher, Group, ParallelContext
from pmoe.models.experts.base import Experts
from pmoe.models.plan import Plan

CHUNKS = 4
CHUNK_BYTES = 2**20
"""A smaller message costs more in latency and launches than its overlap saves."""


def _each(fields: Iterable[Any], change: Callable[[Any], Any]) -> list[Any]:
    return [None if value is None else change(value) for value in fields]


class AllToAllDispatcher(Dispatcher):
    """Sends the slots, or each patch once if that is less, in chunks that overlap with the experts' work."""

    def __init__(self, size: int, rank: int, group: str) -> None:
        self.size, self.rank, self.group = size, rank, group

    @classmethod
    def over(cls, group: dist.ProcessGroup) -> Dispatcher:
        return cls(group.size(), group.rank(), register(group)) if group.size() > 1 else Dispatcher()

    def largest(self, count: Tensor) -> int:
        return int(Transfer.start(count.expand(self.size, 1), self.group).wait().max())

    def __call__(self, experts: Experts, x_GSD: Tensor, plan: Plan) -> Tensor:
        groups, patches, width = x_GSD.shape
        slots = len(experts.held) * plan.shape[2]
        whole = experts.additive and self._rows_with_plan(plan, patches, width) < slots
        size = groups * (patches if whole else slots) * width * x_GSD.dtype.itemsize
        chunks = max(1, min(CHUNKS, groups, size // CHUNK_BYTES)) if experts.additive else 1
        fields = [[None] * chunks if value is None else value.tensor_split(chunks, 1) for value in plan]
        plans = [type(plan)(*values) for values in zip(*fields, strict=True)]
        route = self._by_patches if whole else self._by_slots
        with record_function("pmoe.experts"):
            parts = route(experts, x_GSD.tensor_split(chunks), plans)
            return parts[0] if chunks == 1 else torch.cat(parts)

    def _rows_with_plan(self, plan: Plan, patches: int, width: int) -> float:
        """The size of a group's patches and one rank's part of its plan, in patches."""
        values = sum(value[:, 0].numel() for value in plan if value is not None)
        return patches + values / (self.size * width)

    def _by_slots(self, experts: Experts, xs: tuple[Tensor, ...], plans: list[Plan]) -> list[Tensor]:
        patches = xs[0].shape[1]
        sent = [
            [self._to_experts(t) for t in experts.dispatch(x, plan)]
            for x, plan in zip(xs, plans, strict=True)
        ]
        returned = []
        for transfers in sent:
            y_LG = experts(patches, *[self._arrived(transfer) for transfer in transfers])
            returned.append(Transfer.start(y_LG.unflatten(1, (self.size, -1)).transpose(0, 1), self.group))
        return [
            experts.combine(transfer.wait().flatten(0, 1), plan, patches)
            for transfer, plan in zip(returned, plans, strict=True)
        ]

    def _by_patches(self, experts: Experts, xs: tuple[Tensor, ...], plans: list[Plan]) -> list[Tensor]:
        """Every rank gets all the patches and its part of the plan, and returns its experts' sums."""
        sent = [
            (Transfer.start(x.expand(self.size, -1, -1, -1), self.group), _each(plan, self._to_experts))
            for x, plan in zip(xs, plans, strict=True)
        ]
        returned = []
        for patches, fields in sent:
            plan = type(plans[0])(*_each(fields, self._arrived))
            y_GSD = experts.serve(patches.wait().flatten(0, 1), plan)
            returned.append(Transfer.start(y_GSD.unflatten(0, (self.size, -1)), self.group))
        return [transfer.wait().sum(0, dtype=xs[0].dtype) for transfer in returned]

    def _to_experts(self, value_EG: Tensor) -> Transfer:
        return Transfer.start(value_EG.unflatten(0, (self.size, -1)), self.group)

    def _arrived(self, transfer: Transfer) -> Tensor:
        """`[L, R x G, ...]`."""
        return transfer.wait().transpose(0, 1).flatten(1, 2)


def make_context(config: Config, world: World) -> ParallelContext:
    """What this rank's part of the network needs of the others. All ranks must call it together."""
    size = expert_ranks(config, world.size, world.node_ranks)
    experts, replicas = world.groups(size)
    # A group of its own, so that the model's collectives never queue behind DeepSpeed's.
    everyone = TorchGroup(world.groups(1)[1])
    exchange = AllToAllDispatcher.over(experts)
    if config.parallel.batch_norm == "local":
        return ParallelContext(exchange, everyone, Group(), Group())
    return ParallelContext(exchange, everyone, everyone, TorchGroup(replicas))

"""The token dispatcher: all-to-alls between the ranks of an expert group.

R ranks, E experts, L = E / R on each, G routing groups, S patches a group, C slots, D width.
"""

from collections.abc import Callable, Iterable
from typing import Any, Self

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false
from torch.profiler import record_function

from pmoe.engine.parallel.collectives import Transfer
from pmoe.errors import UserError
from pmoe.models.context import Dispatcher
from pmoe.models.experts.base import ONE_RANKS_STATE, Experts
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

    def __deepcopy__(self, _: Any) -> Self:
        return self

    def __reduce__(self) -> Any:
        raise UserError(f"a pickle of this model would hold only one rank's experts, {ONE_RANKS_STATE}")

    def largest(self, count: Tensor) -> Tensor:
        return Transfer.start(count.expand(self.size, 1), self.group).wait().max()

    def __call__(self, experts: Experts, x_GSD: Tensor, plan: Plan) -> Tensor:
        groups, patches, width = x_GSD.shape
        slots = len(experts.local_experts) * plan.shape[2]
        # The compiler cannot know the number of slots of a router that drops nothing.
        whole = experts.additive and guard_or_false(
            self._values_with_plan(plan, patches, width) < slots * width
        )
        size = groups * (patches if whole else slots) * width * x_GSD.dtype.itemsize
        chunks = max(1, min(CHUNKS, groups, size // CHUNK_BYTES)) if experts.additive and groups > 1 else 1
        fields = [[None] * chunks if value is None else value.tensor_split(chunks, 1) for value in plan]
        plans = [type(plan)(*values) for values in zip(*fields, strict=True)]
        route = self._by_patches if whole else self._by_slots
        with record_function("pmoe.experts"):
            parts = route(experts, x_GSD.tensor_split(chunks), plans)
            return parts[0] if chunks == 1 else torch.cat(parts)

    def _values_with_plan(self, plan: Plan, patches: int, width: int) -> int:
        """The size of a group's patches and one rank's part of its plan."""
        values = sum(value[:, 0].numel() for value in plan if value is not None)
        return patches * width + values // self.size

    def _by_slots(self, experts: Experts, xs: tuple[Tensor, ...], plans: list[Plan]) -> list[Tensor]:
        patches = xs[0].shape[1]
        sent = [
            [self._to_experts(t) for t in experts.dispatch(x, plan)]
            for x, plan in zip(xs, plans, strict=True)
        ]
        returned = []
        for transfers in sent:
            y_LG = experts.compute(patches, *[self._arrived(transfer) for transfer in transfers])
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

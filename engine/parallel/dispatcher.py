"""The token dispatcher: all-to-alls between the ranks of an expert group.

R ranks, E experts, L = E / R on each, G routing groups, S patches a group, C slots, D width.
"""

from collections.abc import Callable
from functools import partial
from typing import Any, Self

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import guard_or_false
from torch.profiler import record_function

from pmoe.engine.parallel.collectives import TorchGroup, Transfer
from pmoe.engine.parallel.late_gradients import mark_wait
from pmoe.errors import UserError
from pmoe.models.context import Dispatcher
from pmoe.models.experts.base import ONE_RANKS_STATE, Experts
from pmoe.models.plan import Plan, split_evenly

MAX_CHUNKS = 4
CHUNK_BYTES = {"cpu": 2**19, "cuda": 2**22}
"""A smaller transfer costs more in latency and launches than its overlap saves."""


class AllToAllDispatcher(Dispatcher):
    """Sends the slots, or each patch once if that is less, in chunks that overlap with the experts' work.

    Args:
        group: The ranks that hold the experts.
        device_type: Where the transfers run.
        nested: If those ranks are several on each of several nodes: this rank's counterparts across the
            nodes, and the ranks inside its own.
    """

    def __init__(
        self, group: TorchGroup, device_type: str = "cpu", nested: tuple[TorchGroup, TorchGroup] | None = None
    ) -> None:
        self.size, self.rank, self.group, self.nested = group.size, group.rank, group, nested
        self.chunk_bytes = CHUNK_BYTES[device_type]

    def __deepcopy__(self, _: Any) -> Self:
        return self

    def __reduce__(self) -> Any:
        raise UserError(f"a pickle of this model would hold only one rank's experts, {ONE_RANKS_STATE}")

    def largest(self, count: Tensor) -> Tensor:
        return self.group.all_to_all(count.expand(self.size, 1)).wait().max()

    def __call__(self, experts: Experts, x_GSD: Tensor, plan: Plan) -> Tensor:
        with record_function("pmoe.experts"):
            if self.nested is not None and _patches_are_less(self.nested[0], experts, x_GSD, plan):
                across, inside = self.nested
                return self._by_patches(across, partial(self._over, inside, experts), x_GSD, plan)
            return self._over(self.group, experts, x_GSD, plan)

    def _over(self, group: TorchGroup, experts: Experts, x_GSD: Tensor, plan: Plan) -> Tensor:
        """For a plan that names the experts of these ranks."""
        if _patches_are_less(group, experts, x_GSD, plan):
            return self._by_patches(group, experts.serve, x_GSD, plan)
        return self._by_slots(group, experts, x_GSD, plan)

    def _chunks(self, size: int) -> int:
        """For a transfer of this many bytes. One, if the compiler cannot know how many."""
        return 1 + sum(guard_or_false(size >= n * self.chunk_bytes) for n in range(2, MAX_CHUNKS + 1))

    def _by_slots(self, group: TorchGroup, experts: Experts, x_GSD: Tensor, plan: Plan) -> Tensor:
        patches, inputs = x_GSD.shape[1], experts.dispatch(x_GSD, plan)
        local, groups = len(experts.local_experts), plan.shape[1]
        wanted = self._chunks(inputs[0].numel() * x_GSD.dtype.itemsize) if experts.additive else 1
        # Chunks of experts read each weight once, and make its gradient once; chunks of groups do not.
        if local >= min(wanted, groups):
            axis, computes = 1, experts.compute_in_parts(min(wanted, local), x_GSD)
        else:
            axis, computes = 2, experts.compute_in_parts(1, x_GSD) * min(wanted, groups)
        parts = [split_evenly(_by_rank(group, value), len(computes), axis) for value in inputs]
        sent = [[group.all_to_all(part_RLG) for part_RLG in chunk] for chunk in zip(*parts, strict=True)]
        returned = []
        for compute, transfers in zip(computes, sent, strict=True):
            y_LG = compute(patches, *[_arrived(transfer) for transfer in transfers])
            returned.append(group.all_to_all(y_LG.unflatten(1, (group.size, -1)).transpose(0, 1)))
        mark_wait(returned[-1].ticket)
        y_RLG = _joined([transfer.wait() for transfer in returned], axis)
        return experts.combine(y_RLG.flatten(0, 1), plan, patches)

    def _by_patches(
        self, group: TorchGroup, serve: Callable[[Tensor, Plan], Tensor], x_GSD: Tensor, plan: Plan
    ) -> Tensor:
        """Every rank gets all the patches and its part of the plan, and returns its experts' sums."""
        chunks = min(len(x_GSD), self._chunks(group.size * x_GSD.numel() * x_GSD.dtype.itemsize))
        sent_plan = [None if value is None else group.all_to_all(_by_rank(group, value)) for value in plan]
        sent = [group.all_to_all(x.expand(group.size, -1, -1, -1)) for x in split_evenly(x_GSD, chunks)]
        fields = [
            [None] * chunks if each is None else split_evenly(each.wait(), chunks, 2) for each in sent_plan
        ]
        returned = []
        for patches, values in zip(sent, zip(*fields, strict=True), strict=True):
            part: list[Any] = [None if value is None else _by_expert(value) for value in values]
            y_GSD = serve(patches.wait().flatten(0, 1), type(plan)(*part))
            returned.append(group.all_to_all(y_GSD.unflatten(0, (group.size, -1))))
        mark_wait(returned[-1].ticket)
        return _joined([transfer.wait().sum(0, dtype=x_GSD.dtype) for transfer in returned], 0)


def _patches_are_less(group: TorchGroup, experts: Experts, x_GSD: Tensor, plan: Plan) -> bool:
    """Whether a group's patches, with one rank's part of its plan, are less than that rank's slots."""
    _, patches, width = x_GSD.shape
    plan_values = sum(value[:, 0].numel() for value in plan if value is not None) // group.size
    slots = plan.shape[0] // group.size * plan.shape[2]
    # The compiler cannot know the number of slots of a router that drops nothing.
    return experts.additive and guard_or_false(patches * width + plan_values < slots * width)


def _by_rank(group: TorchGroup, value_EG: Tensor) -> Tensor:
    return value_EG.unflatten(0, (group.size, -1))


def _by_expert(value_RLG: Tensor) -> Tensor:
    """`[L, R x G, ...]`."""
    return value_RLG.transpose(0, 1).flatten(1, 2)


def _arrived(transfer: Transfer) -> Tensor:
    return _by_expert(transfer.wait())


def _joined(parts: list[Tensor], axis: int) -> Tensor:
    return parts[0] if len(parts) == 1 else torch.cat(parts, axis)

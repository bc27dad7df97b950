"""Plans: which patches fill which expert's slots, and with what gates.

E experts, G routing groups, S patches a group, C slots an expert and group, D width.
Every tensor of a plan starts `[E, G]`, so a dispatcher can cut it by expert or by group.
"""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pmoe import noise
from pmoe.models.ops.permutation import Permutation


class Slots(NamedTuple):
    """A routing plan in which each slot holds one patch: its index in its group, and its gate.

    Both are `[experts, groups, slots]`. An empty slot names any patch, with gate 0.
    """

    index_EGC: Tensor
    gate_EGC: Tensor
    seeds_EGC: Tensor | None = None
    """For dropout inside the experts."""

    @property
    def shape(self) -> torch.Size:
        return self.index_EGC.shape

    def detached(self) -> "Slots":
        return Slots(self.index_EGC, self.gate_EGC.detach())

    def permutation(self, patches: int) -> Permutation:
        """The slots as rows of `[G * S, D]`."""
        groups = self.shape[1]
        first_G = torch.arange(groups, device=self.index_EGC.device) * patches
        return Permutation.of((self.index_EGC + first_G[:, None]).flatten(), groups * patches)

    def per_patch(self, value_EGC: Tensor, patches: int) -> Tensor:
        """`[E, G, S]`: each slot's value at its patch, and 0 elsewhere."""
        return value_EGC.new_zeros(*self.shape[:2], patches).scatter_add(2, self.index_EGC, value_EGC)

    def per_slot(self, value_GS: Tensor) -> Tensor:
        """`[E, G, C]`: the value of each slot's patch."""
        return value_GS.expand(self.shape[0], -1, -1).gather(2, self.index_EGC)

    def renormalised(self, patches: int) -> "Slots":
        total_GS = self.per_patch(self.gate_EGC, patches).sum(0)
        return self._replace(gate_EGC=self.gate_EGC / self.per_slot(total_GS).clamp(min=1e-12))

    def seeded(self, seeds_GS: Tensor) -> "Slots":
        expert_E = torch.arange(self.shape[0], device=seeds_GS.device)
        return self._replace(seeds_EGC=noise.mix(self.per_slot(seeds_GS) ^ expert_E[:, None, None]))

    def dispatch(self, x_GSD: Tensor) -> Tensor:
        return self.permutation(x_GSD.shape[1]).permute(x_GSD.flatten(0, 1)).unflatten(0, self.shape)

    def combine(self, y_EGCD: Tensor, patches: int) -> Tensor:
        gated_EGCD = y_EGCD * self.gate_EGC[..., None].to(y_EGCD.dtype)
        return self.permutation(patches).unpermute(gated_EGCD.flatten(0, 2)).unflatten(0, (-1, patches))


class Blend(NamedTuple):
    """A routing plan in which each slot holds a weighted sum of its group's patches.

    The weights into the slots, and out of them, are `[experts, groups, slots, patches]`.
    """

    dispatch_EGCS: Tensor
    combine_EGCS: Tensor
    seeds_EGC: Tensor | None = None

    @property
    def shape(self) -> torch.Size:
        return self.dispatch_EGCS.shape[:3]

    def detached(self) -> "Blend":
        return Blend(self.dispatch_EGCS.detach(), self.combine_EGCS.detach())

    def seeded(self, seeds_GS: Tensor) -> "Blend":
        experts, _, slots = self.shape
        slot_E1C = torch.arange(experts * slots, device=seeds_GS.device).view(experts, 1, slots)
        return self._replace(seeds_EGC=noise.mix(seeds_GS[:, :1] ^ slot_E1C))

    def dispatch(self, x_GSD: Tensor) -> Tensor:
        return torch.einsum("egcs,gsd->egcd", self.dispatch_EGCS.to(x_GSD.dtype), x_GSD)

    def combine(self, y_EGCD: Tensor, patches: int) -> Tensor:
        return torch.einsum("egcs,egcd->gsd", self.combine_EGCS.to(y_EGCD.dtype), y_EGCD)


Plan = Slots | Blend


def split_evenly(x: Tensor, parts: int, axis: int = 0) -> Sequence[Tensor]:
    """As `tensor_split`, whose backward would fill a whole tensor with zeros for each part."""
    size = x.shape[axis]
    return [x] if parts == 1 else x.split([(size + parts - 1 - part) // parts for part in range(parts)], axis)

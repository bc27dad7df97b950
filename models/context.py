"""What a model needs of the other ranks. These classes serve one rank; the engine hands in its own.

G routing groups, S patches a group, D width.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from torch import Tensor
from torch.profiler import record_function

if TYPE_CHECKING:
    from pmoe.models.experts.base import Experts
    from pmoe.models.plan import Plan


class Group:
    """Ranks that hold equal shares of a batch."""

    size = 1

    def sum(self, x: Tensor) -> Tensor:
        """The differentiable sum of `x` over these ranks."""
        return x

    def mean(self, x: Tensor) -> Tensor:
        return x if self.size == 1 else self.sum(x) / self.size


class Dispatcher:
    """Takes patches to the experts that a plan names, and brings the results back."""

    size = 1
    rank = 0

    def held(self, experts: int) -> range:
        """The global indices of this rank's experts."""
        each = experts // self.size
        return range(self.rank * each, (self.rank + 1) * each)

    def largest(self, count: Tensor) -> int:
        """The largest count on any rank, so that all agree on a shape."""
        return int(count)

    def __call__(self, experts: Experts, x_GSD: Tensor, plan: Plan) -> Tensor:
        with record_function("pmoe.experts"):
            return experts.serve(x_GSD, plan)


@dataclass(frozen=True)
class ParallelContext:
    exchange: Dispatcher = field(default_factory=Dispatcher)
    everyone: Group = field(default_factory=Group)
    """For losses and counts over the whole batch."""
    norm: Group = field(default_factory=Group)
    """Those that share BatchNorm statistics."""
    expert_norm: Group = field(default_factory=Group)
    """The same inside an expert, which already sees the patches of its whole expert group."""


SINGLE_PROCESS = ParallelContext()

"""What a model needs of the other ranks. These classes serve one process; `engine/parallel` has the rest.

B images, G routing groups, S patches a group, D width.
"""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import TYPE_CHECKING, NamedTuple

from torch import Tensor, nn
from torch.profiler import record_function

from pmoe.errors import UserError

if TYPE_CHECKING:
    from pmoe.models.experts.base import Experts
    from pmoe.models.plan import Plan


class Group:
    """A process group, whose ranks hold equal shares of a batch."""

    size = 1
    rank = 0

    def sum(self, x: Tensor) -> Tensor:
        """The differentiable sum of `x` over these ranks."""
        return x

    def mean(self, x: Tensor) -> Tensor:
        return x if self.size == 1 else self.sum(x) / self.size


class Dispatcher:
    """Takes patches to the experts that a plan names, and brings the results back."""

    size = 1
    rank = 0

    def local_experts(self, experts: int) -> range:
        """The global indices of this rank's experts."""
        each = experts // self.size
        return range(self.rank * each, (self.rank + 1) * each)

    def largest(self, count: Tensor) -> Tensor:
        """The largest count on any rank, so that all agree on a shape."""
        return count

    def __call__(self, experts: Experts, x_GSD: Tensor, plan: Plan) -> Tensor:
        with record_function("pmoe.experts"):
            return experts.serve(x_GSD, plan)


class Padding(NamedTuple):
    """Where the ranks do not divide a training batch, copies of images fill each rank's up to one size."""

    weight_B: Tensor
    """0 for a copy. Over all ranks their mean is 1, so a weighted mean over ranks is that of the batch."""
    real_share: float
    """Of all ranks' rows."""


def weighted(value: Tensor, weight: Tensor | None, axis: int = 0) -> Tensor:
    if weight is None:
        return value
    return value * weight.view(-1, *[1] * (value.ndim - 1 - axis)).to(value.dtype)


@dataclass(frozen=True)
class ParallelContext:
    dispatcher: Dispatcher = field(default_factory=Dispatcher)
    world: Group = field(default_factory=Group)
    experts: Group = field(default_factory=Group)
    """The ranks that hold one copy of the experts between them."""
    replicas: Group = field(default_factory=Group)
    """The ranks that hold the same experts as this one."""
    sync_batch_norm: bool = True
    padding: Padding | None = None


SINGLE_PROCESS = ParallelContext()


class ParallelModule(nn.Module):
    """A module that works with other ranks once it is given a context."""

    context = SINGLE_PROCESS

    def set_context(self, context: ParallelContext) -> None:
        self.context = context

    def image_weights(self, images: int) -> Tensor | None:
        """`[B]`: by which to weigh a mean over this rank's images. None if all count alike."""
        if self.context.padding is None or not self.training:
            return None
        weight_B = self.context.padding.weight_B
        if images != len(weight_B):
            raise UserError(
                f"a {type(self).__name__} got {images} rows for this rank's {len(weight_B)} images, so it "
                "cannot tell which are padding; use a number of ranks that divides train.batch_size"
            )
        return weight_B

    def real_count(self, padded: float) -> float:
        """Of this many values of all ranks' training batch, those that are not padding."""
        return padded if self.context.padding is None else padded * self.context.padding.real_share


def set_context(model: nn.Module, context: ParallelContext) -> None:
    """Leaves the model with only this rank's experts. Nothing is sent."""
    for module in model.modules():
        if isinstance(module, ParallelModule):
            module.set_context(context)

"""What all experts share. E experts, L of them on this rank, G routing groups, S patches a group, D width."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn

from pmoe import noise
from pmoe.errors import UserError
from pmoe.models.context import ParallelContext
from pmoe.models.plan import Plan
from pmoe.models.step import new_salt


class Experts(nn.Module):
    """This rank's experts. Every parameter and buffer starts with the dimension L."""

    additive = False
    """Slots are independent, and a patch's output is a sum over them, so an exchange may split the work."""
    needs_seeds = False

    def __init__(self, count: int, width: int, ranks: ParallelContext) -> None:
        super().__init__()
        if count < 1 or count % ranks.exchange.size:
            raise UserError(f"{count} experts cannot be split over {ranks.exchange.size} expert ranks")
        self.count, self.width, self.ranks = count, width, ranks
        self.held = ranks.exchange.held(count)

    def normal(self, *shape: int, std: float) -> nn.Parameter:
        """`[L, *shape]`, where an expert's values depend on its global index and not on the layout."""
        salt, values = new_salt(), torch.empty(len(self.held), *shape)
        if not values.is_meta:
            for row, expert in zip(values, self.held, strict=True):
                generator = torch.Generator().manual_seed(noise.fold(salt, expert))
                row.copy_(torch.randn(shape, generator=generator, device="cpu") * std)
        return nn.Parameter(values)

    def dispatch(self, x_GSD: Tensor, plan: Plan) -> list[Tensor]:
        """What `forward(S, ...)` takes, for all experts: each tensor is `[E, G, ...]`."""
        raise NotImplementedError

    def combine(self, y: Tensor, plan: Plan, patches: int) -> Tensor:
        """`[G, ...]` from the results of all experts, `[E, G, ...]`."""
        raise NotImplementedError

    def serve(self, x_GSD: Tensor, plan: Plan) -> Tensor:
        """Dispatch, run and combine, for a plan that names only this rank's experts."""
        patches = x_GSD.shape[1]
        return self.combine(self(patches, *self.dispatch(x_GSD, plan)), plan, patches)


def expert_state(model: nn.Module) -> Iterator[tuple[str, Experts]]:
    """The names in the model's state dict of which a rank holds only its own rows, with their owners."""
    for prefix, module in model.named_modules():
        if isinstance(module, Experts):
            yield from ((f"{prefix}.{name}".lstrip("."), module) for name in module.state_dict())

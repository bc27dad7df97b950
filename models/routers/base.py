"""What all routers share: their input, logits, groups, capacity and losses.

B images, N patches an image, G routing groups, S patches a group, E experts, C slots, D width.
"""

from fractions import Fraction
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pmoe import noise
from pmoe.models.config import MoEConfig
from pmoe.models.context import Group, ParallelContext
from pmoe.models.losses import LOSSES, Scores, Votes
from pmoe.models.plan import Plan
from pmoe.models.step import Dropout, Step, new_salt


class Routing(NamedTuple):
    """One layer's routing of one batch. Only `loss` carries a gradient."""

    loss: Tensor
    """The weighted sum of `losses`."""
    losses: dict[str, Tensor]
    probability_BNE: Tensor
    plan: Plan
    tokens_per_expert_E: Tensor | None = None
    """Where patches choose: how many chose each expert, before any were dropped."""


def top(scores: Tensor, count: int) -> Tensor:
    """Indices of the largest fp32 scores along the last dimension, in order, with ties broken by index."""
    scores = scores.detach()
    if torch.compiler.is_exporting():
        return scores.sort(dim=-1, descending=True, stable=True).indices[..., :count]
    # Integers that order as (-score, index) have no ties, so the fastest sort will do: on CPU, numpy's.
    bits = scores.contiguous().view(torch.int32)
    sign = bits >> 31
    ordered = (((bits & 0x7FFFFFFF) ^ sign) - sign).long()
    keys = torch.arange(scores.shape[-1], device=scores.device).sub(ordered, alpha=2**32)
    if keys.is_cpu and not torch.compiler.is_compiling():
        return torch.from_numpy(np.sort(keys.numpy())[..., :count] & 0xFFFFFFFF)
    return keys.topk(count, largest=False).indices


class Router(nn.Module):
    """A subclass gives `route`, and may set the class attributes."""

    capacity_factor = 1.0
    """Unless the recipe gives one."""

    def __init__(self, config: MoEConfig, width: int, patches: int, ranks: ParallelContext) -> None:
        super().__init__()
        self.config, self.patches, self.ranks, self.salt = config, patches, ranks, new_salt()
        self.capacity_factor = config.capacity_factor or self.capacity_factor
        # Exact fractions, as in floats 20 x 1.05 / 7 would round up to 4.
        self.train_ratio = Fraction(str(self.capacity_factor)).as_integer_ratio()
        self.eval_ratio = Fraction(str(config.eval_capacity_factor or 0)).as_integer_ratio()
        self.norm = nn.LayerNorm(width) if config.input_norm else None
        self.dropout = Dropout(config.input_dropout)
        self.weight = nn.Parameter(torch.randn(self.outputs(), width) * (config.router_std or 0.02))
        weights = self.default_losses() | config.losses.model_dump(exclude_none=True)
        self.loss_weights = {name: weight for name, weight in weights.items() if weight}
        # With one patch an image there is nothing to balance inside an image: balance the whole batch.
        self.loss_peers = ranks.everyone if patches == 1 else Group()

    def outputs(self) -> int:
        return self.config.experts

    def default_losses(self) -> dict[str, float]:
        return {}

    def route(self, x_BND: Tensor, step: Step | None) -> tuple[Plan, Routing]:
        """The plan for fp32 patches. `step` is None in evaluation."""
        raise NotImplementedError

    def after_step(self, stats: list[Routing]) -> None:
        """Called after each optimizer step, with the stats of its micro-batches."""

    def forward(self, x_BND: Tensor, step: Step | None) -> tuple[Plan, Routing]:
        x_BND = x_BND.float()
        if self.norm is not None:
            x_BND = F.layer_norm(x_BND, x_BND.shape[2:], self.norm.weight.float(), self.norm.bias.float())
        return self.route(self.dropout(x_BND, step.seeds_B if step else None), step)

    @property
    def group(self) -> int:
        """Images a group. In evaluation no image may depend on its batch mates."""
        return self.config.group if self.training else 1

    def grouped(self, value_BNE: Tensor) -> Tensor:
        return value_BNE.reshape(-1, self.group * value_BNE.shape[1], value_BNE.shape[2])

    def capacity(self, patches: int, choices: int = 1) -> int:
        """Slots of each expert for a group of this many patches."""
        if self.eval_ratio[0] and not self.training:
            over, under = self.eval_ratio
        elif self.config.capacity:
            return min(patches, self.config.capacity * self.group)
        else:
            over, under = self.train_ratio
        under *= self.config.experts
        return min(patches, (patches * choices * over + under - 1) // under)

    def released(self, step: Step | None) -> Tensor | None:
        """From 0 while routing is uniform, to 1; None where there is no warm-up."""
        if step is None or not self.config.uniform_steps:
            return None
        return (step.number / self.config.uniform_steps - 1).clamp(0, 1)

    def tempered(self, logits: Tensor, step: Step | None) -> Tensor:
        if self.config.temperature != 1:
            logits = logits / self.config.temperature
        released = self.released(step)
        return logits if released is None else logits * released

    def logits(self, x_BND: Tensor, step: Step | None) -> Tensor:
        """`[G, S, E]`."""
        return self.grouped(self.tempered(x_BND @ self.weight.float().T, step))

    def to_choose_by(self, scores_GSE: Tensor, step: Step | None) -> Tensor:
        """Uniform scores all tie, so during the warm-up the choice is made at random."""
        released = self.released(step)
        if released is None or step is None:
            return scores_GSE
        shape_NE = (scores_GSE.shape[1] // self.group, scores_GSE.shape[2])
        lots_GSE = self.grouped(noise.uniform(step.seeds_B, self.salt + 1, shape_NE))
        return scores_GSE + (1 - released) * lots_GSE

    def finish(
        self,
        plan: Plan,
        logits_GSE: Tensor,
        probability_GSE: Tensor,
        choices: float,
        capacity: int,
        votes: Votes | None = None,
        tokens_per_expert_E: Tensor | None = None,
    ) -> tuple[Plan, Routing]:
        """Adds the losses, in training, and the stats to a plan."""
        losses, total = {}, logits_GSE.new_zeros(())
        if self.training and self.loss_weights:
            scores = Scores(logits_GSE, probability_GSE, choices, capacity, self.loss_peers, votes)
            if self.patches == 1:
                scores = scores.as_one_group()
            for name, weight in self.loss_weights.items():
                loss = LOSSES[name](scores)
                losses[name], total = loss.detach(), total + weight * loss
        _, patches, experts = logits_GSE.shape
        probability_BNE = probability_GSE.detach().reshape(-1, patches // self.group, experts)
        detached = type(plan)(*[value if value is None else value.detach() for value in plan])  # type: ignore[arg-type]
        return plan, Routing(total, losses, probability_BNE, detached, tokens_per_expert_E)

"""What all routers share: their input, logits, groups, capacity and losses.

B images, N patches an image, G routing groups, S patches a group, E experts, C slots, D width.
"""

from fractions import Fraction
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pmoe import noise
from pmoe.models.config import MoEConfig, SlotsConfig
from pmoe.models.context import SINGLE_PROCESS, ParallelModule
from pmoe.models.losses import LOSSES, Scores, Votes
from pmoe.models.plan import Plan
from pmoe.models.step import Clocked, Dropout, Step
from pmoe.models.weights import SelfInitialising, fill


class Routing(NamedTuple):
    """What a router did with one batch. Only `aux_loss` and the plan carry gradients."""

    plan: Plan
    aux_loss: Tensor
    """The weighted sum of `losses`."""
    losses: dict[str, Tensor]
    probability_BNE: Tensor
    tokens_per_expert_E: Tensor | None = None
    """Where patches choose: how many chose each expert, before any were dropped."""

    def detached(self) -> "Routing":
        """With no gradient but that of `aux_loss`."""
        # Not by `_replace`, whose result torch 2.11's compiler cannot hand out of a graph.
        return Routing(self.plan.detached(), *self[1:])


class Router(Clocked, ParallelModule, SelfInitialising):
    """The base of all routers. A subclass gives `route`; one of a shipped router may give only `scores`.

    Args:
        config: Its keys, as an instance of its attribute `Config`.
        dim: The width of a patch.
        patches: Patches an image, if the layer was told.
    """

    Config: ClassVar[type[MoEConfig]] = SlotsConfig
    config: Any
    capacity_factor = 1.0
    """Unless the recipe gives one."""
    blends = False
    """Whether its plan is a `Blend`."""
    is_sparse = True
    """Whether it makes a choice, so that a patch's experts can change at once."""

    def __init__(self, config: MoEConfig, dim: int, patches: int | None = None) -> None:
        super().__init__()
        self.config, self.patches = config, patches
        self.fixed_capacity = getattr(config, "capacity", None)
        self.capacity_factor = getattr(config, "capacity_factor", None) or self.capacity_factor
        # Exact fractions, as in floats 20 x 1.05 / 7 would round up to 4.
        self.train_ratio = Fraction(str(self.capacity_factor)).as_integer_ratio()
        self.eval_ratio = Fraction(str(getattr(config, "eval_capacity_factor", 0) or 0)).as_integer_ratio()
        self.norm = nn.LayerNorm(dim) if config.input_norm else None
        self.dropout = Dropout(config.input_dropout)
        self.weight = nn.Parameter(torch.randn(self.outputs(), dim) * (config.router_std or 0.02))
        weights = self.default_losses() | config.losses.model_dump(exclude_none=True)
        self.loss_weights = {name: weight for name, weight in weights.items() if weight}

    def reset_parameters(self) -> None:
        """Sets its weights after a build on the meta device. A subclass with more extends it."""
        values = torch.randn(
            self.weight.shape, generator=torch.Generator().manual_seed(self.salt), device="cpu"
        )
        fill(self.weight, values * (self.config.router_std or 0.02))
        if self.norm is not None:
            self.norm.reset_parameters()

    def outputs(self) -> int:
        """Rows of `weight`."""
        return self.config.experts

    def default_losses(self) -> dict[str, float]:
        """Weights of the losses that are on unless the recipe says otherwise."""
        return {}

    def scores(self, x_BND: Tensor) -> Tensor:
        """`[B, N, E]`: how well each patch suits each expert."""
        return x_BND @ self.weight.float().T

    def route(self, x_BND: Tensor, step: Step | None) -> Routing:
        """Makes a plan for fp32 patches, and returns `finish` of it. `step` is None in evaluation."""
        raise NotImplementedError

    def preferences(self, x_BND: Tensor, routing: Routing) -> Tensor:
        """`[B, N, E]`: what each expert ranked the patches by, for reports."""
        return routing.probability_BNE

    def observe(self, routing: Routing) -> None:
        """Called once for each training batch, however often activation checkpointing routes it."""

    def after_step(self) -> None:
        """Called after each optimizer step, on all ranks."""

    @property
    def learns_in_steps(self) -> bool:
        """Whether `after_step` changes it, from what all ranks observed."""
        return type(self).after_step is not Router.after_step

    def normed(self, x_BND: Tensor) -> Tensor:
        """The patches in fp32, after any `input_norm`."""
        if self.norm is None:
            return x_BND.float()
        return F.layer_norm(x_BND.float(), x_BND.shape[2:], self.norm.weight.float(), self.norm.bias.float())

    def forward(self, x_BND: Tensor, step: Step | None) -> Routing:
        return self.route(self.dropout(self.normed(x_BND), step.seeds_B if step else None), step)

    @property
    def group(self) -> int:
        """Images a group. In evaluation no image may depend on its batch mates."""
        return self.config.images_per_group if self.training else 1

    def grouped(self, value_BNE: Tensor) -> Tensor:
        """`[G, S, E]`: the images of each group together."""
        return value_BNE.reshape(-1, self.group * value_BNE.shape[1], value_BNE.shape[2])

    def capacity(self, patches: int, choices: int = 1) -> int:
        """Slots of each expert for a group of this many patches."""
        if self.eval_ratio[0] and not self.training:
            over, under = self.eval_ratio
        elif self.fixed_capacity:
            return min(patches, self.fixed_capacity * self.group)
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
        """Under the temperature and the warm-up."""
        if self.config.temperature != 1:
            logits = logits / self.config.temperature
        released = self.released(step)
        return logits if released is None else logits * released

    def logits(self, x_BND: Tensor, step: Step | None) -> Tensor:
        """`[G, S, E]`: the scores, tempered and grouped."""
        return self.grouped(self.tempered(self.scores(x_BND), step))

    def to_choose_by(self, scores_GSE: Tensor, step: Step | None) -> Tensor:
        """Uniform scores all tie, so during the warm-up the choice is made at random."""
        released = self.released(step)
        if released is None or step is None:
            return scores_GSE
        shape_NE = (scores_GSE.shape[1] // self.group, scores_GSE.shape[2])
        draws_GSE = self.grouped(noise.uniform(step.seeds_B, self.salt + 1, shape_NE))
        return scores_GSE + (1 - released) * draws_GSE

    def finish(
        self,
        plan: Plan,
        logits_GSE: Tensor,
        probability_GSE: Tensor,
        choices: float,
        capacity: int,
        votes: Votes | None = None,
        tokens_per_expert_E: Tensor | None = None,
    ) -> Routing:
        """Adds the losses, in training, to a plan. `choices` is the number of experts for each patch."""
        losses, total = {}, logits_GSE.new_zeros(())
        patches = logits_GSE.shape[1] // self.group
        if self.training and self.loss_weights:
            # With one patch an image there is nothing to balance inside an image: balance the whole batch.
            context = self.context if patches == 1 else SINGLE_PROCESS
            weight_B = self.image_weights(logits_GSE.shape[0] * self.group)
            weight_G = None if weight_B is None else weight_B[:: self.group]
            scores = Scores(logits_GSE, probability_GSE, choices, capacity, context.world, votes, weight_G)
            if patches == 1:
                scores = scores.as_one_group(weight_B)
            for name, weight in self.loss_weights.items():
                loss = LOSSES[name](scores)
                losses[name], total = loss.detach(), total + weight * loss
        probability_BNE = probability_GSE.detach().reshape(-1, patches, logits_GSE.shape[2])
        return Routing(plan, total, losses, probability_BNE, tokens_per_expert_E)

"""Slots hold weighted sums of one image's patches. Soft MoE, Puigcerver et al. 2023.

B images, N patches an image, E experts, C slots an expert, D width.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pmoe.errors import UserError
from pmoe.models.config import CapacityConfig
from pmoe.models.plan import Blend
from pmoe.models.routers.base import Router, Routing
from pmoe.models.step import Step
from pmoe.models.weights import fill


class Soft(Router):
    """Each slot is a weighted sum of one image's patches, and each patch's output one of the slots'."""

    Config = CapacityConfig
    blends, is_sparse = True, False

    def __init__(self, config: CapacityConfig, dim: int, patches: int | None = None) -> None:
        if patches is None and config.capacity_factor:
            raise UserError(
                "each slot of moe.router=soft has weights, so capacity_factor needs the number of patches; "
                "give patches=N, or the slots of each expert as capacity"
            )
        super().__init__(config, dim, patches)
        self.scale = nn.Parameter(torch.ones(1))

    def reset_parameters(self) -> None:
        super().reset_parameters()
        fill(self.scale, torch.ones(1))

    def outputs(self) -> int:
        slots = self.capacity(self.patches) if self.patches else self.config.capacity or 1
        return self.config.experts * slots

    def scores(self, x_BND: Tensor) -> Tensor:
        """For each slot, in place of each expert."""
        return self.scale.float() * (F.normalize(x_BND, dim=2) @ F.normalize(self.weight.float(), dim=1).T)

    def route(self, x_BND: Tensor, step: Step | None) -> Routing:
        logits = self.logits(x_BND, step)
        logits_BNEC, dispatch_BNEC, combine_BNEC = [
            value.unflatten(2, (self.config.experts, -1))
            for value in (logits, logits.softmax(1), logits.softmax(2))
        ]
        plan = Blend(dispatch_BNEC.permute(2, 0, 3, 1), combine_BNEC.permute(2, 0, 3, 1))
        # An expert's logit is that of its slots together.
        return self.finish(plan, logits_BNEC.logsumexp(3), combine_BNEC.sum(3), 1, x_BND.shape[1])

"""Slots hold weighted sums of one image's patches. Soft MoE, Puigcerver et al. 2023.

B images, N patches an image, E experts, C slots an expert, D width.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pmoe.models.config import MoEConfig
from pmoe.models.context import ParallelContext
from pmoe.models.plan import Blend, Plan
from pmoe.models.routers.base import Router, Routing
from pmoe.models.step import Step


class Soft(Router):
    def __init__(self, config: MoEConfig, width: int, patches: int, ranks: ParallelContext) -> None:
        super().__init__(config, width, patches, ranks)
        self.scale = nn.Parameter(torch.ones(1))

    @property
    def group(self) -> int:
        """Slots that mixed several images in training would mean something else in evaluation."""
        return 1

    def outputs(self) -> int:
        return self.config.experts * self.capacity(self.patches)

    def route(self, x_BND: Tensor, step: Step | None) -> tuple[Plan, Routing]:
        cosines = F.normalize(x_BND, dim=2) @ F.normalize(self.weight.float(), dim=1).T
        logits = self.tempered(self.scale.float() * cosines, step)
        logits_BNEC, dispatch_BNEC, combine_BNEC = [
            value.unflatten(2, (self.config.experts, -1))
            for value in (logits, logits.softmax(1), logits.softmax(2))
        ]
        plan = Blend(dispatch_BNEC.permute(2, 0, 3, 1), combine_BNEC.permute(2, 0, 3, 1))
        # An expert's logit is that of its slots together.
        return self.finish(plan, logits_BNEC.logsumexp(3), combine_BNEC.sum(3), 1, x_BND.shape[1])

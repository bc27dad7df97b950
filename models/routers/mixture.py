"""Every expert sees every patch, weighted by a softmax. The dense mixture of Rokah et al. 2026.

B images, N patches an image, G routing groups, S patches a group, E experts, D width.
"""

import torch
from torch import Tensor

from pmoe.models.config import GroupConfig
from pmoe.models.plan import Slots
from pmoe.models.routers.base import Router, Routing
from pmoe.models.step import Step


class Mixture(Router):
    """Every expert takes every patch, weighted by a softmax."""

    Config = GroupConfig
    is_sparse = False

    def default_losses(self) -> dict[str, float]:
        return {"kl": 0.01}

    def route(self, x_BND: Tensor, step: Step | None) -> Routing:
        logits_GSE = self.logits(x_BND, step)
        groups, patches, experts = logits_GSE.shape
        probability_GSE = logits_GSE.softmax(2)
        index_EGS = torch.arange(patches, device=x_BND.device).expand(experts, groups, patches)
        plan = Slots(index_EGS, probability_GSE.permute(2, 0, 1))
        return self.finish(plan, logits_GSE, probability_GSE, experts, patches)

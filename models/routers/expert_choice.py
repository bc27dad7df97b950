"""Each expert takes its top patches. Zhou et al. 2022, and Chowdhury et al. 2023 inside one image.

B images, N patches an image, G routing groups, S patches a group, E experts, C slots, D width.
"""

import torch
from torch import Tensor

from pmoe.models.config import ExpertChoiceConfig
from pmoe.models.ops.sorting import top
from pmoe.models.plan import Slots
from pmoe.models.routers.base import Router, Routing
from pmoe.models.step import Step


class ExpertChoice(Router):
    """Each expert takes the patches that score highest for it, so all experts have the same load."""

    Config = ExpertChoiceConfig
    capacity_factor = 2.0

    def preferences(self, x_BND: Tensor, routing: Routing) -> Tensor:
        if self.config.gate in (None, "experts"):
            return routing.probability_BNE
        return self.logits(self.normed(x_BND), None)

    def route(self, x_BND: Tensor, step: Step | None) -> Routing:
        logits_GSE = self.logits(x_BND, step)
        _, patches, experts = logits_GSE.shape
        probability_GSE = logits_GSE.softmax(2)
        gate = self.config.gate or "experts"
        # A softmax over patches keeps the logits' order, but could round them into ties.
        scores_GSE = probability_GSE if gate == "experts" else logits_GSE
        capacity = self.capacity(patches)
        index_EGC = top(self.to_choose_by(scores_GSE, step).permute(2, 0, 1), capacity)
        if gate == "patches":
            scores_GSE = scores_GSE.softmax(1)
        # Torch 2.11 compiles a gather from the transposed scores into C++ that does not build.
        place_GSE = torch.arange(scores_GSE.numel(), device=scores_GSE.device).view_as(scores_GSE)
        place_EGC = place_GSE.permute(2, 0, 1).gather(2, index_EGC)
        gate_EGC = scores_GSE.flatten().gather(0, place_EGC.flatten()).view_as(index_EGC)
        if gate == "selected":
            gate_EGC = gate_EGC.softmax(2)
        elif gate == "one":
            gate_EGC = torch.ones_like(gate_EGC)
        choices = capacity * experts / patches if self.config.capacity else self.capacity_factor
        # Or a huge factor would make the capacity loss huge, although every patch has room.
        choices = min(choices, experts)
        return self.finish(Slots(index_EGC, gate_EGC), logits_GSE, probability_GSE, choices, capacity)

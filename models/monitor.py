"""What a layer's routing looks like, for logs and reports. B images, N patches, E experts."""

import torch
from torch import Tensor
from torch.nn import functional as F

from pmoe.models.context import Padding, weighted
from pmoe.models.plan import Slots
from pmoe.models.routers.base import Routing


def gates(routing: Routing) -> Tensor:
    """`[B, N, E]`: the weight with which each expert took each patch, and 0 where it did not."""
    if not isinstance(routing.plan, Slots):
        return routing.probability_BNE
    images, patches, _ = routing.probability_BNE.shape
    gate_EGS = routing.plan.per_patch(routing.plan.gate_EGC, images * patches // routing.plan.shape[1])
    return gate_EGS.permute(1, 2, 0).reshape(images, patches, -1)


def summarise(routing: Routing, padding: Padding | None = None) -> dict[str, Tensor]:
    """Means over this rank's patches, on the device, so that they average over ranks and micro-batches.

    `use` is a vector: each expert's share of the choices where patches choose, else of the gates.
    """
    gate_BNE, groups = gates(routing), routing.plan.shape[1]
    weight_B = gate_BNE.new_ones(len(gate_BNE))
    if padding is not None and len(padding.weight_B) == len(weight_B):
        weight_B = padding.weight_B.to(weight_B.dtype)
    taken_BNE = gate_BNE > 0
    # By group, so that the mean over ranks is the same on any layout.
    use_GE = F.normalize(gate_BNE.reshape(groups, -1, gate_BNE.shape[2]).sum(1), p=1)
    summary = {
        "use": weighted(use_GE, weight_B.view(groups, -1)[:, 0]).mean(0),
        "entropy": weighted(torch.special.entr(routing.probability_BNE).sum(2), weight_B).mean(),
        "uncovered": weighted((~taken_BNE.any(2)).float(), weight_B).mean(),
    }
    if routing.tokens_per_expert_E is not None:
        choices = routing.tokens_per_expert_E.sum()
        dropped = choices - weighted(taken_BNE, weight_B > 0).sum()
        summary["use"] = routing.tokens_per_expert_E / choices.clamp(min=1) * weight_B.mean()
        summary["dropped"] = dropped / choices.clamp(min=1) * weight_B.mean()
    return summary | {f"{name}_loss": value for name, value in routing.losses.items()}

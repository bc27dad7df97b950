"""What a layer's routing looks like, for logs and reports. B images, N patches, E experts."""

import torch
from torch import Tensor
from torch.nn import functional as F

from pmoe.models.plan import Slots
from pmoe.models.routers.base import Routing


def gates(routing: Routing) -> Tensor:
    """`[B, N, E]`: the weight with which each expert took each patch, and 0 where it did not."""
    if not isinstance(routing.plan, Slots):
        return routing.probability_BNE
    images, patches, _ = routing.probability_BNE.shape
    gate_EGS = routing.plan.per_patch(routing.plan.gate_EGC, images * patches // routing.plan.shape[1])
    return gate_EGS.permute(1, 2, 0).reshape(images, patches, -1)


def summarise(routing: Routing) -> dict[str, Tensor]:
    """Means over this rank's patches, on the device, so that they average over ranks and micro-batches.

    `use` is a vector: each expert's share of the choices where patches choose, else of the gates.
    """
    gate_BNE = gates(routing)
    taken_BNE = gate_BNE > 0
    summary = {
        # By group, so that the mean over ranks is the same on any layout.
        "use": F.normalize(gate_BNE.reshape(routing.plan.shape[1], -1, gate_BNE.shape[2]).sum(1), p=1).mean(
            0
        ),
        "entropy": torch.special.entr(routing.probability_BNE).sum(2).mean(),
        "uncovered": 1 - taken_BNE.any(2).float().mean(),
    }
    if routing.tokens_per_expert_E is not None:
        summary["use"] = routing.tokens_per_expert_E / routing.tokens_per_expert_E.sum()
        summary["dropped"] = 1 - taken_BNE.sum() / routing.tokens_per_expert_E.sum()
    return summary | {f"{name}_loss": value for name, value in routing.losses.items()}

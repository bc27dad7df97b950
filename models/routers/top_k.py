"""Each patch takes its top experts, with noise. Riquelme et al. 2021 (V-MoE) and Shazeer et al. 2017.

B images, N patches an image, G routing groups, S patches a group, E experts, K choices, C slots, D width.
"""

from collections.abc import Callable
from typing import Any, Self

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from pmoe import noise
from pmoe.models.config import TopKConfig
from pmoe.models.losses import Votes
from pmoe.models.ops.exporting import is_exporting
from pmoe.models.ops.sorting import top
from pmoe.models.plan import Slots
from pmoe.models.routers.base import Router, Routing
from pmoe.models.step import Step


class TopK(Router):
    """Each patch takes the k experts that score highest for it, while they have room."""

    Config = TopKConfig
    capacity_factor = 1.05
    bias: Tensor
    counts_E: Tensor

    def __init__(self, config: TopKConfig, dim: int, patches: int | None = None) -> None:
        super().__init__(config, dim, patches)
        if config.form == "shazeer":
            self.noise_weight = nn.Parameter(torch.zeros(config.experts, dim))
        if config.bias_rate:
            self.register_buffer("bias", torch.zeros(config.experts))
            self.register_buffer("counts_E", torch.zeros(config.experts, dtype=torch.int64), persistent=False)

    def reset_parameters(self) -> None:
        super().reset_parameters()
        for name in ("noise_weight", "bias", "counts_E"):
            if hasattr(self, name):
                nn.init.zeros_(getattr(self, name))

    def _load_from_state_dict(self, *args: Any) -> None:
        super()._load_from_state_dict(*args)
        if self.config.bias_rate:
            # A load with `assign=True` would leave it on the meta device.
            self.counts_E = torch.zeros_like(self.bias, dtype=torch.int64)

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        bias = getattr(self, "bias", None)
        super()._apply(fn, recurse)
        if bias is not None and self.bias.dtype != bias.dtype:
            # Routers work in fp32, and in 16 bits its small steps would be rounded away.
            self.bias = bias.to(self.bias.device)
        return self

    def default_losses(self) -> dict[str, float]:
        if self.config.bias_rate:
            return {}
        return dict.fromkeys(("importance", "load"), 0.1 if self.config.form == "shazeer" else 0.005)

    def route(self, x_BND: Tensor, step: Step | None) -> Routing:
        config = self.config
        logits_GSE = self.logits(x_BND, step)
        probability_GSE = logits_GSE.softmax(2)
        noisy_GSE, softmax_GSE, std_GSE = logits_GSE, probability_GSE, None
        if step is not None and config.form == "shazeer":
            std_GSE = self.grouped(F.softplus(x_BND @ self.noise_weight.float().T) + 0.01)
        if step is not None and config.noise:
            draw_GSE = self.grouped(noise.normal(step.seeds_B, self.salt, (x_BND.shape[1], config.experts)))
            scale = config.noise * (1 - step.progress) if config.noise_decay else config.noise
            noisy_GSE = logits_GSE + draw_GSE * (
                scale / config.experts if std_GSE is None else scale * std_GSE
            )
            softmax_GSE = noisy_GSE.softmax(2)

        scores_GSE = softmax_GSE + self.bias if config.bias_rate else noisy_GSE
        expert_GSK = top(self.to_choose_by(scores_GSE, step), config.k)
        if config.form == "shazeer":
            gate_GSK = noisy_GSE.gather(2, expert_GSK).softmax(2)
        else:
            gate_GSK = softmax_GSE.gather(2, expert_GSK)

        capacity = self.capacity(logits_GSE.shape[1], config.k)
        plan, tokens_per_expert_E = self._fill(expert_GSK, gate_GSK, capacity)
        if (weight_B := self.image_weights(x_BND.shape[0])) is not None:
            expert_BR = expert_GSK.reshape(len(x_BND), -1)
            is_real_BR = (weight_B > 0).long()[:, None].expand_as(expert_BR)
            tokens_per_expert_E = torch.zeros_like(tokens_per_expert_E).scatter_add(
                0, expert_BR.flatten(), is_real_BR.flatten()
            )
        votes = Votes(noisy_GSE, std_GSE, expert_GSK[..., :1])
        return self.finish(plan, logits_GSE, probability_GSE, config.k, capacity, votes, tokens_per_expert_E)

    def _drops_nothing(self) -> bool:
        # One image is far less balanced than the groups that the capacity was meant for.
        alone = not self.training and self.config.group > 1 and not self.config.eval_capacity_factor
        return self.config.dropless or alone

    def _fill(self, expert_GSK: Tensor, gate_GSK: Tensor, capacity: int) -> tuple[Slots, Tensor]:
        """Serves all first choices, then all second choices, until an expert's slots are full."""
        pooled = False
        if self._drops_nothing():
            capacity = expert_GSK.shape[1]
            # An exported graph needs static shapes, so there every expert has room for every patch.
            pooled = capacity > 1 and not is_exporting()
        if pooled:
            expert_GSK, gate_GSK = expert_GSK.flatten(0, 1)[None], gate_GSK.flatten(0, 1)[None]
        groups, patches, k = expert_GSK.shape
        device = expert_GSK.device

        order_GS = top(gate_GSK[..., 0], patches) if self.config.priority else None
        if order_GS is not None:
            order_GSK = order_GS[..., None].expand(-1, -1, k)
            expert_GSK, gate_GSK = expert_GSK.gather(1, order_GSK), gate_GSK.gather(1, order_GSK)
        # R requests, in the order of service.
        expert_GR, gate_GR = expert_GSK.mT.flatten(1), gate_GSK.mT.flatten(1)
        requests = k * patches
        by_expert_GR = (expert_GR * requests + torch.arange(requests, device=device)).argsort(dim=1)
        tokens_per_expert_GE = expert_GR.new_zeros(groups, self.config.experts)
        tokens_per_expert_GE = tokens_per_expert_GE.scatter_add(1, expert_GR, torch.ones_like(expert_GR))
        if pooled:
            capacity = int(self.context.dispatcher.largest(tokens_per_expert_GE.max()).clamp(min=2))
            # The compiler treats sizes of 0 and 1 apart, so it must know that this is neither.
            torch._check(capacity >= 2)

        slot_C = torch.arange(capacity, device=device)
        place_GEC = (tokens_per_expert_GE.cumsum(1) - tokens_per_expert_GE)[..., None] + slot_C
        request = by_expert_GR.gather(1, place_GEC.flatten(1).clamp(max=requests - 1))
        index = request % patches if order_GS is None else order_GS.gather(1, request % patches)
        gate_GEC = gate_GR.gather(1, request).view_as(place_GEC) * (slot_C < tokens_per_expert_GE[..., None])
        return Slots(
            index.view_as(place_GEC).transpose(0, 1), gate_GEC.transpose(0, 1)
        ), tokens_per_expert_GE.sum(0)

    @property
    def learns_in_steps(self) -> bool:
        return bool(self.config.bias_rate)

    def observe(self, routing: Routing) -> None:
        if self.config.bias_rate and routing.tokens_per_expert_E is not None:
            self.counts_E.add_(routing.tokens_per_expert_E)

    def after_step(self) -> None:
        """Loss-free balancing, DeepSeek-V3."""
        if self.config.bias_rate:
            counts_E = self.context.world.sum(self.counts_E)
            self.bias += self.config.bias_rate * (counts_E.sum() - counts_E * len(counts_E)).sign()
            self.counts_E.zero_()

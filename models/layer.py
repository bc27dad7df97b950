"""The MoE layer: route, dispatch, experts, combine. B images, N patches, D width."""

import pkgutil

import torch
from torch import Tensor, nn
from torch.profiler import record_function

from pmoe import noise
from pmoe.errors import UserError
from pmoe.models.config import ROUTERS, MoEConfig
from pmoe.models.experts.base import Experts
from pmoe.models.experts.mlp import MlpExperts
from pmoe.models.plan import Slots
from pmoe.models.precision import for_matmul, full_precision
from pmoe.models.routers.base import Router, Routing
from pmoe.models.step import Step


class MoE(nn.Module):
    """Routes `[B, patches, experts.width]` to experts, wherever their ranks hold them."""

    def __init__(self, config: MoEConfig, experts: Experts, patches: int) -> None:
        super().__init__()
        if experts.count != config.experts:
            raise UserError(f"the layer was given {experts.count} experts, but moe.experts={config.experts}")
        if config.router == "soft" and (not experts.additive or patches == 1):
            raise UserError("moe.router=soft blends patches for MLP experts, as in a ViT; use another router")
        self.config = config
        router: type[Router] = pkgutil.resolve_name(ROUTERS[config.router])
        self.router = router(config, experts.width, patches, experts.ranks)
        self.experts = experts
        self.exchange = experts.ranks.exchange
        self.shared = None
        if config.shared:
            if not isinstance(experts, MlpExperts):
                raise UserError("moe.shared needs MLP experts; set it to false")
            self.shared = experts.plain()

    def forward(self, x_BND: Tensor, step: Step | None = None) -> tuple[Tensor, Routing]:
        images, patches, width = x_BND.shape
        step = (step or Step.random(images, x_BND.device)) if self.training else None
        if images % self.router.group:
            raise UserError(f"{images} images do not fill groups of moe.group={self.router.group}")
        with record_function("pmoe.routing"), full_precision(x_BND):
            plan, stats = self.router(x_BND, step)
            x_GSD = x_BND.reshape(plan.shape[1], -1, width)
            if isinstance(plan, Slots) and self.config.renormalise:
                plan = plan.renormalised(x_GSD.shape[1])
            if isinstance(plan, Slots) and step and self.experts.needs_seeds:
                seeds_BN = noise.mix(step.seeds_B[:, None] ^ torch.arange(patches, device=x_BND.device))
                plan = plan.seeded(seeds_BN.view(x_GSD.shape[:2]))
        y = self.exchange(self.experts, for_matmul(x_GSD), plan)
        y = y.reshape(images, -1, y.shape[-1])
        if self.shared is not None:
            y = y + self.shared(x_BND, step.seeds_B if step else None)
        return y, stats

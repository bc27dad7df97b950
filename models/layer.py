"""The MoE layer: route, dispatch, experts, combine. B images, N patches, D width."""

from collections.abc import Iterable, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parallel import DistributedDataParallel
from torch.profiler import record_function

from pmoe import noise
from pmoe.errors import UserError
from pmoe.models.config import PLACEMENT_KEYS, ROUTERS, MoEConfig
from pmoe.models.context import ParallelContext
from pmoe.models.counter import StepCounter
from pmoe.models.experts.base import DEFERRED, Experts
from pmoe.models.experts.mlp import ACTIVATIONS, Gated, MlpExperts
from pmoe.models.mlp_wiring import DenseForm
from pmoe.models.ops.exporting import is_exporting
from pmoe.models.ops.fused_mlp import Activation
from pmoe.models.plan import Slots
from pmoe.models.precision import for_matmul, full_precision
from pmoe.models.routers.base import Router, Routing
from pmoe.models.step import Dropout, Step
from pmoe.plugins import import_path


class MoE(StepCounter):
    """A mixture of expert MLPs, in place of one MLP: `[B, ..., dim]` to `[B, ..., out_dim]`.

    All that lies between the first and the last dimension is one image's patches, of which there may be any
    number. After a call, `routing` holds what the router did. Add `pmoe.aux_loss(model)` to the loss.

    Args:
        dim: The width of a patch.
        hidden: An expert's hidden size. Default: 4 x dim.
        experts: How many. Default: 8.
        router: `expert_choice` (the default), `top_k`, `soft`, `mixture`, a `Router` class or its import
            path.
        config: A recipe's `moe` section, in place of `experts`, `router` and `keys`.
        activation: `gelu`, `gelu_tanh`, `quick_gelu`, `relu`, `silu`, or a function.
        gated: Multiply the activation by a second projection. With `silu` that is SwiGLU.
        bias: Whether the experts have biases.
        dropout: On the experts' hidden units.
        output_dropout: On the layer's output.
        out_dim: The width of the output. Default: dim.
        channels_first: Take and give `[B, dim, ...]`.
        patches: Patches an image. Only `soft` reads it, and without it has one slot for each expert.
        total_steps: The length of your loop, for `noise_decay`.
        **keys: Any other `moe` key of a recipe, such as `k=2`, `capacity_factor=1` or `losses={"z": 0.001}`.
    """

    def __init__(
        self,
        dim: int,
        hidden: int | None = None,
        experts: int | Experts | None = None,
        router: str | type[Router] | None = None,
        *,
        config: MoEConfig | None = None,
        activation: str | Activation = "gelu",
        gated: bool = False,
        bias: bool = True,
        dropout: float = 0,
        output_dropout: float = 0,
        out_dim: int | None = None,
        channels_first: bool = False,
        patches: int | None = None,
        total_steps: int | None = None,
        **keys: Any,
    ) -> None:
        super().__init__(total_steps)
        count = None if isinstance(experts, Experts) else experts
        self.config = config = layer_config(config, count, router, keys)
        if not config.experts:
            raise UserError("an MoE layer needs experts; with moe.experts=0, use a dense MLP in its place")
        if (
            not (0 <= dropout < 1 and 0 <= output_dropout < 1)
            or dim < 1
            or (hidden is not None and hidden < 1)
        ):
            raise UserError("an MoE layer needs sizes of at least 1, and dropout from 0 to below 1")
        if not isinstance(experts, Experts):
            hidden, function = hidden or config.hidden or 4 * dim, _activation(activation, gated)
            experts = MlpExperts(
                config.experts, dim, hidden, out_dim, activation=function, dropout=dropout, bias=bias
            )
        self.router = ROUTERS.load(config.router)(config, dim, patches)
        if self.router.blends and (not experts.additive or patches == 1):
            raise UserError(
                f"moe.router={config.router} blends patches for MLP experts, as in a ViT; use another router"
            )
        self.experts, self.channels_first = experts, channels_first
        self.renormalise, self.shared = getattr(config, "renormalise", False), None
        if config.shared:
            if not isinstance(experts, MlpExperts):
                raise UserError("moe.shared needs MLP experts; set it to false")
            self.shared = experts.plain()
        self.output_dropout = Dropout(output_dropout) if output_dropout else None
        self.dense_form = DenseForm()
        self.routing: Routing | None = None
        self.loss_lacks_gradient = False
        # Importing the compiler takes a second, which opening a shipped network is spared.
        if not DEFERRED.get():
            allow_checkpointing_under_compile()

    def __getstate__(self) -> dict[str, Any]:
        # The last routing is part of a graph, which cannot be copied.
        return super().__getstate__() | {"routing": None}

    def forward(self, x: Tensor) -> Tensor:
        if self.channels_first:
            x = x.movedim(1, -1)
        if x.ndim < 2 or x.shape[-1] != self.experts.width:
            raise UserError(f"this layer takes [images, ..., {self.experts.width}], not {list(x.shape)}")
        y = self.route_patches(x.reshape(x.shape[0], -1, x.shape[-1])).reshape(*x.shape[:-1], -1)
        return y.movedim(-1, 1) if self.channels_first else y

    def route_patches(self, x_BND: Tensor) -> Tensor:
        images, patches, width = x_BND.shape
        if images % self.router.group:
            raise UserError(f"{images} images do not fill groups of moe.group={self.router.group}")
        if DistributedDataParallel._active_ddp_module is not None:
            self._check_ddp()
        recomputing = not torch.compiler.is_compiling() and torch._C._current_graph_task_id() != -1
        step = self._step(images, recomputing) if self.training else None
        with record_function("pmoe.routing"), full_precision(x_BND):
            routing = self.router(x_BND, step)
            if not recomputing and not is_exporting():
                self._record(routing)
            plan = routing.plan
            x_GSD = x_BND.reshape(plan.shape[1], -1, width)
            if isinstance(plan, Slots) and self.renormalise:
                plan = plan.renormalised(x_GSD.shape[1])
            if step and self.experts.needs_seeds:
                seeds_BN = noise.mix(step.seeds_B[:, None] ^ torch.arange(patches, device=x_BND.device))
                plan = plan.seeded(seeds_BN.view(x_GSD.shape[:2]))
        y = self.experts(for_matmul(x_GSD), plan)
        y, seeds_B = y.reshape(images, -1, y.shape[-1]), step.seeds_B if step else None
        if self.shared is not None:
            y = y + self.shared(x_BND, seeds_B)
        return y if self.output_dropout is None else self.output_dropout(y, seeds_B)

    def _step(self, images: int, recomputing: bool) -> Step:
        if (step := self.router.clock.step) is not None:
            return step.for_rows(images)
        if not recomputing:
            self.begin_batch()
        return self.own_step(images)

    def _record(self, routing: Routing) -> None:
        self.routing = routing.detached()
        self.loss_lacks_gradient = len(routing.losses) > 0 and not torch.is_grad_enabled()
        if self.training:
            self.router.observe(routing)

    def _check_ddp(self) -> None:
        if self.context.dispatcher.size > 1 or (self.router.learns_in_steps and self.context.world.size == 1):
            raise UserError(
                "DistributedDataParallel would give every rank the experts and the routers' biases of "
                "rank 0; "
                "use pmoe.parallelize(model) alone in its place"
            )

    def set_context(self, context: ParallelContext) -> None:
        self.context, self.routing = context, None

    def finish_step(self) -> None:
        super().finish_step()
        if self.routing is not None:
            # The next pass may skip this layer, and this graph is spent.
            self.routing = self.routing._replace(aux_loss=self.routing.aux_loss.detach())


def layer_config(
    config: MoEConfig | None, experts: int | None, router: str | type[Router] | None, keys: Mapping[str, Any]
) -> MoEConfig:
    """From a recipe's section, or else from keywords."""
    if config is not None:
        if keys or experts is not None or router is not None:
            raise UserError("give config, or else experts, router and other keys; not both")
        return config
    if idle := [key for key in PLACEMENT_KEYS if key in keys]:
        raise UserError(
            f"moe.{idle[0]} says where a network has experts, and not what a layer does; remove it"
        )
    name = router if isinstance(router, str | None) else import_path(router)
    return ROUTERS.configure(
        {"experts": 8 if experts is None else experts, "router": name or "expert_choice", **keys}
    )


def _activation(activation: str | Activation, gated: bool) -> Activation:
    if isinstance(activation, str):
        if activation not in ACTIVATIONS:
            raise UserError(f"activation={activation} is unknown; use {', '.join(ACTIVATIONS)} or a function")
        activation = ACTIVATIONS[activation]
    return Gated(activation) if gated else activation


def allow_checkpointing_under_compile() -> None:
    """A layer records its routing, which inside a checkpoint would otherwise break the graph."""
    import torch._dynamo

    torch._dynamo.config.skip_fwd_side_effects_in_bwd_under_checkpoint = True


def moe_layers(model: nn.Module) -> dict[str, MoE]:
    """A model's MoE layers, by name."""
    return {name: module for name, module in model.named_modules() if isinstance(module, MoE)}


def aux_loss(model: nn.Module) -> Tensor:
    """The routers' weighted balancing losses in each layer's last call, summed. Add it to your loss.

    It is 0 in evaluation, and for routers that need none, such as expert choice.
    """
    return summed_aux_loss(moe_layers(model).values())


def summed_aux_loss(layers: Iterable[MoE]) -> Tensor:
    losses = []
    for layer in layers:
        if layer.routing is None:
            continue
        if layer.loss_lacks_gradient and torch.is_grad_enabled() and layer.router.weight.requires_grad:
            raise UserError(
                "an MoE layer last ran without gradients, so its balancing loss would train nothing; take "
                "aux_loss right after the pass that you train on, and checkpoint with use_reentrant=False"
            )
        losses.append(layer.routing.aux_loss)
    return sum(losses[1:], losses[0]) if losses else torch.zeros(())

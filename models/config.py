"""The `model` and `moe` sections of a recipe. Imports no torch, so that mistakes are reported at once."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, field_validator, model_validator

from pmoe.section import Section

Share = Annotated[float, Field(ge=0, lt=1)]
Size = Annotated[int, Field(gt=0, le=2**20)]
# No larger than fp32 holds.
Weight = Annotated[float, Field(ge=0, le=3.4e38)]
Scale = Annotated[float, Field(ge=1e-30, le=3.4e38)]
Factor = Annotated[float, Field(gt=0, le=2**20)]

ROUTERS = {
    "expert_choice": "pmoe.models.routers.expert_choice:ExpertChoice",
    "top_k": "pmoe.models.routers.top_k:TopK",
    "soft": "pmoe.models.routers.soft:Soft",
    "mixture": "pmoe.models.routers.mixture:Mixture",
}
NETWORKS = {
    "wrn": "pmoe.models.networks.wrn:WRN",
    "vit": "pmoe.models.networks.vit:ViT",
    "resnet18": "pmoe.models.networks.resnet:ResNet18",
    "two_layer": "pmoe.models.networks.two_layer:TwoLayer",
}
# The `model` keys that each built-in network reads.
NETWORK_KEYS = {
    "wrn": {"width", "depth"},
    "vit": {"size", "depth", "dim", "heads", "patch", "pool", "norm_eps", "drop_path", "recompute"}
    | {"class_token", "norm_after_pool", "activation"},
    "resnet18": {"dropout"},
    "two_layer": {"patch", "neurons", "init_std", "output"},
}
# The `moe` keys that only some built-in networks read, and those that only some routers read.
NETWORK_MOE_KEYS = {
    "wrn": {"blocks", "last", "patch", "kernel"},
    "vit": {"blocks", "last", "hidden", "shared"},
    "resnet18": {"hidden", "shared"},
    "two_layer": {"shared"},
}
_CAPACITY = {"capacity", "capacity_factor"}
_SLOTS = _CAPACITY | {"eval_capacity_factor", "group", "renormalise"}
ROUTER_KEYS = {
    "expert_choice": _SLOTS | {"gate"},
    "top_k": _SLOTS | {"k", "form", "priority", "dropless", "noise", "noise_decay", "bias_rate"},
    "soft": _CAPACITY,
    "mixture": {"group"},
}
VIT_SIZES = {"Ti": (12, 192, 3), "S": (12, 384, 6), "B": (12, 768, 12), "L": (24, 1024, 16)}


def _of_others(table: Mapping[str, set[str]], name: str) -> set[str]:
    return set().union(*table.values()) - table[name] if name in table else set()


def idle_keys(keys: Mapping[str, Any]) -> dict[str, str]:
    """The dotted keys that these leave with no effect, each with the setting that does so.

    A recipe's inherited values for them are dropped, so that one override switches it. Others are refused.
    """
    idle = {"router": _of_others(ROUTER_KEYS, str(keys.get("moe.router")))}
    if keys.get("moe.capacity"):
        idle["capacity"] = {"capacity_factor"}
    elif keys.get("moe.capacity_factor"):
        idle["capacity_factor"] = {"capacity"}
    if keys.get("moe.dropless"):
        idle["dropless"] = {"priority", "eval_capacity_factor"}
        idle["dropless"] |= set() if keys.get("moe.losses.capacity") else _CAPACITY
    if keys.get("moe.noise") == 0:
        idle["noise"] = {"noise_decay"}
    return {f"moe.{name}": f"moe.{by}={keys[f'moe.{by}']}" for by in reversed(idle) for name in idle[by]}


class ModelConfig(Section):
    """The network. Image size, channels and classes come from the data."""

    kind: str = "wrn"
    """`wrn`, `vit`, `resnet18`, `two_layer`, or your own `Network` as `package.module:Class`."""
    width: Annotated[int, Field(gt=0, le=1024)] = 10
    """The WRN's widening factor."""
    depth: Annotated[int, Field(gt=0, le=1024)] | None = None
    """The WRN's layers (10, 16, 22, ...; default 10), or the ViT's blocks (default by `size`)."""
    size: Literal["Ti", "S", "B", "L"] = "Ti"
    """The ViT's depth, dim and heads."""
    dim: Size | None = None
    """The ViT's patch width, in place of the one that `size` gives."""
    heads: Size | None = None
    """The ViT's attention heads, in place of those that `size` gives."""
    patch: Size = 16
    """Patch side in pixels, for `vit` and `two_layer`."""
    pool: Literal["mean", "token"] = "mean"
    """The ViT classifies the mean patch, or a class token."""
    class_token: bool | None = None
    """Whether the ViT has one. Default: as in `train.init`, or else if it is what `pool` takes."""
    norm_after_pool: bool | None = None
    """The ViT's last LayerNorm follows the mean, as timm's `fc_norm` does. Default: as in `train.init`."""
    activation: Literal["gelu", "gelu_tanh", "quick_gelu", "relu", "silu"] | None = None
    """Of the ViT's MLPs and experts. Default: as in `train.init`, or else `gelu`."""
    norm_eps: Scale = 1e-6
    """The epsilon of the ViT's LayerNorms."""
    drop_path: Share = 0
    """Stochastic depth in the ViT's last block; it rises linearly from 0 in the first."""
    recompute: bool = False
    """Activation checkpointing: run each ViT block again in backward, to save memory."""
    dropout: Share = 0.1
    """Dropout in the hidden layer of the ResNet's head."""
    neurons: Size = 40
    """Hidden neurons of `two_layer`, over all experts."""
    init_std: Scale = 0.1
    """Standard deviation of the first layer of `two_layer`."""
    output: Literal["normal", "signs"] = "normal"
    """The frozen second layer of `two_layer`: N(0, 1), or +1 and -1 for alternate experts."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Free keys for your own network."""

    @property
    def vit_shape(self) -> tuple[int, int, int]:
        depth, dim, heads = VIT_SIZES[self.size]
        return self.depth or depth, self.dim or dim, self.heads or heads

    @property
    def has_class_token(self) -> bool:
        return self.pool == "token" or bool(self.class_token)

    @model_validator(mode="after")
    def _fits_kind(self) -> Self:
        if ":" in self.kind:
            return self
        if self.kind not in NETWORKS:
            raise ValueError(
                f"model.kind={self.kind} is unknown; use {', '.join(NETWORKS)} or package.module:Class"
            )
        keys = NETWORK_KEYS[self.kind]
        if idle := sorted(self.model_dump(exclude_defaults=True).keys() - keys - {"kind"}):
            raise ValueError(
                f"model.{idle[0]} has no effect on model.kind={self.kind}; use {', '.join(sorted(keys))}"
            )
        if self.kind == "wrn" and self.depth and (self.depth < 10 or self.depth % 6 != 4):
            raise ValueError(f"model.depth={self.depth} is not a WRN's depth; use 10, 16, 22, 28, ...")
        if self.pool == "token" and self.class_token is False:
            raise ValueError("model.pool=token needs a class token; drop model.class_token=false")
        _, dim, heads = self.vit_shape
        if dim % heads:
            raise ValueError(f"model.dim={dim} is not a multiple of model.heads={heads}; change either")
        return self


class Losses(Section):
    """Weights of the routers' losses. An unset weight is the router's usual one, and 0 is off."""

    importance: Weight | None = None
    """Usually 0.005 for V-MoE's top-k and 0.1 for Shazeer's."""
    load: Weight | None = None
    """Usually as `importance`."""
    switch: Weight | None = None
    """Off unless set; try 0.01."""
    kl: Weight | None = None
    """Usually 0.01 for the mixture."""
    z: Weight | None = None
    """Off unless set; try 0.001."""
    capacity: Weight | None = None
    """Off unless set; try 0.01."""


class MoEConfig(Section):
    """The MoE layers."""

    router: str = "expert_choice"
    """`expert_choice`, `top_k`, `soft` or `mixture`."""
    experts: Annotated[int, Field(ge=0, le=65536)] = 4
    """Experts in each layer. 0 gives the dense baseline."""
    blocks: list[int] | None = None
    """The MoE blocks, from 0, or from -1 at the end. Default: the WRN's last, or every second of the ViT."""
    last: Size | None = None
    """Keep only this many of those blocks, from the end."""
    hidden: Size | None = None
    """An MLP expert's hidden size. Default: 4 x dim in the ViT, 512 / experts in the ResNet's head."""
    patch: Size = 1
    """The side of a routed patch on the WRN's feature map."""
    kernel: Literal[1, 3, 5, 7] = 1
    """The side of a conv expert's kernel."""
    shared: bool = False
    """Add one MLP expert that sees every patch."""
    group: Size = 1
    """Images that share capacity and losses in training. Evaluation routes each image alone."""
    capacity_factor: Factor | None = None
    """Slots for each patch and choice. Default: 2 for the ViT's expert choice, 1.05 for top-k, else 1."""
    capacity: Size | None = None
    """Slots of each expert for each image (the paper's l), in place of the factor."""
    eval_capacity_factor: Factor | None = None
    """Another factor for evaluation. If unset, top-k that trains on groups drops nothing there."""
    gate: Literal["one", "selected", "patches", "experts"] | None = None
    """Expert choice's gate: 1, or a softmax over these. Default: `patches` in the WRN, else `experts`."""
    renormalise: bool = False
    """Scale each patch's gates to sum to one."""
    k: Size = 2
    """Top-k: experts for each patch."""
    form: Literal["vmoe", "shazeer"] = "vmoe"
    """Top-k: fixed noise and a softmax before choosing, or learned noise and a softmax after."""
    priority: bool = False
    """Top-k: serve patches by descending top gate, not in order."""
    dropless: bool = False
    """Top-k: no capacity. Shapes then depend on the data, at one host sync for each layer."""
    noise: Weight = 1
    """Top-k: a multiplier on the training noise."""
    noise_decay: bool = False
    """Top-k: the noise falls linearly to 0 over the run."""
    bias_rate: Weight = 0
    """Top-k: the step of loss-free bias balancing; try 0.001."""
    temperature: Scale = 1
    """Divides the router's logits."""
    input_norm: bool = False
    """LayerNorm on the router's input."""
    input_dropout: Share = 0
    """Dropout on the router's input."""
    uniform_steps: Annotated[int, Field(ge=0, le=10**12)] = 0
    """Route uniformly for this many steps, then release the router over as many again."""
    router_std: Scale | None = None
    """Standard deviation of the router's initial weights. Default: 1e-4 in the WRN, else 0.02."""
    losses: Losses = Losses()

    def with_defaults(self, **defaults: object) -> Self:
        """A network's own values for the keys that the recipe left unset."""
        return self.model_copy(update={k: v for k, v in defaults.items() if getattr(self, k) is None})

    @field_validator("router")
    @classmethod
    def _known_router(cls, router: str) -> str:
        if router not in ROUTERS:
            raise ValueError(f"moe.router={router} is unknown; use {', '.join(ROUTERS)}")
        return router

    @model_validator(mode="after")
    def _fits_router(self) -> Self:
        if self.router == "top_k" and 0 < self.experts < self.k:
            raise ValueError(f"moe.k={self.k} is more than moe.experts={self.experts}; lower moe.k")
        given = {f"moe.{name}": value for name, value in self.model_dump(exclude_defaults=True).items()}
        idle = idle_keys(given | {"moe.router": self.router, "moe.losses.capacity": self.losses.capacity})
        if wrong := sorted(given.keys() & idle.keys()):
            raise ValueError(f"{wrong[0]} has no effect with {idle[wrong[0]]}; remove it, or change that")
        return self

    def check_network(self, kind: str) -> None:
        """Refuses keys that a built-in network would ignore. The dense baseline of any recipe is allowed."""
        idle = _of_others(NETWORK_MOE_KEYS, kind)
        if kind == "resnet18":
            # An image that is routed alone is one patch, for which every expert has room.
            idle |= {"eval_capacity_factor"} | (_CAPACITY | {"priority"} if self.group == 1 else set())
        if self.experts and (wrong := sorted(self.model_dump(exclude_defaults=True).keys() & idle)):
            raise ValueError(f"moe.{wrong[0]} has no effect on model.kind={kind}; remove it")

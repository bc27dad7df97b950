"""The `model` section of a recipe: each network's keys, and what it needs. Imports no torch."""

import re
from collections.abc import Mapping
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import Field, model_validator

from pmoe.models.config import PLACEMENT_KEYS, ROUTERS, MoEConfig
from pmoe.plugins import Plugins
from pmoe.section import Scale, Section, Share, Size

Depth = Annotated[int, Field(gt=0, le=1024)]
VIT_SIZES = {"Ti": (12, 192, 3), "S": (12, 384, 6), "B": (12, 768, 12), "L": (24, 1024, 16)}


class ModelConfig(Section):
    """The keys of every network. A network's own go in a subclass, which it names in its attribute `Config`.

    Image size, channels and classes come from the data.
    """

    kind: str = "wrn"
    """`wrn`, `vit`, `resnet18`, `two_layer`, `timm:NAME`, or any `nn.Module` as `package.module:Class`."""
    options: dict[str, Any] = Field(default_factory=dict)
    """Keywords for timm or for your own network; or, if that takes `config`, free keys in there."""

    builds_on_meta: ClassVar[bool] = False
    """It can be built on the meta device, and its constructor leaves the experts' weights alone. A rank then
    makes only its own experts."""
    batch_independent: ClassVar[bool] = False
    """In training no image depends on its batch mates, so a resumed run may change `train.accumulate`."""
    free_on_resume: ClassVar[tuple[str, ...]] = ()
    """Its keys that change no result."""
    inherited: ClassVar[tuple[str, ...]] = ()
    """Its keys that, if unset, are taken from `train.init`."""
    shrunken: ClassVar[Mapping[str, Any]] = {}
    """Overrides that make it small, for `pmoe check`."""

    def configure_moe(self, values: Mapping[str, Any], has_init: bool) -> MoEConfig:
        """The checked `moe` section, with any defaults of its own."""
        return ROUTERS.configure(values)

    def default_init(self, given: bool) -> str | None:
        """What `train.init` is to be, unless it is `given`."""
        return None

    def idle_moe_keys(self, moe: MoEConfig) -> set[str]:
        """The keys of that section which it would ignore."""
        return set()

    def architecture(self) -> dict[str, Any]:
        """The keys, resolved, that `train.init` must share with it. Some show in no tensor's shape."""
        return {}

    def inherit(self, architecture: Mapping[str, Any]) -> Self:
        """With the `inherited` keys of another network of its kind, where those differ."""
        own = self.architecture()
        unset = [key for key in self.inherited if getattr(self, key) is None and key in architecture]
        return self.model_copy(update={k: architecture[k] for k in unset if architecture[k] != own.get(k)})

    def guessed_key(self, architecture: Mapping[str, Any]) -> str | None:
        """A key that neither the recipe nor `train.init` settles, and whose default may well be wrong."""
        return None


class _Shipped(ModelConfig):
    builds_on_meta = True
    moe_keys: ClassVar[set[str]]

    def idle_moe_keys(self, moe: MoEConfig) -> set[str]:
        return {*PLACEMENT_KEYS, "hidden", "shared"} - self.moe_keys

    def architecture(self) -> dict[str, Any]:
        return {"kind": self.kind}

    @model_validator(mode="after")
    def _no_options(self) -> Self:
        if self.options:
            raise ValueError(f"model.options has no effect on model.kind={self.kind}; remove it")
        return self


class WRNConfig(_Shipped):
    width: Annotated[int, Field(gt=0, le=1024)] = 10
    """The WRN's widening factor."""
    depth: Depth | None = None
    """The WRN's layers: 10, 16, 22, and so on. Default: 10."""
    init: Literal["torch", "xavier"] = "torch"
    """The WRN's initial weights. `xavier`, with zero biases, is Keras's and so the pMoE authors'."""

    moe_keys: ClassVar = {"blocks", "last", "patch", "kernel"}
    shrunken: ClassVar = {"model.width": 1}

    @model_validator(mode="after")
    def _whole_blocks(self) -> Self:
        if self.depth and (self.depth < 10 or self.depth % 6 != 4):
            raise ValueError(f"model.depth={self.depth} is not a WRN's depth; use 10, 16, 22, 28, ...")
        return self


class ViTConfig(_Shipped):
    size: Literal["Ti", "S", "B", "L"] = "Ti"
    """The ViT's depth, dim and heads."""
    depth: Depth | None = None
    """The ViT's blocks, in place of those that `size` gives."""
    dim: Size | None = None
    """The ViT's patch width, in place of the one that `size` gives."""
    heads: Size | None = None
    """The ViT's attention heads, in place of those that `size` gives."""
    patch: Size = 16
    """Patch side in pixels."""
    pool: Literal["mean", "token"] = "mean"
    """The ViT classifies the mean patch, or a class token."""
    class_token: bool | None = None
    """Whether the ViT has one. Default: as in `train.init`, or else if it is what `pool` takes."""
    norm_after_pool: bool | None = None
    """The ViT's last LayerNorm follows the mean, as timm's `fc_norm` does. Default: as in `train.init`."""
    activation: Literal["gelu", "gelu_tanh", "quick_gelu", "relu", "silu"] | None = None
    """Of the ViT's MLPs and experts. Default: as in `train.init`, or else `gelu`."""
    positions: Literal["learned", "sincos"] = "learned"
    """The ViT's position embeddings: parameters, or fixed 2-D sines and cosines."""
    pre_logits: bool = False
    """A linear layer and tanh before the ViT's head."""
    init: Literal["lecun", "xavier"] = "lecun"
    """The ViT's initial weights. `xavier` is big_vision's and V-MoE's, with a head of zeros."""
    head_bias: float | None = None
    """The initial bias of the ViT's head. For `train.loss=sigmoid`, -log(classes)."""
    expert_dropout: Share = 0
    """Dropout on the hidden units and the output of the ViT's experts."""
    norm_eps: Scale = 1e-6
    """The epsilon of the ViT's LayerNorms."""
    drop_path: Share = 0
    """Stochastic depth in the ViT's last block; it rises linearly from 0 in the first."""
    recompute: bool = False
    """Activation checkpointing: run each ViT block again in backward, to save memory."""

    moe_keys: ClassVar = {"blocks", "last", "hidden", "shared"}
    batch_independent = True
    free_on_resume = ("recompute",)
    inherited = ("activation", "class_token", "norm_after_pool")
    shrunken: ClassVar = {"model.dim": 32, "model.heads": 2, "moe.hidden": None}

    @property
    def sizes(self) -> tuple[int, int, int]:
        """Depth, dim and heads."""
        depth, dim, heads = VIT_SIZES[self.size]
        return self.depth or depth, self.dim or dim, self.heads or heads

    @property
    def has_class_token(self) -> bool:
        return self.pool == "token" or bool(self.class_token)

    def architecture(self) -> dict[str, Any]:
        return {
            **self.model_dump(include={"kind", "patch", "pool", "norm_eps"}),
            **dict(zip(("depth", "dim", "heads"), self.sizes, strict=True)),
            "class_token": self.has_class_token,
            "norm_after_pool": bool(self.norm_after_pool),
            "activation": self.activation or "gelu",
            "positions": self.positions,
            "pre_logits": self.pre_logits,
        }

    def inherit(self, architecture: Mapping[str, Any]) -> Self:
        return super().inherit(
            {**architecture, "class_token": True} if self.pool == "token" else architecture
        )

    def guessed_key(self, architecture: Mapping[str, Any]) -> str | None:
        _, dim, heads = self.sizes
        # Nearly all published ViTs have heads of width 64.
        return None if self.heads or "heads" in architecture or dim == 64 * heads else "heads"

    @model_validator(mode="after")
    def _fits(self) -> Self:
        if self.pool == "token" and self.class_token is False:
            raise ValueError("model.pool=token needs a class token; drop model.class_token=false")
        _, dim, heads = self.sizes
        if dim % heads:
            raise ValueError(f"model.dim={dim} is not a multiple of model.heads={heads}; change either")
        if self.positions == "sincos" and (dim % 4 or dim < 8):
            raise ValueError(
                f"model.positions=sincos needs a model.dim of 8, 12, 16, ..., not {dim}; change it"
            )
        return self


class ResNetConfig(_Shipped):
    channels: Annotated[int, Field(gt=0, le=1024)] = 64
    """Of the ResNet's first stage. Each stage doubles them, so the head takes 8 times as many features."""
    dropout: Share = 0.1
    """Dropout in the hidden layer of the ResNet's head."""

    moe_keys: ClassVar = {"hidden", "shared"}

    def idle_moe_keys(self, moe: MoEConfig) -> set[str]:
        idle = super().idle_moe_keys(moe) | {"eval_capacity_factor"}
        if moe.images_per_group == 1:
            # An image that is routed alone is one patch, for which every expert has room.
            idle |= {"capacity", "capacity_factor", "priority"}
        return idle


class TwoLayerConfig(_Shipped):
    patch: Size = 16
    """Patch side in pixels."""
    neurons: Size = 40
    """Hidden neurons, over all experts."""
    init_std: Scale = 0.1
    """Standard deviation of the first layer."""
    output: Literal["normal", "signs"] = "normal"
    """The frozen second layer: N(0, 1), or +1 and -1 for alternate experts."""

    moe_keys: ClassVar = {"shared"}
    batch_independent = True


class TimmConfig(ModelConfig):
    pretrained: bool | None = None
    """Start from timm's weights on the hub, unless `train.init` is set. Default: if the name has a tag."""
    drop_path: Share = 0
    """Stochastic depth: timm's `drop_path_rate`."""

    shrunken: ClassVar = {"model.pretrained": False}

    @property
    def name(self) -> str:
        """With any tag."""
        return self.kind.removeprefix("timm:")

    def idle_moe_keys(self, moe: MoEConfig) -> set[str]:
        return {"patch", "kernel"}

    def architecture(self) -> dict[str, Any]:
        return {"kind": f"timm:{self.name.partition('.')[0]}"}

    def configure_moe(self, values: Mapping[str, Any], has_init: bool) -> MoEConfig:
        if not has_init:
            return super().configure_moe(values, has_init)
        # The defaults of `pmoe.upcycle`, with which the network starts as the dense one.
        return ROUTERS.configure({"router": "top_k", **values}).function_preserving()

    def default_init(self, given: bool) -> str | None:
        wanted = "." in self.name if self.pretrained is None else self.pretrained
        if given or not wanted:
            return None
        if "." in self.name:
            return f"hf:timm/{self.name}"
        from pmoe.models.networks.timm_network import hub_name

        return f"hf:{hub_name(self.name)}"

    @model_validator(mode="after")
    def _reads_no_file(self) -> Self:
        """The keys of a stored model may be a stranger's."""
        if not re.fullmatch(r"\w[\w.-]*", self.name):
            raise ValueError(
                f"model.kind={self.kind} must name one of timm.list_models(), such as timm:convnext_tiny; "
                "give other weights as train.init"
            )
        remedies = {
            "pretrained.*|checkpoint_path|cache_dir|.*_(path|file|url)": "use model.pretrained or train.init",
            "num_classes|in_chans|img_size|features_only|device|dtype": "the run decides that, so remove it",
            "drop_path_rate": "use model.drop_path",
        }
        for pattern, remedy in remedies.items():
            for key in (key for key in self.options if re.fullmatch(pattern, key)):
                raise ValueError(f"model.options.{key} is not passed on to timm; {remedy}")
        return self


NETWORKS = Plugins(
    "model.kind",
    "torch.nn:Module",
    ModelConfig,
    {
        "wrn": ("pmoe.models.networks.wrn:WRN", WRNConfig),
        "vit": ("pmoe.models.networks.vit:ViT", ViTConfig),
        "resnet18": ("pmoe.models.networks.resnet:ResNet18", ResNetConfig),
        "two_layer": ("pmoe.models.networks.two_layer:TwoLayer", TwoLayerConfig),
        "timm:NAME": ("pmoe.models.networks.timm_network:timm_network", TimmConfig),
    },
)

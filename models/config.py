"""The `moe` section of a recipe: the layer's keys, and each router's. Imports no torch."""

from collections.abc import Mapping
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from pmoe.plugins import Plugins
from pmoe.section import Scale, Section, Share, Size, Weight

Factor = Annotated[float, Field(gt=0, le=2**20)]
PLACEMENT_KEYS = ("blocks", "last", "patch", "kernel")
"""Read by a network, and not by the layer."""


class Losses(Section):
    """Weights of the routers' losses. An unset weight is the router's default, and 0 is off."""

    importance: Weight | None = None
    """By default 0.005 for V-MoE's top-k and 0.1 for Shazeer's."""
    load: Weight | None = None
    """By default as `importance`."""
    switch: Weight | None = None
    """Off unless set; try 0.01."""
    kl: Weight | None = None
    """By default 0.01 for the mixture."""
    z: Weight | None = None
    """Off unless set; try 0.001."""
    capacity: Weight | None = None
    """Off unless set; try 0.01."""


class MoEConfig(Section):
    """The keys of every MoE layer.

    A router's own go in a subclass, which it names in its attribute `Config`.
    """

    router: str = "expert_choice"
    """`expert_choice`, `top_k`, `soft`, `mixture`, or your own `Router` as `package.module:Class`."""
    experts: Annotated[int, Field(ge=0, le=65536)] = 4
    """Experts in each layer. 0 gives the dense baseline."""
    blocks: list[int] | None = None
    """The MoE blocks, from 0, or from -1 at the end. Default: the WRN's last, or every second of the ViT."""
    last: Size | None = None
    """Keep only this many of those blocks, from the end."""
    hidden: Size | None = None
    """An MLP expert's hidden size. Default: 4 x dim in the ViT, features / experts in the ResNet's head."""
    patch: Size = 1
    """The side of a routed patch on the WRN's feature map."""
    kernel: Literal[1, 3, 5, 7] = 1
    """The side of a conv expert's kernel."""
    shared: bool = False
    """Add one MLP expert that sees every patch."""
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

    @property
    def images_per_group(self) -> int:
        return 1

    @property
    def static_shapes(self) -> bool:
        return True

    @property
    def follows_progress(self) -> bool:
        """Whether routing depends on the share of the run that is done, and so on the run's length."""
        return False

    def balanced(self) -> Self:
        """With static shapes, and the cost that it has when all experts are used evenly."""
        return self

    def function_preserving(self) -> Self:
        """For upcycling: as far as the unset keys allow, no patch is dropped and its gates sum to one."""
        return self

    def with_defaults(self, **defaults: object) -> Self:
        """A network's own values for the keys that the recipe left unset."""
        return self.model_copy(update={k: v for k, v in defaults.items() if getattr(self, k) is None})

    @classmethod
    def idle_keys(cls, values: Mapping[str, Any]) -> dict[str, str]:
        """The keys that these values leave with no effect, each with the key that does so.

        A recipe's inherited values for them are dropped, so that one override switches it. Others are
        refused.
        """
        return {}

    @model_validator(mode="after")
    def _nothing_idle(self) -> Self:
        given = self.model_dump(exclude_defaults=True)
        idle = self.idle_keys(given | {"losses.capacity": self.losses.capacity})
        if wrong := sorted(given.keys() & idle.keys()):
            cause = f"moe.{idle[wrong[0]]}={given[idle[wrong[0]]]}"
            raise ValueError(f"moe.{wrong[0]} has no effect with {cause}; remove it, or change that")
        return self


class GroupConfig(MoEConfig):
    group: Size = 1
    """Images that share capacity and losses in training. Evaluation routes each image alone."""

    @property
    def images_per_group(self) -> int:
        return self.group


class CapacityConfig(MoEConfig):
    capacity_factor: Factor | None = None
    """Slots for each patch and choice. Default: 2 for the ViT's expert choice, 1.05 for top-k, else 1."""
    capacity: Size | None = None
    """Slots of each expert for each image (the paper's l), in place of the factor."""

    @classmethod
    def idle_keys(cls, values: Mapping[str, Any]) -> dict[str, str]:
        if values.get("capacity"):
            return {"capacity_factor": "capacity"}
        return {"capacity": "capacity_factor"} if values.get("capacity_factor") else {}


class SlotsConfig(GroupConfig, CapacityConfig):
    eval_capacity_factor: Factor | None = None
    """Another factor for evaluation. If unset, top-k that trains on groups drops nothing there."""
    renormalise: bool = False
    """Scale each patch's gates to sum to one."""

    def function_preserving(self) -> Self:
        return (
            self if "renormalise" in self.model_fields_set else self.model_copy(update={"renormalise": True})
        )


class ExpertChoiceConfig(SlotsConfig):
    gate: Literal["one", "selected", "patches", "experts"] | None = None
    """Expert choice's gate: 1, or a softmax over these. Default: `patches` in the WRN, else `experts`."""


class TopKConfig(SlotsConfig):
    k: Size = 2
    """Experts for each patch."""
    form: Literal["vmoe", "shazeer"] = "vmoe"
    """Fixed noise and a softmax before choosing, or learned noise and a softmax after."""
    priority: bool = False
    """Serve patches by descending top gate, not in order."""
    dropless: bool = False
    """No capacity. Shapes then depend on the data, at one host sync for each layer."""
    noise: Weight = 1
    """A multiplier on the training noise."""
    noise_decay: bool = False
    """The noise falls linearly to 0 over the run."""
    bias_rate: Weight = 0
    """The step of loss-free bias balancing; try 0.001."""

    @property
    def static_shapes(self) -> bool:
        return not self.dropless

    @property
    def follows_progress(self) -> bool:
        return self.noise_decay

    def balanced(self) -> Self:
        return self.model_copy(update={"dropless": False, "capacity_factor": 1.0}) if self.dropless else self

    def function_preserving(self) -> Self:
        config, limits = super().function_preserving(), {"dropless", *self.idle_keys({"dropless": True})}
        return config if limits & self.model_fields_set else config.model_copy(update={"dropless": True})

    @classmethod
    def idle_keys(cls, values: Mapping[str, Any]) -> dict[str, str]:
        idle: dict[str, str] = {}
        if values.get("dropless"):
            idle |= dict.fromkeys(("priority", "eval_capacity_factor"), "dropless")
            if not values.get("losses.capacity"):
                idle |= dict.fromkeys(("capacity", "capacity_factor"), "dropless")
        if values.get("noise") == 0:
            idle["noise_decay"] = "noise"
        return idle | super().idle_keys(values)

    @model_validator(mode="after")
    def _enough_experts(self) -> Self:
        if 0 < self.experts < self.k:
            raise ValueError(f"moe.k={self.k} is more than moe.experts={self.experts}; lower moe.k")
        return self


ROUTERS = Plugins(
    "moe.router",
    "pmoe:Router",
    MoEConfig,
    {
        "expert_choice": ("pmoe.models.routers.expert_choice:ExpertChoice", ExpertChoiceConfig),
        "top_k": ("pmoe.models.routers.top_k:TopK", TopKConfig),
        "soft": ("pmoe.models.routers.soft:Soft", CapacityConfig),
        "mixture": ("pmoe.models.routers.mixture:Mixture", GroupConfig),
    },
)


def expert_group_sizes(experts: int, ranks: int) -> list[int]:
    """The numbers of ranks that can hold one copy of the experts between them."""
    return [size for size in range(1, ranks + 1) if experts % size == ranks % size == 0] if experts else [1]

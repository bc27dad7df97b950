"""A whole recipe, and the engine's own sections. Imports no torch, so that mistakes are reported at once."""

from typing import Annotated, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    field_validator,
    model_validator,
)

from pmoe.data.config import DataConfig
from pmoe.models.config import ModelConfig, MoEConfig, Share, Size, Weight
from pmoe.section import LocalPath, Section

Steps = Annotated[int, Field(gt=0, le=10**12)]


class RunConfig(Section):
    dir: LocalPath = "runs/run"
    """The run folder; by default `runs/` and the recipe's name. If it holds a run, that run resumes."""
    seed: Annotated[int, Field(ge=0, lt=2**32)] = 0
    """Decides initial weights, data order, augmentation and noise."""


class TrainConfig(Section):
    batch_size: Annotated[int, Field(gt=0, le=2**24)] = 128
    """Images for each optimizer step, over all ranks."""
    accumulate: Size = 1
    """Micro-batches for each step."""
    epochs: Steps | None = None
    """The run's length. Set this or `steps`; an override of either replaces the other."""
    steps: Steps | None = None
    """The run's length in optimizer steps."""
    init: LocalPath | None = None
    """Start from a run, an export, or a timm or Hugging Face ViT: a path, or `hf:OWNER/MODEL`."""
    router_epochs: Annotated[int, Field(ge=0, le=10**12)] = 0
    """Separate training: first fit the routers alone for this many more epochs, then freeze them."""
    stop_at: PositiveInt | None = None
    """Save and stop at this step, leaving the schedule as it is."""
    precision: Literal["fp32", "bf16"] | None = None
    """Default: bf16 on GPUs, fp32 on CPU. Weights, routers and evaluation are always fp32."""
    compile: bool | None = None
    """Use `torch.compile`. Default: on GPUs, unless `moe.dropless` makes the shapes vary."""
    label_smoothing: Share = 0
    """The share of each target that is spread over all classes."""
    ema: Share = 0
    """Decay of a moving average of the weights, which is then evaluated and exported; 0 is off."""

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if (self.epochs is None) == (self.steps is None):
            raise ValueError("set exactly one of train.epochs and train.steps")
        return self


class OptimConfig(Section):
    name: Literal["sgd", "adamw"] = "sgd"
    """The optimizer."""
    lr: Weight = 0.1
    """The peak learning rate."""
    momentum: Share = 0
    """SGD's momentum."""
    betas: tuple[Share, Share] = (0.9, 0.999)
    """AdamW's betas."""
    weight_decay: Weight = 0
    """On weight matrices and kernels only."""
    clip: Weight = 0
    """The largest gradient norm, over all ranks' experts too; 0 is off."""
    warmup_steps: Annotated[int, Field(ge=0, le=10**12)] = 0
    """The rate rises linearly over these steps."""
    schedule: Literal["constant", "cosine", "step"] = "constant"
    """The rate after the warm-up."""
    milestones: tuple[Share, ...] = (0.6, 0.8)
    """For `step`: the shares of the run at which the rate falls."""
    gamma: Annotated[float, Field(gt=0, le=1000)] = 0.1
    """For `step`: the factor at each milestone."""


class ParallelConfig(Section):
    expert_ranks: PositiveInt | None = None
    """Ranks that share one copy of the experts. Default: the most that fit inside a node."""
    zero: int = 0
    """The ZeRO stage: 0, 1 or 2."""
    batch_norm: Literal["global", "local"] = "global"
    """`local` skips BatchNorm's all-reduces; the result then depends on the layout."""
    device: Literal["auto", "cpu", "cuda"] = "auto"
    """`auto` takes a GPU for each rank if torch sees any."""
    threads: Annotated[int, Field(gt=0, le=1024)] | None = None
    """CPU threads of each rank. Default: its share of the node's cores."""
    timeout: Annotated[float, Field(ge=1, le=1e6)] = 300
    """Seconds that a rank may be silent, or late to start, before the job ends. A slow rank is not silent."""
    patience: Annotated[float, Field(ge=1, le=1e6)] = 1800
    """Seconds to wait for a rank that is alive but slow, as when it compiles or downloads."""

    @field_validator("zero")
    @classmethod
    def _supported(cls, zero: int) -> int:
        if zero not in (0, 1, 2):
            raise ValueError(f"parallel.zero={zero} does not work with sharded experts; use 0, 1 or 2")
        return zero


class LogConfig(Section):
    every: PositiveInt = 20
    """Steps between lines of metrics."""
    profile: PositiveInt | None = None
    """Write a profiler trace of this step on rank 0 to `trace.json`, with the phases labelled."""
    peak_tflops: PositiveFloat | None = None
    """One rank's peak, for `perf/mfu`. It is known for A100, H100 and H200 in bf16."""


class EvalConfig(Section):
    every: NonNegativeInt | None = None
    """Steps between evaluations. Default: each epoch. With 0, only at the end."""


class CheckpointConfig(Section):
    every: NonNegativeInt = 0
    """Steps between checkpoints; 0 is off."""
    minutes: NonNegativeFloat = 10
    """Minutes between checkpoints; 0 is off."""
    keep: PositiveInt = 3
    """How many of the newest to keep, beside the best."""


class Config(Section):
    run: RunConfig = RunConfig()
    data: DataConfig = DataConfig()
    model: ModelConfig = ModelConfig()
    moe: MoEConfig = MoEConfig()
    train: TrainConfig
    optim: OptimConfig = OptimConfig()
    parallel: ParallelConfig = ParallelConfig()
    log: LogConfig = LogConfig()
    eval: EvalConfig = EvalConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()

    @model_validator(mode="after")
    def _moe_fits_model(self) -> Self:
        self.moe.check_network(self.model.kind)
        return self

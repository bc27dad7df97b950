"""A whole recipe, and the engine's own sections. Imports no torch, so that mistakes are reported at once."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    ConfigDict,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    SerializeAsAny,
    field_validator,
    model_validator,
)

from pmoe.data.config import DataConfig
from pmoe.models.config import ROUTERS, MoEConfig
from pmoe.models.networks.config import NETWORKS, ModelConfig
from pmoe.plugins import Plugins
from pmoe.section import Factors, LocalPath, Patterns, Section, Share, Size, Weight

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
    """Start from a run, an export, or a timm or Hugging Face model: a path, or `hf:OWNER/MODEL`."""
    redraw: Annotated[float, Field(ge=0, le=1)] = 0
    """The share of each copied expert's hidden units that is drawn anew, when `init` is a dense model."""
    freeze: Patterns = ()
    """Glob patterns for the modules or parameters that are not trained: `patch_embed,blocks.[0-5]`."""
    unfreeze: Patterns = ()
    """Exceptions to `freeze`, as in `train.freeze=* train.unfreeze=head`."""
    class_weights: Literal["balanced"] | Factors = Field(default_factory=dict)
    """Weights in the loss: `balanced`, or by name, as in `rare=5`. An attribute's is that of its presence."""
    router_epochs: Annotated[int, Field(ge=0, le=10**12)] = 0
    """Separate training: first fit the routers alone for this many more epochs, then freeze them."""
    stop_at: PositiveInt | None = None
    """Save and stop at this step, leaving the schedule as it is."""
    precision: Literal["fp32", "bf16"] | None = None
    """Default: bf16 on GPUs, fp32 on CPU. Weights, routers and the closing evaluation are always fp32."""
    compile: bool | None = None
    """Use `torch.compile`. Default: on GPUs, unless the router makes the shapes vary."""
    cuda_graphs: bool | None = None
    """On GPUs, replay each step as one CUDA graph. Default: on a single GPU, for shipped code at ZeRO 0."""
    loss: Literal["softmax", "sigmoid"] = "softmax"
    """For one class an image: cross-entropy, or the sum over classes of the binary one, as V-MoE's is."""
    label_smoothing: Share = 0
    """The share of each target that is spread over all classes."""
    ema: Share = 0
    """Decay of a moving average of the weights, which is then evaluated and exported; 0 is off."""

    @model_validator(mode="after")
    def _one_length(self) -> Self:
        if (self.epochs is None) == (self.steps is None):
            raise ValueError("set exactly one of train.epochs and train.steps")
        return self

    @model_validator(mode="after")
    def _nothing_idle(self) -> Self:
        if self.unfreeze and not self.freeze:
            raise ValueError("train.unfreeze has no effect without train.freeze; set train.freeze='*'")
        return self


class OptimConfig(Section):
    name: Literal["sgd", "adamw"] = "sgd"
    """The optimizer."""
    lr: Weight = 0.1
    """The peak learning rate."""
    lr_scales: Factors = Field(default_factory=dict)
    """Factors on the learning rate, by patterns as in `train.freeze`: `head=10,*.router=5`."""
    layer_decay: Annotated[float, Field(gt=0, le=1)] = 1
    """Each layer's learning rate is this share of the next one's, often 0.75."""
    momentum: Share = 0
    """SGD's momentum."""
    betas: tuple[Share, Share] = (0.9, 0.999)
    """AdamW's betas."""
    weight_decay: Weight = 0
    """On weight matrices and kernels only."""
    clip: Weight = 0
    """The largest gradient norm, over all ranks' experts too; 0 is off."""
    warmup_steps: Annotated[int, Field(ge=0, le=10**12)] = 0
    """The learning rate rises linearly over these steps."""
    schedule: Literal["constant", "cosine", "linear", "rsqrt", "step"] = "constant"
    """The learning rate after the warm-up."""
    min_lr: Weight = 0
    """The floor: `cosine` and `linear` end there, and no other schedule falls below it."""
    timescale: Steps = 10_000
    """For `rsqrt`: t steps after the warm-up, the learning rate is lr / sqrt(1 + t / timescale)."""
    cooldown_steps: Annotated[int, Field(ge=0, le=10**12)] = 0
    """Over the run's last steps, the learning rate also falls linearly to the floor."""
    milestones: tuple[Share, ...] = (0.6, 0.8)
    """For `step`: the shares of the run at which the learning rate falls."""
    gamma: Annotated[float, Field(gt=0, le=1000)] = 0.1
    """For `step`: the factor at each milestone."""

    @model_validator(mode="after")
    def _floor_is_below_peak(self) -> Self:
        if self.min_lr > self.lr:
            raise ValueError(f"optim.min_lr={self.min_lr} is above optim.lr={self.lr}; lower optim.min_lr")
        return self


class ParallelConfig(Section):
    expert_ranks: PositiveInt | None = None
    """Ranks that share one copy of the experts. Default: the fastest layout that fits in memory."""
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


class TaskConfig(Section):
    """The keys of every task. A task's own go in a subclass, which it names in its attribute `Config`."""

    kind: str = "classification"
    """What is learnt: `classification`, of one class or of attributes, or your own `package.module:Class`."""


class LoggerConfig(Section):
    """The base of a logger's own keys, which it names in its attribute `Config`.

    They go in the `log` section.
    """


class WandbConfig(LoggerConfig):
    project: str = "pmoe"
    """The Weights & Biases project. Its own environment variables give the rest, such as `WANDB_ENTITY`."""


class MlflowConfig(LoggerConfig):
    experiment: str = "pmoe"
    """The MLflow experiment. `MLFLOW_TRACKING_URI` gives the server."""


TASKS = Plugins(
    "task.kind",
    "pmoe:Task",
    TaskConfig,
    {
        "classification": ("pmoe.engine.training.classification:Classification", TaskConfig),
        "multi_label": ("pmoe.engine.training.classification:MultiLabel", TaskConfig),
        "routers_first": ("pmoe.engine.training.classification:RoutersFirst", TaskConfig),
    },
)
LOGGERS = Plugins(
    "log.loggers",
    "pmoe:Logger",
    LoggerConfig,
    {
        "jsonl": ("pmoe.engine.monitoring.file_loggers:JsonLines", LoggerConfig),
        "tensorboard": ("pmoe.engine.monitoring.file_loggers:TensorBoard", LoggerConfig),
        "wandb": ("pmoe.engine.monitoring.wandb_logger:Wandb", WandbConfig),
        "mlflow": ("pmoe.engine.monitoring.mlflow_logger:Mlflow", MlflowConfig),
    },
)


class LogConfig(Section):
    # The loggers' own keys, which `make_config` checks.
    model_config = ConfigDict(extra="allow")

    loggers: tuple[str, ...] = ("jsonl", "tensorboard")
    """Any of `jsonl`, which is always on, `tensorboard`, `wandb`, `mlflow` and `package.module:Class`."""
    every: PositiveInt = 20
    """Steps between lines of metrics."""
    profile: PositiveInt | None = None
    """Write a profiler trace of this step on rank 0 to `trace.json`, with the phases labelled."""
    peak_tflops: PositiveFloat | None = None
    """One rank's peak, for `perf/mfu`. It is known for A100, H100 and H200 in bf16."""

    @field_validator("loggers", mode="before")
    @classmethod
    def _listed(cls, names: Any) -> Any:
        return [name.strip() for name in names.split(",")] if isinstance(names, str) else names or []

    def of_logger(self, name: str) -> LoggerConfig:
        own = LOGGERS.config_class(name).model_fields
        return LOGGERS.configure({k: v for k, v in (self.model_extra or {}).items() if k in own}, name)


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
    """A whole recipe, as `make_config` checks it."""

    run: RunConfig = RunConfig()
    data: DataConfig = DataConfig()
    model: SerializeAsAny[ModelConfig]
    moe: SerializeAsAny[MoEConfig]
    task: SerializeAsAny[TaskConfig]
    train: TrainConfig
    optim: OptimConfig = OptimConfig()
    parallel: ParallelConfig = ParallelConfig()
    log: LogConfig = LogConfig()
    eval: EvalConfig = EvalConfig()
    checkpoint: CheckpointConfig = CheckpointConfig()

    def task_name(self, multi_label: bool = False) -> str:
        if self.task.kind != "classification":
            return self.task.kind
        if multi_label:
            return "multi_label"
        return "routers_first" if self.train.router_epochs else self.task.kind

    @property
    def runs_shipped_code(self) -> bool:
        """Whether the network, the router and the task are all pmoe's own."""
        names = (NETWORKS, self.model.kind), (ROUTERS, self.moe.router), (TASKS, self.task.kind)
        return all(name in chooser.shipped for chooser, name in names)

    def with_default_precision(self, device_type: str) -> Self:
        precision = self.train.precision or ("bf16" if device_type == "cuda" else "fp32")
        return self.model_copy(update={"train": self.train.model_copy(update={"precision": precision})})

    @model_validator(mode="after")
    def _nothing_idle(self) -> Self:
        # The dense baseline of any recipe is allowed.
        idle = self.model.idle_moe_keys(self.moe) if self.moe.experts else set()
        if wrong := sorted(self.moe.model_dump(exclude_defaults=True).keys() & idle):
            raise ValueError(f"moe.{wrong[0]} has no effect on model.kind={self.model.kind}; remove it")
        kind = self.task.kind
        for key, default in (("label_smoothing", 0), ("loss", "softmax")):
            if getattr(self.train, key) != default and not (
                kind in TASKS.shipped or TASKS.takes(kind, "train")
            ):
                raise ValueError(f"train.{key} has no effect on task.kind={kind}; set it to {default}")
        if self.train.redraw and self.moe.experts and not self.train.init:
            raise ValueError("train.redraw has no effect unless train.init names a dense model; set it to 0")
        if self.data.balance and self.train.class_weights == "balanced":
            raise ValueError("data.balance and train.class_weights=balanced would balance twice; drop one")
        return self

    @model_validator(mode="after")
    def _can_be_recorded(self) -> Self:
        waits_for_device = self.parallel.zero or self.train.compile is False or not self.moe.static_shapes
        if self.train.cuda_graphs and waits_for_device:
            raise ValueError(
                "train.cuda_graphs needs a compiled step at parallel.zero=0, and a router whose shapes "
                "do not vary; set train.cuda_graphs=false"
            )
        return self

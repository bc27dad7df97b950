"""A network under DeepSpeed, its state, and one optimizer step. B images."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path

import torch
from torch import Tensor, nn
from torch.profiler import record_function

from pmoe import noise
from pmoe.address import scrubbed
from pmoe.data.augment import Augment
from pmoe.data.loading.dataset import Batch, Dataset
from pmoe.engine.checkpoints.checkpoint import Best, Checkpoint, Metadata
from pmoe.engine.checkpoints.tensor_shards import TensorShard, shards_of, under
from pmoe.engine.config.keys import keys_of
from pmoe.engine.config.layout import batch_rows
from pmoe.engine.config.resume import History
from pmoe.engine.config.schedule import Schedule
from pmoe.engine.config.sections import Config
from pmoe.engine.monitoring.metrics import Metrics
from pmoe.engine.parallel.late_gradients import schedule_weight_gradients
from pmoe.engine.runtime.world import World
from pmoe.engine.training.adapter import Engine
from pmoe.engine.training.assembly import assemble
from pmoe.engine.training.classification import Classification, fit_to_data
from pmoe.engine.training.cuda_graphs import GraphedStep, uses_cuda_graphs
from pmoe.engine.training.ema import MovingAverage
from pmoe.engine.training.objective import Objective
from pmoe.engine.training.optimizer import parameter_groups
from pmoe.engine.training.task import Task, make_task
from pmoe.errors import NotFinite, UserError
from pmoe.models.context import ParallelModule
from pmoe.models.experts.base import Experts
from pmoe.models.layer import moe_layers
from pmoe.models.monitor import summarise
from pmoe.models.step import Step, share_clock


class Trainer:
    def __init__(
        self,
        config: Config,
        dataset: Dataset,
        world: World,
        saved: Checkpoint | None = None,
        model: nn.Module | None = None,
        task: Task | None = None,
        quiet: bool = True,
    ) -> None:
        """A `model` or a `task` takes the place of the one that the recipe would name."""
        self.world, self.schedule = world, Schedule(config, dataset.counts["train"])
        self.rows = batch_rows(config, world.rank, world.size)
        self.rows_B = torch.tensor(self.rows, device=world.device)
        # Before DeepSpeed starts, so that it takes its master weights from these.
        self.network, self.context, config, self.info = assemble(
            config, dataset.info, world, saved, model, task, quiet
        )
        self.config, self.layers, self.clock = config, moe_layers(self.network), share_clock(self.network)
        self.task = task or make_task(config, self.info)
        fit_to_data(self.task, config.train, dataset, world.device)
        self.augment = Augment(config.data, self.info, world.device)
        self.steps_done = saved.metadata.step if saved else 0
        groups = parameter_groups(self.network, self._plan_phases(), config.optim)
        schedule_weight_gradients(self.network)
        objective = Objective(self.network, config.train, world, self.context.padding)
        self.is_compiled = objective.is_compiled
        self.prepare = torch.compile(self._prepare, dynamic=False) if self.is_compiled else self._prepare
        self.engine = Engine(objective, groups, config, self.context)
        is_shipped = config.runs_shipped_code and model is None and task is None
        self.is_graphed = uses_cuda_graphs(config, world, self.is_compiled, is_shipped)
        self.run_step: list[Callable[..., dict[str, Tensor]]] = [
            GraphedStep(self._run_step, world.device) if self.is_graphed else self._run_step
            for _ in self.losses
        ]
        """For each phase."""
        self.ema = MovingAverage(self.network, config.train.ema)
        if saved:
            saved.fill(self.engine.moment_shards() + self._shards("ema", self.ema.state))
            self.engine.set_steps_done(self.steps_done)

    @property
    def phase(self) -> int:
        return 0 if self.steps_done < self.schedule.router_steps else len(self.losses) - 1

    def _plan_phases(self) -> dict[nn.Parameter, tuple[int, ...]]:
        """Gives, for each parameter that is trained, the phases in which it is."""
        phases = self.task.phases(self.network)
        if len(phases) not in ((2,) if self.schedule.router_steps else (1, 2)):
            raise UserError(
                f"task.kind={self.config.task.kind} has {len(phases)} phases; it needs one, "
                "or with train.router_epochs two"
            )
        self.losses, members = [phase.loss for phase in phases], [set(phase.parameters) for phase in phases]
        if set().union(*members) - set(self.network.parameters()):
            raise UserError(
                "only the model's parameters are trained and saved; move the task's own into the model"
            )
        phase_of = {}
        for parameter in (p for p in self.network.parameters() if p.requires_grad):
            phase_of[parameter] = own = tuple(
                number for number, each in enumerate(members) if parameter in each
            )
            if len(own) < len(phases):
                # A learning rate of 0 freezes it, but its gradient would still count in clipping the rest.
                parameter.register_hook(partial(self._gradient_in_phases, own))
        if not phase_of:
            raise UserError("the model has no parameter to train; give some requires_grad")
        return phase_of

    def _gradient_in_phases(self, phases: tuple[int, ...], gradient: Tensor | None) -> Tensor | None:
        """A compiled graph hands None to a parameter that it read but did not differentiate."""
        return None if gradient is None else gradient * (self.phase in phases)

    def _prepare(self, images: Tensor, targets: Tensor, step_seed: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        seeds_B = noise.row_seeds(step_seed, self.rows_B)
        return *self.augment(images, targets, seeds_B), seeds_B

    def step(self, batch: Batch, report: bool = False) -> Metrics:
        """Trains on this rank's rows of a global batch. Only to `report` are metrics read off the device."""
        config, done, device = self.config, self.steps_done, self.world.device
        learning_rate = self.schedule.learning_rate(done)
        # For a user's modules that draw from torch's generator, so that a resume repeats them.
        generator = (
            torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        )
        generator.manual_seed(noise.fold(config.run.seed, done, self.world.rank))
        with record_function("pmoe.data"):
            images, labels = (value.to(device, non_blocking=True) for value in (batch.images, batch.labels))
        numbers = noise.fold(config.run.seed, done), float(done), done / self.schedule.steps, learning_rate
        on_device = [torch.full((), number, device=device) for number in numbers]
        measured = self.run_step[self.phase](report, images, labels, *on_device)
        self.steps_done += 1
        with torch.no_grad():
            for layer in self.layers.values():
                layer.router.after_step()
        self.ema.update(self.steps_done)
        # At ZeRO 1 and 2 DeepSpeed has waited for the device already.
        if report or config.parallel.zero:
            self.check_finite()
        if not report:
            return {}
        values = torch.stack([*measured.values()]).tolist()
        return dict(zip(measured, values, strict=True)) | {"train/lr": learning_rate}

    def _run_step(
        self,
        report: bool,
        images: Tensor,
        labels: Tensor,
        seed: Tensor,
        number: Tensor,
        progress: Tensor,
        learning_rate: Tensor,
    ) -> dict[str, Tensor]:
        """The device's part of a step. All that changes between steps is a tensor, so it can be replayed."""
        self.engine.set_learning_rate(learning_rate, self.phase)
        with record_function("pmoe.data"):
            prepared = self.prepare(images, self.task.targets(labels), seed)
        losses: list[Tensor] = []
        summaries: dict[str, list[dict[str, Tensor]]] = {}
        for part in zip(*(value.chunk(self.config.train.accumulate) for value in prepared), strict=True):
            if losses:
                self.engine.next_micro_batch()
            self.clock.step = Step(part[2], number, progress)
            loss = self.engine.forward(self.losses[self.phase], *part)
            self.engine.backward(loss)
            losses.append(loss.detach())
            for name, layer in self.layers.items() if report else ():
                if layer.routing is not None:
                    summaries.setdefault(name, []).append(summarise(layer.routing, self.context.padding))
        measured = self._measure(losses, summaries) if report else {}
        return measured | {"train/grad_norm": self.engine.step()}

    def check_finite(self) -> None:
        """Waits for the device. Raises if a step's gradient was not finite; no update has been made since."""
        if skipped := int(self.engine.skipped):
            error = NotFinite(f"the loss or gradient of step {self.steps_done - skipped + 1} is not finite")
            error.steps_done = self.steps_done - skipped
            raise error

    @torch.no_grad()
    def _measure(
        self, losses: list[Tensor], by_layer: dict[str, list[dict[str, Tensor]]]
    ) -> dict[str, Tensor]:
        """Means over ranks and micro-batches, by one all-reduce."""
        means = {"train/loss": torch.stack(losses).mean()}
        squares = {}
        for name, summaries in by_layer.items():
            for key in summaries[0]:
                mean = torch.stack([summary[key] for summary in summaries]).mean(0)
                if mean.ndim:
                    means |= {f"moe/{name}/{key}/{expert}": value for expert, value in enumerate(mean)}
                else:
                    means[f"moe/{name}/{key}"] = mean
            layer = self.layers[name]
            squares[f"moe/{name}/router_grad_norm"] = self.engine.squared_gradient(layer.router.parameters())
            squares[f"moe/{name}/expert_grad_norm"] = self.engine.squared_gradient(layer.experts.parameters())
        sums = self.context.world.sum(torch.stack([*means.values(), *squares.values()]))
        totals, squared_norms = sums.split([len(means), len(squares)])
        values = *(totals / self.world.size), *squared_norms.sqrt()
        return dict(zip([*means, *squares], values, strict=True))

    def _shards(self, prefix: str, tensors: dict[str, Tensor]) -> list[TensorShard]:
        return under(prefix, shards_of(self.network, tensors, self.world.rank, self.world.size))

    def state(self) -> list[TensorShard]:
        """This rank's part of all that a checkpoint holds. All ranks call it together."""
        self._average_statistics()
        weights = self._shards("model", self.network.state_dict())
        return weights + self._shards("ema", self.ema.state) + self.engine.moment_shards()

    def metadata(self, dataset: Dataset, best: Best | None, history: History) -> Metadata:
        return Metadata(
            step=self.steps_done,
            steps=self.schedule.steps,
            config=scrubbed(keys_of(self.config)),
            data=dataset.info,
            data_fingerprint=dataset.fingerprint,
            best=best,
            classifies=isinstance(self.task, Classification),
            working_directory=str(Path.cwd()),
            **dict(history),
        )

    @contextmanager
    def weights_to_use(self) -> Iterator[nn.Module]:
        """The network as it is evaluated: with the moving average in place, if there is one."""
        self._average_statistics()
        with self.ema.in_place_of_weights():
            yield self.network

    def _average_statistics(self) -> None:
        """Those of a BatchNorm that sees only its own rank's images differ between replicas."""
        for prefix, module in self.network.named_modules():
            if isinstance(module, ParallelModule) and self.context.sync_batch_norm:
                continue
            group = self.context.replicas if isinstance(module, Experts) else self.context.world
            for name, buffer in module.named_buffers(prefix, recurse=False):
                if name.endswith(("running_mean", "running_var")):
                    for value in (buffer, self.ema.state[name]) if self.ema.state else (buffer,):
                        value.copy_(group.mean(value))

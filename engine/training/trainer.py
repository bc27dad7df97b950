"""A network under DeepSpeed, its state, and one optimizer step. B images."""

import math
import sys
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import Tensor, nn
from torch.nn import functional as F
from torch.profiler import record_function

from pmoe import noise
from pmoe.data.augment import Augment
from pmoe.data.info import DataInfo
from pmoe.data.loading.dataset import Batch, Dataset
from pmoe.engine.checkpoints.checkpoint import Checkpoint, shape_of
from pmoe.engine.checkpoints.tensor_shards import TensorShard, pieces, under
from pmoe.engine.checkpoints.warm_start import InitialWeights, open_source, warm_start, with_source_keys
from pmoe.engine.config.layout import batch_rows
from pmoe.engine.config.schedule import Schedule
from pmoe.engine.config.sections import Config
from pmoe.engine.monitoring.metrics import Metrics
from pmoe.engine.parallel.collectives import IN_STEP, TorchGroup
from pmoe.engine.parallel.dispatcher import make_context
from pmoe.engine.runtime.world import World
from pmoe.engine.training.adapter import Engine
from pmoe.engine.training.memory import refuse_too_large
from pmoe.errors import NotFinite, UserError
from pmoe.models.monitor import summarise
from pmoe.models.networks.build import Network, build
from pmoe.models.routers.base import Routing
from pmoe.models.step import Step


class Objective(nn.Module):
    """The mean loss over this rank's images; DeepSpeed averages the gradients over ranks."""

    def __init__(self, network: Network, config: Config, device: torch.device) -> None:
        super().__init__()
        train, dropless = config.train, config.moe.dropless
        self.network, self.smoothing = network, train.label_smoothing
        self.device_type, self.bf16 = device.type, train.precision == "bf16"
        self.stats: list[Routing] = []
        self.loss = self._loss
        usual = device.type == "cuda" and not dropless
        if usual if train.compile is None else train.compile:
            # A sweep's runs share this code, and would use up its recompilations and then run eagerly.
            torch.compiler.reset()
            self.loss = torch.compile(self._loss, dynamic=None if dropless else False, options=IN_STEP)

    def _loss(self, images: Tensor, targets: Tensor, step: Step) -> tuple[Tensor, list[Routing]]:
        with torch.autocast(self.device_type, torch.bfloat16, enabled=self.bf16):
            logits, stats = self.network.run(images, step)
        loss = F.cross_entropy(logits.float(), targets, label_smoothing=self.smoothing)
        for layer in stats:
            loss = loss + layer.loss
        return loss, stats

    def forward(self, images: Tensor, targets: Tensor, step: Step, routers_alone: bool) -> Tensor:
        if routers_alone:
            loss, self.stats = self.network.router_loss(images, targets), []
        else:
            loss, self.stats = self.loss(images, targets, step)
        # A loss that is not finite spoils its gradient, so one check of the norm covers both.
        return loss * (loss.detach() * 0 + 1)


def _open_source(config: Config, info: DataInfo, world: World) -> InitialWeights:
    opened: list[InitialWeights] = []
    world.control.each(lambda: opened.append(open_source(config, info, world.rank, world.size)))
    seen = world.control.gather((opened[0].notes, opened[0].keys, opened[0].mean))
    if any(each != seen[0] for each in seen):
        raise UserError(f"ranks saw different versions of train.init={config.train.init}; give a checkpoint")
    return opened[0]


class Trainer:
    def __init__(
        self, config: Config, dataset: Dataset, world: World, saved: Checkpoint | None = None
    ) -> None:
        """Sets `dataset.info` to the normalisation that the saved or pretrained weights expect."""
        self.schedule = Schedule(config, dataset.counts["train"], world.size)
        source = None
        if config.train.init and not saved:
            source = _open_source(config, dataset.info, world)
            config = with_source_keys(config, source)
        self.config, self.world = config, world
        self.rows = batch_rows(config, world.rank, world.size)
        self.rows_B = torch.tensor(self.rows, device=world.device)
        self.ranks = make_context(config, world)
        refuse_too_large(config, dataset.info, self.ranks, world.device)
        network = build(config.model, config.moe, shape_of(dataset.info), config.run.seed, self.ranks)
        self.network, self.layers = network, network.moe_layers()
        # Before DeepSpeed starts, so that it takes its master weights from these.
        if saved:
            saved.fill(self._pieces("model", network.state_dict()))
            dataset.info = saved.manifest.data
        elif source:
            dataset.info, note = warm_start(network, config, dataset.info, source)
            if world.rank == 0:
                print(note, file=sys.stderr)
        network.to(world.device)
        self.info, self.augment = dataset.info, Augment(config.data, dataset.info)
        self.objective = Objective(network, config, world.device)
        self.engine = Engine(self.objective, network, config, world, self.ranks)
        self.ema = {name: value.clone() for name, value in network.state_dict().items() if config.train.ema}
        self.steps_done = saved.manifest.step if saved else 0
        if saved:
            saved.fill(self.engine.moment_shards() + self._pieces("ema", self.ema))
            self.engine.set_steps_done(self.steps_done)
        # A rate of 0 freezes fitted routers, but their gradients would still count in clipping the rest.
        for layer in self.layers.values() if self.schedule.router_steps else ():
            for parameter in layer.router.parameters():
                parameter.register_hook(lambda grad: grad * (self.steps_done < self.schedule.router_steps))

    def step(self, batch: Batch, report: bool = False) -> Metrics:
        """Trains on this rank's rows of a global batch. Only to `report` are metrics read off the device."""
        config, done, device = self.config, self.steps_done, self.world.device
        rate, routers_alone = self.schedule.rate(done), done < self.schedule.router_steps
        self.engine.set_rates(0 if routers_alone else rate, rate if routers_alone else 0)
        # For a user's modules that draw from torch's generator, so that a resume repeats them.
        generator = (
            torch.cuda.default_generators[device.index] if device.type == "cuda" else torch.default_generator
        )
        generator.manual_seed(noise.fold(config.run.seed, done, self.world.rank))
        with record_function("pmoe.data"):
            seeds_B = noise.image_seeds(config.run.seed, done, self.rows_B)
            images, labels_B = (value.to(device, non_blocking=True) for value in (batch.images, batch.labels))
            images, targets = self.augment(images, labels_B, seeds_B)
        clock = [torch.full((), float(value), device=device) for value in (done, done / self.schedule.steps)]

        losses: list[Tensor] = []
        stats = []
        for part in zip(
            *(value.chunk(config.train.accumulate) for value in (images, targets, seeds_B)), strict=True
        ):
            if losses:
                self.engine.next_micro_batch()
            loss = self.engine.forward(part[0], part[1], Step(part[2], *clock), routers_alone)
            self.engine.backward(loss)
            losses.append(loss.detach())
            stats.append(self.objective.stats)
        by_layer = dict(zip(self.layers, map(list, zip(*stats, strict=True)), strict=not routers_alone))
        metrics = self._report(losses, by_layer) if report else {}
        norm = self.engine.step()
        if not math.isfinite(norm):
            error = NotFinite(f"the loss or gradient of step {done + 1} is not finite")
            error.steps_done = done
            raise error
        self._after_step(by_layer)
        return metrics | {"train/lr": rate, "train/grad_norm": norm} if report else {}

    @torch.no_grad()
    def _after_step(self, by_layer: dict[str, list[Routing]]) -> None:
        self.steps_done += 1
        for name, stats in by_layer.items():
            self.layers[name].router.after_step(stats)
        if self.ema:
            # An early average would be mostly initial weights.
            decay = min(self.config.train.ema, self.steps_done / (self.steps_done + 9))
            update = torch.optim.swa_utils.get_ema_multi_avg_fn(decay)
            live = self.network.state_dict()
            for dtype in {value.dtype for value in live.values()}:
                names = [name for name, value in live.items() if value.dtype == dtype]
                update([self.ema[name] for name in names], [live[name] for name in names], None)

    @torch.no_grad()
    def _report(self, losses: list[Tensor], by_layer: dict[str, list[Routing]]) -> Metrics:
        """Means over ranks and micro-batches, by one all-reduce and one read from the device."""
        means = {"train/loss": torch.stack(losses).mean()}
        squares = {}
        for name, stats in by_layer.items():
            summaries = [summarise(each) for each in stats]
            for key in summaries[0]:
                mean = torch.stack([summary[key] for summary in summaries]).mean(0)
                if mean.ndim:
                    means |= {f"moe/{name}/{key}/{expert}": value for expert, value in enumerate(mean)}
                else:
                    means[f"moe/{name}/{key}"] = mean
            layer = self.layers[name]
            squares[f"moe/{name}/router_grad_norm"] = self.engine.squared_gradient(layer.router.parameters())
            squares[f"moe/{name}/expert_grad_norm"] = self.engine.squared_gradient(layer.experts.parameters())
        sums = self.ranks.everyone.sum(torch.stack([*means.values(), *squares.values()])).tolist()
        return {
            tag: total / self.world.size if tag in means else math.sqrt(total)
            for tag, total in zip([*means, *squares], sums, strict=True)
        }

    def _pieces(self, prefix: str, tensors: dict[str, Tensor]) -> list[TensorShard]:
        return under(prefix, pieces(self.network, tensors, self.world.rank, self.world.size))

    def state(self) -> list[TensorShard]:
        """This rank's part of all that a checkpoint holds. All ranks call it together."""
        self._average_statistics()
        weights = self._pieces("model", self.network.state_dict())
        return weights + self._pieces("ema", self.ema) + self.engine.moment_shards()

    @contextmanager
    def weights_to_use(self) -> Iterator[Network]:
        """The network as it is evaluated: with the moving average in place, if there is one."""
        self._average_statistics()
        live = self.network.state_dict()
        kept = {name: live[name].to("cpu", copy=True) for name in self.ema}
        self.network.load_state_dict(self.ema, strict=False)
        try:
            yield self.network
        finally:
            self.network.load_state_dict(kept, strict=False)

    def _average_statistics(self) -> None:
        """Per-rank BatchNorm statistics differ between replicas, and so may a user's own buffers."""
        if self.config.parallel.batch_norm == "global" and ":" not in self.config.model.kind:
            return
        replicas = TorchGroup(self.world.groups(self.ranks.exchange.size)[1])
        for name, buffer in self.network.named_buffers():
            if name.endswith(("running_mean", "running_var")):
                peers = replicas if name in self.engine.sharded else self.ranks.everyone
                for value in (buffer, self.ema[name]) if self.ema else (buffer,):
                    value.copy_(peers.mean(value))

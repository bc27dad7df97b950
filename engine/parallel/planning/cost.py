"""A layout's step time and memory. It follows the step's own overlap, and knows no stragglers."""

import math
from typing import NamedTuple

import numpy as np

from pmoe.engine.parallel.buckets import BUCKET_VALUES
from pmoe.engine.parallel.planning import traffic
from pmoe.engine.parallel.planning.hardware import Hardware
from pmoe.engine.parallel.planning.traffic import ByLink, Layout, Sharded
from pmoe.engine.parallel.planning.workload import Stage, Workload
from pmoe.models.config import expert_group_sizes

USABLE_MEMORY = 0.85
"""The rest is for backward's own buffers, the libraries and fragmentation."""
TCP_RESTART = 2
"""A chunk on a connection that was idle takes about this many times as long, as measured on gloo."""
NOTHING = Sharded(np.zeros(2), np.zeros(2), 0, 1, 0)


class Update(NamedTuple):
    """How the weights are updated. The default is AdamW after every batch."""

    moments: int = 2
    has_ema: bool = False
    zero: int = 0
    accumulate: int = 1


class Cost(NamedTuple):
    """Of one rank, in one optimizer step."""

    expert_ranks: int
    state_gb: float
    """Weights, gradients, the optimizer's moments and any moving average."""
    activations_gb: float
    fits: bool
    all_to_all_mb: float
    gradients_mb: float
    """With the weights that ZeRO gathers."""
    between_nodes_mb: float
    """The part of both that leaves the node."""
    compute_ms: float
    all_to_all_ms: float
    """What computing does not hide, here and below."""
    gradient_reduction_ms: float

    @property
    def step_ms(self) -> float:
        return self.compute_ms + self.all_to_all_ms + self.gradient_reduction_ms


class _Timeline:
    """A rank that computes, and two links that each carry what they are given in turn. In seconds."""

    def __init__(self, hardware: Hardware) -> None:
        self.hardware, self.now, self.free = hardware, 0.0, np.zeros(2)
        self.rates = np.array([hardware.node_gbit, hardware.link_gbit]) * 1e9 / 8

    def seconds(self, flops: float) -> float:
        return flops / (self.hardware.tflops * 1e12)

    def send(self, size: ByLink, since: float) -> float:
        """Gives the time at which it has arrived."""
        if self.hardware.device_type == "cpu":
            # gloo's bytes are copied by the cores that compute, and inside a node that is all they cost.
            self.now += size.sum() / self.rates[0]
            size = size * [0, 1]
        self.free = np.where(size > 0, np.maximum(self.free, since) + size / self.rates, self.free)
        return self.free[size > 0].max(initial=since)

    def experts(self, flops: float, size: ByLink, sharded: Sharded, late_flops: float = 0) -> None:
        """Only late gradients hide the first chunk's way there, and nothing the last one's way back."""
        self.now += sharded.transfers * self.hardware.transfer_ms / 1000
        start, idle = self.now, _Timeline(self.hardware)
        one_way = idle.send(size, 0) / (2 * sharded.chunks)
        if self.hardware.device_type == "cpu":
            one_way *= TCP_RESTART
        arrived = self.send(size, start)
        self.now = max(
            arrived, self.now + max(self.seconds(late_flops), one_way) + self.seconds(flops) + one_way
        )


class CostModel:
    def __init__(self, workload: Workload, layout: Layout, hardware: Hardware, update: Update) -> None:
        self.workload, self.layout, self.hardware, self.update = workload, layout, hardware, update
        self.calls, known = [], {}
        for call in (stage.call for stage in workload.stages):
            # A network repeats its layers, and each kind is run once.
            kind = call and (repr(call.experts), call.x_GSD.shape, call.x_GSD.requires_grad, call.plan.shape)
            if call and kind not in known:
                known[kind] = traffic.of_experts(call, layout, workload.bf16, hardware.device_type)
            self.calls.append(known.get(kind, NOTHING))
        self.recomputes = any(stage.call and stage.call.is_recomputed for stage in workload.stages)
        dense = sum(stage.dense_size for stage in workload.stages)
        experts = sum(stage.expert_size for stage in workload.stages) / layout.expert_ranks
        self.sizes = {1: float(dense)}
        """A rank's trained values, by the ranks that they are sharded over."""
        self.sizes[layout.expert_ranks] = self.sizes.get(layout.expert_ranks, 0) + experts

    def _gradients(self, size: float, expert_ranks: int) -> ByLink:
        return traffic.all_reduce(
            size / expert_ranks * (2 if self.workload.bf16 else 4), self.layout, expert_ranks
        )

    def _pass(self, all_to_alls: bool, gradients: bool) -> float:
        """Forward and backward of one micro-batch, with or without each kind of communication."""
        line, stages = _Timeline(self.hardware), self.workload.stages
        calls = self.calls if all_to_alls else [NOTHING] * len(stages)
        for stage, sharded in list(zip(stages, calls, strict=True)) * (1 + self.recomputes):
            line.now += line.seconds(stage.dense_flops)
            line.experts(stage.call.flops if stage.call else 0, sharded.forward, sharded)
        # Backward pairs each stretch of dense work with the experts before it.
        pairs = zip(stages, [Stage(), *stages], [NOTHING, *calls], strict=False)
        for stage, before, sharded in reversed(list(pairs)):
            late_flops = stage.dense_flops if sharded.transfers else 0
            start, line.now = line.now, line.now + line.seconds(2 * stage.dense_flops - late_flops)
            dense = self._gradients(stage.dense_size * gradients, 1)
            if not late_flops:
                last = min(1, BUCKET_VALUES[self.hardware.device_type] / max(stage.dense_size, 1))
                line.send(dense * (1 - last), start + last * (line.now - start))
                line.send(dense * last, line.now)
            start = line.now
            line.experts(2 * before.call.flops if before.call else 0, sharded.backward, sharded, late_flops)
            if late_flops:
                line.send(dense, start + line.seconds(late_flops))
            line.send(self._gradients(before.expert_size * gradients, self.layout.expert_ranks), line.now)
        return max(line.now, *line.free)

    def _state_bytes(self) -> float:
        workload, update = self.workload, self.update
        weights = workload.dense_bytes + workload.expert_bytes / self.layout.expert_ranks
        total = weights * (1 + update.has_ema)
        for sharded_over, size in self.sizes.items():
            if not update.zero:
                total += 4 * size * (1 + update.moments)
            else:
                # The partition has master weights too. Stage 1 accumulates whole gradients.
                total += 4 * size * (2 + update.moments) / (self.layout.ranks // sharded_over)
                total += 4 * size * (update.zero == 1 and update.accumulate > 1)
        return total

    def _activation_bytes(self) -> float:
        pairs = zip(self.workload.stages, self.calls, strict=True)
        kept, recomputed = self.workload.saved_bytes, 0
        for stage, sharded in pairs:
            if stage.call and stage.call.is_recomputed:
                recomputed = max(recomputed, sharded.saved_bytes)
            else:
                kept += sharded.saved_bytes
        return kept + recomputed

    def _update_seconds(self) -> float:
        """The norm reads each gradient, and the optimizer reads and writes it, its weight and its moments."""
        own = sum(
            size / (self.layout.ranks // over if self.update.zero else 1) for over, size in self.sizes.items()
        )
        return 4 * own * (5 + 2 * self.update.moments) / (self.hardware.memory_gb_per_s * 1e9)

    def cost(self) -> Cost:
        update, line = self.update, _Timeline(self.hardware)
        reductions = update.accumulate if update.zero == 2 else 1
        all_to_alls = update.accumulate * sum(
            (each.forward * (1 + self.recomputes) + each.backward for each in self.calls), np.zeros(2)
        )
        gradients, gathered = np.zeros(2), np.zeros(2)
        for over, size in self.sizes.items():
            gradients += reductions * self._gradients(size * over, over)
            if update.zero:
                gathered += traffic.all_reduce(4 * size, self.layout, over) / 2
        gathering = max(line.send(gathered, 0), line.now)
        alone, sharded, whole = self._pass(False, False), self._pass(True, False), self._pass(True, True)
        state, activations = self._state_bytes(), self._activation_bytes()
        return Cost(
            self.layout.expert_ranks,
            state / 1e9,
            activations / 1e9,
            state + activations <= USABLE_MEMORY * self.hardware.memory_gb * 1e9,
            float(all_to_alls.sum()) / 1e6,
            float((gradients + gathered).sum()) / 1e6,
            float((all_to_alls + gradients + gathered)[1]) / 1e6,
            1000 * float(update.accumulate * alone + self._update_seconds()),
            1000 * float(update.accumulate * (sharded - alone)),
            1000 * float(reductions * (whole - sharded) + gathering),
        )


def costs(workload: Workload, ranks: int, node_ranks: int, hardware: Hardware, update: Update) -> list[Cost]:
    """Of every layout on these ranks."""
    counts = [stage.call.experts.count for stage in workload.stages if stage.call]
    layouts = [Layout(ranks, node_ranks, size) for size in expert_group_sizes(math.gcd(*counts), ranks)]
    return [CostModel(workload, layout, hardware, update).cost() for layout in layouts]


def best(layouts: list[Cost]) -> Cost:
    """The fastest that fits. If none does, the one that needs the least memory."""
    if fitting := [cost for cost in layouts if cost.fits]:
        return min(fitting, key=lambda cost: cost.step_ms)
    return min(layouts, key=lambda cost: cost.state_gb + cost.activations_gb)

"""Averaging gradients over ranks while backward runs, in buckets, in the order in which they come."""

import itertools
import math
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd import Variable
from torch.profiler import record_function

from pmoe.engine.parallel.collectives import TorchGroup
from pmoe.engine.parallel.groups import default_device_type, gradient_levels, torch_group
from pmoe.engine.parallel.transport import start_average
from pmoe.engine.parallel.waits import waiting
from pmoe.models.context import ParallelContext
from pmoe.models.experts.base import Experts

BUCKET_VALUES = {"cpu": 2**18, "cuda": 2**23}
"""Small buckets start early and leave a short tail. On a GPU each also costs about ten launches."""
HELD_BUCKETS = 4
"""Under way at once, where gradients are taken from their parameters in order to save memory."""

Keep = Callable[[nn.Parameter, Tensor], None]


def bucket_values() -> int:
    """Only on gloo is a collective cheap to start, beside the time that its bytes take."""
    is_gloo = "gloo" in dist.get_backend_config() and default_device_type() == "cpu"
    return BUCKET_VALUES["cpu" if is_gloo else "cuda"]


class Bucket(NamedTuple):
    parameters: list[nn.Parameter]
    levels: list[TorchGroup]


class _Sent(NamedTuple):
    parameters: list[nn.Parameter]
    averages: list[Tensor]
    wait: Callable[[], object]


class BackwardPass:
    """The gradients of one pass. Every rank starts the same buckets, in the same order."""

    def __init__(self, buckets: Iterable[Bucket], bf16: bool, keep: Keep | None) -> None:
        self.waiting, self.bf16, self.keep = deque(buckets), bf16, keep
        self.tags = itertools.count(1)
        self.arrived: dict[nn.Parameter, None] = {}
        self.started: set[nn.Parameter] = set()
        self.under_way: deque[_Sent] = deque()
        self.grown: set[nn.Parameter] = set()
        """Those that got more gradient after they were sent, as under reentrant checkpointing."""

    def add(self, parameter: nn.Parameter) -> None:
        if parameter in self.started:
            self.started.remove(parameter)
            self.grown.add(parameter)
        self.arrived[parameter] = None
        while self.waiting and all(each in self.arrived for each in self.waiting[0].parameters):
            self.start(self.waiting.popleft())

    def start_waiting(self, trained: set[nn.Parameter]) -> None:
        """The buckets that a missing gradient has held back."""
        while self.waiting:
            bucket = self.waiting.popleft()
            if left := [parameter for parameter in bucket.parameters if parameter in trained]:
                self.start(bucket._replace(parameters=left))

    @torch.no_grad()
    @record_function("pmoe.gradient_reduction")
    def start(self, bucket: Bucket) -> None:
        """A gradient that is missing counts as zero."""
        parameters, gradients = bucket.parameters, []
        self.started.update(parameters)
        for parameter in parameters:
            gradients.append(torch.zeros_like(parameter) if parameter.grad is None else parameter.grad)
            parameter.grad = None if self.keep else gradients[-1]
        if bucket.levels:
            self.under_way.append(self._send(bucket, gradients))
        elif self.keep:
            self.under_way.append(_Sent(parameters, gradients, lambda: None))
        if self.keep and len(self.under_way) > HELD_BUCKETS:
            self._receive()

    def _send(self, bucket: Bucket, gradients: list[Tensor]) -> _Sent:
        sizes, first = [gradient.numel() for gradient in gradients], gradients[0]
        padding = -sum(sizes) % math.prod(level.size for level in bucket.levels)
        dtype = torch.bfloat16 if self.bf16 and first.dtype == torch.float32 else first.dtype
        flat = first.new_empty(sum(sizes) + padding, dtype=dtype)
        parts = [part.view_as(g) for part, g in zip(flat.split([*sizes, padding]), gradients, strict=False)]
        torch._foreach_copy_(parts, gradients)
        wait = start_average(flat, [torch_group(level) for level in bucket.levels], next(self.tags))
        return _Sent(bucket.parameters, parts, wait)

    def _receive(self) -> None:
        parameters, averages, wait = self.under_way.popleft()
        with waiting():
            wait()
        if self.keep:
            for parameter, average in zip(parameters, averages, strict=True):
                self.keep(parameter, average)
        elif current := [
            (p.grad, a) for p, a in zip(parameters, averages, strict=True) if p not in self.grown
        ]:
            gradients: list[Any] = [gradient for gradient, _ in current]
            torch._foreach_copy_(gradients, [average for _, average in current])

    @torch.no_grad()
    @record_function("pmoe.gradient_reduction")
    def wait(self) -> None:
        while self.under_way:
            self._receive()


class Reducer:
    """Once `ready` is the parameters' hook, each gradient is its mean over all ranks when backward returns.

    Averaging twice changes nothing, so gradients may be accumulated over many passes. All ranks must make it
    together.

    Args:
        keep: Is given each average, and the parameters are left with no gradient.
    """

    def __init__(self, model: nn.Module, context: ParallelContext, keep: Keep | None = None) -> None:
        self.model, self.context, self.keep = model, context, keep
        self.enabled, self.bf16, self.overlaps = True, False, True
        self.dense_levels, self.expert_levels = gradient_levels(1), gradient_levels(context.experts.size)
        self.current: weakref.ref[BackwardPass] | None = None
        self.trained: list[nn.Parameter] = []
        self.experts: set[nn.Parameter] = set()
        self.buckets: list[Bucket] = []

    def ready(self, parameter: Any) -> None:
        if not self.enabled:
            return
        if not (backward := self.current and self.current()):
            backward = BackwardPass(self.buckets, self.bf16, self.keep)
            # Autograd alone holds it, so a pass that fails leaves nothing behind.
            Variable._execution_engine.queue_callback(lambda: self._end(backward))
            self.current = weakref.ref(backward)
        backward.add(parameter)

    def _end(self, backward: BackwardPass) -> None:
        self.current = None
        # Only now, as during the pass FSDP2's parameters look like plain ones.
        trained = [p for p in self.model.parameters() if p.requires_grad and not hasattr(p, "placements")]
        if has_changed := list(map(id, trained)) != list(map(id, self.trained)):
            owners = [module for module in self.model.modules() if isinstance(module, Experts)]
            self.trained, self.experts = trained, {p for owner in owners for p in owner.parameters()}
        self.finish(backward, trained)
        if has_changed and self.overlaps:
            self.buckets = self._pack(self._agreed_order(backward))

    def finish(self, backward: BackwardPass, parameters: Sequence[nn.Parameter]) -> None:
        """Averages those of the parameters that are left, and waits for all."""
        backward.start_waiting(set(parameters))
        backward.wait()
        backward.grown.clear()
        for bucket in self._pack([p for p in parameters if p not in backward.started]):
            backward.start(bucket)
        backward.wait()

    def _agreed_order(self, backward: BackwardPass) -> list[nn.Parameter]:
        """That in which rank 0's gradients came. Parameters that had none there are left to the end."""
        numbers = {parameter: number for number, parameter in enumerate(self.trained)}
        order = [[numbers[parameter] for parameter in backward.arrived if parameter in numbers]]
        if self.context.world.size > 1:
            dist.broadcast_object_list(order, 0, torch_group(self.context.world))
        return [self.trained[number] for number in order[0]]

    def _pack(self, parameters: Sequence[nn.Parameter]) -> list[Bucket]:
        """In the order in which they fill."""
        buckets: list[Bucket] = []
        filling: dict[object, tuple[Bucket, int]] = {}
        full = bucket_values()
        for parameter in parameters:
            levels = self.expert_levels if parameter in self.experts else self.dense_levels
            kind = (*levels, parameter.dtype, parameter.device)
            bucket, size = filling.pop(kind, (Bucket([], levels), 0))
            bucket.parameters.append(parameter)
            if (size := size + parameter.numel()) < full:
                filling[kind] = bucket, size
            else:
                buckets.append(bucket)
        places = {parameter: place for place, parameter in enumerate(parameters)}
        buckets += [bucket for bucket, _ in filling.values()]
        return sorted(buckets, key=lambda bucket: places[bucket.parameters[-1]])

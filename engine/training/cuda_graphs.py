"""A whole training step as one CUDA graph. Launching a small model's kernels takes longer than they run."""

from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from pmoe.engine.config.sections import Config
from pmoe.engine.parallel.transport import side_stream
from pmoe.engine.runtime.world import World


def uses_cuda_graphs(config: Config, world: World, is_compiled: bool, is_shipped: bool) -> bool:
    """A replay runs no Python, so a user's own code, which may count on being run, has to ask for it."""
    if config.train.cuda_graphs is not None:
        return config.train.cuda_graphs and world.device.type == "cuda"
    can_be_recorded = world.device.type == "cuda" and config.moe.static_shapes and not config.parallel.zero
    return can_be_recorded and is_compiled and is_shipped and world.size == 1


class _Recording[T](NamedTuple):
    graph: torch.cuda.CUDAGraph
    result: T


class GraphedStep[T]:
    """Stands in for `step(report, *inputs)`, which must never wait for the device.

    A result is valid until the next call.
    """

    def __init__(self, step: Callable[..., T], device: torch.device) -> None:
        self.step, self.stream = step, side_stream(device, "graphs")
        self.inputs: Sequence[Tensor] = ()
        self.recordings: dict[bool, _Recording[T]] = {}

    def __call__(self, report: bool, *inputs: Tensor) -> T:
        if not self.inputs:
            # The first step compiles and chooses kernels, which a graph cannot hold. A report has them all.
            self.inputs = [value.clone() for value in inputs]
            return self._run(True, inputs)
        if torch.autograd._profiler_enabled():
            # A replay has none of the labels that a profile is read by.
            return self._run(report, inputs)
        for own, value in zip(self.inputs, inputs, strict=True):
            own.copy_(value)
        if report not in self.recordings:
            self.recordings[report] = self._record(report)
        self.recordings[report].graph.replay()
        return self.recordings[report].result

    def _run(self, report: bool, inputs: Sequence[Tensor]) -> T:
        """On the stream that records, as autograd returns to the stream on which it first met a weight."""
        current = torch.cuda.current_stream()
        self.stream.wait_stream(current)
        with torch.cuda.stream(self.stream):
            result = self.step(report, *inputs)
        current.wait_stream(self.stream)
        return result

    def _record(self, report: bool) -> _Recording[T]:
        graph = torch.cuda.CUDAGraph()
        memory = next((other.graph.pool() for other in self.recordings.values()), None)
        # The loader's and the saver's threads go on using the device meanwhile.
        with torch.cuda.graph(graph, memory, self.stream, capture_error_mode="thread_local"):
            return _Recording(graph, self.step(report, *self.inputs))

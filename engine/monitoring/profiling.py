"""Where a step's time goes, from the profiler's events and the `pmoe.*` labels in the code."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from torch.profiler import ProfilerActivity, profile

PHASES = ("data", "routing", "all_to_all", "experts", "dense", "gradient_reduction", "optimizer")
"""`dense` is whatever has no label: the rest of the network, and the loss."""
BACKWARD = "autograd::engine::evaluate_function: "


def profiler(device: torch.device) -> profile:
    kernels = [ProfilerActivity.CUDA] if device.type == "cuda" else []
    return profile(activities=[ProfilerActivity.CPU, *kernels])


@contextmanager
def traced(file: Path, device: torch.device) -> Iterator[None]:
    with profiler(device) as trace:
        yield
    trace.export_chrome_trace(str(file))


def milliseconds(finished: profile, device: torch.device) -> dict[str, float]:
    """By phase: the training thread's time on CPU, where waiting counts, and the kernels' time on a GPU."""
    # Backward has no labels, but each of its nodes has the sequence number of the op that made it.
    made_in: dict[int, str] = {}
    totals = dict.fromkeys(PHASES, 0.0)

    def visit(event: Any, phase: str, forward: bool) -> None:
        if event.name.startswith("pmoe."):
            phase = event.name.removeprefix("pmoe.")
        elif event.name.startswith(BACKWARD):
            # ZeRO 2 reduces in the hooks that run as each gradient is accumulated.
            reduces = event.name.endswith("AccumulateGrad")
            phase = "gradient_reduction" if reduces else made_in.get(event.sequence_nr, "dense")
            forward = False
        if forward and event.sequence_nr >= 0:
            made_in[event.sequence_nr] = phase
        if device.type == "cpu":
            totals[phase] += event.self_cpu_time_total / 1000
        else:
            totals[phase] += sum(kernel.duration for kernel in event.kernels) / 1000
        for child in event.cpu_children:
            if not child.name.startswith("gloo:"):
                visit(child, phase, forward)

    events = [e for e in finished.events() if e.device_type == torch.autograd.DeviceType.CPU]
    for event in sorted(events, key=lambda event: event.time_range.start):
        # gloo's own events span transfers that run in the background.
        if event.cpu_parent is None and not event.name.startswith("gloo:"):
            visit(event, "dense", True)
    return totals

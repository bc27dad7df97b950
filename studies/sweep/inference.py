"""What a trained network costs to use."""

import itertools
import os
from collections.abc import Callable

import torch
from torch import Tensor, nn
from torch.profiler import ProfilerActivity, profile
from torch.utils.benchmark import Timer

from pmoe.studies.tables import Row

SECONDS = 1


def working_bytes(run: Callable[[], object], images: Tensor) -> int:
    """The most memory that a forward pass holds beside the weights and the images."""
    if images.is_cuda:
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return torch.cuda.max_memory_allocated() - before
    # Or the profiler would print its own comings and goings.
    os.environ.setdefault("KINETO_LOG_LEVEL", "6")
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiled:
        run()
    assert profiled.profiler is not None
    events = sorted(profiled.profiler.kineto_results.events(), key=lambda event: event.start_ns())
    return max(itertools.accumulate(event.nbytes() for event in events if event.name() == "[memory]"))


@torch.no_grad()
def inference_costs(network: nn.Module, run: Callable[[], object], images: Tensor) -> Row:
    """In fp32, uncompiled, on images that are already on the device."""
    timer = Timer("run()", globals={"run": run}, num_threads=torch.get_num_threads())
    # The first call is left out: it picks kernels, and cuDNN's trials would count as memory.
    run()
    seconds = timer.blocked_autorange(min_run_time=SECONDS).median
    held = sum(tensor.nbytes for tensor in (images, *network.state_dict().values()))
    return {
        "parameters": sum(parameter.numel() for parameter in network.parameters()),
        "batch": len(images),
        "peak_mb": (held + working_bytes(run, images)) / 1e6,
        "ms_per_batch": 1000 * seconds,
        "images_per_s": len(images) / seconds,
    }

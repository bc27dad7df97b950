"""The memory that a rank's step really holds, as the allocator counts it."""

import ctypes
import gc
from collections.abc import Callable
from unittest.mock import patch

import torch

from benchmarks.work import TrainingStep, joined


class _Mallinfo(ctypes.Structure):
    """glibc's `mallinfo2`, which is ten sizes."""

    _fields_ = (("sizes", ctypes.c_size_t * 10),)


def _allocated_gb() -> float:
    gc.collect()
    if joined().device.type == "cuda":
        return torch.cuda.memory_allocated() / 1e9
    mallinfo = ctypes.CDLL(None).mallinfo2
    mallinfo.restype = _Mallinfo
    sizes = mallinfo().sizes
    mapped, on_heap = sizes[4], sizes[7]
    return (mapped + on_heap) / 1e9


def measured_memory(make: Callable[[], TrainingStep]) -> tuple[float, float]:
    """GB of state, which is what is held after backward, and of activations, which is what forward adds."""
    start, step, around_backward = _allocated_gb(), make(), []
    backward = step.trainer.engine.backward

    def watched(loss: torch.Tensor) -> None:
        around_backward.append(_allocated_gb())
        backward(loss)
        around_backward.append(_allocated_gb())

    before_forward = _allocated_gb()
    with patch.object(step.trainer.engine, "backward", watched):
        step()
    step.trainer.engine.close()
    return around_backward[1] - start, around_backward[0] - before_forward

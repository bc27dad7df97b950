"""How tensors travel: by the backend's own collectives, or on gloo by sends and receives. R ranks."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# With several under way, the link is busy while one is added up.
_THREADS = ThreadPoolExecutor(8, "pmoe-reduce")


def is_native(group: dist.ProcessGroup, device: torch.device) -> bool:
    """Whether to use the backend's collectives. gloo's all-to-all uses one direction of a link at a time."""
    return device.type != "cpu" or not isinstance(group._get_backend(device), dist.ProcessGroupGloo)


def _with_others(post: Callable[..., Any], rows_R: Tensor, group: dist.ProcessGroup, tag: int) -> list[Any]:
    """gloo sends once it has heard of the receive, and that word queues behind data. So receives go first."""
    others = [(group.rank() + offset) % group.size() for offset in range(1, group.size())]
    return [post([rows_R[other]], other, tag) for other in others]


class AllToAll:
    """Under way once made. Row r goes to rank r, and row r of the result came from there.

    `outbox_R` is contiguous, and must stay as it is until `wait`.
    """

    def __init__(self, outbox_R: Tensor, group: dist.ProcessGroup, tag: int = 0) -> None:
        self.outbox_R, self.inbox_R = outbox_R, torch.empty_like(outbox_R)
        self.requests: list[Any]
        if is_native(group, outbox_R.device):
            self.requests = [dist.all_to_all_single(self.inbox_R, outbox_R, group=group, async_op=True)]
        else:
            self.requests = _with_others(group.recv, self.inbox_R, group, tag)
            self.requests += _with_others(group.send, outbox_R, group, tag)
            self.inbox_R[group.rank()] = outbox_R[group.rank()]

    def wait(self) -> Tensor:
        for request in self.requests:
            request.wait()
        return self.inbox_R


def _mean(rows_R: Tensor, out: Tensor) -> None:
    """Both ops add in fp32 and round once, where a ring in bf16 would round at every hop."""
    if len(rows_R) == 2:
        # On a CPU this is ten times as fast.
        torch.lerp(rows_R[0], rows_R[1], 0.5, out=out)
    else:
        torch.mean(rows_R, 0, out=out)


def _average(values: Tensor, levels: Sequence[dist.ProcessGroup], tag: int) -> None:
    """Each rank averages one part of every rank's values, hands it to the next level, and shares it."""
    group, *later = levels
    parts_R = values.view(group.size(), -1)
    mine, native = parts_R[group.rank()], is_native(group, values.device)
    scattering = AllToAll(parts_R, group, 2 * tag)
    # A rank sends its result only once it has our part, whose place is then free.
    gathering = [] if native else _with_others(group.recv, parts_R, group, 2 * tag + 1)
    _mean(scattering.wait(), out=mine)
    if later:
        _average(mine, later, tag)
    if native:
        gathering.append(group._allgather_base(values, mine))
    else:
        gathering += _with_others(group.send, mine.expand_as(parts_R), group, 2 * tag + 1)
    for request in gathering:
        request.wait()


@cache
def side_stream(device: torch.device, purpose: str) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def start_average(values: Tensor, levels: Sequence[dist.ProcessGroup], tag: int) -> Callable[[], object]:
    """Replaces flat `values` by their mean over ranks, beside the caller's work. Gives what waits for it.

    The `levels` are the ranks inside a node and then those across nodes, so that a value leaves a node once.
    The product of their sizes divides the length. Averages that are under way together differ in `tag`.
    """
    work = partial(_average, values, levels, tag)
    if not is_native(levels[0], values.device):
        return _THREADS.submit(work).result
    if not values.is_cuda:
        work()
        return lambda: None
    stream = side_stream(values.device, "gradients")
    stream.wait_stream(torch.cuda.current_stream(values.device))
    values.record_stream(stream)
    with torch.cuda.stream(stream):
        work()
    return stream.record_event().wait

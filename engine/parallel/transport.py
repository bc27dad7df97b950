"""How tensors travel: by the backend's own collectives, or on gloo by sends and receives. R ranks."""

from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cache, partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# With several under way, the link is busy while one is added up.
_THREADS = ThreadPoolExecutor(3, "pmoe-reduce")


def is_native(group: dist.ProcessGroup, device: torch.device) -> bool:
    """Whether to use the backend's collectives. gloo's all-to-all uses one direction of a link at a time."""
    return device.type != "cpu" or not isinstance(group._get_backend(device), dist.ProcessGroupGloo)


def _exchange(inbox_R: Tensor, outbox_R: Tensor, group: dist.ProcessGroup, tag: int) -> list[Any]:
    """With each other rank. Receives go first, or a peer would hear of them only after the data."""
    others = [(group.rank() + offset) % group.size() for offset in range(1, group.size())]
    receives = [group.recv([inbox_R[other]], other, tag) for other in others]
    return receives + [group.send([outbox_R[other]], other, tag) for other in others]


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
            self.requests = _exchange(self.inbox_R, outbox_R, group, tag)
            self.inbox_R[group.rank()] = outbox_R[group.rank()]

    def wait(self) -> Tensor:
        for request in self.requests:
            request.wait()
        return self.inbox_R


def _all_gather(rows_R: Tensor, group: dist.ProcessGroup, tag: int) -> None:
    """In place: each rank has its own row, and gets the others."""
    mine = rows_R[group.rank()]
    if is_native(group, rows_R.device):
        group._allgather_base(rows_R.view(-1), mine).wait()
    else:
        for request in _exchange(rows_R, mine.expand_as(rows_R), group, tag):
            request.wait()


def _average(values: Tensor, levels: Sequence[dist.ProcessGroup], tag: int) -> None:
    """Each rank averages one part of every rank's values, hands it to the next level, and shares the result.

    `mean` adds in fp32 and rounds once, where a ring in bf16 would round at every hop.
    """
    group, *later = levels
    parts_R = values.view(group.size(), -1)
    torch.mean(AllToAll(parts_R, group, tag).wait(), 0, out=parts_R[group.rank()])
    if later:
        _average(parts_R[group.rank()], later, tag)
    _all_gather(parts_R, group, tag)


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
    with torch.cuda.stream(stream):
        work()
    return stream.record_event().wait

"""Differentiable collectives, as custom ops that `torch.compile` keeps whole. R ranks in a group.

No op reads its argument `after`, by which `compiling.py` ties each to the one before.
"""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.profiler import record_function

from pmoe.engine.parallel.transport import AllToAll
from pmoe.engine.parallel.waits import waiting
from pmoe.models.context import Group

# By the address of their ticket.
_UNDER_WAY: dict[int, AllToAll] = {}
traffic = {"bytes": 0}
"""What this rank's all-to-alls have sent so far."""
_OP: dict[str, Any] = {"mutates_args": (), "tags": (torch.Tag.cudagraph_unsafe, torch.Tag.flexible_layout)}
"""A CUDA graph would replay an op's kernels without its bookkeeping, so Inductor captures around these."""


def process_group(name: Any) -> dist.ProcessGroup:
    """An op cannot take a process group, nor can a model that holds one be copied; so both take its name."""
    return dist.distributed_c10d._resolve_process_group(name)


@torch.library.custom_op("pmoe::sum", **_OP)
def _sum(x: Tensor, group: str, after: Tensor | None = None) -> Tensor:
    total = x.clone(memory_format=torch.contiguous_format)
    with waiting():
        dist.all_reduce(total, group=process_group(group))
    return total


@torch.library.custom_op("pmoe::send", **_OP)
def _send(x_R: Tensor, group: str, after: Tensor | None = None) -> Tensor:
    """Starts an all-to-all, and gives a ticket for `_receive`.

    The buffers are the op's own, since a compiled graph reuses any that it can see.
    """
    with record_function("pmoe.all_to_all"):
        outbox_R, ticket = x_R.clone(memory_format=torch.contiguous_format), x_R.new_empty(1)
        _UNDER_WAY[ticket.data_ptr()] = AllToAll(outbox_R, process_group(group))
        traffic["bytes"] += outbox_R.nbytes - outbox_R.nbytes // len(outbox_R)
        return ticket


@torch.library.custom_op("pmoe::receive", **_OP)
def _receive(ticket: Tensor, shape: list[int], group: str, after: Tensor | None = None) -> Tensor:
    with record_function("pmoe.all_to_all"), waiting():
        return _UNDER_WAY.pop(ticket.data_ptr()).wait()


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.shape, ctx.group = list(inputs[0].shape), inputs[-2]


_sum.register_fake(lambda x, group, after=None: x.new_empty(x.shape))
_send.register_fake(lambda x_R, group, after=None: x_R.new_empty(1))
_receive.register_fake(lambda ticket, shape, group, after=None: ticket.new_empty(shape))
_sum.register_autograd(lambda ctx, grad: (_sum(grad, ctx.group), None, None), setup_context=_remember)
# Each half is the other's gradient, with a ticket as the gradient of a ticket. So whatever runs while a
# transfer is under way in forward does so in backward too.
_send.register_autograd(
    lambda ctx, ticket: (_receive(ticket, ctx.shape, ctx.group), None, None), setup_context=_remember
)
_receive.register_autograd(
    lambda ctx, grad: (_send(grad, ctx.group), None, None, None), setup_context=_remember
)


class Transfer(NamedTuple):
    """An all-to-all under way. Row r goes to rank r, and row r of the result came from there."""

    ticket: Tensor
    shape: list[int]
    group: str

    def wait(self) -> Tensor:
        return _receive(self.ticket, self.shape, self.group)


class TorchGroup(Group):
    def __init__(self, size: int, rank: int, name: str) -> None:
        self.size, self.rank, self.name = size, rank, name

    @staticmethod
    def of(group: dist.ProcessGroup) -> "TorchGroup":
        return TorchGroup(group.size(), group.rank(), group.group_name)

    def all_to_all(self, x_R: Tensor) -> Transfer:
        return Transfer(_send(x_R, self.name), list(x_R.shape), self.name)

    def sum(self, x: Tensor) -> Tensor:
        return x if self.size == 1 else _sum(x, self.name)

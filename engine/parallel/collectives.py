"""Differentiable collectives, as custom ops that `torch.compile` keeps whole. R ranks in a group."""

from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.profiler import record_function

from pmoe.models.context import Group

# Transfers under way, by the address of their ticket: the requests, and the buffers that they use.
_UNDER_WAY: dict[int, tuple[list[dist.Work], Tensor, list[Tensor]]] = {}
traffic = {"bytes": 0}
"""What this rank's all-to-alls have sent so far."""
COMPILE_OPTIONS: dict[str, Any] = {"shape_padding": False, "reorder_for_peak_memory": False}
"""For Inductor. Transfers are matched by their order, which it is free to change. It decides on padding by
each rank's own timings, so ranks could otherwise end up with different orders."""


def process_group(name: Any) -> dist.ProcessGroup:
    """An op cannot take a process group, nor can a model that holds one be copied; so both take its name."""
    return dist.distributed_c10d._resolve_process_group(name)


@torch.library.custom_op("pmoe::sum", mutates_args=())
def _sum(x: Tensor, group: str) -> Tensor:
    total = x.clone(memory_format=torch.contiguous_format)
    dist.all_reduce(total, group=process_group(group))
    return total


@torch.library.custom_op("pmoe::send", mutates_args=())
def _send(x_R: Tensor, group: str) -> Tensor:
    """Starts an all-to-all, and gives a ticket for `_receive`.

    The buffers are the op's own, since a compiled graph reuses any that it can see.
    """
    with record_function("pmoe.all_to_all"):
        ranks, me = process_group(group), process_group(group).rank()
        inbox_R, ticket = x_R.new_empty(x_R.shape), x_R.new_empty(1)
        others = [(me + offset) % len(x_R) for offset in range(1, len(x_R))]
        outbox = [x_R[other].clone(memory_format=torch.contiguous_format) for other in others]
        # Receives go first: gloo's own all-to-all uses one direction of a link at a time.
        ops = [dist.P2POp(dist.irecv, inbox_R[other], group=ranks, group_peer=other) for other in others]
        ops += [
            dist.P2POp(dist.isend, part, group=ranks, group_peer=other)
            for other, part in zip(others, outbox, strict=True)
        ]
        _UNDER_WAY[ticket.data_ptr()] = dist.batch_isend_irecv(ops), inbox_R, outbox
        inbox_R[me] = x_R[me]
        traffic["bytes"] += sum(part.nbytes for part in outbox)
        return ticket


@torch.library.custom_op("pmoe::receive", mutates_args=())
def _receive(ticket: Tensor, shape: list[int], group: str) -> Tensor:
    with record_function("pmoe.all_to_all"):
        requests, inbox_R, _ = _UNDER_WAY.pop(ticket.data_ptr())
        for request in requests:
            request.wait()
        return inbox_R


def _remember(ctx: Any, inputs: tuple[Any, ...], output: Tensor) -> None:
    ctx.shape, ctx.group = list(inputs[0].shape), inputs[-1]


_sum.register_fake(lambda x, group: x.new_empty(x.shape))
_send.register_fake(lambda x_R, group: x_R.new_empty(1))
_receive.register_fake(lambda ticket, shape, group: ticket.new_empty(shape))
_sum.register_autograd(lambda ctx, grad: (_sum(grad, ctx.group), None), setup_context=_remember)
# Each half is the other's gradient, with a ticket as the gradient of a ticket. So whatever runs while a
# transfer is under way in forward does so in backward too.
_send.register_autograd(
    lambda ctx, ticket: (_receive(ticket, ctx.shape, ctx.group), None), setup_context=_remember
)
_receive.register_autograd(lambda ctx, grad: (_send(grad, ctx.group), None, None), setup_context=_remember)


class Transfer(NamedTuple):
    """An all-to-all under way. Row r goes to rank r, and row r of the result came from there."""

    ticket: Tensor
    shape: list[int]
    group: str

    @staticmethod
    def start(x_R: Tensor, group: str) -> "Transfer":
        return Transfer(_send(x_R, group), list(x_R.shape), group)

    def wait(self) -> Tensor:
        return _receive(self.ticket, self.shape, self.group)


class TorchGroup(Group):
    def __init__(self, group: dist.ProcessGroup) -> None:
        self.size, self.rank, self.name = group.size(), group.rank(), group.group_name

    def sum(self, x: Tensor) -> Tensor:
        return x if self.size == 1 else _sum(x, self.name)

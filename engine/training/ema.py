"""A moving average of a network's weights."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn


class MovingAverage:
    """With a decay of 0 it holds nothing, and does nothing."""

    def __init__(self, network: nn.Module, decay: float) -> None:
        self.network, self.decay = network, decay
        self.state = {name: value.clone() for name, value in network.state_dict().items()} if decay else {}

    @torch.no_grad()
    def update(self, steps_done: int) -> None:
        if not self.state:
            return
        # An early average would be mostly initial weights.
        update = torch.optim.swa_utils.get_ema_multi_avg_fn(min(self.decay, steps_done / (steps_done + 9)))
        live = self.network.state_dict()
        for dtype in {value.dtype for value in live.values()}:
            names = [name for name, value in live.items() if value.dtype == dtype]
            averages, values = [self.state[name] for name in names], [live[name] for name in names]
            if dtype.is_floating_point:
                update(averages, values, None)
            else:
                # Indices and counts have no mean.
                torch._foreach_copy_(averages, values)

    @contextmanager
    def in_place_of_weights(self) -> Iterator[None]:
        live = self.network.state_dict()
        pairs = [(live[name], average) for name, average in self.state.items()]
        _swap(pairs)
        try:
            yield
        finally:
            # In reverse, as tied weights appear twice.
            _swap(pairs[::-1])


def _swap(pairs: list[tuple[torch.Tensor, torch.Tensor]]) -> None:
    """One pair at a time, so that it needs next to no memory, and none on the host."""
    for first, second in pairs:
        kept = first.clone()
        first.copy_(second)
        second.copy_(kept)

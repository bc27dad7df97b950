"""Weights that may be on the meta device, or sharded by FSDP2."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Self

import torch
from torch import Tensor, nn


def local(tensor: Any) -> Any:
    """This rank's part of a DTensor, and anything else as it is."""
    return tensor.to_local() if hasattr(tensor, "to_local") else tensor


@torch.no_grad()
def fill(tensor: Any, values: Tensor, are_local_experts: bool = False) -> None:
    """Copies into a tensor its part of the values. Experts are cut already along their mesh's last axis."""
    placements = getattr(tensor, "placements", ())
    for axis, placement in enumerate(placements[:-1] if are_local_experts else placements):
        if hasattr(placement, "dim"):
            mesh = tensor.device_mesh
            each = -(-values.shape[placement.dim] // mesh.size(axis))
            start = each * mesh.get_local_rank(axis)
            values = values.tensor_split([start, start + each], placement.dim)[1]
    local(tensor).copy_(values)


class SelfInitialising(nn.Module):
    """It sets its own weights when `to_empty` takes it off the meta device, as no other library would."""

    def reset_parameters(self) -> None:
        raise NotImplementedError

    def _is_meta(self) -> bool:
        return any(t.is_meta for t in (*self.parameters(recurse=False), *self.buffers(recurse=False)))

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        was_meta = self._is_meta()
        super()._apply(fn, recurse)
        if was_meta and not self._is_meta():
            self.reset_parameters()
        return self


@contextmanager
def keeping_modes(network: nn.Module) -> Iterator[None]:
    """Afterwards each module is in training or evaluation mode as it was before."""
    modes = {module: module.training for module in network.modules()}
    try:
        yield
    finally:
        for module, training in modes.items():
            module.training = training

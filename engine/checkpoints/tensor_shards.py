"""A rank's tensors as shards of the whole model's, which is how checkpoints forget the layout."""

from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor, nn

from pmoe.models.experts.base import expert_state


class TensorShard(NamedTuple):
    """A run of a flattened tensor. Both a rank's experts and a ZeRO partition are such runs."""

    name: str
    shape: tuple[int, ...]
    """Of the whole tensor."""
    start: int
    values: Tensor
    """Flat, and a view: filling it restores the state."""
    holders: range
    """The ranks that hold these same values."""


def shards_of(
    network: nn.Module, tensors: Mapping[str, Tensor], rank: int = 0, ranks: int = 1
) -> list[TensorShard]:
    """`tensors` has the names and shapes of entries of the network's state dict."""
    owners, result = dict(expert_state(network)), []
    for name, tensor in tensors.items():
        shape, start, holders = tuple(tensor.shape), 0, range(ranks)
        if (experts := owners.get(name)) is not None:
            shape, start = (experts.count, *shape[1:]), experts.local_experts.start * tensor[0].numel()
            expert_ranks = experts.context.dispatcher.size
            holders = range(rank % expert_ranks, ranks, expert_ranks)
        result.append(TensorShard(name, shape, start, tensor.detach().view(-1), holders))
    return result


def under(prefix: str, group: list[TensorShard]) -> list[TensorShard]:
    return [shard._replace(name=f"{prefix}/{shard.name}") for shard in group]

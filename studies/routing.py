"""What a trained network's routers do with a set of images.

B images, N patches, E experts, K classes.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from pmoe.models.layer import moe_layers
from pmoe.models.ops.sorting import top
from pmoe.studies.overlays import watching_routers
from pmoe.studies.trained import Subset, Trained


class ObservedRouting(NamedTuple):
    """One layer's, on the CPU. A class token is left out."""

    sample: Subset
    grid: tuple[int, int]
    """Rows and columns of patches."""
    gate_BNE: Tensor
    score_BNE: Tensor
    """What each expert ranks the patches by."""

    def by_class(self, classes: int) -> Tensor:
        """`[K, E]`: each expert's share of a class's gate weight, and NaN for a class with none.

        Where the key cell is known only it counts, as the other cells are alike in all classes.
        """
        gate_BNE = self.gate_BNE
        if self.sample.key_B4 is not None:
            gate_BNE = gate_BNE * self.key_patches()[..., None]
        labels = self.sample.labels_B
        member_BK = labels if labels.ndim == 2 else labels[:, None] == torch.arange(classes)
        sum_KE = member_BK.T.float() @ gate_BNE.sum(1)
        return sum_KE / sum_KE.sum(1, keepdim=True)

    def mean_map(self) -> Tensor:
        """`[E, rows, columns]`: each expert's and patch's share of all the gate weight."""
        sum_NE = self.gate_BNE.sum(0)
        return (sum_NE / sum_NE.sum().clamp(min=1e-30)).T.unflatten(1, self.grid)

    def key_patches(self) -> Tensor:
        """`[B, N]`: the patches that meet each image's key cell."""
        assert self.sample.key_B4 is not None
        meets = []
        for axis, (count, pixels) in enumerate(zip(self.grid, self.sample.images.shape[2:], strict=True)):
            edges = torch.arange(count + 1) * pixels
            start_B1, stop_B1 = (self.sample.key_B4[:, [side]] * count for side in (axis, axis + 2))
            meets.append((edges[:-1] < stop_B1) & (edges[1:] > start_B1))
        return (meets[0][:, :, None] & meets[1][:, None, :]).flatten(1)


class Hits(NamedTuple):
    """Shares of one class's test images."""

    label: int
    images: int
    expert: int
    """The class's own: the one that most often ranks its key first in the training images."""
    routed: float
    """Some expert took a key patch."""
    first: float
    """The class's expert ranks a key patch first."""
    top4: float
    """It ranks one among its first four."""


@torch.no_grad()
def observe(run: Trained, sample: Subset) -> dict[str, ObservedRouting]:
    """By name, the routing of each MoE layer that sees an image as one row, and once."""
    with watching_routers(run.network) as routed:
        for inputs in run.batches(sample) if moe_layers(run.network) else []:
            run.task.metrics(run.network, *inputs)
    return {name: ObservedRouting(sample, *own) for name, own in routed(sample.images).items()}


def _found(routing: ObservedRouting, key_BN: Tensor, count: int) -> Tensor:
    """`[B, E]`: whether a key patch is among an expert's first `count`."""
    index_BEC = top(routing.score_BNE.mT, min(count, key_BN.shape[1]))
    return key_BN[:, None].expand(-1, index_BEC.shape[1], -1).gather(2, index_BEC).any(2)


def hit_rates(train: ObservedRouting, test: ObservedRouting, by_chance: bool = False) -> list[Hits]:
    """With `by_chance`, each test image is scored against another's key cell, which no router can know."""
    key_BN, labels_B = test.key_patches().roll(int(by_chance), 0), test.sample.labels_B
    routed_B = ((test.gate_BNE > 0).any(2) & key_BN).any(1)
    first_BE, top4_BE = _found(test, key_BN, 1), _found(test, key_BN, 4)
    trained_BE, hits = _found(train, train.key_patches(), 1), []
    for label in labels_B.unique().tolist():
        expert, own_B = int(trained_BE[train.sample.labels_B == label].sum(0).argmax()), labels_B == label
        found = (routed_B, first_BE[:, expert], top4_BE[:, expert])
        count = int(own_B.sum())
        hits.append(Hits(label, count, expert, *(int(found_B[own_B].sum()) / count for found_B in found)))
    return hits

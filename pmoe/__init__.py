"""Patch-level mixture-of-experts vision models, trained with sharded experts."""

from pathlib import Path
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from pmoe.models.networks.build import Network


def load(path: str | Path, *, best: bool = False, trust_code: bool = False) -> "Network":
    """The `nn.Module` of a run or an export: on the CPU, in fp32 and in evaluation mode.

    It maps normalised images `[B, C, H, W]` to logits. Its `data_info` has the size, mean, std and classes.
    `best` takes a run's best checkpoint on validation. A network that is not built in is imported only
    with `trust_code`.
    """
    from pmoe.engine.checkpoints.export import open_network

    network, description = open_network(Path(path).expanduser(), best, trust_code)
    network.data_info = description.data  # type: ignore[assignment]
    return network

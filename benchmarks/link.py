"""The layer and a whole step beside DeepSpeed's, on ranks joined by a slow link.

Run alone, it makes a 200 Mbit/s link between two ranks. Under torchrun it times the link that is there.
"""

import os
from collections.abc import Iterator
from unittest.mock import patch

import torch
from deepspeed.moe import sharded_moe

from benchmarks import vit
from benchmarks.layer import CASES, contenders
from benchmarks.timing import Row, interleaved
from benchmarks.wire import RATE, across_link
from benchmarks.work import Work, joined
from pmoe.engine.parallel.collectives import Transfer, traffic


def _with_our_transport(peer: Work) -> Work:
    """Posting receives first gains on gloo alone. Against a peer that does so too, the rest shows."""

    def all_to_all(group: torch.distributed.ProcessGroup, x: torch.Tensor) -> torch.Tensor:
        return Transfer.start(x.reshape(group.size(), -1), group.group_name).wait().view_as(x)

    return patch.object(sharded_moe._AllToAll, "apply", all_to_all)(peer)


def run(device: torch.device) -> Iterator[Row]:
    if joined().size == 1:
        yield from across_link("link", 200)
        return
    for name, case in CASES.items():
        layers = contenders(case, device)
        before = traffic["bytes"]
        layers["ours"]()
        sent = traffic["bytes"] - before
        row = {"case": name, "ours_sent_mb": sent / 1e6}
        if RATE in os.environ:
            row["floor_ms"] = sent * 8 / (int(os.environ[RATE]) * 1000)
        yield row | interleaved(
            layers | {"peer_duplex": _with_our_transport(layers["peer"])}, device, seconds=30, rounds=3
        )
    # Four blocks, as each further pair only adds the same again to both sides.
    row = vit.compare("vit step, fine", CASES["fine"]._replace(images=32), 32, "model.depth=4")
    yield {key: row[key] for key in ("case", "ours_ms", "peer_ms")}

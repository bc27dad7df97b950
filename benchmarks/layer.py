"""The MoE layer beside `deepspeed.moe.layer.MoE`, forward and backward, with the same number of slots."""

from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

import torch
from deepspeed.moe.layer import MoE as DeepSpeedMoE
from torch import Tensor, nn

import pmoe
from benchmarks.timing import Row, interleaved
from benchmarks.work import Work, default_precision, joined, passes
from pmoe.engine.parallel.groups import make_context
from pmoe.engine.training.adapter import start_deepspeed
from pmoe.models.context import set_context
from pmoe.models.experts.mlp import Mlp
from pmoe.models.precision import for_matmul

Forward = Callable[[Tensor], tuple[Tensor, Any]]


class Case(NamedTuple):
    experts: int
    hidden: int
    slots: int
    """For each patch."""
    images: int = 64
    """On each rank."""
    patches: int = 64
    width: int = 192

    def input(self, device: torch.device) -> Tensor:
        return torch.randn(self.images, self.patches, self.width, device=device)


CASES = {"coarse": Case(8, 768, 2), "fine": Case(64, 96, 8)}
GPU_CASES = {"coarse": Case(8, 1536, 2, 128, 196, 384), "fine": Case(64, 192, 8, 128, 196, 384)}
"""ViT-S at 224 pixels. At the CPU's sizes a GPU would time its launches."""


def cases(device: torch.device) -> dict[str, Case]:
    return GPU_CASES if device.type == "cuda" else CASES


def our_layer(case: Case, top_k: bool, compiled: bool = False) -> tuple[nn.Module, Forward]:
    """Top-k is set up as DeepSpeed's is: no noise, capacity factor 1, and the switch loss."""
    world = joined()
    keys: dict[str, Any] = {"capacity_factor": case.slots}
    if top_k:
        losses = {"importance": 0, "load": 0, "switch": 0.01}
        keys = {"router": "top_k", "k": case.slots, "capacity_factor": 1, "noise": 0, "losses": losses}
        keys["group"] = min(8, case.images)
    layer = pmoe.MoE(case.width, case.hidden, case.experts, **keys).to(world.device)
    # Neither side's gradients are reduced here.
    set_context(layer, make_context(world.size))

    def forward(x: Tensor) -> tuple[Tensor, Tensor]:
        return layer(x), pmoe.aux_loss(layer)

    return layer, torch.compile(forward, dynamic=False) if compiled else forward


def deepspeed_moe(case: Case, expert_ranks: int) -> DeepSpeedMoE:
    """With its fastest settings: no random token selection, and no sampling of the second expert."""
    start_deepspeed(joined().device)
    return DeepSpeedMoE(
        case.width,
        Mlp(case.width, case.hidden, case.width),
        case.experts,
        ep_size=expert_ranks,
        k=case.slots,
        min_capacity=1,
        use_rts=False,
        top2_2nd_expert_sampling=False,
    )


def without_graph_breaks() -> Any:
    """DeepSpeed's layer reads its capacity from a tensor, which by default ends a compiled graph."""
    return torch._dynamo.config.patch(capture_scalar_outputs=True)


def peer_layer(case: Case, compiled: bool = False) -> tuple[nn.Module, Forward]:
    layer = deepspeed_moe(case, joined().size).to(joined().device)
    layer.set_deepspeed_parallelism()
    run = without_graph_breaks()(torch.compile(layer.forward, dynamic=False)) if compiled else layer
    return layer, lambda x: run(x)[:2]


def matmuls(case: Case, device: torch.device) -> Work:
    """The experts' six matmuls, and nothing else."""
    slots = case.images * case.patches * case.slots // case.experts
    shapes = [(slots, case.width), (slots, case.hidden), (case.width, case.hidden), (case.hidden, case.width)]
    with default_precision(device):
        x, h, w1, w2 = (for_matmul(torch.randn(case.experts, *shape, device=device)) for shape in shapes)
    pairs = [(x, w1), (h, w2), (x, w2.mT), (h.mT, x), (h, w1.mT), (x.mT, h)]

    def work() -> None:
        for left, right in pairs:
            torch.bmm(left, right)

    return work


def contenders(case: Case, device: torch.device, compiled: bool = False) -> dict[str, Work]:
    layers = {"ours": our_layer(case, False), "ours_top_k": our_layer(case, True), "peer": peer_layer(case)}
    if compiled:
        layers |= {"ours_compiled": our_layer(case, False, True), "peer_compiled": peer_layer(case, True)}
    x = case.input(device)
    return {name: passes(layer, x, forward) for name, (layer, forward) in layers.items()}


def saved_mb(layer: nn.Module, forward: Forward, x: Tensor) -> float:
    """What forward keeps for backward, the weights aside, with each buffer counted once."""
    kept = {}

    def note(tensor: Tensor) -> Tensor:
        kept[tensor.untyped_storage().data_ptr()] = tensor.untyped_storage().nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor), default_precision(x.device):
        outputs = forward(x.requires_grad_())
    weights = {p.untyped_storage().data_ptr() for p in layer.parameters()}
    del outputs
    return sum(size for address, size in kept.items() if address not in weights) / 1e6


def on_stock_matmul(work: Work) -> Work:
    """Without pmoe's choice of matmul library, as DeepSpeed's users have it."""

    def stock() -> None:
        matmul = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
        ours, matmul.fp32_precision = matmul.fp32_precision, "ieee"
        work()
        matmul.fp32_precision = ours

    return stock


def run(device: torch.device) -> Iterator[Row]:
    for name, case in cases(device).items():
        works = contenders(case, device, compiled=True) | {"floor": matmuls(case, device)}
        if device.type == "cpu":
            works["peer_stock"] = on_stock_matmul(works["peer"])
        times = interleaved(works, device, seconds=8)
        yield {
            "case": name,
            **times,
            "ours_saved_mb": saved_mb(*our_layer(case, False), case.input(device)),
            "peer_saved_mb": saved_mb(*peer_layer(case), case.input(device)),
        }

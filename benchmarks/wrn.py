"""WRN-pMoE at width 10 beside the authors' masked form: the layer, and a whole training step."""

from collections.abc import Iterator

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.masked import MaskedLayer, masked_wrn
from benchmarks.timing import Row, interleaved
from benchmarks.work import TrainingStep, Work, default_precision, passes, random_images
from pmoe.engine.config.recipe import load_recipe
from pmoe.models.config import ExpertChoiceConfig, MoEConfig
from pmoe.models.networks.wrn import PatchMoE

# Image side, images on CPU, and the layer. On a GPU both take 128 images.
DESIGNS = {
    "celeba": (64, 8, ExpertChoiceConfig(experts=8, patch=4, kernel=3)),
    "cifar": (32, 32, ExpertChoiceConfig(experts=4, patch=1, kernel=1)),
}
CHANNELS = 640


def _maps(device: torch.device, *shape: int) -> Tensor:
    return torch.randn(shape, device=device).contiguous(memory_format=torch.channels_last)


def _placed(module: nn.Module, device: torch.device) -> nn.Module:
    return module.to(device, memory_format=torch.channels_last)  # type: ignore[call-overload]


def _layers(moe: MoEConfig, side: int, images: int, device: torch.device) -> dict[str, Work]:
    ours = PatchMoE(moe, CHANNELS, (side, side)).to(device)
    peer = _placed(MaskedLayer(CHANNELS, moe.experts, moe.patch, moe.kernel), device)
    compiled = torch.compile(peer, dynamic=False)
    z = _maps(device, images, CHANNELS, side, side)
    return {
        "ours": passes(ours, z, lambda z: (ours(z), None)),
        "peer": passes(peer, z, lambda z: (peer(z), None)),
        "peer_compiled": passes(peer, z, lambda z: (compiled(z), None)),
    }


def _masked_step(moe: MoEConfig, images: Tensor, compiled: bool) -> Work:
    """A bare loop with no engine, whose batch is ready on the device."""
    network = _placed(masked_wrn(10, 10, moe.experts, moe.patch, moe.kernel), images.device)
    forward = torch.compile(network, dynamic=False) if compiled else network
    optimizer = torch.optim.SGD(network.parameters(), 0.01, momentum=0.9, weight_decay=5e-4, fused=True)
    labels = torch.randint(10, (len(images),), device=images.device)

    def work() -> None:
        optimizer.zero_grad()
        with default_precision(images.device):
            loss = F.cross_entropy(forward(images), labels)
        loss.backward()
        optimizer.step()

    return work


def run(device: torch.device) -> Iterator[Row]:
    for name, (side, images, moe) in DESIGNS.items():
        images = 128 if device.type == "cuda" else images
        yield {"case": f"{name} layer", **interleaved(_layers(moe, side // 4, images, device), device)}
        design = [f"moe.{key}={value}" for key, value in moe.model_dump(exclude_defaults=True).items()]
        config = load_recipe(
            "cifar10-wrn-pmoe", [*design, f"train.batch_size={images}", "train.steps=100000"]
        )
        batch = _maps(device, images, 3, side, side)
        steps: dict[str, Work] = {
            "ours": TrainingStep(config, random_images(config, side)),
            "peer": _masked_step(moe, batch, False),
            "peer_compiled": _masked_step(moe, batch, True),
        }
        yield {"case": f"{name} step", **interleaved(steps, device)}

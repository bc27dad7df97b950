"""A whole ViT-MoE training step, beside the same ViT on DeepSpeed's layer under DeepSpeed's engine."""

from collections.abc import Iterator

import deepspeed
import torch
from deepspeed.moe.utils import split_params_into_different_moe_groups_for_optimizer
from torch import Tensor, nn
from torch.nn import functional as F

from benchmarks.layer import CASES, Case, deepspeed_moe
from benchmarks.timing import Row, interleaved
from benchmarks.work import Work, default_precision, joined, random_images, training_step
from pmoe.data.info import DataInfo
from pmoe.engine.checkpoints.checkpoint import shape_of
from pmoe.engine.config.recipe import load_recipe
from pmoe.engine.config.sections import Config
from pmoe.engine.training.flops import flops_per_image
from pmoe.models.config import MoEConfig
from pmoe.models.networks.build import build


class _PeerMlp(nn.Module):
    def __init__(self, case: Case) -> None:
        super().__init__()
        self.moe = deepspeed_moe(case)

    def forward(self, x: Tensor) -> Tensor:
        y, self.loss, _ = self.moe(x)
        return y


def peer_step(config: Config, info: DataInfo, case: Case, compiled: bool) -> Work:
    """It is spared fetching and augmentation: its batch is ready on the device."""
    device, shape = joined().device, shape_of(info)
    network = build(config.model, MoEConfig(experts=0), shape, 0)
    layers = []
    for block in list(network.get_submodule("blocks").children())[1::2]:
        block.mlp = layer = _PeerMlp(case)
        layers.append(layer)
    groups = split_params_into_different_moe_groups_for_optimizer(
        {"name": "all", "params": list(network.to(device).parameters())}
    )
    optimizer = torch.optim.AdamW(groups, config.optim.lr, fused=True)
    settings = {"train_batch_size": config.train.batch_size, "gradient_clipping": config.optim.clip}
    engine = deepspeed.initialize(model=network, optimizer=optimizer, config=settings)[0]
    if compiled:
        network.compile()
    images = torch.randn(case.images, *shape[:3], device=device)
    labels = torch.randint(shape.classes, (case.images,), device=device)

    def work() -> None:
        # The engine turns off an autocast that surrounds it.
        with default_precision(device):
            logits = network(images)
        engine.backward(F.cross_entropy(logits.float(), labels) + 0.01 * sum(layer.loss for layer in layers))
        engine.step()

    return work


def recipe(case: Case, *overrides: str) -> Config:
    moe = [f"moe.experts={case.experts}", f"moe.hidden={case.hidden}", f"moe.capacity_factor={case.slots}"]
    ranks = joined().size
    sizes = [
        f"train.batch_size={case.images * ranks}",
        f"parallel.expert_ranks={ranks}",
        "train.steps=100000",
    ]
    return load_recipe("cifar10-vit-moe", [*moe, *sizes, *overrides])


def compare(name: str, case: Case, side: int, *overrides: str) -> Row:
    config, device = recipe(case, *overrides), joined().device
    dataset = random_images(config, side)
    steps = {"ours": training_step(config, dataset), "peer": peer_step(config, dataset.info, case, False)}
    if device.type == "cuda":
        steps["peer_compiled"] = peer_step(config, dataset.info, case, True)
    # The floor is the step's FLOPs at the rate of one large matmul.
    size = 8192 if device.type == "cuda" else 2048
    square = torch.randn(size, size, device=device, dtype=torch.bfloat16 if device.type == "cuda" else None)
    times = interleaved(steps | {"matmul": lambda: square @ square}, device)
    floor_ms = times.pop("matmul_ms") * flops_per_image(config, dataset.info) * case.images / (2 * size**3)
    return {"case": name, **times, "floor_ms": floor_ms, "share_of_peak": floor_ms / times["ours_ms"]}


def run(device: torch.device) -> Iterator[Row]:
    if device.type == "cpu":
        for name, case in CASES.items():
            yield compare(f"ViT-Ti, {name}", case._replace(images=16), 32)
        return
    for name, size, case in (
        ("ViT-S, coarse", "S", Case(8, 1536, 2, 128, 196, 384)),
        ("ViT-S, fine", "S", Case(64, 192, 8, 128, 196, 384)),
        ("ViT-B, coarse", "B", Case(8, 3072, 2, 128, 196, 768)),
    ):
        yield compare(name, case, 224, f"model.size={size}", "model.patch=16")

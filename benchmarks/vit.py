"""A whole ViT-MoE training step, beside the same ViT on DeepSpeed's layer under DeepSpeed's engine."""

import math
from collections.abc import Iterator
from functools import partial

import torch

from benchmarks.layer import CASES, GPU_CASES, Case
from benchmarks.peers import Tuning, deepspeed_step
from benchmarks.timing import Row, interleaved
from benchmarks.work import TrainingStep, Work, joined, random_images
from pmoe.data.loading.dataset import Dataset
from pmoe.engine.checkpoints.checkpoint import shape_of
from pmoe.engine.config.recipe import load_recipe
from pmoe.engine.config.sections import Config
from pmoe.engine.training.flops import flops_per_image


def recipe(case: Case, *overrides: str) -> Config:
    moe = [f"moe.experts={case.experts}", f"moe.hidden={case.hidden}", f"moe.capacity_factor={case.slots}"]
    model = [f"model.dim={case.width}", f"model.heads={case.width // 64}", f"model.patch={patch_side(case)}"]
    sizes = [f"train.batch_size={case.images * joined().size}", "train.steps=100000"]
    config = load_recipe("cifar10-vit-moe", [*moe, *model, *sizes, *overrides])
    return config.with_default_precision(joined().device.type)


def patch_side(case: Case) -> int:
    return 16 if case.patches == 196 else 4


def images_for(config: Config, case: Case) -> Dataset:
    return random_images(config, math.isqrt(case.patches) * patch_side(case))


def compare(name: str, case: Case) -> Row:
    config, device, tuning = recipe(case), joined().device, Tuning(joined().size)
    dataset = images_for(config, case)
    peer = partial(deepspeed_step, config, shape_of(dataset.info), case)
    steps: dict[str, Work] = {"ours": TrainingStep(config, dataset), "peer": peer(tuning)}
    if device.type == "cuda":
        compiled = tuning._replace(compiled=True)
        steps["peer_compiled"] = peer(compiled)
        steps["peer_bf16"] = peer(compiled._replace(bf16_weights=True, zero=1))
    # The floor is the step's FLOPs at the rate of one large matmul.
    size = 8192 if device.type == "cuda" else 2048
    square = torch.randn(size, size, device=device, dtype=torch.bfloat16 if device.type == "cuda" else None)
    times = interleaved(steps | {"matmul": lambda: square @ square}, device)
    floor_ms = times.pop("matmul_ms") * flops_per_image(config, dataset.info) * case.images / (2 * size**3)
    return {"case": name, **times, "floor_ms": floor_ms, "share_of_peak": floor_ms / times["ours_ms"]}


def run(device: torch.device) -> Iterator[Row]:
    if device.type == "cpu":
        for name, case in CASES.items():
            yield compare(f"ViT-Ti, {name}", case._replace(images=16))
        return
    for name, case in GPU_CASES.items():
        yield compare(f"ViT-S, {name}", case)
    yield compare("ViT-B, coarse", Case(8, 3072, 2, 128, 196, 768))

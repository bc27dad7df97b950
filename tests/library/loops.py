"""A user's own loop around an upcycled timm ViT."""

import timm
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.nn import functional as F

import pmoe

NOISE = {"input_dropout": 0.2, "uniform_steps": 1, "router_std": 0.5}
ROUTERS = {
    "default": {},
    "expert_choice": {"router": "expert_choice", "group": 2, "losses": {"z": 0.01}, **NOISE},
    "vmoe": {"router": "top_k", "capacity_factor": 1, "noise_decay": True, "total_steps": 4, **NOISE},
    "shazeer": {"router": "top_k", "form": "shazeer", "shared": True, "input_norm": True, **NOISE},
    "loss-free": {"router": "top_k", "bias_rate": 0.05, **NOISE},
    "soft": {"router": "soft", "capacity": 2, **NOISE},
    "mixture": {"router": "mixture", **NOISE},
}


def device():
    return "cuda" if dist.is_initialized() and dist.get_backend() == "nccl" else "cpu"


def vit(router="default", seed=0, **options):
    torch.manual_seed(seed)
    small = {"img_size": 16, "patch_size": 4, "embed_dim": 24, "depth": 2, "num_classes": 5}
    model = timm.create_model("vit_tiny_patch16_224", **small, **options)
    model = model if torch.get_default_device().type == "meta" else model.to(device())
    return pmoe.upcycle(model, "blocks.*.mlp", experts=4, **ROUTERS[router])


def spread(model, expert_ranks, fsdp):
    if not fsdp:
        return pmoe.parallelize(model, expert_ranks=expert_ranks)
    ranks = dist.get_world_size()
    pmoe.parallelize(model, init_device_mesh(device(), (ranks // expert_ranks, expert_ranks)))
    everyone = init_device_mesh(device(), (ranks,))
    for module in (*model.blocks, model):
        fully_shard(module, mesh=everyone)
    return model


def batch(step):
    """This rank's share."""
    generator = torch.Generator().manual_seed(step)
    whole = torch.randn(8, 3, 16, 16, generator=generator), torch.randint(5, (8,), generator=generator)
    rank, ranks = (dist.get_rank(), dist.get_world_size()) if dist.is_initialized() else (0, 1)
    return [value.chunk(ranks)[rank].to(device()) for value in whole]


def backward(model, step):
    images, labels = batch(step)
    (F.cross_entropy(model(images), labels) + pmoe.aux_loss(model)).backward()


def sgd(model):
    return torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9, weight_decay=0.01)


def train(model, optimizer, steps=range(3), clip=pmoe.clip_grad_norm_):
    for step in steps:
        backward(model, step)
        assert clip(model, 0.5) > 0.5, "the step does not clip"
        optimizer.step()
        optimizer.zero_grad()
    return model


def torch_clip(model, max_norm):
    return torch.nn.utils.clip_grad_norm_(model.parameters(), max_norm)


def alone(router, steps=3):
    """The weights after some steps in one process, with torch's own clipping and no process group."""
    assert not dist.is_initialized()
    model = vit(router)
    return dict(train(model, sgd(model), range(steps), torch_clip).state_dict())


def assert_same(weights, expected):
    torch.testing.assert_close(dict(weights), expected, rtol=0, atol=1e-5)

"""A timm ViT with sharded experts, in a plain PyTorch loop.

torchrun --nproc-per-node=2 examples/plain_loop.py vit.pt
"""

import os
import sys

import timm
import torch
import torch.distributed as dist
from torch.nn import functional as F

import pmoe
from pmoe.data.digits import embedded_digits

STEPS, BATCH = 100, 64

device = torch.device("cpu")
if torch.cuda.is_available():
    torch.cuda.set_device(device := torch.device("cuda", int(os.environ["LOCAL_RANK"])))
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
torch.manual_seed(0)

small = {"img_size": 28, "patch_size": 7, "in_chans": 1, "embed_dim": 48, "depth": 2}
model = timm.create_model("vit_tiny_patch16_224", num_classes=10, **small).to(device)
model = pmoe.upcycle(model, "blocks.*[13579].mlp", experts=4)
model = pmoe.parallelize(model)
optimizer = torch.optim.AdamW(model.parameters(), lr=2e-3)

digits = embedded_digits()[1]["train"].rows
images, labels = (
    torch.tensor(digits.images, device=device) / 128 - 0.25,
    torch.tensor(digits.labels, device=device),
)
for step in range(1, STEPS + 1):
    mine = torch.randint(len(labels), (BATCH,)).chunk(dist.get_world_size())[dist.get_rank()]
    loss = F.cross_entropy(model(images[mine]), labels[mine]) + pmoe.aux_loss(model)
    loss.backward()
    pmoe.clip_grad_norm_(model, 1.0)
    optimizer.step()
    optimizer.zero_grad()
    if dist.get_rank() == 0 and step % 20 == 0:
        print(f"step {step}: loss {loss.item():.3f}")

weights = pmoe.full_state_dict(model)
if dist.get_rank() == 0:
    torch.save(weights, sys.argv[1])
dist.destroy_process_group()

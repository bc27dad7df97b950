"""Compares an upcycled ViT, before any training, with the dense model as transformers runs it.

python examples/check_upcycling.py data.shards=shards/cifar10
"""

import sys

import torch
from transformers import ViTForImageClassification, ViTImageProcessor

from pmoe.data.augment import normalise
from pmoe.data.loading.dataset import open_dataset
from pmoe.engine.checkpoints.checkpoint import shape_of
from pmoe.engine.checkpoints.warm_start import HUB, warm_start
from pmoe.engine.config.recipe import load_recipe
from pmoe.models.networks.build import build

config = load_recipe("cifar10-vit-upcycled", sys.argv[1:])
dataset = open_dataset(config.data, config.run.seed)
pixels = next(dataset.eval_batches("test", 8, 0, 1)).images
name = str(config.train.init).removeprefix(HUB)
dense = ViTForImageClassification.from_pretrained(name, use_kernels=False).eval()

# With as many classes as the dense model, its head is kept.
info = dataset.info.model_copy(update={"classes": list(dense.config.id2label.values())})
network = build(config.model, config.moe, shape_of(info), config.run.seed).eval()
info, note = warm_start(network, config, info)
with torch.no_grad():
    expected = dense(**ViTImageProcessor.from_pretrained(name)(list(pixels), return_tensors="pt")).logits
    difference = (network(normalise(pixels, info)) - expected).abs().max()
print(f"{note}\nlogits up to {expected.abs().max():.1f} differ by at most {difference:.1e}")
sys.exit(not difference < 1e-4)

"""Plug-ins as a user would write them."""

import json

import torch
from torch import nn
from torch.nn import functional as F

import pmoe


class Tiny(nn.Module):
    """It knows nothing of recipes."""

    def __init__(self, outputs=10, experts=6):
        super().__init__()
        self.embed, self.head = nn.Conv2d(1, 8, 8, 8), nn.Linear(8, outputs)
        self.mlp = pmoe.MoE(8, 16, experts, router="top_k", bias_rate=0.01, channels_first=True)

    def forward(self, images):
        x = self.embed(images)
        return self.head((x + self.mlp(x)).mean((2, 3)))


class Squared(pmoe.Task):
    """Regression to the digit's value."""

    class Config(pmoe.TaskConfig):
        scale: float = 1

    metric = "error"

    def __init__(self, config):
        self.scale = config.scale

    def targets(self, labels):
        return labels * self.scale

    def loss(self, model, images, targets, seeds):
        return F.mse_loss(model(images)[:, 0], targets, reduction="none")

    def metrics(self, model, images, targets, seeds):
        return {"error": (model(images)[:, 0] - targets).abs()}


class Averaged(pmoe.Task):
    def loss(self, model, images, targets, seeds):
        return F.cross_entropy(model(images), targets)


class Hashed(pmoe.Router):
    """Patch n goes to expert n mod E. It reads a value, which the meta device cannot give."""

    def route(self, x_BND, step):
        logits = self.logits(x_BND, step)
        groups, patches, experts = logits.shape
        assert logits.isfinite().all()
        index = torch.arange(patches).view(-1, experts).T[:, None].expand(-1, groups, -1)
        probability = logits.softmax(2)
        plan = pmoe.Slots(index, probability.permute(2, 0, 1).gather(2, index))
        return self.finish(plan, logits, probability, 1, patches // experts)


class Diary(pmoe.Logger):
    class Config(pmoe.LoggerConfig):
        name: str = "diary"

    def __init__(self, config):
        self.name = config.name

    def start(self, run):
        self.file = (run.folder / self.name).open("a")
        print(json.dumps(["start", run.step, run.keys["log.name"]]), file=self.file)

    def log(self, step, metrics):
        print(json.dumps([step, metrics["train/loss"]]), file=self.file)

    def close(self):
        self.file.close()

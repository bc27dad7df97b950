"""The routers, losses and layers as slow loops in float64. Only the random draws come from the product."""

import itertools
import math
from fractions import Fraction
from types import SimpleNamespace

import torch
from torch.nn import functional as F

from pmoe import noise
from pmoe.models.config import ROUTERS


def softmax(values):
    powers = (values - values.max().detach()).exp()
    return powers / powers.sum()


def cv_squared(values):
    return ((values - values.mean()) ** 2).mean() / values.mean() ** 2


def phi(value):
    return (1 + torch.erf(value / math.sqrt(2))) / 2


class Reference:
    """One call of a layer. `step` is None in evaluation, and `weights` collect the gradients."""

    def __init__(self, layer, step):
        self.layer, self.step = layer, step
        # With the keys of the other routers, at their defaults.
        defaults = {name: field.default for name, field in ROUTERS.shipped_fields.items()}
        self.config = SimpleNamespace(**defaults | dict(layer.config))
        self.weights = {name: p.detach().double().requires_grad_() for name, p in layer.named_parameters()}
        self.buffers = {name: value.double() for name, value in layer.named_buffers()}
        self.experts = self.config.experts
        self.group = self.config.group if step else 1
        self.released = 1
        if step and self.config.uniform_steps:
            self.released = min(max(float(step.number) / self.config.uniform_steps - 1, 0), 1)
        self.asked = [0] * self.experts
        self.close_call = False
        """Two scores differed by so little that fp32 may order them the other way."""

    def ranked(self, scores):
        scores = [score.item() for score in scores]
        order = sorted(range(len(scores)), key=lambda index: (-scores[index], index))
        for one, other in itertools.pairwise(order):
            self.close_call |= 0 < scores[one] - scores[other] < 1e-5 * abs(scores[one])
        return order

    def factor(self):
        usual = {"expert_choice": 2, "top_k": 1.05}.get(self.config.router, 1)
        return self.config.capacity_factor or usual

    def capacity(self, size, k=1):
        factor = self.config.eval_capacity_factor if self.step is None else None
        if self.config.capacity and not factor:
            return min(size, self.config.capacity * self.group)
        return min(size, math.ceil(size * k * Fraction(str(factor or self.factor())) / self.experts))

    def router_input(self, x):
        if self.config.input_norm:
            x = (x - x.mean(2, keepdim=True)) / (x.var(2, correction=0, keepdim=True) + 1e-5).sqrt()
            x = x * self.weights["router.norm.weight"] + self.weights["router.norm.bias"]
        if self.step and self.config.input_dropout:
            kept = self.layer.router.dropout(torch.ones(x.shape), self.step.seeds_B) > 0
            x = x * kept / (1 - self.config.input_dropout)
        return x

    def gates(self, x):
        """`[images, patches, experts]`, 0 where an expert did not take a patch. Sets `losses` too."""
        images, patches, width = x.shape
        size, shape = self.group * patches, (patches, self.experts)
        draws = lots = torch.zeros(images, *shape)
        if self.step:
            draws = noise.normal(self.step.seeds_B, self.layer.router.salt, shape)
            lots = noise.uniform(self.step.seeds_B, self.layer.router.salt + 1, shape) * (1 - self.released)
        rows, groups = [], []
        for inputs, draw, lot in zip(
            self.router_input(x).reshape(-1, size, width),
            draws.double().view(-1, size, self.experts),
            lots.double().view(-1, size, self.experts),
            strict=True,
        ):
            clean = [(self.weights["router.weight"] * patch).sum(1) for patch in inputs]
            clean = [logits * self.released / self.config.temperature for logits in clean]
            seen = [{"clean": logits, "noisy": logits} for logits in clean]
            taken = getattr(self, self.config.router)(inputs, seen, draw, lot)
            for t in range(size):
                row = torch.stack([taken.get((t, e), x.new_zeros(())) for e in range(self.experts)])
                rows.append(row / row.sum() if self.config.renormalise and row.sum() > 0 else row)
            groups.append(seen)
        if patches == 1:
            self.slots, groups = self.slots * len(groups), [[patch for seen in groups for patch in seen]]
        each = [self.group_losses(seen) for seen in groups] if self.step else [{}]
        self.losses = {name: sum(losses[name] for losses in each) / len(each) for name in each[0]}
        return torch.stack(rows).view(images, patches, -1)

    def expert_choice(self, inputs, seen, draw, lot):
        self.slots, gate, taken = self.capacity(len(seen)), self.config.gate or "experts", {}
        self.choices = self.slots * self.experts / len(seen) if self.config.capacity else self.factor()
        self.choices = min(self.choices, self.experts)
        for e in range(self.experts):
            logits = torch.stack([patch["clean"][e] for patch in seen])
            over_experts = torch.stack([softmax(patch["clean"])[e] for patch in seen])
            chosen = self.ranked((over_experts if gate == "experts" else logits) + lot[:, e])[: self.slots]
            values = {
                "one": torch.ones_like(logits[chosen]),
                "selected": softmax(logits[chosen]),
                "patches": softmax(logits)[chosen],
                "experts": over_experts[chosen],
            }[gate]
            taken |= {(t, e): value for t, value in zip(chosen, values, strict=True)}
        return taken

    def top_k(self, inputs, seen, draw, lot):
        config, wishes = self.config, []
        self.choices, self.slots = config.k, self.capacity(len(seen), config.k)
        for t, patch in enumerate(seen):
            std = 1 / self.experts
            if config.form == "shazeer":
                std = patch["std"] = (self.weights["router.noise_weight"] @ inputs[t]).exp().log1p() + 0.01
            decay = 1 - float(self.step.progress) if self.step and config.noise_decay else 1
            noisy = patch["noisy"] = patch["clean"] + draw[t] * std * config.noise * decay
            scores = softmax(noisy) + self.buffers["router.bias"] if config.bias_rate else noisy
            chosen = self.ranked(scores + lot[t])[: config.k]
            patch["first"] = chosen[0]
            values = softmax(noisy[chosen]) if config.form == "shazeer" else softmax(noisy)[chosen]
            wishes.append(list(zip(chosen, values, strict=True)))
        order = self.ranked([wish[0][1] for wish in wishes]) if config.priority else range(len(seen))
        alone = self.step is None and config.group > 1 and not config.eval_capacity_factor
        room, taken = [math.inf if config.dropless or alone else self.slots] * self.experts, {}
        for choice in range(config.k):
            for t in order:
                e, value = wishes[t][choice]
                self.asked[e] += 1
                if room[e]:
                    room[e] -= 1
                    taken[t, e] = value
        return taken

    def mixture(self, inputs, seen, draw, lot):
        self.choices, self.slots = self.experts, len(seen)
        return {
            (t, e): value for t, patch in enumerate(seen) for e, value in enumerate(softmax(patch["clean"]))
        }

    def chances(self, patch):
        """For each expert, the chance that it is chosen if its noise is drawn again."""
        k, noisy = min(math.ceil(self.choices), self.experts), list(patch["noisy"])
        for e in range(self.experts):
            rivals = noisy[:e] + noisy[e + 1 :] if "std" in patch else noisy
            if len(rivals) < k:
                yield torch.ones((), dtype=torch.float64)
            else:
                threshold = sorted(rivals, key=lambda value: -value.item())[k - 1]
                # Two experts whose weights happen to be equal: the threshold has no derivative there.
                tied = threshold != 0 and sum(value == threshold for value in rivals) > 1
                self.close_call |= bool(tied) and self.config.losses.load > 1e-9
                std = patch["std"][e] if "std" in patch else 1 / self.experts
                yield phi((patch["clean"][e] - threshold) / std)

    def group_losses(self, seen):
        total = sum(softmax(patch["clean"]) for patch in seen)
        mean, experts = total / len(seen), range(self.experts)
        firsts = [patch["first"] if "first" in patch else self.ranked(patch["clean"])[0] for patch in seen]
        # The product's floor on the load, which keeps 0 / 0 out.
        load = sum(torch.stack(list(self.chances(patch))) + 1e-10 for patch in seen)
        return {
            "importance": cv_squared(total),
            "load": cv_squared(load),
            "switch": self.experts * sum(firsts.count(e) / len(seen) * mean[e] for e in experts),
            "kl": sum(mean[e] * (mean[e] * self.experts).log() for e in experts),
            "z": sum(patch["clean"].exp().sum().log() ** 2 for patch in seen) / len(seen),
            "capacity": sum((self.choices * total[e] / self.slots - 1).relu() ** 2 for e in experts)
            / self.experts,
        }

    def expert(self, e, patch):
        w1, b1, w2, b2 = (self.weights[f"experts.{name}"][e] for name in ("w1", "b1", "w2", "b2"))
        return F.gelu(patch @ w1 + b1) @ w2 + b2

    def soft(self, x):
        slots, self.losses = self.capacity(x.shape[1]), {}
        vectors = self.weights["router.weight"]
        assert len(vectors) == slots * self.experts
        scale = self.weights["router.scale"] * self.released / self.config.temperature
        for image, inputs in zip(x, self.router_input(x), strict=True):
            units = [patch / patch.norm().clamp(min=1e-12) for patch in inputs]
            logits = scale * torch.stack([torch.stack([u @ q / q.norm() for q in vectors]) for u in units])
            outputs = [self.expert(s // slots, softmax(logits[:, s]) @ image) for s in range(len(vectors))]
            yield from (softmax(row) @ torch.stack(outputs) for row in logits)

    def mlp_layer(self, x):
        if self.config.router == "soft":
            rows = list(self.soft(x))
        else:
            rows = [
                sum(gate * self.expert(e, patch) for e, gate in enumerate(gates))
                for patch, gates in zip(x.flatten(0, 1), self.gates(x).flatten(0, 1), strict=True)
            ]
        y = torch.stack(rows).unflatten(0, x.shape[:2])
        if self.config.shared:
            first, second = (
                [self.weights[f"shared.fc{n}.{part}"] for part in ("weight", "bias")] for n in "12"
            )
            y = y + F.linear(F.gelu(F.linear(x, *first)), *second)
        return y

    def masked_conv_layer(self, z):
        """pMoE as its authors compute it: each expert gets a full map that is zero outside its patches."""
        side, (_, _, height, width) = self.config.patch, z.shape
        boxes = [
            (slice(top, top + side), slice(left, left + side))
            for top in range(0, height, side)
            for left in range(0, width, side)
        ]
        gates = self.gates(torch.stack([z[..., y, x].permute(0, 2, 3, 1).flatten(1) for y, x in boxes], 1))
        outputs = []
        for e in range(self.experts):
            mask = torch.zeros_like(z)
            for j, (y, x) in enumerate(boxes):
                mask[..., y, x] = gates[:, j, e, None, None, None]
            mean, var = (self.buffers[f"experts.running_{name}"][e] for name in ("mean", "var"))
            gain, shift, kernel, bias = (
                self.weights[f"experts.{name}"][e] for name in ("norm_weight", "norm_bias", "weight", "bias")
            )
            u = F.batch_norm(z * mask, mean, var, gain, shift, training=self.step is not None, eps=1e-3)
            outputs.append(F.conv2d(u.relu(), kernel.permute(3, 0, 1, 2), bias, padding="same"))
        return torch.cat(outputs, 1)

"""Recipes from one line, random layer settings and inputs, and the comparison with the reference."""

import contextlib
import io
import random

import torch
from hypothesis import assume

from pmoe import noise
from pmoe.engine.config.recipe import load_recipe
from pmoe.engine.training.job import train
from pmoe.models import config as keys
from pmoe.models.layer import moe_layers
from pmoe.models.step import Step, share_clock
from tests.models.reference import Reference

LOSSES = ("importance", "load", "switch", "kl", "z", "capacity")
ROUTERS = {
    **{
        f"expert choice, gate {gate}": {"router": "expert_choice", "gate": gate}
        for gate in ("one", "selected", "patches", "experts")
    },
    **{
        f"{form}{name}": {"router": "top_k", "form": form, **keys}
        for form in ("vmoe", "shazeer")
        for name, keys in {"": {}, ", priority": {"priority": True}, ", dropless": {"dropless": True}}.items()
    },
    "mixture": {"router": "mixture"},
    "soft": {"router": "soft"},
}
SCENES = ("random", "tied patches", "tied experts", "all negative", "one favourite")


def config_of(line):
    name, *overrides = line.split()
    return load_recipe(name, overrides)


def train_all(world, *lines):
    """What each run said."""
    said = []
    for line in lines:
        with contextlib.redirect_stderr(io.StringIO()) as text:
            train(config_of(line), world)
        said.append(text.getvalue())
    return said


def step_for(images, number=100.0, progress=0.25, seed=0):
    return Step(
        noise.image_seeds(seed, 0, torch.arange(images)), torch.tensor(number), torch.tensor(progress)
    )


def run(model, x, step=None):
    """Its output at a given step of training, and the routing of each of its layers."""
    share_clock(model).step = step
    return model(x), [layer.routing for layer in moe_layers(model).values()]


def moe_config(**values):
    return keys.ROUTERS.configure(values)


def random_config(rng: random.Random, fixed, scene, experts, **more):
    """Any mix of the options that the router takes."""
    router = fixed["router"]
    options = {
        "temperature": [1, 0.5, 2],
        # These round, so equal logits could come out unequal.
        "input_norm": [False, scene == "random"],
        "input_dropout": [0, 0, 0.5],
        "uniform_steps": [0, 0, 2],
    }
    if router != "soft":
        options["group"] = [1, 1, 2]
    if router != "mixture" and not fixed.get("dropless"):
        huge = 3 if router == "soft" else 1000
        options |= rng.choice([{}, {"capacity": [1, 2, 3]}, {"capacity_factor": [0.1, 0.5, 1.05, huge]}])
        if router != "soft":
            options["eval_capacity_factor"] = [None, None, 0.5, 3]
    if router in ("expert_choice", "top_k"):
        options["renormalise"] = [False, False, True]
    if router == "top_k":
        options |= {"k": range(1, min(experts, 3) + 1), "bias_rate": [0, 0, 0.001]}
        options |= rng.choice([{"noise": [0]}, {"noise": [1, 2], "noise_decay": [False, True]}])
    losses = {} if router == "soft" else {name: rng.uniform(0.1, 1) for name in LOSSES}
    if losses and scene == "tied experts":
        # The threshold has no derivative at a tie, so only the value is compared.
        losses["load"] = 1e-12
    drawn = {key: rng.choice(values) for key, values in options.items()}
    return moe_config(experts=experts, losses=losses, **drawn, **fixed, **more)


def lattice(*shape):
    """Values whose products and short sums are exact in fp32, so that a tie is a tie in both."""
    return torch.randint(-255, 256, shape) / 256


@torch.no_grad()
def stage(layer, scene, x):
    """Gives every weight a value that matters, and bends the router and `x` to the scene."""
    for name, value in layer.state_dict().items():
        if name == "steps":
            continue
        value.copy_(lattice(*value.shape))
        if name.endswith("running_var"):
            value.abs_().add_(0.1)
    weight = layer.router.weight
    weight /= 2 ** (weight.shape[1] > 8)
    if scene == "tied patches":
        # Along dimension 1 for patches, and along rows and columns for a map.
        for dim in (1,) if x.ndim == 3 else (2, 3):
            side = 1 if x.ndim == 3 else layer.config.patch
            x = x.index_select(dim, torch.arange(x.shape[dim]) % (2 * side))
    elif scene == "tied experts":
        weight.copy_(weight[torch.arange(len(weight)) // 3])
    elif scene == "all negative":
        x = x.abs() + 1 / 256
        weight.copy_(-weight.abs() - 1 / 256)
    elif scene == "one favourite":
        # The last expert overflows, and the first stays empty.
        x = x.abs() + 1 / 4
        weight[-1] += 8 / 2 ** weight.shape[1].bit_length()
        weight[0] -= 8 / 2 ** weight.shape[1].bit_length()
    return x


def assert_close(actual, expected, name):
    """To fp32's rounding, on the scale of the whole tensor."""
    tolerance = 1e-4 * max(1, float(expected.detach().abs().max()))
    torch.testing.assert_close(
        actual.double(), expected, rtol=0, atol=tolerance, msg=lambda text: f"{name}: {text}"
    )


def assert_equals_reference(layer, x, step, form):
    """Outputs, losses, buffers and every gradient. `form` is a method of `Reference`."""
    layer.train(step is not None)
    reference, x64 = Reference(layer, step), x.double().requires_grad_()
    expected = form(reference, x64)
    assume(not reference.close_call)
    y, (stats,) = run(layer, x.requires_grad_(), step)
    assert_close(y, expected, "output")
    assert stats.losses.keys() == reference.losses.keys()
    for name, value in reference.losses.items():
        assert_close(stats.losses[name], value, name)
    for name, value in layer.named_buffers():
        expected_buffer = reference.buffers[name]
        if name == "router.counts_E" and step:
            expected_buffer = expected_buffer + torch.tensor(reference.asked)
        assert_close(value, expected_buffer, name)
    if stats.tokens_per_expert_E is not None:
        assert stats.tokens_per_expert_E.tolist() == reference.asked

    direction = torch.randn(y.shape)
    ((y * direction).sum() + stats.aux_loss).backward()
    losses = [getattr(layer.config.losses, name) * value for name, value in reference.losses.items()]
    ((expected * direction).sum() + sum(losses)).backward()
    theirs = {"input": x64, **reference.weights}
    for name, ours in {"input": x, **dict(layer.named_parameters())}.items():
        grads = [torch.zeros_like(p) if p.grad is None else p.grad for p in (ours, theirs[name])]
        assert_close(*grads, f"gradient of {name}")

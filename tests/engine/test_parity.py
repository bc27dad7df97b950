"""Every layout takes the step that one plain PyTorch process takes from the same state."""

import functools
import itertools
from contextlib import suppress

import pytest
import torch
from torch.nn import functional as F
from torch.utils._python_dispatch import TorchDispatchMode

from pmoe import noise
from pmoe.data.augment import Augment
from pmoe.data.loading.dataset import open_dataset
from pmoe.engine.checkpoints.checkpoint import shape_of
from pmoe.engine.config.recipe import load_recipe
from pmoe.engine.training.trainer import Trainer
from pmoe.models.layer import moe_layers
from pmoe.models.networks.build import build
from pmoe.models.step import Step
from tests.models.cases import run
from tests.ranks import run_ranks

LAYOUTS = [(1, 1), (2, 1), (2, 2), (4, 2), (4, 4)]
LOSSES = "moe.losses.capacity=0.1 moe.losses.switch=0.01 moe.losses.z=0.001"
NETWORKS = {
    "wrn": f"tiny-wrn data.pad_to=null data.resize=16 moe.patch=2 moe.kernel=3 moe.router_std=0.1 {LOSSES}",
    "vit": f"tiny-vit {LOSSES}",
}
OPTIONS = {"plain": "", "clip and accumulate": "optim.clip=0.05 train.accumulate=2"}
MAIN = {
    f"{network}, ZeRO {zero}, {option}": f"{NETWORKS[network]} parallel.zero={zero} {OPTIONS[option]}"
    for network, zero, option in itertools.product(NETWORKS, range(3), OPTIONS)
}
ALL_LOSSES = f"{LOSSES} moe.losses.importance=0.1 moe.losses.load=0.1 moe.losses.kl=0.1"
HEAD = "tiny-wrn data.pad_to=null data.resize=16 model.kind=tests.engine.own:Head"
ROUTERS = {
    "expert choice in groups": f"tiny-vit moe.group=2 moe.input_dropout=0.2 model.drop_path=0.3 {ALL_LOSSES}",
    "v-moe": f"tiny-vit moe.router=top_k moe.group=4 moe.priority=true moe.noise_decay=true {ALL_LOSSES}",
    "shazeer": "tiny-vit moe.router=top_k moe.form=shazeer moe.shared=true moe.input_norm=true",
    "dropless": "tiny-vit moe.router=top_k moe.dropless=true moe.uniform_steps=1 parallel.zero=2",
    "bias": "tiny-vit moe.router=top_k moe.bias_rate=0.01 train.accumulate=2 model.recompute=true",
    "soft": "tiny-vit moe.router=soft model.pool=token data.mixup=0.2",
    "soft with many slots": "tiny-vit moe.router=soft moe.capacity_factor=8 model.patch=16",
    "mixture": "tiny-vit moe.router=mixture parallel.zero=1",
    "patches sent once": "tiny-vit moe.experts=16 moe.hidden=8 moe.capacity_factor=8",
    "in chunks": (
        "tiny-vit model.patch=2 model.dim=256 model.depth=1 "
        "moe.hidden=8 moe.capacity_factor=1.5 moe.blocks=[0]"
    ),
    "per-image head": f"{HEAD} moe.router=top_k moe.form=shazeer {ALL_LOSSES}",
    "top-k conv experts": f"{NETWORKS['wrn']} moe.router=top_k moe.group=2 moe.blocks=[1,2]",
    "dense baseline": "tiny-vit moe.experts=0 parallel.zero=2",
}


def config_of(line, *more):
    name, *overrides = line.split()
    return load_recipe(
        name, ["optim.momentum=0", "optim.weight_decay=0.01", "train.batch_size=16", *overrides, *more]
    )


def whole_state(trainer):
    """The model's tensors with all ranks' experts. Replicas must be equal to the bit."""
    mine = [
        (p.name, p.shape, p.start, p.values.cpu()) for p in trainer.state() if p.name.startswith("model/")
    ]
    state = {}
    for name, shape, start, values in itertools.chain(*trainer.world.control.gather(mine)):
        whole = state.setdefault(name.removeprefix("model/"), torch.full(shape, torch.nan))
        there = whole.view(-1)[start : start + len(values)]
        assert there.isnan().all() or torch.equal(there, values), f"replicas of {name} differ"
        there.copy_(values)
    return state


def trajectory(world, config, steps=3):
    dataset = open_dataset(config.data, config.run.seed)
    trainer = Trainer(config, dataset, world)
    batches = dataset.train_batches(config.train.batch_size, trainer.rows, 0)
    path = [(None, whole_state(trainer))]
    for _ in range(steps):
        path.append((trainer.step(next(batches), report=True), whole_state(trainer)))
    trainer.engine.close()
    return path


def trajectories(world, cases, expert_ranks):
    paths = {
        name: trajectory(world, config_of(line, f"parallel.expert_ranks={expert_ranks}"))
        for name, line in cases.items()
    }
    return paths if world.rank == 0 else None


@functools.cache
def on_layout(ranks, expert_ranks):
    cases = MAIN | (ROUTERS if (ranks, expert_ranks) in ((2, 2), (4, 2)) else {})
    return run_ranks(ranks, trajectories, cases, expert_ranks)[0]


def plain_step(config, state, done):
    """One process, no DeepSpeed, and SGD by hand."""
    dataset = open_dataset(config.data, config.run.seed)
    network = build(config.model, config.moe, shape_of(dataset.info), config.run.seed)
    if done == 0:
        torch.testing.assert_close(state, dict(network.state_dict()), rtol=0, atol=0)
    network.load_state_dict(state)
    size, parts = config.train.batch_size, config.train.accumulate
    batch = next(dataset.train_batches(size, range(size), done))
    keys = noise.image_seeds(config.run.seed, done, torch.arange(size))
    images, targets = Augment(config.data, dataset.info)(batch.images, batch.labels, keys)
    loss = 0
    for x, y, k in zip(images.chunk(parts), targets.chunk(parts), keys.chunk(parts), strict=True):
        logits, stats = run(
            network, x, Step(k, torch.tensor(float(done)), torch.tensor(done / config.train.steps))
        )
        part = (F.cross_entropy(logits, y) + sum(layer.aux_loss for layer in stats)) / parts
        part.backward()
        loss = loss + part.detach()

    def norm_of(module):
        return sum(float(p.grad.double().square().sum()) for p in module.parameters()) ** 0.5

    expected = {"train/loss": loss.item(), "train/grad_norm": norm_of(network)}
    for name, layer in moe_layers(network).items():
        expected[f"moe/{name}/router_grad_norm"] = norm_of(layer.router)
        expected[f"moe/{name}/expert_grad_norm"] = norm_of(layer.experts)
        layer.finish_step()
    scale = 1
    if config.optim.clip:
        assert norm_of(network) > config.optim.clip, "the case does not clip"
        scale = config.optim.clip / (norm_of(network) + 1e-6)
    with torch.no_grad():
        for name, p in network.named_parameters():
            decays = p.ndim > 1 + (".experts." in name) and name not in ("pos_embed", "cls_token")
            p -= config.optim.lr * (scale * p.grad + config.optim.weight_decay * decays * p)
    return expected, dict(network.state_dict())


class OtherSideOfZero(TorchDispatchMode):
    """Negates one of the ReLUs' inputs that are zero to rounding. Another order of sums may do the same."""

    def __init__(self, which):
        super().__init__()
        self.which, self.found = which, 0

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if operation.overloadpacket in (torch.ops.aten.relu, torch.ops.aten.relu_):
            x = args[0] if operation.overloadpacket is torch.ops.aten.relu_ else args[0].clone()
            for place in ((x != 0) & (x.abs() < 1e-6)).nonzero():
                x[tuple(place)] *= -1 if self.found == self.which else 1
                self.found += 1
            args = (x,)
        return operation(*args, **(kwargs or {}))


def assert_plain_steps(config, path, tolerance=1e-5):
    def check(metrics, after, expected, state):
        assert {tag: metrics[tag] for tag in expected} == pytest.approx(
            expected, rel=tolerance, abs=tolerance
        )
        torch.testing.assert_close(after, state, rtol=tolerance, atol=tolerance)

    for done, ((_, before), (metrics, after)) in enumerate(itertools.pairwise(path)):
        try:
            check(metrics, after, *plain_step(config, before, done))
        except AssertionError:
            for which in range(8):
                with suppress(AssertionError):
                    with OtherSideOfZero(which):
                        flipped = plain_step(config, before, done)
                    check(metrics, after, *flipped)
                    break
            else:
                raise


@pytest.mark.parametrize("case", MAIN)
@pytest.mark.parametrize("layout", LAYOUTS, ids=str)
def test_a_step_equals_one_plain_process(layout, case):
    assert_plain_steps(config_of(MAIN[case]), on_layout(*layout)[case])


@pytest.mark.parametrize("case", ROUTERS)
@pytest.mark.parametrize("layout", [(2, 2), (4, 2)], ids=str)
def test_every_router_trains_as_on_one_rank_with_noise_on(layout, case):
    assert_plain_steps(config_of(ROUTERS[case]), on_layout(*layout)[case])

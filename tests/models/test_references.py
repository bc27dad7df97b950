"""Every router, loss and kind of expert equals a plain loop, in outputs and gradients."""

import random

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pmoe.models.layer import MoE
from pmoe.models.networks.wrn import PatchMoE
from tests.models.cases import (
    ROUTERS,
    SCENES,
    assert_equals_reference,
    lattice,
    random_config,
    stage,
    step_for,
)
from tests.models.reference import Reference

SEEDS = st.integers(0, 2**31)


def random_step(rng, images):
    """Evaluation, or training during, in the middle of, or after a warm-up of 2 steps."""
    number = rng.choice([None, None, 0.0, 3.0, 9.0, 9.0, 9.0])
    return None if number is None else step_for(images, number, seed=rng.randrange(1000))


@pytest.mark.parametrize("scene", SCENES)
@pytest.mark.parametrize("router", ROUTERS)
@settings(max_examples=8)
@given(seed=SEEDS)
def test_the_mlp_layer_equals_plain_loops(router, scene, seed):
    rng = random.Random(f"{router} {scene} {seed}")
    torch.manual_seed(rng.getrandbits(32))
    # One patch is a per-image head; 2 patches are fewer than most of the counts of experts.
    experts, patches = rng.choice([1, 2, 3, 4, 5]), rng.choice([1, 2, 5, 6][router == "soft" :])
    config = random_config(rng, ROUTERS[router], scene, experts, shared=rng.random() < 0.3)
    # The gate goes on the narrower side of the second matrix.
    layer = MoE(4, rng.choice([2, 6]), config=config, out_dim=3, patches=patches)
    images = config.images_per_group * rng.choice([1, 1, 2])
    x = stage(layer, scene, lattice(images, patches, 4))
    assert_equals_reference(layer, x, random_step(rng, images), Reference.mlp_layer)


@pytest.mark.parametrize("scene", SCENES)
@pytest.mark.parametrize("router", [name for name in ROUTERS if name != "soft"])
@settings(max_examples=3)
@given(seed=SEEDS)
def test_the_sparse_conv_layer_equals_the_masked_form(router, scene, seed):
    rng = random.Random(f"{router} {scene} {seed}")
    torch.manual_seed(rng.getrandbits(32))
    experts, side, kernel = rng.choice([1, 2, 4]), rng.choice([1, 2, 3]), rng.choice([1, 3, 5])
    size = (side * rng.choice([1, 2, 3]), side * rng.choice([2, 3]))
    config = random_config(rng, ROUTERS[router], scene, experts, patch=side, kernel=kernel)
    layer = PatchMoE(config, 4, size)
    images = config.images_per_group * rng.choice([1, 1, 2])
    z = stage(layer, scene, lattice(images, 4, *size))
    assert_equals_reference(layer, z, random_step(rng, images), Reference.masked_conv_layer)

"""A key that would have no effect is refused, and yet one override switches a recipe."""

import pytest

from pmoe.engine.config.keys import keys_of
from pmoe.engine.config.recipe import load_recipe, make_config
from pmoe.errors import UserError
from pmoe.models.config import ROUTERS
from tests.models.cases import config_of


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("tiny-vit moe.k=1", "moe.k has no effect with moe.router=expert_choice"),
        ("tiny-vit moe.router=top_k moe.gate=one", "moe.gate has no effect with moe.router=top_k"),
        ("tiny-vit moe.router=soft moe.group=2", "moe.group has no effect with moe.router=soft"),
        ("tiny-vit moe.router=mixture moe.capacity=2", "moe.capacity has no effect with moe.router=mixture"),
        (
            "tiny-vit moe.capacity=2 moe.capacity_factor=2",
            "moe.capacity_factor has no effect with moe.capacity",
        ),
        ("tiny-vit moe.router=top_k moe.dropless=true moe.priority=true", "moe.priority has no effect"),
        ("tiny-vit moe.router=top_k moe.noise=0 moe.noise_decay=true", "moe.noise_decay has no effect"),
        ("tiny-vit moe.kernel=3", "moe.kernel has no effect on model.kind=vit"),
        ("tiny-wrn moe.hidden=8", "moe.hidden has no effect on model.kind=wrn"),
        ("tiny-wrn model.drop_path=0.1", "model.drop_path has no effect on model.kind=wrn"),
        ("cifar10-resnet18-sparse moe.capacity_factor=2", "moe.capacity_factor has no effect"),
        ("collage-joint moe.last=1", "moe.last has no effect on model.kind=two_layer"),
    ],
)
def test_an_idle_key_is_refused(line, message):
    with pytest.raises(UserError, match=message):
        config_of(line)


@pytest.mark.parametrize("router", ROUTERS.shipped)
@pytest.mark.parametrize("recipe", ["tiny-vit", "collage-joint", "cifar10-resnet18-sparse"])
def test_the_router_alone_switches_a_recipe(recipe, router):
    config = load_recipe(recipe, [f"moe.router={router}"])
    assert config.moe.router == router
    assert make_config(keys_of(config)) == config


def test_an_override_drops_only_what_it_leaves_idle():
    moe = load_recipe("collage-joint", ["moe.router=top_k"]).moe
    assert (hasattr(moe, "gate"), moe.capacity) == (False, 6)
    moe = load_recipe("collage-joint", ["moe.capacity_factor=1"]).moe
    assert (moe.gate, moe.capacity, moe.capacity_factor) == ("selected", None, 1)

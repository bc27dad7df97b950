import multiprocessing.forkserver

import pytest

from pmoe.engine.config.recipe import load_recipe
from pmoe.engine.training.job import train
from tests.ranks import run_ranks

RECIPES = {
    "collage": "collage-separate data.shards=digits data.test_samples=200 train.router_epochs=5 "
    "train.epochs=2",
    "vit": "tiny-vit moe.router=top_k model.pool=token train.steps=3 data.test_samples=40",
    "dense": "tiny-vit moe.experts=0 train.steps=2 data.test_samples=40",
}


@pytest.fixture(scope="session", autouse=True)
def _fork_server():
    """Started as the other tests need it, before a sweep starts it with signals blocked."""
    multiprocessing.forkserver.ensure_running()


def train_all(world, commands):
    return [train(load_recipe(name, overrides), world, quiet=True) for name, *overrides in commands]


@pytest.fixture(scope="session")
def runs(tmp_path_factory):
    """A folder with a trained run for each of RECIPES."""
    folder = tmp_path_factory.mktemp("runs")
    commands = [
        [*words.split(), "log.every=2", f"run.dir={folder / name}"] for name, words in RECIPES.items()
    ]
    run_ranks(1, train_all, commands)
    return folder

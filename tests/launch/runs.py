"""Short runs, and their checkpoints as a reader of the documented format would see them."""

import functools
import json
import os

import torch
from safetensors.torch import load_file

import tests.ranks  # noqa: F401  It sets what the fork server imports.
from pmoe.engine.checkpoints import checkpoint
from pmoe.engine.config.recipe import load_recipe
from pmoe.engine.monitoring import metrics
from tests.jobs import Job, Rank, run_job

QUICK = ("train.steps=4", "train.batch_size=16", "data.test_samples=20")
SHARDED = "parallel.expert_ranks=2"
ENDLESS = ("train.steps=100000", "eval.every=0")


def argv(run, *overrides):
    return ["train", "tiny-vit", f"run.dir={run}", *QUICK, *overrides]


def _layout(ranks):
    """Left to choose, a job would replicate experts as small as these. A later override wins."""
    return [] if (ranks if isinstance(ranks, int) else len(ranks)) % 2 else [SHARDED]


def train(run, *overrides, ranks=1):
    return run_job(argv(run, *_layout(ranks), *overrides), ranks)


def trained(run, *overrides, ranks=1):
    ended = train(run, *overrides, ranks=ranks)
    assert not any(ended.codes), ended.err
    return ended


def endless(run, *overrides, ranks=2):
    return Job(argv(run, *_layout(ranks), *ENDLESS, *overrides), ranks)


def recipe(run, line, *overrides):
    name, *rest = line.split()
    return load_recipe(name, [f"run.dir={run}", *QUICK, *rest, *overrides])


def the_message(ended, code=1):
    """Every rank has failed alike, and one of them has said why."""
    assert set(ended.codes) == {code}, ended.err
    assert "Traceback" not in ended.err
    assert len(ended.messages) == 1, ended.err
    return ended.messages[0]


def saved_steps(run):
    return [int(path.name[5:]) for path in checkpoint.listed(run)]


def losses(run):
    return [line["train/loss"] for line in metrics.read(run)]


def stored(run, step):
    folder = checkpoint.folder_of(run, step)
    files = {path.name: load_file(path) for path in folder.glob("*.safetensors")}
    return {
        name: torch.cat([files[file][name] for file, _, _ in sorted(entry["runs"], key=lambda run: run[1])])
        for name, entry in json.loads((folder / "checkpoint.json").read_text())["tensors"].items()
    }


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


def succeeded(*words, ranks=1):
    ended = run_job(words, ranks)
    assert not any(ended.codes), ended.err
    return ended


def refused(*words, ranks=1):
    return the_message(run_job(words, ranks))


def in_folder(folder):
    return Rank(before=functools.partial(os.chdir, folder))

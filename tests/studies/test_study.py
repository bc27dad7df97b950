from pathlib import Path

import pytest

from pmoe.errors import UserError
from pmoe.studies.sweep.study import load_study

OUT = Path("out")


def load(tmp_path, text, *overrides):
    (path := tmp_path / "mine.yaml").write_text(text)
    return load_study(str(path), OUT, overrides)


def test_collage_is_the_papers_protocol():
    points = load_study("collage", OUT).points
    assert len({point.folder for point in points}) == len(points) == 3 * 5 * 5
    shapes = {
        (p.variant["model"], p.config.model.neurons, p.config.moe.experts, p.config.moe.capacity)
        for p in points
    }
    assert shapes == {("cnn", 40, 0, None), ("separate", 40, 2, 2), ("joint", 40, 8, 6)}
    assert {(p.config.train.epochs, p.config.train.batch_size, p.config.optim.lr) for p in points} == {
        (150, 20, 0.2)
    }


@pytest.mark.parametrize(
    "name", ["cifar10", "vehicles", "celeba-smiling", "celeba-spurious", "celeba-smiling-eyeglasses"]
)
def test_wrn_studies_use_plain_sgd_and_no_augmentation(name):
    for _, config in load_study(name, OUT, ["study.seeds=1"]).points:
        optim, data = config.optim, config.data
        assert (config.model.width, config.train.epochs, optim.lr, optim.schedule) == (
            10,
            50,
            0.1,
            "constant",
        )
        assert not any([optim.momentum, optim.weight_decay, optim.warmup_steps, data.crop, data.flip])


def test_overrides_replace_axes_and_reach_every_model():
    overrides = ["study.models=joint", "moe.capacity=[3,5]", "data.samples=40", "run.seed=7", "train.steps=9"]
    points = load_study("collage-l", OUT, [*overrides, "study.grid.optim.lr=[0.5,1]"]).points
    assert [(p.config.moe.capacity, p.config.optim.lr) for p in points] == [
        (3, 0.5),
        (3, 1),
        (5, 0.5),
        (5, 1),
    ]
    assert points[0].variant == {"model": "joint", "moe.capacity": 3, "optim.lr": 0.5}
    assert {(p.config.data.samples, p.config.run.seed, p.config.train.steps) for p in points} == {(40, 7, 9)}


def test_a_models_keys_win_over_the_shared_ones_and_the_grid_over_both(tmp_path):
    (tmp_path / "beside.yaml").write_text("base: tiny-vit\noptim: {momentum: 0.5}")
    text = """
    base: beside.yaml
    optim: {lr: 1, clip: 1}
    study: {models: {a: null, b: {optim: {lr: 2, clip: 2}}}, grid: {optim: {clip: [3]}}}
    """
    optims = [point.config.optim for point in load(tmp_path, text).points]
    assert [(optim.momentum, optim.lr, optim.clip) for optim in optims] == [(0.5, 1, 3), (0.5, 2, 3)]


def test_a_name_is_never_a_path(tmp_path):
    (point,) = load(tmp_path, "base: tiny-vit\nstudy: {models: {../../up: {}}}").points
    assert point.folder.resolve().parent == (OUT / "runs").resolve()


@pytest.mark.parametrize(
    ("section", "override", "message"),
    [
        ("null", None, "needs a `study` section"),
        ("{seed: 3}", None, "unknown key study.seed; use models, grid"),
        ("{seeds: 0}", None, "study.seeds=0"),
        ("{target: 95}", None, "study.target=95"),
        ("{samples: [100, ten]}", None, "study.samples=ten"),
        ("{samples: [100, 100]}", None, "same recipe"),
        ("{grid: [1]}", None, "study.grid must give each key a list"),
        ("{grid: {optim.lr: []}}", None, "study.grid.optim.lr"),
        ("{grid: {optim.rl: [1]}}", None, "unknown key optim.rl"),
        ("{grid: {run.seed: [1]}}", None, "use study.seeds"),
        ("{models: {a: {moe.experts: -1}}}", None, "model a: moe.experts=-1"),
        ("{models: {a: {}, b: {moe.experts: 0}}}", "moe.experts=2", "same recipe"),
        ("{models: {a: {}}}", "study.models=[b]", r"out of \[a\]"),
        ("{}", "run.dir=there", "use --out"),
        ("{}", "moe.group=5", "cannot be split"),
        ("{}", "study.seeds=1000000000000", "past the limit"),
    ],
)
def test_mistakes_are_named_before_anything_runs(tmp_path, section, override, message):
    with pytest.raises(UserError, match=message):
        load(tmp_path, f"base: tiny-vit\nstudy: {section}", *filter(None, [override]))


STUDY = """# Größen
base: tiny-vit
study:
  models:
    off: {moe.experts: 0}
    1.10: {}
  grid:
    optim.lr: [0.001, 0.01]
  samples: [100, 200]
"""


@pytest.mark.parametrize(
    "content",
    [
        *(STUDY.replace("\n", "\r\n").encode(encoding) for encoding in ("utf-8-sig", "utf-16", "cp1252")),
        *(STUDY.replace(*change).encode() for change in [("\n", "\t \n"), ("\n", "\r"), ("\n", "\n\n")]),
        STUDY.replace("  ", "\N{NO-BREAK SPACE} ").encode(),
        STUDY.replace("0.001, 0.01", "1e-3, '1E-2'").encode(),
        STUDY.replace(" [100, 200]", "\n  - 100.0\n  - '200'").encode(),
        f"---\n{STUDY}...\n".encode(),
    ],
    ids=range(10),
)
def test_a_study_as_people_save_it_reads_like_a_clean_one(tmp_path, content):
    (path := tmp_path / "saved.yaml").write_bytes(content)
    points = load_study(str(path), OUT).points
    assert points == load(tmp_path, STUDY).points
    assert [point.variant["model"] for point in points] == ["off"] * 4 + ["1.10"] * 4

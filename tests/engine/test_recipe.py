import subprocess
import sys
from pathlib import Path

import pytest

from pmoe.engine.config.keys import FIELDS, keys_of
from pmoe.engine.config.layout import batch_rows, check_expert_ranks
from pmoe.engine.config.recipe import SHIPPED, load_recipe, make_config
from pmoe.engine.config.schedule import Schedule
from pmoe.errors import UserError
from pmoe.launch.keys_command import reference

CLEAN = "train:\n  epochs: 10\noptim:\n  lr: 0.0003\nrun:\n  dir: runs/é\n"


def load(tmp_path, content):
    path = tmp_path / "my recipe.yaml"
    path.write_bytes(content if isinstance(content, bytes) else content.encode())
    return load_recipe(str(path))


@pytest.mark.parametrize("name", sorted(path.stem for path in SHIPPED.glob("*.yaml")))
def test_shipped_recipes_load_and_survive_being_saved(name):
    config = load_recipe(name)
    assert config.run.dir == f"runs/{name}"
    assert make_config(keys_of(config)) == config


@pytest.mark.parametrize(
    "content",
    [
        CLEAN.replace("\n", "\r\n"),
        CLEAN.encode("utf-8-sig"),
        CLEAN.encode("utf-16"),
        CLEAN.encode("cp1252"),
        CLEAN.replace("0.0003", "3e-4"),
        CLEAN.replace("10", "010"),
        CLEAN.replace("\n", "\n\n") + "log:\n",
        "train.epochs: 10\noptim: {lr: '3e-4'}\nrun.dir: runs/é",
    ],
)
def test_a_recipe_as_people_save_it_reads_like_a_clean_one(tmp_path, content):
    assert load(tmp_path, content) == load(tmp_path, CLEAN)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (CLEAN.replace("  ", "\t"), "line 2.*spaces, not tabs"),
        (CLEAN + "optim:\n  clip: 1\n", "optim is given twice.*line 7"),
        (CLEAN + "optim.lr: 1\n", "optim.lr is given twice"),
        (CLEAN.replace("optim", "Optim"), "unknown key Optim.lr; did you mean optim.lr"),
        (CLEAN.replace("0.0003", "0,3"), "optim.lr=0,3"),
        (CLEAN.replace("10", "yes"), "train.epochs"),
        (CLEAN.encode() + bytes(range(128, 256)), "cannot read .* save it as UTF-8"),
        (CLEAN + "base: my recipe.yaml", "its own base"),
        ("train: !!python/object/apply:os.getpid []", "cannot read"),
        ("", "must hold keys"),
        ("#" * 2**21, "limit of 1 MiB"),
    ],
    ids=lambda value: value[-20:],
)
def test_a_faulty_recipe_is_refused_with_its_cause(tmp_path, content, message):
    with pytest.raises(UserError, match=message):
        load(tmp_path, content)


@pytest.mark.parametrize(
    ("override", "message"),
    [
        ("moe.expert=4", "unknown key moe.expert; did you mean moe.experts"),
        ("lr=1", "did you mean optim.lr"),
        ("optim.lr", "write key=value"),
        ("optim.lr=-1", "optim.lr=-1: it should be greater"),
        ("optim.lr=.nan", "optim.lr=nan"),
        ("optim=3", "optim is a section"),
        ("parallel.zero=3", "use 0, 1 or 2"),
        ("moe.router=hash", "use expert_choice, top_k"),
        ("model.width=2", "model.width has no effect on model.kind=vit"),
    ],
)
def test_a_faulty_override_names_its_key_and_the_remedy(override, message):
    with pytest.raises(UserError, match=message):
        load_recipe("tiny-vit", [override])


def test_an_override_of_the_length_wins_in_either_unit_and_text_stays_text():
    config = load_recipe("tiny-vit", ["train.epochs=2", "run.dir=007 # no: 1e3"])
    assert (config.train.epochs, config.train.steps, config.run.dir) == (2, None, "007 # no: 1e3")
    assert load_recipe("demo", ["train.steps=5"]).train.epochs is None


def test_a_mistake_is_reported_before_torch_is_imported():
    code = "import sys; sys.modules.update(torch=None, numpy=None); import pmoe.launch.cli as c; c.main()"
    result = subprocess.run(
        [sys.executable, "-c", code, "train", "demo", "optim.rl=1"], capture_output=True, text=True
    )
    assert result.returncode == 1
    assert result.stderr == "pmoe: unknown key optim.rl; did you mean optim.lr or optim.clip?\n"


def test_impossible_layouts_list_possible_ones():
    with pytest.raises(UserError, match=r"moe.experts=4 cannot be split .*=3; use 1, 2 or 4"):
        check_expert_ranks(4, 3, 4)
    with pytest.raises(UserError, match=r"train.batch_size=32 .* train.accumulate=3 .* 30 or 33"):
        batch_rows(load_recipe("tiny-vit", ["train.accumulate=3"]), 0, 1)


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("constant", [0.5, 1, 1, 1, 1, 1]),
        ("cosine", [0.5, 1, 1, 0.853553, 0.5, 0.146447]),
        ("step", [0.5, 1, 1, 0.1, 0.1, 0.01]),
        ("linear", [0.5, 1, 1, 0.75, 0.5, 0.25]),
        ("linear optim.min_lr=0.2", [0.5, 1, 1, 0.8, 0.6, 0.4]),
        ("cosine optim.min_lr=0.5", [0.5, 1, 1, 0.926777, 0.75, 0.573223]),
        ("step optim.min_lr=0.05", [0.5, 1, 1, 0.1, 0.1, 0.05]),
        ("rsqrt optim.timescale=1", [0.5, 1, 1, 0.707107, 0.577350, 0.5]),
        ("rsqrt optim.timescale=1 optim.cooldown_steps=2", [0.5, 1, 1, 0.707107, 0.577350, 0.25]),
    ],
)
def test_the_rate_warms_up_and_follows_its_schedule(name, expected):
    keys = ["train.epochs=2", "optim.lr=1", "optim.warmup_steps=2", "optim.milestones=[0.5,0.8]"]
    schedule = Schedule(load_recipe("tiny-vit", [*keys, *f"optim.schedule={name}".split()]), train_images=100)
    assert [schedule.learning_rate(step) for step in range(schedule.steps)] == pytest.approx(
        expected, abs=1e-6
    )


def test_every_key_is_described_and_the_reference_is_current():
    assert [key for key, field in FIELDS.items() if not field.description] == []
    assert (Path(__file__).parents[2] / "docs/keys.md").read_text() == reference(), "pmoe keys > docs/keys.md"


ALIASES = "a0: &a0 [x, x]\n" + "".join(f"a{n + 1}: &a{n + 1} [{f'*a{n},' * 9}]\n" for n in range(9))


@pytest.mark.parametrize(
    "content",
    [
        ALIASES,
        "a: " + "[" * 5000 + "]" * 5000,
        "a: &a [*a]",
        "a: &a {<<: *a}",
        f"a: &a {'x' * 200_000}\nb: [{'*a,' * 99}]",
        f"a: [{'1,' * 400_000}]",
    ],
    ids=["nested aliases", "brackets", "a loop", "a merged loop", "a long alias", "a long list"],
)
def test_a_recipe_that_would_grow_without_bound_is_refused(tmp_path, content):
    with pytest.raises(UserError, match="past the limit"):
        load(tmp_path, content)
    with pytest.raises(UserError, match="cannot read the value"):
        load_recipe("tiny-vit", [f"moe.blocks={content}"])


def test_ordinary_aliases_work(tmp_path):
    config = load(tmp_path, "train: {steps: &n 7}\nlog: &often {every: *n}\neval: {<<: *often}")
    assert config.eval.every == 7


@pytest.mark.parametrize(
    "override",
    [
        *("train.batch_size=100000000", "parallel.threads=99999999999", "moe.hidden=99999999999"),
        *("model.depth=1000000", "optim.lr=1e300", "data.crop=100000", "moe.capacity_factor=1e30"),
    ],
)
def test_an_absurd_size_is_refused_by_the_recipe_alone(override):
    with pytest.raises(UserError, match=f"{override.partition('=')[0]}=.*less than or equal"):
        load_recipe("tiny-vit", [override])

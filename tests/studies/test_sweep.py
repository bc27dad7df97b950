import base64
import csv
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import closing

import psutil
import pytest
import torch
from torch import nn

from pmoe import folders
from pmoe.engine.checkpoints import checkpoint
from pmoe.engine.checkpoints.stored import open_run
from pmoe.engine.monitoring import metrics
from pmoe.engine.runtime.backend_flags import tune
from pmoe.errors import UserError
from pmoe.models.layer import moe_layers
from pmoe.studies.routing import observe
from pmoe.studies.sweep.inference import working_bytes
from pmoe.studies.sweep.runner import SWEEP, sweep
from pmoe.studies.sweep.study import STUDIES, load_study
from pmoe.studies.sweep.workers import Workers
from pmoe.studies.trained import Trained
from tests.data.samples import ATTRIBUTES, noise, write_files, write_shards
from tests.launch.runs import contents
from tests.ranks import run_ranks
from tests.studies.conftest import train_all

SMALL = ["data.shards=digits", "data.test_samples=100", "train.epochs=2"]
COLLAGE = [*SMALL, "study.models=[cnn,joint]", "study.samples=[40,80]", "study.seeds=2", "study.target=0.55"]


def table(out, name="results"):
    with (out / f"{name}.csv").open(newline="") as file:
        return list(csv.DictReader(file))


def run(name, out, *overrides, jobs=1):
    sweep(load_study(name, out, overrides), jobs)
    return table(out)


@pytest.fixture(scope="module")
def finished(tmp_path_factory):
    run("collage", out := tmp_path_factory.mktemp("sweep"), *COLLAGE, jobs=2)
    return out


@pytest.fixture
def copy(finished, tmp_path):
    return shutil.copytree(finished, tmp_path / "copy")


def test_a_row_is_what_the_ordinary_trainer_gives(finished, tmp_path):
    rows = table(finished)
    places = [(row["model"], row["samples"], row["seed"]) for row in rows]
    assert places == [(model, n, seed) for model in ("cnn", "joint") for n in ("40", "80") for seed in "01"]
    command = ["collage-joint", *SMALL, "data.samples=80", "run.seed=1", f"run.dir={tmp_path}"]
    ((alone,),) = run_ranks(1, train_all, [command])
    assert (float(rows[-1]["accuracy"]), float(rows[-1]["loss"])) == (alone["accuracy"], alone["loss"])
    # 2 epochs of 40 images; forward and the weights' gradient of 16 patches x 784 x 40, and the small output.
    assert int(rows[0]["flops"]) == pytest.approx(2 * 40 * 2 * 2 * 16 * 784 * 40, rel=0.01)
    assert all(float(row["seconds"]) > 0 for row in rows)
    assert [row["success"] for row in rows] == [str(int(float(row["accuracy"]) >= 0.55)) for row in rows]
    mean = (float(rows[-2]["accuracy"]) + float(rows[-1]["accuracy"])) / 2
    assert float(table(finished, "summary")[-1]["accuracy"]) == pytest.approx(mean)
    assert [row["model"] for row in table(finished, "targets")] == ["cnn", "joint"]
    assert (finished / "curves.png").read_bytes().startswith(b"\x89PNG")


def test_the_routing_table_is_the_mean_gate_weight_on_the_test_images(finished):
    shares = []
    for row in table(finished)[-2:]:
        trained = Trained(open_run(finished / row["run"]), torch.device("cpu"))
        gate_BNE = observe(trained, trained.sample("test", 100))["moe"].gate_BNE
        shares.append(float(gate_BNE[:, 1 * 4 + 3].sum() / gate_BNE.sum()))
    rows = table(finished, "routing")
    assert [row["model"] for row in rows] == ["joint"] * 2 * 16
    (found,) = (row for row in rows if (row["samples"], row["row"], row["column"]) == ("80", "1", "3"))
    assert float(found["share"]) == pytest.approx(sum(shares) / 2, rel=1e-4)
    assert (finished / "routing.png").exists()


def test_a_resume_runs_only_what_is_missing(finished, copy):
    before = table(finished)
    shutil.rmtree(copy / before[0]["run"])
    (copy / before[1]["run"] / "result.json").write_text('{"version": 1, "ro')
    after = run("collage", copy, *COLLAGE, "log.every=7")
    # The times would differ had those runs been made again.
    assert after[1:] == before[1:]
    assert after[0]["loss"] == before[0]["loss"]


@pytest.mark.parametrize("change", ["train.epochs=3", "optim.lr=0.3", "data.shards=elsewhere"])
def test_results_of_another_recipe_are_not_reused(copy, change):
    with pytest.raises(UserError, match=f"was run with {change.partition('=')[0]}="):
        run("collage", copy, *COLLAGE, change)


def test_a_folder_that_is_in_use_or_not_a_sweeps_is_refused(copy, tmp_path):
    with folders.claim(copy, SWEEP), pytest.raises(UserError, match="another job is running"):
        run("collage", copy, *COLLAGE)
    with pytest.raises(UserError, match="is not a pmoe sweep"):
        run("collage", tmp_path, *COLLAGE)


def test_a_run_that_diverges_does_not_hold_up_the_others(tmp_path):
    with pytest.raises(UserError, match=r"(?s)1 of 2 runs failed.*not finite"):
        run("collage", tmp_path, *COLLAGE[:3], "study.models=joint", "study.samples=40", "study.seeds=1",
            "study.grid.optim.lr=[1.0e+38,0.2]")  # fmt: skip
    assert [row["optim.lr"] for row in table(tmp_path)] == ["0.2"]


def test_a_signal_saves_the_runs_under_way(tmp_path):
    keys = [*SMALL[:2], "study.models=cnn", "study.samples=40", "study.seeds=2", "train.steps=100000000"]
    command = [sys.executable, "-m", "pmoe", "sweep", "collage", "--out", tmp_path, "--jobs", "2", *keys]
    folders = [point.folder for point in load_study("collage", tmp_path, keys).points]
    env = {name: value for name, value in os.environ.items() if "OMP_" not in name}
    with subprocess.Popen(
        command, stderr=subprocess.PIPE, text=True, env=env | {"OMP_DISPLAY_ENV": "verbose"}
    ) as process:
        try:
            while process.poll() is None and not all(map(metrics.read, folders)):
                time.sleep(0.1)
            process.terminate()
            errors = process.communicate(timeout=200)[1]
        finally:
            process.kill()
    assert process.returncode == 128 + signal.SIGTERM, errors
    assert "run the same command" in errors
    assert "Traceback" not in errors
    # As OpenMP itself says. With its default, a sweep beside other work takes many times as long.
    assert "GOMP_SPINCOUNT = '3000'" in errors
    assert all(checkpoint.find(folder).metadata.step >= 100 for folder in folders)


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    write_shards(folder / "cifar", [80], (3, 32, 32))
    write_shards(folder / "faces", [400], (3, 64, 64), attributes=noise(400, len(ATTRIBUTES), seed=1) % 2)
    return folder


COLLAGES = "data.shards=digits study.samples=20 data.test_samples=20 train.steps=1"
STEP = "train.steps=1 train.batch_size=8 study.samples=20 data.test_samples=20"
WRN = f"{STEP} model.width=1"
TOYS = {
    "collage": (f"{COLLAGES} study.models=separate study.hessian=4", 1),
    "collage-l": (f"{COLLAGES} study.models=joint moe.capacity=[2,16]", 2),
    "collage-experts": (f"{COLLAGES} moe.experts=[2,40]", 2),
    "patterns": ("study.samples=20 train.steps=1 train.router_epochs=1 moe.capacity=2", 3),
    "cifar10": (f"data.shards={{}}/cifar {WRN}", 5),
    "vehicles": (f"data.shards={{}}/cifar {WRN} study.models=[wrn,no-routing]", 2),
    "celeba-smiling": (f"data.shards={{}}/faces {WRN}", 5),
    "celeba-spurious": (f"data.shards={{}}/faces {WRN} study.models=[wrn,wrn-pmoe]", 2),
    "celeba-smiling-eyeglasses": (f"data.shards={{}}/faces {WRN} study.models=wrn-pmoe", 1),
    "heads": (
        f"data.shards={{}}/cifar {STEP} data.resize=8 data.validation=10 study.hessian=0 study.inference=2",
        3,
    ),
    "routers": (f"data.shards={{}}/cifar {STEP} model.depth=2 model.dim=12 model.patch=8", 8),
}
COLUMNS = {
    "collage": ["key_top4", "key_first/0", "train_eigenvalue", "test_trace_error"],
    "celeba-spurious": ["worst_group"],
    "heads": ["train_accuracy", "validation_accuracy", "best_epoch"],
}


@pytest.mark.parametrize("name", sorted(path.stem for path in STUDIES.glob("*.yaml")))
def test_every_shipped_study_runs_at_a_toy_size(name, shards, tmp_path):
    keys, count = TOYS[name]
    rows = run(name, tmp_path, "study.seeds=1", *(key.format(shards) for key in keys.split()))
    assert len(rows) == count
    assert all(row[column] for row in rows for column in ["accuracy", "flops", *COLUMNS.get(name, [])])
    assert (tmp_path / "success.png").exists() == (name in ("collage-l", "collage-experts", "patterns"))
    if name == "heads":
        counts = [int(row["parameters"]) for row in table(tmp_path, "inference")]
        # The paper's, and the routers' LayerNorm.
        assert counts == [11_436_618, 11_440_784 + 1024, 11_444_880 + 1024]
    if "all-patches" in (models := {row["model"]: tmp_path / row["run"] for row in rows}):
        (layer,) = moe_layers(checkpoint.find(models["all-patches"]).network()).values()
        assert layer.config.capacity == layer.router.patches
        routers = {
            model: checkpoint.find(models[model]).network().blocks[-1].moe.router.weight
            for model in ("wrn-pmoe", "random-router", "no-routing")
        }
        # With a gate of 1 a router has no gradient, so that one is as all began.
        assert torch.equal(routers["random-router"], routers["no-routing"])
        assert not torch.equal(routers["wrn-pmoe"], routers["no-routing"])
        shares = [float(row["share"]) for row in table(tmp_path, "routing") if row["model"] == "no-routing"]
        assert shares == pytest.approx([1 / layer.router.patches] * layer.router.patches)


def _resident_bytes(garbage):
    """Leaves freed memory and a reference cycle behind, as a run does."""
    resident = psutil.Process().memory_info().rss
    tune(torch.device("cpu"))
    cycle = [torch.ones(garbage, dtype=torch.uint8)]
    cycle.append(cycle)
    return resident


def test_a_worker_does_not_keep_the_memory_of_its_earlier_runs():
    with closing(Workers(1, 1, "cpu")) as workers:
        found = dict(workers.each(_resident_bytes, [(2**28,), (0,)]))
    assert found[1] - found[0] < 2**26


def test_working_memory_is_the_peak_and_not_the_sum():
    with torch.no_grad():
        x = torch.zeros(1000)
        assert working_bytes(lambda: nn.Sequential(nn.Tanh(), nn.Tanh(), nn.Tanh())(x), x) == 2 * 4000


def test_other_data_at_the_same_path_is_not_averaged_in(tmp_path):
    study = tmp_path / "study.yaml"
    study.write_text(f"base: tiny-vit\ntrain.steps: 1\ndata.shards: {tmp_path}/shards\nstudy: {{}}")
    write_shards(tmp_path / "shards", [40], (1, 32, 32), classes=2)
    (row,) = run(str(study), out := tmp_path / "out")
    assert (row["split"], row["reached_split"]) == ("test", "test")
    shutil.rmtree(tmp_path / "shards")
    assert run(str(study), out) == [row]

    write_shards(tmp_path / "shards", [40], (1, 32, 32), classes=5)
    for _ in range(2):
        before = contents(out)
        with pytest.raises(UserError, match="was run on other data"):
            run(str(study), out, "study.seeds=2")
        assert contents(out) == before
        shutil.rmtree(out / row["run"] / "checkpoints", ignore_errors=True)


def test_what_would_fail_after_training_is_refused_before_it(tmp_path):
    keys = [*SMALL[:2], "study.models=cnn", "study.seeds=1", "train.steps=1"]
    with pytest.raises(UserError, match="more than the 10 training images"):
        run("collage", tmp_path / "out", *keys, "study.samples=[40,10]")
    (study := tmp_path / "study.yaml").write_text("base: tiny-vit\ntrain.steps: 1\nstudy: {best: true}")
    with pytest.raises(UserError, match="needs a validation split") as caught:
        run(str(study), tmp_path / "out")
    assert not (tmp_path / "out").exists()
    assert run(str(study), tmp_path / "out", str(caught.value).split()[-1])[0]["validation_accuracy"]


def test_a_sweep_of_0_1_0_goes_on_and_keeps_no_stale_figure(finished, copy):
    (copy / SWEEP.marker).unlink()
    write_files(copy, {f"{SWEEP.marker}/lock": "", "inference.csv": "of an earlier command"})
    assert run("collage", copy, *COLLAGE) == table(finished)
    assert not (copy / "inference.csv").exists()


def test_a_grid_of_addresses_is_read_with_its_secrets_and_keeps_none(tmp_path, server, capfd):
    for name, classes in (("a", 2), ("b" * 200, 3)):
        server.folder.mkdir(exist_ok=True)
        write_shards(server.folder / name, [40], (1, 32, 32), classes)
    server.login = ("Basic " + base64.b64encode(b"ann:hush1").decode(), "token=hush2")
    urls = [f"{server.url.replace('://', '://ann:hush1@')}/{name}?token=hush2" for name in ("a", "b" * 200)]
    study = tmp_path / "study.yaml"
    study.write_text(f"base: tiny-vit\ntrain.steps: 1\nstudy: {{grid: {{data.shards: {urls}}}}}")
    text = sweep(load_study(str(study), out := tmp_path / "out", [f"data.cache_dir={out}/cache"]), 1)
    assert [row["data.shards"] for row in table(out)] == [f"{server.url}/a", f"{server.url}/{'b' * 200}"]
    assert "hush" not in f"{text}{capfd.readouterr()}{contents(out)}"


def test_more_seeds_do_not_start_from_other_weights(tmp_path):
    first = ["tiny-vit", "data.test_samples=20", f"run.dir={tmp_path}/first"]
    study = tmp_path / "study.yaml"
    study.write_text(f"base: tiny-vit\ntrain: {{steps: 1, init: {tmp_path}/first}}\nstudy: {{samples: 40}}")
    run_ranks(1, train_all, [[*first, "train.steps=1"]])
    assert run(str(study), tmp_path / "out") == run(str(study), tmp_path / "out")
    run_ranks(1, train_all, [[*first, "train.steps=2"]])
    with pytest.raises(UserError, match="began from other weights"):
        run(str(study), tmp_path / "out", "study.seeds=2")

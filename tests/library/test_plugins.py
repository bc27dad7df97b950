"""Networks, routers, tasks and loggers by import path, in every command."""

import csv
import json
import re
import shutil
import sys
from pathlib import Path

import pytest
import torch

import pmoe
from pmoe.data.augment import normalise
from pmoe.data.loading.dataset import open_dataset
from pmoe.engine.checkpoints.checkpoint import find
from pmoe.engine.monitoring import metrics
from pmoe.models.config import ROUTERS
from pmoe.models.networks.build import build
from pmoe.models.networks.config import NETWORKS
from tests.jobs import Rank, run_job
from tests.launch.runs import losses, refused, succeeded, the_message, train, trained
from tests.models.cases import config_of, train_all
from tests.ranks import run_ranks

OWN = "tests.library.own"
REGRESSION = f"task.kind={OWN}:Squared task.scale=0.1 data.validation=20 eval.every=1".split()


def test_shipped_ones_by_import_path_are_the_same_as_by_name(tmp_path):
    by_path = (
        "model.kind=pmoe.models.networks.vit:ViT moe.router=pmoe:TopK task.kind=pmoe:Classification "
        "log.loggers=pmoe.engine.monitoring.file_loggers:TensorBoard"
    )
    common = "tiny-vit train.steps=3 train.label_smoothing=0.1 moe.k=1"
    run_ranks(
        1,
        train_all,
        f"{common} moe.router=top_k run.dir={tmp_path}/a",
        f"{common} {by_path} run.dir={tmp_path}/b",
    )
    assert losses(tmp_path / "a") == losses(tmp_path / "b")
    assert list(tmp_path.glob("b/tb/events*"))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        (f"task.kind={OWN}:Squared task.scael=2", "unknown key task.scael; did you mean task.scale"),
        (f"task.kind={OWN}:Squared task.scale=big", "task.scale=big"),
        (f"task.kind={OWN}:Squared train.label_smoothing=0.1", "train.label_smoothing has no effect"),
        ("task.scale=2", "unknown key task.scale"),
        ("task.kind=regression", "use classification, multi_label, routers_first or module:Class"),
        (f"task.kind={OWN}:Tiny", "must be a subclass of pmoe.Task"),
        ("model.kind=os:getcwd", "must be a subclass of torch.nn.Module"),
        ("model.kind=shutil:rmtree", "must be a subclass of torch.nn.Module"),
        (f"model.kind={OWN}:Tiny moe.experts=8", "moe.experts has no effect .* does not take `moe`"),
        (f"model.kind={OWN}:Tiny model.dim=8", "model.dim has no effect"),
        (f"moe.router={OWN}:Hashed moe.gate=one", "moe.gate has no effect"),
        ("moe.router=nowhere:Router", "No module named 'nowhere'; install it, or add it to PYTHONPATH"),
        ("log.project=x", "log.project has no effect unless log.loggers"),
        (f"log.loggers={OWN}:Diary log.nmae=x", "unknown key log.nmae; did you mean log.name"),
        ("log.loggers=[neptune]", "use jsonl, tensorboard, wandb, mlflow"),
    ],
)
def test_their_keys_are_checked_as_ours_are(keys, message):
    with pytest.raises(pmoe.UserError, match=message):
        config_of(f"tiny-vit {keys}")


def test_any_module_trains_with_its_own_options_and_as_on_one_rank(tmp_path):
    keys = f"model.kind={OWN}:Tiny", "model.options.experts=6"
    trained(tmp_path / "one", *keys)
    assert "experts over 2" in trained(tmp_path / "four", *keys, ranks=4).err
    assert losses(tmp_path / "four") == pytest.approx(losses(tmp_path / "one"), abs=1e-5)
    assert "unexpected keyword argument 'width'" in the_message(
        train(tmp_path / "bad", keys[0], "model.options.width=1")
    )


def test_a_function_that_makes_a_module_will_do():
    config = config_of("tiny-vit model.kind=torchvision.models:squeezenet1_1 model.options.num_classes=7")
    assert build(config.model, config.moe, pmoe.Shape(3, 32, 32, 7), 0)(torch.zeros(1, 3, 32, 32)).shape == (
        1,
        7,
    )


@pytest.fixture(scope="module")
def regression(tmp_path_factory):
    run = tmp_path_factory.mktemp("regression") / "run"
    keys = (
        *REGRESSION,
        f"moe.router={OWN}:Hashed",
        f"log.loggers={OWN}:Diary",
        "log.name=notes",
        "optim.lr=0.1",
    )
    trained(run, *keys, "train.stop_at=2", ranks=2)
    return run, json.loads(trained(run, *keys).out)


def test_a_task_owns_its_targets_its_metrics_and_which_is_best(regression):
    run, closing = regression
    errors = {line["step"]: line["eval/error"] for line in metrics.read(run)}
    best = find(run).metadata.best
    assert (best.step, best.accuracy) == min(errors.items(), key=lambda pair: pair[1])
    assert len(set(errors.values())) == 4
    model, dataset = pmoe.load(run, trust_code=True), open_dataset(find(run).config(True).data, 0)
    batch = next(dataset.eval_batches("validation", 20, 0, 1))
    expected = (model(normalise(batch.images, model.data_info))[:, 0] - batch.labels / 10).abs().mean().item()
    assert closing == {"split": "validation", "error": pytest.approx(expected, rel=1e-5), "count": 20}


def test_a_logger_has_its_own_keys_and_is_told_of_a_resume(regression):
    run, _ = regression
    logged = [[line["step"], line["train/loss"]] for line in metrics.read(run)]
    said = list(map(json.loads, (run / "notes").read_text().splitlines()))
    assert said == [["start", 0, "notes"], *logged[:2], ["start", 2, "notes"], *logged[2:]]
    assert not (run / "tb").exists()


def test_every_command_opens_them_with_trust(regression, tmp_path):
    run, closing = regression
    evaluated = succeeded("eval", run, "--split", "validation", "--trust-code", ranks=2)
    assert json.loads(evaluated.out)["error"] == pytest.approx(closing["error"], rel=1e-5)
    succeeded("export", run, "--out", tmp_path / "export", "--trust-code")
    assert "not trained to classify" in refused("predict", tmp_path / "export", "a.png", "--trust-code")
    succeeded("report", run, "--out", tmp_path / "report", "--images", 8, "--trust-code")
    page = (tmp_path / "report/report.html").read_text()
    assert "validation error" in page and "Patches taken" in page and f"{OWN}:Hashed, 4 experts" in page
    succeeded(
        "hessian",
        run,
        "--out",
        tmp_path / "hessian",
        "--images",
        4,
        "--top",
        1,
        "--probes",
        2,
        "--trust-code",
    )
    succeeded("check", run / "config.yaml", ranks=2)


def forbid_own_code():
    sys.modules[OWN] = None


def test_without_trust_their_code_is_never_imported(regression, tmp_path):
    def run(*words):
        return run_job(words, [Rank(before=forbid_own_code)])

    folder, _ = regression
    for command in (["eval"], ["export", "--out", tmp_path], ["report", "--out", tmp_path]):
        assert "would import and run that code" in the_message(run(*command, folder))
    assert "cannot resume" in the_message(run("train", "tiny-vit", f"run.dir={folder}"))
    started = run("train", "tiny-vit", "train.steps=1", f"train.init={folder}", f"run.dir={tmp_path}/new")
    assert started.codes == [0], started.err


def test_a_task_that_takes_the_mean_itself_is_told_before_it_trains(tmp_path):
    ended = train(tmp_path, f"task.kind={OWN}:Averaged")
    assert "one value an image" in the_message(ended)
    assert ended.batches == []


def table(path):
    return list(csv.DictReader(path.read_text().splitlines()))


def test_a_sweep_compares_runs_by_the_tasks_metric(tmp_path):
    study = {"models": {"own": {"moe.router": f"{OWN}:Hashed"}}, "grid": {"optim.lr": [0, 0.01]}}
    (tmp_path / "study.yaml").write_text(json.dumps({"base": "tiny-vit", "train.steps": 30, "study": study}))
    succeeded(
        "sweep",
        tmp_path / "study.yaml",
        *REGRESSION,
        "study.target=0.25",
        "--out",
        tmp_path / "out",
        "--jobs",
        1,
    )
    idle, learnt = table(tmp_path / "out/results.csv")
    assert float(learnt["error"]) < 0.25 < float(idle["error"])
    assert (idle["success"], learnt["success"], int(learnt["flops"]) > 0) == ("0", "1", True)
    assert [row["samples"] for row in table(tmp_path / "out/targets.csv")] == ["", "3980.0"]


def test_a_version_1_run_of_a_users_network_resumes_with_the_upgraded_class(tmp_path):
    stored = Path(__file__).parent / "version-1"
    run = shutil.copytree(stored / "run", tmp_path / "run")
    closing = json.loads(succeeded("train", run / "config.yaml", "train.stop_at=null").out)
    expected = json.loads((stored / "closing.json").read_text())
    assert closing["split"] == "test"
    assert {name: closing[name] for name in expected} == pytest.approx(expected, abs=1e-5)


def test_nothing_in_the_engine_names_a_network_or_a_router():
    names = re.compile(rf"\b({'|'.join([*NETWORKS.shipped, *ROUTERS.shipped])})\b", re.IGNORECASE)
    files = list(Path(pmoe.__file__).with_name("engine").resolve().rglob("*.py"))
    assert len(files) > 40
    assert [file.name for file in files if names.search(file.read_text())] == []

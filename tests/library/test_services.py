"""Weights & Biases and MLflow, offline: a run that resumes goes on in the same one of theirs."""

import json

import pytest

from tests.jobs import Rank
from tests.launch.runs import losses, trained


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("services")
    env = {
        "WANDB_MODE": "offline",
        "WANDB_ERROR_REPORTING": "false",
        "MLFLOW_DISABLE_TELEMETRY": "true",
        "MLFLOW_TRACKING_URI": (folder / "mlruns").as_uri(),
        "MLFLOW_ALLOW_FILE_STORE": "true",
        **{f"WANDB_{name}_DIR": str(folder / name) for name in ("CONFIG", "CACHE", "DATA")},
    }
    keys = "log.loggers=[wandb,mlflow]", "log.project=trial", "log.experiment=trial"
    for more in (["train.stop_at=2"], []):
        trained(folder / "run", *keys, *more, ranks=[Rank(env)])
    with pytest.MonkeyPatch.context() as patch:
        for name, value in env.items():
            patch.setenv(name, value)
        yield folder / "run"


def test_mlflow_has_one_run_with_the_recipe_and_every_step(run):
    from mlflow import MlflowClient

    client = MlflowClient()
    (found,) = client.search_runs([client.get_experiment_by_name("trial").experiment_id])
    assert (found.info.status, found.data.params["optim.lr"]) == ("FINISHED", "0.05")
    history = client.get_metric_history(found.info.run_id, "train/loss")
    assert sorted((each.step, each.value) for each in history) == list(enumerate(losses(run), 1))


def records(file):
    """W&B's log is a header, and then records in LevelDB's blocks of 32 KiB."""
    from wandb.proto.wandb_internal_pb2 import Record

    data, at, body = file.read_bytes(), 7, b""
    while at + 7 <= len(data):
        if (left := -at % 32768) and left < 7:
            at += left
        length, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        body, at = body + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):
            yield Record.FromString(body)
            body = b""


def test_wandb_has_one_id_for_both_jobs_and_every_step(run):
    logged = [record for file in sorted(run.glob("wandb/offline-run-*/*.wandb")) for record in records(file)]
    runs = [(record.run.run_id, record.run.project) for record in logged if record.HasField("run")]
    assert len(runs) >= 2 and set(runs) == {((run / "wandb-id").read_text(), "trial")}
    rows = [
        {item.key or item.nested_key[0]: json.loads(item.value_json) for item in record.history.item}
        for record in logged
        if record.HasField("history")
    ]
    assert [(row["step"], row["train/loss"]) for row in rows] == list(enumerate(losses(run), 1))

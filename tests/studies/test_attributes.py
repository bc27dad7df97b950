"""Classes and attributes from a label table, through a sweep, the report, an export and `pmoe predict`."""

import csv
import html
import json
import os

import onnxruntime
import pytest
import torch
from PIL import Image

import pmoe
from pmoe.data.augment import load_image, normalise
from pmoe.engine.checkpoints.stored import open_run
from pmoe.engine.runtime.world import World
from pmoe.engine.training.evaluate import evaluate_fully
from pmoe.studies.report import mistakes
from pmoe.studies.report.page import write_report
from pmoe.studies.trained import Trained
from tests.data.samples import photos, write_files
from tests.launch.runs import refused, succeeded
from tests.ranks import run_ranks
from tests.studies.conftest import train_all

NAMES = ["=cmd()", "<b>猫</b>", "-1"]
KEYS = "data.pad_to=null train.batch_size=8 train.steps=2"


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """With `photos`, and a run of each task on their one-hot table."""
    folder, files = tmp_path_factory.mktemp("job"), photos(["a", "b/ü"], 20, 16)
    rows = [["file", *NAMES], *([name, *(int(n % 3 == k) for k in range(3))] for n, name in enumerate(files))]
    write_files(folder / "photos", files | {"labels.csv": "\n".join(",".join(map(str, row)) for row in rows)})
    source = "--source", folder / "photos", "--labels", folder / "photos/labels.csv"
    succeeded("data", "prepare", "folder", *source, "--size", 16, "--test", 15, "--out", folder / "shards")
    keys = ["tiny-vit", *KEYS.split(), f"data.shards={folder}/shards"]
    run_ranks(
        1,
        train_all,
        [[*keys, f"data.task={task}", f"run.dir={folder / task}"] for task in ("classes", "attributes")],
    )
    return folder


def table(path):
    with path.open(newline="", encoding="utf-8", errors="surrogateescape") as file:
        return list(csv.DictReader(file))


def logits_of(run, paths):
    network = pmoe.load(run)
    images = normalise(
        torch.stack([load_image(path, network.data_info) for path in paths]), network.data_info
    )
    return images, network(images).detach()


def test_a_folder_becomes_a_table_and_json_lines_with_names_as_they_are(folder, tmp_path):
    odd = write_files(tmp_path / "odd", {os.fsdecode(b"\xff.png"): (folder / "photos/a/0.png").read_bytes()})
    out = "--csv", tmp_path / "p.csv", "--jsonl", tmp_path / "p.jsonl"
    for _ in range(2):
        succeeded("predict", folder / "classes", folder / "photos", odd, *out, "--batch-size", 7)
    rows, text = table(tmp_path / "p.csv"), (tmp_path / "p.jsonl").read_text("utf-8")
    paths = [*map(str, sorted(folder.glob("photos/**/*.png"))), *map(str, odd.iterdir())]
    shares, labels = logits_of(folder / "classes", paths)[1].softmax(1).max(1)
    assert (
        [row["image"] for row in rows] == [json.loads(line)["image"] for line in text.splitlines()] == paths
    )
    assert [row["class"] for row in rows] == [["'=cmd()", *NAMES[1:]][label] for label in labels]
    assert [float(row["probability"]) for row in rows] == pytest.approx(shares.tolist(), abs=1e-5)
    assert "b/ü/" in text and "猫" in text


def test_attributes_are_predicted_exported_and_drawn(folder, tmp_path):
    succeeded("export", folder / "attributes", "--out", tmp_path / "export", "--onnx")
    words = "predict", tmp_path / "export", folder / "photos/a", "--csv", tmp_path / "p.csv"
    succeeded(*words)
    succeeded(*words, "--draw", tmp_path / "drawn")
    rows = table(tmp_path / "p.csv")
    images, logits = logits_of(folder / "attributes", [row["image"] for row in rows])
    assert list(rows[0]) == ["image", "attributes", "'=cmd()", *NAMES[1:], "routing"]
    found = torch.tensor([list(map(float, list(row.values())[2:5])) for row in rows])
    torch.testing.assert_close(found, logits.sigmoid(), rtol=0, atol=1e-5)
    for row, own in zip(rows, logits, strict=True):
        assert row["attributes"].removeprefix("'") == "|".join(
            n for n, x in zip(NAMES, own, strict=True) if x > 0
        )
    assert len({Image.open(row["routing"]).tobytes() for row in rows}) == len(rows) == 20
    session = onnxruntime.InferenceSession(tmp_path / "export/model.onnx")
    torch.testing.assert_close(torch.from_numpy(session.run(None, {"images": images.numpy()})[0]), logits)


def test_predict_replaces_no_file_of_the_users_and_leaves_none_of_a_failure(folder, tmp_path):
    labels = folder / "photos/labels.csv"
    before, predict = labels.read_bytes(), ("predict", folder / "classes", folder / "photos")
    for option in ("--csv", "--jsonl"):
        assert "does not hold pmoe's predictions" in refused(*predict, option, labels)
    assert "already holds files" in refused(*predict, "--csv", tmp_path / "p.csv", "--draw", folder)
    assert labels.read_bytes() == before and not list(tmp_path.iterdir())


@pytest.mark.parametrize("task", ["classes", "attributes"])
def test_the_report_shows_each_class_and_the_surest_mistakes(folder, task, tmp_path):
    run = Trained(open_run(folder / task), torch.device("cpu"))
    sample = run.sample("test", 99)
    logits = run.network(run.batches(sample)[0].images).detach()
    if task == "classes":
        against = logits.softmax(1).amax(1) * (logits.argmax(1) != sample.labels_B)
    else:
        against = (logits * (1 - 2 * sample.labels_B)).amax(1)
    result = evaluate_fully(run.network, run.task, run.dataset, "test", 4, World.alone(run.device))
    worst = [mistake.image for mistake in mistakes.worst(result, NAMES)]
    assert worst and worst == against.argsort(descending=True)[: (against > 0).sum()].tolist()
    page = write_report(run, tmp_path, 10).read_text("utf-8")
    assert f"<td>{html.escape(NAMES[1])}</td><td>5</td>" in page and 'alt="Worst mistakes"' in page
    assert ('alt="Confusion matrix"' in page) == (task == "classes")


def test_a_sweep_tabulates_each_attribute(folder, tmp_path):
    study = {"base": "tiny-vit", "study": {"samples": [16]}}
    (tmp_path / "study.yaml").write_text(json.dumps(study))
    keys = *KEYS.split(), f"data.shards={folder}/shards", "data.task=attributes"
    succeeded("sweep", tmp_path / "study.yaml", *keys, "--out", tmp_path / "out", "--jobs", 1)
    (row,) = table(tmp_path / "out/results.csv")
    for figure in ("accuracy", "average_precision"):
        assert float(row[figure]) == pytest.approx(sum(float(row[f"{figure}/{name}"]) for name in NAMES) / 3)

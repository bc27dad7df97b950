"""Evaluation counts every image once, on any layout."""

import json
import shutil

import pytest
import torch
from torch.nn import functional as F

from pmoe.data.augment import normalise
from pmoe.data.loading.dataset import open_dataset
from pmoe.engine.checkpoints import checkpoint
from tests.jobs import run_job
from tests.launch.runs import the_message, trained

KEYS = "data.validation=37", "train.batch_size=8", "train.ema=0.5", "eval.every=1", "moe.router=top_k"


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("run")
    ended = trained(folder, *KEYS, ranks=2)
    closing = json.loads(ended.out)
    assert closing.pop("split") == "validation" and "on 37 validation images" in ended.err
    return folder, means(closing)


def means(result):
    """The figures by class have tests of their own."""
    return {name: result[name] for name in ("accuracy", "loss", "count")}


def evaluated(*words, ranks=1):
    ended = run_job(["eval", *words], ranks)
    assert not any(ended.codes), ended.err
    result = json.loads(ended.out)
    assert result.pop("split") == (words[words.index("--split") + 1] if "--split" in words else "test")
    return means(result)


@torch.no_grad()
def image_by_image(saved, split):
    dataset, network = open_dataset(saved.config().data, 0), saved.network()
    batches = list(dataset.eval_batches(split, 1, 0, 1))
    logits = torch.cat([network(normalise(batch.images, dataset.info)) for batch in batches])
    labels = torch.cat([batch.labels for batch in batches])
    hits = (logits.argmax(1) == labels).double().mean()
    loss = F.cross_entropy(logits, labels)
    return {"accuracy": float(hits), "loss": float(loss), "count": len(labels)}


@pytest.mark.parametrize(("ranks", "expert_ranks"), [(1, 1), (2, 2), (3, 1), (4, 2)])
def test_37_images_count_once_each(run, ranks, expert_ranks):
    folder, closing = run
    expected = image_by_image(checkpoint.find(folder), "validation")
    found = evaluated(folder, "--split", "validation", f"parallel.expert_ranks={expert_ranks}", ranks=ranks)
    assert expected["count"] == 37
    assert found == pytest.approx(expected, rel=1e-5)
    assert closing == pytest.approx(expected, rel=1e-5)


def test_a_rank_with_no_image_still_takes_part(run):
    found = evaluated(run[0], "data.test_samples=3", ranks=4)
    assert found["count"] == 3
    assert found == pytest.approx(evaluated(run[0], "data.test_samples=3"), rel=1e-5)


def test_the_best_checkpoint_is_evaluated_on_the_test_split(run):
    best = checkpoint.find(run[0], best=True)
    assert evaluated(run[0], "--best") == pytest.approx(image_by_image(best, "test"), rel=1e-5)


@pytest.mark.parametrize(
    ("words", "told"),
    [
        (["--split", "tset"], "no tset split"),
        (["data.pad_to=48"], "with data.pad_to=48 (it was 32)"),
        (["moe.experts=2"], "with moe.experts=2 (it was 4)"),
    ],
)
def test_a_mistake_is_told_once(run, words, told):
    assert told in the_message(run_job(["eval", run[0], *words], 2))


def test_a_missing_or_damaged_checkpoint_gives_no_figure(run, tmp_path):
    assert "holds no checkpoint" in the_message(run_job(["eval", tmp_path]))
    copy = shutil.copytree(checkpoint.find(run[0]).path, tmp_path / "copy")
    (copy / "rank-00001.safetensors").write_bytes(b"")
    assert "rank-00001.safetensors does not match" in the_message(run_job(["eval", copy], 2))


def test_a_stored_run_s_own_network_is_imported_only_with_trust(tmp_path):
    closing = trained(tmp_path, "model.kind=tests.engine.own:Head")
    for command in ("eval", "report", "hessian"):
        assert "pass --trust-code" in the_message(run_job([command, tmp_path]))
    assert evaluated(tmp_path, "--trust-code") == pytest.approx(means(json.loads(closing.out)))

"""Every figure of an evaluation is scikit-learn's on the same predictions, on any layout."""

import warnings

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from sklearn import metrics

import pmoe
from pmoe.data.augment import normalise
from pmoe.engine.training import job, scores
from pmoe.engine.training.evaluate import evaluate_run
from tests.data.samples import ATTRIBUTES, dataset, whole, write_shards
from tests.launch.runs import recipe
from tests.ranks import run_ranks


@pytest.fixture(autouse=True)
def _without_warnings_of_empty_classes():
    with warnings.catch_warnings(action="ignore"):
        yield


def by_name(names, **figures):
    return {
        f"{kind}/{name}": value
        for kind, own in figures.items()
        for name, value in zip(names, own, strict=True)
    }


def of_classes(names, labels, predicted):
    numbers = range(len(names))
    precision, recall, *_ = metrics.precision_recall_fscore_support(labels, predicted, labels=numbers)
    figures = {"balanced_accuracy": metrics.balanced_accuracy_score(labels, predicted)}
    return figures | by_name(names, precision=precision, recall=recall), metrics.confusion_matrix(
        labels, predicted, labels=numbers
    )


def of_attributes(names, present, logits):
    columns = list(zip(present.T, logits.T > 0, strict=True))
    precision, recall, *_ = metrics.precision_recall_fscore_support(present, logits > 0)
    return {
        "average_precision": metrics.average_precision_score(present, logits),
        "balanced_accuracy": np.mean([metrics.balanced_accuracy_score(*pair) for pair in columns]),
    } | by_name(
        names,
        accuracy=[metrics.accuracy_score(*pair) for pair in columns],
        average_precision=metrics.average_precision_score(present, logits, average=None),
        precision=precision,
        recall=recall,
    )


def as_matrix(confusion, names):
    return [[confusion.get(true, {}).get(said, 0) for said in names] for true in names]


@given(st.integers(2, 30), st.integers(2, 5), st.integers(0, 1000))
def test_with_ties_and_with_classes_that_never_occur(images, classes, seed):
    draw, names = np.random.default_rng(seed), list("abcde"[:classes])
    labels, predicted = draw.integers(0, classes, (2, images))
    found = scores.of_classes(names, torch.tensor(labels), torch.tensor(predicted))
    expected, confusion = of_classes(names, labels, predicted)
    assert as_matrix(found.pop("confusion"), names) == confusion.tolist()
    assert found == pytest.approx(expected)
    present, logits = draw.random((images, classes)) < 0.2, draw.integers(-2, 3, (images, classes)) / 2
    found = scores.of_attributes(names, torch.tensor(present), torch.tensor(logits))
    assert found == pytest.approx(of_attributes(names, present, logits))


def trained_and_evaluated(world, folder):
    results = {}
    for task in ("classes", "attributes"):
        line = f"tiny-vit data.shards={folder} data.task={task} data.test_samples=null data.pad_to=null"
        closing = job.train(recipe(folder / task, line), world, quiet=True)
        results[task] = closing, evaluate_run(folder / task, False, False, "test", {}, world)
    return results


def test_on_one_rank_and_on_three_that_do_not_divide_the_split(tmp_path):
    marks = np.random.default_rng(0).random((53, len(ATTRIBUTES))) < 0.3
    write_shards(tmp_path, [30, 23], (3, 16, 16), 7, marks)
    layouts = [run_ranks(ranks, trained_and_evaluated, tmp_path)[-1] for ranks in (3, 1)]
    for task in ("classes", "attributes"):
        network, batch = pmoe.load(tmp_path / task), whole(dataset(tmp_path, task=task), "test")
        info, labels = network.data_info, batch.labels.numpy()
        logits, confusion = network(normalise(batch.images, info)).detach().numpy(), None
        if task == "classes":
            expected, confusion = of_classes(info.classes, labels, logits.argmax(1))
            expected["top5_accuracy"] = metrics.top_k_accuracy_score(labels, logits, k=5)
        else:
            assert np.array_equal(labels, marks)
            expected = of_attributes(ATTRIBUTES, labels, logits) | {
                "accuracy": 1 - metrics.hamming_loss(labels, logits > 0)
            }
        for closing, evaluated in (results[task] for results in layouts):
            if confusion is not None:
                assert as_matrix(evaluated.pop("confusion"), info.classes) == confusion.tolist()
            assert closing == pytest.approx(evaluated)
            assert {name: closing[name] for name in expected} == pytest.approx(expected)

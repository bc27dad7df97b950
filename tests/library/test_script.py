"""`pmoe.train` from Python."""

import os
import signal

import numpy as np
import pytest
import torch
import torch.distributed as dist
from PIL import Image
from torch.utils.data import TensorDataset

import pmoe
from pmoe.data.config import DataConfig
from pmoe.data.digits import embedded_digits
from pmoe.data.loading.torch_dataset import from_torch
from pmoe.engine.monitoring import metrics
from pmoe.launch import script
from tests.jobs import FORKS
from tests.launch.runs import losses, refused, trained
from tests.library.own import Tiny
from tests.ranks import run_ranks

QUICK = ("train.steps=4", "train.batch_size=16")


class Digits:
    """With a random transform, as PIL images."""

    def __init__(self, count=100):
        self.rows = embedded_digits()[1]["train"].rows.take(np.arange(count) * (4000 // count))

    def __len__(self):
        return len(self.rows.labels)

    def __getitem__(self, index):
        shifted = np.roll(self.rows.images[index, 0], int(torch.randint(3, ())) + np.random.randint(3), 0)
        return Image.fromarray(shifted), int(self.rows.labels[index])


class Kept(pmoe.Logger):
    def __init__(self, stop_at=0):
        self.steps, self.stop_at = [], stop_at

    def log(self, step, metrics):
        self.steps.append(step)
        if step == self.stop_at:
            os.kill(os.getpid(), signal.SIGINT)


def own_objects(world, folder, workers, stop_at):
    torch.manual_seed(world.rank)
    model, logger, keys = (
        Tiny(),
        Kept(stop_at),
        (*QUICK, f"run.dir={folder}", f"data.workers={workers}", "train.ema=0.5"),
    )
    keys += (f"parallel.expert_ranks={world.size}",)
    handler, generator = signal.getsignal(signal.SIGINT), torch.get_rng_state()
    if stop_at:
        with pytest.raises(pmoe.Stopped, match="saved step"):
            pmoe.train("tiny-vit", *keys, model=model, dataset=Digits(), loggers=[logger])
    result = pmoe.train("tiny-vit", *keys, model=model, dataset=Digits(), loggers=[logger])
    assert signal.getsignal(signal.SIGINT) is handler and torch.equal(torch.get_rng_state(), generator)
    assert model.training
    with pytest.raises(pmoe.UserError, match=r"cannot resume .* model.kind=<python Tiny"):
        pmoe.train("tiny-vit", *keys, model=Tiny(experts=2), dataset=Digits())
    with pytest.raises(pmoe.UserError, match=r"cannot resume .* with other data"):
        pmoe.train("tiny-vit", *keys, model=model, dataset=Digits(200))
    return result, dict(model.state_dict()), logger.steps


def test_a_model_a_dataset_and_a_logger_give_the_same_run_on_any_layout_and_after_ctrl_c(tmp_path):
    ((result, weights, steps),) = run_ranks(1, own_objects, tmp_path / "one", 0, 0)
    first, second = run_ranks(2, own_objects, tmp_path / "two", 2, 1)
    assert (result["split"], result["count"], steps, first[2], second[2]) == (
        "test",
        10,
        [1, 2, 3, 4],
        steps,
        [],
    )
    assert losses(tmp_path / "two") == pytest.approx(losses(tmp_path / "one"), abs=1e-5)
    assert weights["mlp.router.bias"].any()
    for other in (second[1], dict(pmoe.load(tmp_path / "two", model=Tiny()).state_dict())):
        torch.testing.assert_close(other, weights, rtol=0, atol=1e-5)
    assert "pmoe.load(RUN, model=...)" in refused("export", tmp_path / "one", "--out", tmp_path / "export")


def in_a_plain_process(folder, own_group):
    class Vectors(pmoe.Task):
        def loss(self, model, images, targets, seeds):
            return (model(images) - targets).square().mean(1)

    if own_group:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    pmoe.train("tiny-vit", *QUICK, "data.test_samples=20", f"run.dir={folder}/plain")
    data = TensorDataset(torch.randn(41, 1, 8, 8), torch.ones(41, 10))
    keys = (
        "data.pad_to=16",
        "data.mixup=0.2",
        "train.steps=20",
        "train.batch_size=16",
        f"run.dir={folder}/vectors",
    )
    result = pmoe.train(
        "tiny-vit", *keys, model=Tiny, dataset={"train": data, "test": data}, task=Vectors, quiet=True
    )
    assert result["count"] == 41 and result["loss"] < 0.5 * metrics.read(folder / "vectors")[0]["train/loss"]


@pytest.mark.parametrize("own_group", [False, True])
def test_a_script_trains_as_the_command_does_and_takes_classes_and_any_targets(tmp_path, own_group):
    (process := FORKS.Process(target=in_a_plain_process, args=(tmp_path, own_group))).start()
    trained(tmp_path / "command")
    process.join()
    assert process.exitcode == 0
    assert losses(tmp_path / "plain") == pytest.approx(losses(tmp_path / "command"), abs=1e-6)


def test_held_out_samples_are_apart_and_transforms_differ_by_step_and_leave_our_generator_alone():
    numbered = TensorDataset(torch.arange(50.0).view(-1, 1, 1, 1), torch.arange(50) % 3)
    dataset = from_torch(numbered, DataConfig(validation=7, workers=0), 0)
    seen = {
        name: next(dataset.eval_batches(name, count, 0, 1)).images.flatten().tolist()
        for name, count in dataset.counts.items()
    }
    assert (dataset.counts, dataset.info.classes) == (
        {"train": 38, "test": 5, "validation": 7},
        ["0", "1", "2"],
    )
    assert sorted(value for values in seen.values() for value in values) == list(range(50))

    before = torch.get_rng_state()
    batches = from_torch({"train": Digits(10), "test": Digits(10)}, DataConfig(workers=0), 0).train_batches(
        10, range(10), 0
    )
    first, second = (batch.images[batch.ids.argsort()] for batch in (next(batches), next(batches)))
    assert not torch.equal(first, second) and torch.equal(first.sum((1, 2)), second.sum((1, 2)))
    assert torch.equal(torch.get_rng_state(), before)


def test_a_resume_tells_apart_other_images_and_other_settings_of_a_task():
    x, y = torch.randn(20, 1, 4, 4), torch.arange(20) % 2
    variants = [(x, y), (x.clone(), y), (-x, y), (x.flip(3), y), (x, 1 - y)]
    prints = [from_torch(TensorDataset(*each), DataConfig(), 0).fingerprint for each in variants]
    assert prints[0] == prints[1] and len(set(prints)) == 4
    tasks = [pmoe.Classification() for _ in range(4)]
    for task, weights in zip(tasks, ([1, 2], [1, 2], [2, 1], torch.ones(2)), strict=True):
        task.weights = weights
    names = [script._names(None, None, task)["task.kind"] for task in tasks]
    assert names[0] == names[1] and len(set(names)) == 3


class Named(list):
    def __init__(self, classes):
        super().__init__([(torch.zeros(1, 8, 8), 0)] * 9)
        self.classes = classes


@pytest.mark.parametrize(
    ("dataset", "message"),
    [
        (iter([]), "give a map-style one"),
        ({"training": []}, "give train, and any of validation and test"),
        ({"train": Named("abc"), "test": Named("bc")}, "numbers its classes otherwise"),
        ([], "has 0 train samples"),
        ([{"image": 0, "label": 0}] * 9, r"it is a dict; give \(image, target\)"),
        ([(torch.zeros(1, 8, 8), "cat")] * 9, r"cannot use dataset\["),
        ([(torch.zeros(1, 8, 8 + n), 0) for n in range(9)], "make them alike in its transform"),
    ],
)
def test_a_dataset_that_cannot_be_used_is_refused_with_its_cause(dataset, message):
    with pytest.raises(pmoe.UserError, match=message):
        from_torch(dataset, DataConfig(), 0)

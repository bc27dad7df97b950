"""Separate training, the moving average and the collapse warning, through the real trainer."""

import pytest
import torch

from pmoe.data.loading.dataset import open_dataset
from pmoe.engine.checkpoints.checkpoint import find, shape_of
from pmoe.engine.monitoring import metrics
from pmoe.engine.training.trainer import Trainer
from pmoe.models.config import ROUTERS
from pmoe.models.networks.build import build
from tests.models.cases import config_of, train_all
from tests.ranks import run_ranks


@pytest.mark.parametrize(
    ("ranks", "later"), [(1, "optim.momentum=0"), (2, "parallel.zero=2 moe.gate=selected")]
)
def test_separate_training_fits_the_routers_to_the_closed_form_and_then_freezes_them(tmp_path, ranks, later):
    # 10 epochs at rate 2 move the routers as the paper's 100 at 0.2 do.
    line = (
        f"collage-separate data.shards=digits data.samples=40 data.test_samples=20 run.dir={tmp_path} "
        f"train.router_epochs=10 train.epochs=2 optim.lr=2 checkpoint.every=20 {later}"
    )
    run_ranks(ranks, train_all, line)
    config = config_of(line)
    dataset = open_dataset(config.data, config.run.seed)
    batch = next(dataset.train_batches(40, range(40), 0))
    pull = 0
    for image, label in zip(batch.images / 255, batch.labels, strict=True):
        y = 1 if dataset.info.classes[label] == "1" else -1
        pull += y * image.view(4, 28, 4, 28).sum((0, 2)).flatten()

    start = build(config.model, config.moe, shape_of(dataset.info), config.run.seed).moe
    fitted, last = (find(path).network().moe for path in (tmp_path / "checkpoints/step-00000020", tmp_path))
    expected = start.router.weight + torch.stack([pull, -pull])
    torch.testing.assert_close(fitted.router.weight, expected, rtol=1e-5, atol=1e-4)
    assert torch.equal(fitted.experts.w1, start.experts.w1)
    assert torch.equal(last.router.weight, fitted.router.weight)
    assert torch.equal(last.experts.w2, start.experts.w2)
    assert not torch.equal(last.experts.w1, start.experts.w1)
    logged = metrics.read(tmp_path)[-1]
    assert logged["moe/moe/router_grad_norm"] == 0
    assert logged["train/grad_norm"] == pytest.approx(logged["moe/moe/expert_grad_norm"], rel=1e-5)


def check_average(world):
    small = "train.batch_size=8 data.pad_to=null data.resize=16"
    config = config_of(f"tiny-wrn train.ema=0.2 parallel.expert_ranks=2 {small}")
    dataset = open_dataset(config.data, config.run.seed)
    trainer = Trainer(config, dataset, world)
    batches = dataset.train_batches(8, trainer.rows, 0)

    def weights():
        return {name: value.clone() for name, value in trainer.network.state_dict().items()}

    average = weights()
    for decay in (1 / 10, 2 / 11, 0.2, 0.2):
        trainer.step(next(batches))
        live = weights()
        average = {name: decay * average[name] + (1 - decay) * live[name] for name in live}
        with trainer.weights_to_use():
            torch.testing.assert_close(weights(), average, rtol=1e-5, atol=1e-7)
        torch.testing.assert_close(weights(), live, rtol=0, atol=0)
    return float((average["head.bias"] - live["head.bias"]).abs().max())


def test_the_moving_average_is_evaluated_and_training_goes_on_from_the_live_weights():
    assert min(run_ranks(2, check_average)) > 1e-4


def test_every_router_learns_and_is_monitored_on_tiny_vit(tmp_path):
    said = run_ranks(
        1, train_all, *[f"tiny-vit moe.router={r} run.dir={tmp_path / r}" for r in ROUTERS.shipped]
    )[0]
    for router, text in zip(ROUTERS.shipped, said, strict=True):
        first, *_, last = metrics.read(tmp_path / router)
        layer = {tag.removeprefix("moe/blocks.1.mlp/"): value for tag, value in last.items()}
        assert last["train/loss"] < first["train/loss"]
        assert sum(layer[f"use/{expert}"] for expert in range(4)) == pytest.approx(1)
        assert min(layer[tag] for tag in ("entropy", "router_grad_norm", "expert_grad_norm")) > 0
        assert 0 <= layer["uncovered"] < 1
        assert ("dropped" in layer) == (router == "top_k")
        assert "unused" not in text


def test_collapse_is_warned_of_once(tmp_path):
    # A router this sure, with nothing to balance it, sends the patches to a few of its experts.
    keys = "moe.k=1 moe.experts=64 moe.router_std=5 moe.losses.load=0 moe.losses.importance=0 model.patch=16"
    ((text,),) = run_ranks(1, train_all, f"tiny-vit moe.router=top_k {keys} train.steps=3 run.dir={tmp_path}")
    assert text.count("of the 64 experts in blocks.1.mlp are all but unused") == 1

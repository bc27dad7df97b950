"""The ImageNet recipes, and the parts that only they use."""

import itertools
import json
import math

import pytest
import torch
from torch.nn import functional as F

from pmoe.data.shards.prepare import prepare
from pmoe.engine.config.sections import TrainConfig
from pmoe.engine.training.classification import Classification
from pmoe.models.networks.build import Shape
from pmoe.models.networks.vit import sincos_positions
from tests.data.samples import photos, write_files
from tests.engine.test_parity import config_of, trajectory
from tests.jobs import run_job
from tests.models.test_networks import count_of, network_of
from tests.ranks import run_ranks

RECIPES = ["imagenet-vit-s16", "imagenet-vit-s16-moe", "imagenet-vit-s16-soft", "imagenet-vmoe-s32"]
SHRUNKEN = "model.dim=16 model.heads=2 data.resize=64 data.validation=0 optim.warmup_steps=0 train.steps=3"


@pytest.mark.parametrize(
    ("line", "classes", "millions"),
    [("imagenet-vit-s16", 29_593, 33), ("imagenet-vit-s16-soft moe.experts=128 moe.capacity=1", 29_593, 933)],
)
def test_with_jfts_classes_the_sizes_are_those_of_the_soft_moe_paper(line, classes, millions):
    count = count_of(f"{line} model.pre_logits=false", Shape(3, 224, 224, classes))
    assert count / 1e6 == pytest.approx(millions, abs=1)


def test_the_sizes_are_those_that_the_sources_configurations_give():
    def vit(depth, dim, patch):
        """With a hidden layer before the head, and neither positions nor a class token."""
        block = 4 * (dim * dim + dim) + 8 * dim * dim + 5 * dim + 4 * dim
        return (3 * patch**2 + 1) * dim + depth * block + 2 * dim + (dim + 1) * (dim + 1000)

    shape, mlp = Shape(3, 224, 224, 1000), 8 * 512**2 + 5 * 512
    assert count_of("imagenet-vit-s16", shape) == vit(12, 384, 16) == 22_122_472
    assert count_of("imagenet-vmoe-s32", shape) == vit(8, 512, 32) + 51 * 512 + 2 * (7 * mlp + 8 * 512)


def test_positions_are_big_visions():
    rows, columns, dim = 3, 5, 16
    table_YXD = sincos_positions(rows, columns, dim).view(rows, columns, 4, 4)
    for y, x, at in itertools.product(range(rows), range(columns), range(4)):
        across, down = (place / 10_000 ** (at / 3) for place in (x, y))
        expected = [math.sin(across), math.cos(across), math.sin(down), math.cos(down)]
        assert table_YXD[y, x, :, at].tolist() == pytest.approx(expected, abs=1e-6)


def test_the_networks_start_as_their_sources_do():
    network = network_of("imagenet-vmoe-s32 model.dim=128 model.depth=2", Shape(3, 32, 32, 1000))
    logits = network.eval()(torch.randn(2, 3, 32, 32))
    torch.testing.assert_close(logits, torch.full((2, 1000), -math.log(1000)))
    dense, routed = network.blocks
    for weight, fans in (
        (dense.attn.qkv.weight, 256),
        (dense.mlp.fc1.weight, 640),
        (routed.mlp.experts.w2, 640),
    ):
        assert weight.std().item() == pytest.approx((2 / fans) ** 0.5, rel=0.02)
    assert routed.mlp.experts.dropout.rate == 0.2


def test_the_sigmoid_loss_is_summed_over_the_classes():
    logits, labels = torch.randn(6, 5), torch.arange(6) % 5
    task, one_hot = Classification(TrainConfig(steps=1, loss="sigmoid")), F.one_hot(labels).float()
    for given, shares in ((labels, one_hot), (0.3 * one_hot + 0.7 * one_hot.roll(1, 0),) * 2):
        expected = -(shares * F.logsigmoid(logits) + (1 - shares) * F.logsigmoid(-logits)).sum(1)
        torch.testing.assert_close(task.loss(lambda x: x, logits, given, labels), expected)
    metrics = task.metrics(lambda x: x, logits, labels, labels)
    torch.testing.assert_close(metrics["loss"], task.loss(lambda x: x, logits, labels, labels))
    torch.testing.assert_close(metrics["top_probability"], logits.amax(1).sigmoid())


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("imagenet")
    classes = [f"{split}/n0000000{number}" for split in ("train", "val") for number in range(4)]
    prepare("imagenet", folder / "shards", write_files(folder / "in", photos(classes, 8, 40)), say=len)
    return folder / "shards"


def losses(world, shards, more=""):
    keys = f"{SHRUNKEN} {more} data.shards={shards} data.workers=1 data.cutmix=1 data.erase=0.5"
    found = {}
    for name in RECIPES:
        sharded = [] if name == RECIPES[0] else [f"parallel.expert_ranks={world.size}"]
        path = trajectory(world, config_of(f"{name} {keys}", *sharded))
        found[name] = [[metrics["train/loss"], metrics["train/grad_norm"]] for metrics, _ in path[1:]]
    return found


def test_each_recipe_takes_the_same_steps_on_one_rank_and_on_two(shards):
    torch.testing.assert_close(
        run_ranks(2, losses, shards)[0], run_ranks(1, losses, shards)[0], rtol=1e-4, atol=0
    )


@pytest.mark.gpu
def test_each_recipe_compiled_on_a_gpu_takes_the_cpus_steps(shards):
    on_gpu = run_ranks(1, losses, shards, "train.compile=true", device="cuda")[0]
    torch.testing.assert_close(on_gpu, run_ranks(1, losses, shards)[0], rtol=0.02, atol=0)


def test_an_export_predicts_as_its_run_evaluated(shards, tmp_path):
    def succeeded(*words):
        ended = run_job(list(map(str, words)))
        assert not any(ended.codes), ended.err
        return ended.out

    keys = [*SHRUNKEN.split(), f"data.shards={shards}", "train.batch_size=16", f"run.dir={tmp_path}/run"]
    succeeded("train", "imagenet-vmoe-s32", *keys, "optim.lr=0.1", "model.depth=2")
    succeeded("export", tmp_path / "run", "--out", tmp_path / "export")
    loss = json.loads((tmp_path / "run/metrics.jsonl").read_text().splitlines()[-1])["eval/loss"]
    terms = []
    for line in succeeded("predict", tmp_path / "export", shards.parent / "in/val", "--top", 4).splitlines():
        row = json.loads(line)
        shares = [
            top["probability"] if top["class"] in row["image"] else 1 - top["probability"]
            for top in row["top"]
        ]
        terms.append(-sum(map(math.log, shares)))
    # These are PNG files, which the shards hold as JPEG.
    assert len(terms) == 32 and sum(terms) / 32 == pytest.approx(loss, rel=0.01)

"""Multi-label, frozen, weighted and timm runs: each layout takes the plain step, and a resume is exact."""

import itertools
import re
from unittest.mock import patch

import numpy as np
import pytest
import torch
from torch.nn import functional as F

from pmoe import noise
from pmoe.data.augment import Augment
from pmoe.data.loading.dataset import open_dataset
from pmoe.data.loading.selection import without
from pmoe.engine.checkpoints.checkpoint import shape_of
from pmoe.engine.config.recipe import load_recipe
from pmoe.engine.parallel import buckets
from pmoe.engine.training import job
from pmoe.engine.training.fine_tuning import freeze, learning_rate_scales
from pmoe.engine.training.trainer import Trainer
from pmoe.errors import UserError
from pmoe.models.networks.build import Shape, build
from pmoe.models.step import Step
from tests.data.samples import ATTRIBUTES, dataset, steps, write_shards
from tests.engine.test_parity import config_of, trajectory
from tests.launch.runs import recipe, stored
from tests.models.cases import run
from tests.ranks import run_ranks

DROPS = "model.drop_path=0.3 model.options.drop_rate=0.2"
CASES = {
    "multi-label": "tiny-vit data.task=attributes train.class_weights=balanced "
    "train.label_smoothing=0.1 data.mixup=0.2",
    "frozen": "tiny-vit train.freeze=patch_embed,blocks.0,*.experts.w1 train.unfreeze=*.norm1 "
    "optim.lr_scales=head=3,*.bias=2 optim.layer_decay=0.5 train.class_weights=1=4 data.balance=true",
    "frozen experts": "tiny-wrn data.pad_to=16 moe.patch=2 train.freeze=* train.unfreeze=head,*.router",
    "timm ViT": f"tiny-vit model.kind=timm:test_vit model.options.depth=2 {DROPS} "
    "model.options.attn_drop_rate=0.2 model.options.proj_drop_rate=0.2",
    "timm ResNet": f"tiny-vit model.kind=timm:test_resnet moe.experts=0 {DROPS} "
    "model.options.zero_init_last=false",
}
CLASSES = 3


@pytest.fixture(scope="module")
def shards(tmp_path_factory):
    folder = tmp_path_factory.mktemp("shards")
    marks = np.random.default_rng(0).random((64, len(ATTRIBUTES))) < 0.3
    write_shards(folder, [40, 24], (3, 16, 16), CLASSES, marks)
    return folder


def line_of(case, shards, ranks, zero):
    sharded = f"parallel.expert_ranks={ranks}" if "experts=0" not in CASES[case] else ""
    return f"{CASES[case]} data.shards={shards} parallel.zero={zero} {sharded}"


def steps_and_resumes(world, shards, folder):
    paths = {}
    for case, zero in itertools.product(CASES, range(3)):
        line = line_of(case, shards, world.size, zero)
        paths[case, zero] = trajectory(world, config_of(line), steps=2)
        for name, stop in (("unbroken", "null"), ("broken", 1), ("broken", "null")):
            keys = (
                "optim.name=adamw",
                "optim.lr=1e-3",
                "train.steps=2",
                "log.loggers=jsonl",
                f"train.stop_at={stop}",
            )
            job.train(recipe(folder / f"{case} {zero} {name}", line, *keys), world, quiet=True)
    return paths


@pytest.fixture(scope="module", params=[1, 2], ids="{} ranks".format)
def done(request, shards, tmp_path_factory):
    folder = tmp_path_factory.mktemp("runs")
    return request.param, folder, run_ranks(request.param, steps_and_resumes, shards, folder)[0]


def is_frozen(case, name):
    if case == "frozen":
        return (name.startswith(("patch_embed.", "blocks.0.")) and ".norm1." not in name) or name.endswith(
            "experts.w1"
        )
    return case == "frozen experts" and not name.startswith("head.") and ".router." not in name


def scale_of(case, name):
    if case != "frozen":
        return 1
    # The embeddings, two blocks of which the last has the final norm, and the head.
    layer = (
        3
        if name.startswith("head")
        else 2
        if name.startswith(("blocks.1", "norm"))
        else 1
        if "blocks" in name
        else 0
    )
    return 0.5 ** (3 - layer) * (3 if name.startswith("head") else 1) * (2 if name.endswith(".bias") else 1)


def plain_loss(case, logits, targets, data):
    labels = torch.from_numpy(data.splits["train"].labels()).float()
    if case == "multi-label":
        weight = (1 - labels).sum(0) / labels.sum(0)
        return F.binary_cross_entropy_with_logits(logits, 0.9 * targets + 0.05, pos_weight=weight)
    losses = F.cross_entropy(logits, targets, reduction="none")
    if case == "frozen":
        return (losses * (1 + 3 * (targets == 1))).mean() / (1 + 3 * (labels == 1).float().mean())
    return losses.mean()


def plain_step(case, config, state, step):
    """One process, no DeepSpeed, and SGD by hand."""
    data = open_dataset(config.data, 0)
    network = build(config.model, config.moe, shape_of(data.info), 0)
    network.load_state_dict(state)
    if preprocessing := getattr(network, "preprocessing", None):
        data = data.preprocessed_as(
            data.info.model_copy(update={k: preprocessing[k] for k in ("mean", "std")})
        )
    for name, module in network.named_modules():
        if hasattr(module, "running_var") and is_frozen(case, f"{name}.weight"):
            module.training = False
    batch, seeds = next(data.train_batches(16, range(16), step)), noise.image_seeds(0, step, torch.arange(16))
    images, targets = Augment(config.data, data.info)(batch.images, batch.labels, seeds)
    logits, layers = run(network, images, Step(seeds, torch.tensor(float(step)), torch.tensor(step / 20)))
    loss = plain_loss(case, logits, targets, data) + sum(layer.aux_loss for layer in layers)
    loss.backward()
    with torch.no_grad():
        for name, p in network.named_parameters():
            decays = p.ndim > 1 + (".experts." in name) and name not in ("pos_embed", "cls_token")
            if not is_frozen(case, name):
                p -= (
                    config.optim.lr * scale_of(case, name) * (p.grad + config.optim.weight_decay * decays * p)
                )
    return loss.item(), dict(network.state_dict())


@pytest.mark.parametrize("zero", range(3))
@pytest.mark.parametrize("case", CASES)
def test_a_step_equals_one_plain_process(done, shards, case, zero):
    ranks, _, paths = done
    config = config_of(line_of(case, shards, ranks, zero))
    for step, ((_, before), (metrics, after)) in enumerate(itertools.pairwise(paths[case, zero])):
        loss, state = plain_step(case, config, before, step)
        assert metrics["train/loss"] == pytest.approx(loss, rel=1e-5)
        torch.testing.assert_close(after, state, rtol=1e-5, atol=1e-5)
        assert all(torch.equal(after[name], before[name]) for name in state if is_frozen(case, name))


@pytest.mark.parametrize("zero", range(3))
@pytest.mark.parametrize("case", CASES)
def test_a_resume_is_exact_and_frozen_weights_have_no_optimizer_state(done, case, zero):
    broken, unbroken = (stored(done[1] / f"{case} {zero} {name}", 2) for name in ("broken", "unbroken"))
    torch.testing.assert_close(broken, unbroken, rtol=0, atol=0)
    with_moments = [name.removeprefix("exp_avg/") for name in broken if name.startswith("exp_avg/")]
    assert with_moments and not any(is_frozen(case, name) for name in with_moments)


def bytes_sent(world, lines):
    """To average the gradients, in one step of each."""
    found = []
    for line in lines:
        config = config_of(line)
        data = open_dataset(config.data, 0)
        trainer = Trainer(config, data, world)
        batch = next(data.train_batches(16, trainer.rows, 0))
        with patch.object(buckets, "start_average", wraps=buckets.start_average) as averaging:
            trainer.step(batch)
        found.append(sum(call.args[0].nbytes for call in averaging.call_args_list))
    return found


def test_frozen_weights_cost_no_traffic():
    whole = "tiny-vit parallel.expert_ranks=1"
    frozen = [f"{whole} train.freeze=* train.unfreeze=head parallel.zero={zero}" for zero in range(3)]
    every, *heads = run_ranks(2, bytes_sent, [whole, *frozen])[0]
    assert every > 4 * 40_000 and all(4 * 330 <= head < 4 * 400 for head in heads)


def test_head_stands_for_a_timm_classifier_of_any_name():
    config = config_of(
        "tiny-vit model.kind=timm:test_resnet moe.experts=0 train.freeze=* train.unfreeze=head"
    )
    network = freeze(build(config.model, config.moe, Shape(1, 32, 32, 10), 0), config.train)
    assert [name for name, p in network.named_parameters() if p.requires_grad] == ["fc.weight", "fc.bias"]


def test_balanced_sampling_draws_classes_evenly_and_on_any_layout():
    data = dataset("digits", balance=True)
    threes = np.flatnonzero(data.splits["train"].labels() == 3)
    data.splits["train"] = without(data.splits["train"], np.isin(np.arange(4000), threes[5:]))
    batches = steps(data, 100, 50)
    counts = torch.cat([batch.labels for batch in batches]).bincount()
    assert counts.min() > 420 and counts.max() < 580
    assert len({i for batch in batches for i in batch.ids[batch.labels == 3].tolist()}) == 5
    assert torch.equal(steps(data, 100, 1, range(30, 60), start=37)[0].ids, batches[37].ids[30:60])


@pytest.mark.parametrize(
    ("typed", "patterns"),
    [
        ("blocks.[0-5]", ("blocks.[0-5]",)),
        ("*.attn, blocks.[0,2]", ("*.attn", "blocks.[0,2]")),
        ("['*.attn',blocks.[01]]", ("*.attn", "blocks.[01]")),
        ("[]", ()),
    ],
)
def test_patterns_are_read_as_they_are_typed(typed, patterns):
    assert load_recipe("tiny-vit", [f"train.freeze={typed}"]).train.freeze == patterns


@pytest.mark.parametrize("typed", ["head=10,*.router=0.5", "{head: 10, '*.router': 5e-1}"])
def test_factors_are_read_as_they_are_typed(typed):
    assert load_recipe("tiny-vit", [f"optim.lr_scales={typed}"]).optim.lr_scales == {
        "head": 10,
        "*.router": 0.5,
    }


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("tiny-vit train.freeze=attn", "did you mean '*.attn'"),
        ("tiny-vit train.freeze=stem", "this network has pos_embed, patch_embed, blocks.0"),
        ("tiny-vit train.freeze=*", "leaves nothing to train"),
        ("tiny-vit optim.lr_scales=haed=2", "optim.lr_scales: 'haed' matches no parameter"),
        ("tiny-wrn optim.layer_decay=0.5", "use optim.lr_scales"),
        ("tiny-vit train.redraw=0.5", "unless train.init names a dense model"),
    ],
)
def test_a_key_that_would_do_nothing_is_refused(line, message):
    with pytest.raises(UserError, match=re.escape(message)):
        config = config_of(line)
        network = freeze(build(config.model, config.moe, Shape(1, 32, 32, 10), 0), config.train)
        learning_rate_scales(network, config.optim)

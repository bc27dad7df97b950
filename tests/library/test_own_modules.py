"""What users' modules hold, and ours do not: integer buffers, frozen parts, other strides, and URLs."""

import pytest
import torch
from torch import nn

import pmoe
from tests.launch.runs import contents, losses, succeeded, the_message, train, trained
from tests.library.own import Tiny

HERE = "tests.library.test_own_modules"


class Awkward(Tiny):
    def __init__(self, weights=""):
        super().__init__()
        assert not weights or weights.endswith("/w.pt") or "hunter2" in weights
        self.mix = nn.Conv2d(2, 2, 3, padding=1).to(memory_format=torch.channels_last)
        self.norm = nn.BatchNorm2d(1).eval().requires_grad_(False)
        self.register_buffer("order", torch.arange(32).flip(0) * 7 % 32)
        self.mlp.experts.requires_grad_(False)

    def forward(self, images):
        return super().forward(self.mix(self.norm(images[..., self.order]).expand(-1, 2, -1, -1))[:, :1])


def test_an_awkward_network_trains_as_on_one_rank_and_keeps_what_is_not_trained(tmp_path):
    keys = f"model.kind={HERE}:Awkward", "train.ema=0.9", "train.steps=12"
    trained(tmp_path / "one", *keys)
    trained(tmp_path / "two", *keys, "parallel.zero=2", ranks=2)
    assert losses(tmp_path / "two") == pytest.approx(losses(tmp_path / "one"), abs=1e-5)
    one, two = (pmoe.load(tmp_path / name, trust_code=True) for name in ("one", "two"))
    assert torch.equal(two.order, Awkward().order)
    assert not two.norm.running_mean.any()
    assert torch.equal(two.mlp.experts.w1, one.mlp.experts.w1)


def test_a_url_in_a_users_key_is_stored_without_its_credentials_and_resumes(tmp_path):
    keys = (
        f"model.kind={HERE}:Awkward",
        "model.options.weights=https://u:hunter2@127.0.0.1/w.pt?token=hunter2",
    )
    trained(tmp_path / "run", *keys, "train.stop_at=2")
    trained(tmp_path / "run", *keys)
    succeeded("export", tmp_path / "run", "--out", tmp_path / "export", "--trust-code")
    assert b"https://127.0.0.1/w.pt" in (tmp_path / "export/config.json").read_bytes()
    assert [path.name for path, data in contents(tmp_path).items() if b"hunter2" in data] == []


class Summed(pmoe.Classification):
    def loss(self, model, images, targets, seeds):
        return super().loss(model, images, targets, seeds).sum()


class WithWeights(pmoe.Classification):
    def phases(self, model):
        return [pmoe.Phase([*model.parameters(), nn.Parameter(torch.ones(1))], self.loss)]


@pytest.mark.parametrize(
    ("task", "message"), [("Summed", "one value an image"), ("WithWeights", "into the model")]
)
def test_a_task_that_could_not_be_trained_as_it_says_is_refused(tmp_path, task, message):
    assert message in the_message(train(tmp_path, f"task.kind={HERE}:{task}"))

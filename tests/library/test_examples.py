"""The examples do what they say."""

import csv
import os
import subprocess
import sys
from pathlib import Path

import torch

import pmoe
from examples.flow_matching import sample
from pmoe.data.digits import embedded_digits
from tests.jobs import free_port
from tests.launch.runs import succeeded

EXAMPLES = Path(__file__).parents[2] / "examples"


def test_the_plain_loop_learns_under_torchrun_and_never_imports_deepspeed(tmp_path):
    (tmp_path / "deepspeed.py").write_text("import os; os._exit(9)")
    meeting = ["--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", *meeting]
    env = os.environ | {"PYTHONPATH": str(tmp_path), "CUDA_VISIBLE_DEVICES": ""}
    done = subprocess.run(
        [*command, EXAMPLES / "plain_loop.py", tmp_path / "vit.pt"], env=env, capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    # Chance is ln 10, or 2.3.
    assert float(done.stdout.split()[-1]) < 1.6
    experts = torch.load(tmp_path / "vit.pt")["blocks.1.mlp.experts.w1"]
    assert len(experts.sum((1, 2)).unique()) == 4


def test_the_cosine_router_is_compared_with_ours_in_a_sweep(tmp_path):
    succeeded(
        "sweep",
        EXAMPLES / "cosine_router.yaml",
        "train.steps=40",
        "study.seeds=1",
        "--out",
        tmp_path,
        "--jobs",
        1,
    )
    ours, cosine = csv.DictReader((tmp_path / "summary.csv").read_text().splitlines())
    assert (ours["model"], cosine["model"]) == ("expert-choice", "cosine")
    assert ours["loss"] != cosine["loss"]
    assert min(float(row["accuracy"]) for row in (ours, cosine)) > 0.2
    assert (
        pmoe.load(next(tmp_path.glob("runs/cosine*")), trust_code=True).blocks[1].mlp.config.sharpness == 10
    )


def test_flow_matching_on_two_ranks_draws_the_digits_that_are_asked_for(tmp_path):
    succeeded("train", EXAMPLES / "flow_matching.yaml", "train.steps=150", f"run.dir={tmp_path}", ranks=2)
    torch.manual_seed(0)
    asked = torch.arange(200) % 10
    drawn = sample(pmoe.load(tmp_path, trust_code=True), asked).flatten(1)
    real, held_out = (embedded_digits()[1][split].rows for split in ("train", "test"))
    pixels = torch.tensor(real.images).flatten(1) / 255
    distance, nearest = torch.cdist(drawn, pixels).min(1)
    assert (torch.tensor(real.labels)[nearest] == asked).float().mean() > 0.7
    # About as near to a real digit as other real ones are, and not one picture for each class.
    assert (
        distance.mean()
        < 1.2 * torch.cdist(torch.tensor(held_out.images).flatten(1) / 255, pixels).min(1)[0].mean()
    )
    assert len(nearest.unique()) > 50

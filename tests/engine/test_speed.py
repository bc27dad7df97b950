import json

import pytest
import torch

from pmoe.data.info import DataInfo
from pmoe.engine.config.recipe import load_recipe
from pmoe.engine.monitoring import metrics
from pmoe.engine.training.flops import flops_per_image
from pmoe.engine.training.job import train
from tests.ranks import run_ranks


@pytest.mark.parametrize(("recipe", "multiply_adds"), [("wrn", 3986e6), ("wrn-pmoe", 3110e6)])
def test_counted_flops_are_three_times_the_papers_forward_pass(recipe, multiply_adds):
    info = DataInfo(channels=3, height=64, width=64, classes=["no", "yes"], mean=[0] * 3, std=[1] * 3)
    flops = flops_per_image(load_recipe(f"celeba-smiling-{recipe}"), info)
    assert flops == pytest.approx(6 * multiply_adds, rel=0.002)


def traced_run(world, folder):
    keys = [f"run.dir={folder}", "train.steps=3", "log.profile=2", "log.peak_tflops=0.1"]
    train(load_recipe("tiny-vit", keys), world, quiet=True)


def test_a_run_logs_data_wait_and_mfu_and_traces_its_phases(tmp_path):
    run_ranks(2, traced_run, tmp_path)
    names = {event.get("name") for event in json.loads((tmp_path / "trace.json").read_text())["traceEvents"]}
    phases = ("data", "routing", "all_to_all", "experts", "gradient_reduction", "optimizer")
    assert {f"pmoe.{phase}" for phase in phases} <= names
    info = DataInfo(channels=1, height=32, width=32, classes=list("0123456789"), mean=[0], std=[1])
    flops = flops_per_image(load_recipe("tiny-vit"), info)
    for line in metrics.read(tmp_path):
        assert line["perf/mfu"] == pytest.approx(line["perf/images_per_s"] * flops / 2e11)
        assert 0 < line["perf/data_wait_ms"] < line["perf/step_ms"]


def worst_matmul_error(world):
    errors = []
    for batch, rows, inner, columns in [
        (1, 1, 512, 512),
        (1, 512, 512, 512),
        (8, 37, 192, 96),
        (3, 2048, 17, 5),
    ]:
        a, b = torch.randn(batch, rows, inner), torch.randn(batch, inner, columns)
        exact = a.double() @ b.double()
        errors += [
            ((product - exact).norm() / exact.norm()).item() for product in (a @ b, a.mT.contiguous().mT @ b)
        ]
        errors.append(((a[0] @ b[0] - exact[0]).norm() / exact[0].norm()).item())
    return max(errors)


def test_the_faster_matmul_is_still_fp32():
    assert run_ranks(1, worst_matmul_error)[0] < 1e-6

import json
from unittest.mock import patch

import pytest
import torch

from pmoe.data.info import DataInfo
from pmoe.engine.config.recipe import load_recipe
from pmoe.engine.monitoring import metrics
from pmoe.engine.training.classification import Classification
from pmoe.engine.training.flops import flops_per_image
from pmoe.engine.training.job import train
from pmoe.models.networks.build import Shape, build
from pmoe.models.ops.bf16 import multiply_bf16_in_fp32
from tests.ranks import run_ranks


@pytest.mark.parametrize(("recipe", "multiply_adds"), [("wrn", 3986e6), ("wrn-pmoe", 3110e6)])
def test_counted_flops_are_three_times_the_papers_forward_pass(recipe, multiply_adds):
    info = DataInfo(channels=3, height=64, width=64, classes=["no", "yes"], mean=[0] * 3, std=[1] * 3)
    flops = flops_per_image(load_recipe(f"celeba-smiling-{recipe}"), info)
    assert flops == pytest.approx(6 * multiply_adds, rel=0.002)


def traced_run(world, folder):
    keys = [
        f"run.dir={folder}",
        "train.steps=3",
        "log.profile=2",
        "log.peak_tflops=0.1",
        "parallel.expert_ranks=2",
    ]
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


def bf16_results(world):
    def results():
        torch.manual_seed(0)
        config = load_recipe("tiny-vit")
        network = build(config.model, config.moe, Shape(1, 32, 32, 10), 0)
        with torch.autocast("cpu", torch.bfloat16):
            logits = network(torch.randn(4, 1, 32, 32))
        x, total = torch.randn(2, 8, 8).bfloat16(), torch.ones(2, 8, 8).bfloat16()
        return [
            logits,
            total.baddbmm_(x, x),
            *torch.autograd.grad(logits.sum(), network.patch_embed.proj.weight),
        ]

    stock = results()
    with patch.object(torch.ops.mkldnn, "_is_mkldnn_bf16_supported", lambda: False):
        multiply_bf16_in_fp32()
    return stock, results()


def test_bf16_matmuls_by_way_of_fp32_give_what_torchs_do():
    for stock, ours in zip(*run_ranks(1, bf16_results)[0], strict=True):
        assert ours.dtype == stock.dtype and (ours - stock).norm() < 0.05 * stock.norm()


def precisions_of_evaluations(world, folder):
    seen, metrics_of = [], Classification.metrics

    def noting(*args):
        seen.append(torch.is_autocast_enabled("cpu"))
        return metrics_of(*args)

    keys = [
        f"run.dir={folder}",
        "train.steps=3",
        "eval.every=1",
        "train.precision=bf16",
        "data.test_samples=10",
    ]
    with patch.object(Classification, "metrics", noting):
        train(load_recipe("tiny-vit", keys), world, quiet=True)
    return seen


def test_evaluation_is_at_the_training_precision_but_for_the_closing_one(tmp_path):
    assert run_ranks(1, precisions_of_evaluations, tmp_path) == [[True, True, False]]

import base64
import re

import pytest
import torch
from tensorboard.backend.event_processing.event_accumulator import EventAccumulator
from torch.nn import functional as F

from pmoe.engine.checkpoints.stored import open_run
from pmoe.engine.monitoring import metrics
from pmoe.errors import UserError
from pmoe.studies.report import figures
from pmoe.studies.report.page import write_report
from pmoe.studies.routing import ObservedRouting, hit_rates, observe
from pmoe.studies.trained import Subset, Trained
from tests.data.samples import write_shards

TEST_SPLIT = ["Overall", "By class", "Confusion matrix", "Worst mistakes"]
CPU = torch.device("cpu")


@pytest.fixture(scope="module")
def collage(runs):
    run = Trained(open_run(runs / "collage"), CPU)
    return run, *(observe(run, run.sample(split, 200))["moe"] for split in ("train", "test"))


def test_hit_rates_equal_a_count_by_hand(collage):
    run, train, test = collage
    images, labels, boxes, _ = test.sample
    scores = F.unfold(images / 255, 28, stride=28).mT @ run.network.moe.router.weight.T
    keys = boxes[:, 0] // 28 * 4 + boxes[:, 1] // 28
    ahead = (scores > scores[torch.arange(200), keys][:, None]).sum(1)
    # The first expert is class 1's, by the sign of its output.
    for hits, label in zip(hit_rates(train, test), (0, 1), strict=True):
        own = ahead[labels == label]
        found = [(own < 2).any(1), own[:, 1 - label] < 1, own[:, 1 - label] < 4]
        assert tuple(hits) == pytest.approx(
            (label, 100, 1 - label, *(float(f.float().mean()) for f in found))
        )
        assert hits.top4 > 0.85
    assert all(hits.top4 < 0.4 for hits in hit_rates(train, test, by_chance=True))


def test_a_key_cell_covers_the_patches_that_it_meets():
    sample = Subset(
        torch.zeros(1, 1, 32, 32), torch.zeros(1), torch.tensor([[0, 16, 16, 32]]), torch.zeros(1)
    )
    covered = {
        grid: ObservedRouting(sample, grid, None, None).key_patches().int() for grid in [(2, 4), (3, 3)]
    }
    assert covered[2, 4].tolist() == [[0, 0, 1, 1, 0, 0, 0, 0]]
    assert covered[3, 3].tolist() == [[0, 1, 1, 0, 1, 1, 0, 0, 0]]


def test_the_overlay_lights_the_patches_that_the_expert_took(collage):
    _, _, test = collage
    # The first image is of class 0, so it is the first row; the second panel is expert 0's.
    pixels = figures.patches_taken(test, ["0", "1"]).axes[1].images[0].get_array()
    tinted = (pixels[..., 0] > pixels[..., 2])[14::28, 14::28]
    assert tinted.flatten().tolist() == (test.gate_BNE[0, :, 0] > 0).tolist()
    assert tinted.sum() == 2


def test_the_mean_map_lies_over_the_mean_image_by_rows_and_columns():
    gate_BNE = torch.zeros(2, 8, 2)
    gate_BNE[0, 6, 0], gate_BNE[1, 6, 0], gate_BNE[1, 1, 1] = 0.5, 1, 0.5
    images = torch.tensor([0, 102], dtype=torch.uint8).view(2, 1, 1, 1).expand(2, 1, 8, 16)
    panels = figures.mean_map(ObservedRouting(Subset(images, None, None, None), (2, 4), gate_BNE, None)).axes
    (mean, all_experts), (_, second) = panels[1].images, panels[3].images
    assert mean.get_array().mean() == pytest.approx(0.2)
    assert all_experts.get_array().tolist() == [[0, 0.25, 0, 0], [0, 0, 0.75, 0]]
    assert second.get_array().tolist() == [[0, 0.25, 0, 0], [0, 0, 0, 0]]
    assert second.get_extent() == mean.get_extent()


def test_a_class_token_is_no_patch_and_a_class_shares_out_its_gates(runs):
    run = Trained(open_run(runs / "vit"), CPU)
    (routing,) = observe(run, run.sample("test", 40)).values()
    assert (routing.grid, routing.gate_BNE.shape) == ((4, 4), (40, 16, 4))
    threes = routing.gate_BNE[routing.sample.labels_B == 3]
    assert torch.allclose(routing.by_class(10)[3], threes.sum((0, 1)) / threes.sum())


def test_each_class_of_collages_goes_to_its_own_expert(collage):
    shares = collage[2].by_class(2)
    assert min(shares[0, 1], shares[1, 0]) > 0.95


def test_the_page_stands_alone_and_tensorboard_has_its_figures(runs, tmp_path):
    run = Trained(open_run(runs / "collage"), CPU)
    names = ["<script>alert(1)</script>", r"$\nonsense$ 猫"]
    run.dataset.info = run.dataset.info.model_copy(update={"classes": names})
    page = write_report(run, tmp_path, 50).read_text("utf-8")
    routing = ["Patches taken", "Where the experts look", "Key patch", "Class by expert", "Expert use"]
    titles = ["Curves", *TEST_SPLIT, *routing]
    assert re.findall("<h3>(.*?)</h3>", page) == titles
    assert f"{metrics.read(run.path)[-1]['eval/accuracy']:.2%} of 200" in page
    assert "<script" not in page
    assert "&lt;script&gt;" in page
    assert all(link.startswith("data:") for link in re.findall('(?:src|href)="(.*?)"', page))
    drawings = [base64.b64decode(data).decode() for data in re.findall('svg\\+xml;base64,(.*?)"', page)]
    assert names[1] in drawings[1] and names[1] in drawings[5]
    tags = EventAccumulator(str(tmp_path / "tb")).Reload().Tags()["images"]
    assert [tag.split("/")[1] for tag in tags] == [
        title for title in titles if title not in ("Overall", "By class", "Key patch")
    ]


def test_a_dense_run_has_no_routing(runs, tmp_path):
    page = write_report(Trained(open_run(runs / "dense"), CPU), tmp_path, 10).read_text("utf-8")
    assert re.findall("<h3>(.*?)</h3>", page) == ["Curves", *TEST_SPLIT]


def test_other_data_than_the_runs_is_refused(runs, tmp_path):
    write_shards(tmp_path, [80], (1, 28, 28))
    with pytest.raises(UserError, match="is not the data"):
        Trained(open_run(runs / "dense", overrides={"data.shards": str(tmp_path)}), CPU)

import csv
import shlex
import time

import pytest
import torch
from torch.profiler import record_function

from pmoe.engine.config.recipe import load_recipe
from pmoe.engine.monitoring import profiling
from pmoe.errors import UserError
from pmoe.launch import cli, scale_command
from pmoe.studies.scaling.points import plan
from tests.ranks import run_ranks


def command(world, argv):
    args = cli.parse(argv)
    args.run(args)


def test_a_study_measures_local_points_and_merges_those_of_its_job_scripts(tmp_path, monkeypatch):
    def start_ranks(ranks, argv):
        started.append(ranks)
        run_ranks(ranks, command, argv)

    def rows(name):
        return list(csv.DictReader((out / name).read_text().splitlines()))

    started, out = [], tmp_path / "a study; $HOME"
    monkeypatch.setattr(scale_command, "start_ranks", start_ranks)
    argv = ["scale", "tiny-vit", "--ranks", "1,2", "--expert-ranks", "2", "--node-ranks", "1", "--steps", "2"]
    argv += ["--out", str(out)]
    command(None, argv)
    assert {row["ranks"] for row in rows("scaling.csv")} == {"1"}

    *header, last = (out / "2-ranks.sbatch").read_text().splitlines()
    assert "#SBATCH --cpus-per-task=8" in header
    launch = shlex.split(last)
    assert launch[:2] == ["srun", "pmoe"]
    run_ranks(2, command, launch[2:])
    command(None, argv)
    assert started == [1]
    table = {(row["mode"], row["series"], row["ranks"]): row for row in rows("scaling.csv")}
    assert len(table) == 8
    one, two = (table["weak", "4 experts over 2", ranks] for ranks in "12")
    assert (one["batch"], two["batch"], table["strong", "dense", "2"]["batch"]) == ("32", "64", "32")
    assert float(two["efficiency"]) == pytest.approx(float(one["step_ms"]) / float(two["step_ms"]))
    # 32 images of 16 patches of 32 floats, four times.
    assert (float(one["all_to_all_mb"]), float(two["all_to_all_mb"])) == (0, 4 * 32 * 16 * 32 * 4 / 1e6)
    assert all(float(two[f"{phase}_ms"]) > 0 for phase in profiling.PHASES)
    assert float(table["weak", "dense", "2"]["experts_ms"]) == 0
    assert [row["ranks"] for row in rows("projection.csv")][-1] == "1024"
    for name in ("scaling", "phases", "projection"):
        assert (out / f"{name}.png").read_bytes().startswith(b"\x89PNG")


def test_an_impossible_point_is_refused_before_any_is_run():
    with pytest.raises(UserError, match=r"train\.batch_size=32 cannot be split over 1, 3 ranks"):
        plan(load_recipe("tiny-vit"), [1, 3], None, None, 4)


@pytest.mark.parametrize(
    ("recipe", "name"),
    [("tiny-vit", "661f22484793"), ("cifar10-vit-top-k", "d0fb974c891e"), ("demo", "c1b705a85fdb")],
)
def test_points_keep_the_names_that_version_1_gave_them(tmp_path, recipe, name):
    assert plan(load_recipe(recipe), [1, 2], None, None, 2)[-1].file(tmp_path).name == f"2-ranks-{name}.json"


def test_backward_time_goes_to_the_phase_of_its_forward():
    class SlowBackward(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x.clone())
        backward = staticmethod(lambda ctx, grad: time.sleep(0.05) or grad)

    device, x = torch.device("cpu"), torch.ones(3, requires_grad=True)
    with profiling.profiler(device) as profile:
        with record_function("pmoe.routing"):
            y = SlowBackward.apply(x * 2)
        (y * 3).sum().backward()
    assert profiling.milliseconds(profile, device)["routing"] >= 50

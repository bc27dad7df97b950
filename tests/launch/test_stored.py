"""A figure comes from the model and the data that it claims."""

import json
import shutil

import pytest

import pmoe
from pmoe.data.shards.prepare import prepare
from pmoe.engine.checkpoints import checkpoint
from pmoe.engine.checkpoints.export import export
from pmoe.engine.checkpoints.stored import open_run
from pmoe.engine.config.recipe import parse_overrides
from pmoe.errors import UserError
from tests.data.samples import dataset, encoded, files_by_split, noise, photos, write_files
from tests.launch.runs import contents, endless, in_folder, refused, saved_steps, succeeded, trained

KEYS = "data.shards=shards", "data.test_samples=null"


def prepared(folder, name="shards", **options):
    shutil.rmtree(folder / name, ignore_errors=True)
    prepare("folder", folder / name, folder / "photos", **{"size": 32} | options)


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A run on relative paths, as the README has them."""
    folder = tmp_path_factory.mktemp("project")
    write_files(folder / "photos", photos("ab", 40))
    prepared(folder)
    trained("runs/a", *KEYS, "train.stop_at=2", ranks=[in_folder(folder)])
    return folder


def test_other_data_at_the_run_s_own_path_is_refused(project, tmp_path):
    shutil.copytree(project / "photos", tmp_path / "photos")
    prepared(tmp_path)
    trained(run := tmp_path / "run", *KEYS, ranks=[in_folder(tmp_path)])
    write_files(tmp_path / "photos", {"a/new.png": encoded(noise(8, 8, 3))})
    prepared(tmp_path)
    before = contents(run)
    for words in (["eval"], ["eval", f"data.shards={tmp_path}/./shards/"], ["report"], ["hessian"]):
        assert "is not the data that" in refused(words[0], run, *words[1:])
    assert contents(run) == before
    assert (
        succeeded("eval", run, f"data.shards={project}/shards").out
        == succeeded("eval", run, f"data.shards={project}/shards/manifest.json").out
    )


def test_other_data_is_named_and_loses_the_images_that_were_trained_on(project):
    prepared(project, "halved", test=0.5)
    ended = succeeded("eval", project / "runs/a", f"data.shards={project}/halved", ranks=2)
    own, other = (files_by_split(project / name) for name in ("shards", "halved"))
    result, unseen = json.loads(ended.out), other["test"].keys() - own["train"].keys()
    assert (result["data"], result["count"]) == (f"{project}/halved", len(unseen))
    assert f"{len(other['test']) - len(unseen)} images that the run was trained on are left out" in ended.err


def test_other_data_of_another_size_is_refused_with_the_size_that_works(project):
    prepared(project, "large", size=48)
    assert "prepare it with --size 32" in refused("eval", project / "runs/a", f"data.shards={project}/large")
    prepared(project, "large", size=32, encoding="jpg")
    succeeded("eval", project / "runs/a", f"data.shards={project}/large")


@pytest.mark.parametrize(
    "override",
    [
        *("data.validation=20", "data.resize=128", "data.samples=20", "data.task=collage", "run.seed=1"),
        *("moe.temperature=9.0", "moe.capacity=1", "moe.router=mixture", "model.heads=1", "train.ema=0.5"),
    ],
)
def test_an_override_that_would_change_the_model_or_its_splits_is_refused_by_name(project, override):
    overrides = parse_overrides([override])
    with pytest.raises(UserError, match=f"cannot be used with .*{override} "):
        open_run(project / "runs/a", overrides=overrides)


def test_training_images_are_never_scored_as_validation(project):
    words = "eval", project / "runs/a", "--split", "validation"
    assert "with data.validation=20 (it was 0)" in refused(*words, "data.validation=20")
    assert "no validation split" in refused(*words)


def test_overrides_made_for_evaluation_are_taken(project):
    plain, roomy = (
        json.loads(succeeded("eval", project / "runs/a", *keys).out)
        for keys in ([], ["moe.eval_capacity_factor=4", "train.batch_size=64", "data.flip=false"])
    )
    assert plain["count"] == roomy["count"] == dataset(project / "shards").counts["test"]
    assert plain["loss"] != roomy["loss"]


def test_a_copy_of_a_run_goes_on_from_any_folder_and_leaves_the_original(project, tmp_path):
    before = contents(project)
    copy = shutil.copytree(project / "runs/a", tmp_path / "b")
    shutil.copy(copy / "config.yaml", copy / "longer.yaml")
    for folder, name, steps in ((project, "longer.yaml", 6), (tmp_path, "config.yaml", 8)):
        keys = "train.stop_at=null", f"train.steps={steps}"
        succeeded("train", copy / name, *keys, ranks=[in_folder(folder)])
    assert saved_steps(copy) == [2, 6, 8]
    assert contents(project) == before
    succeeded("eval", checkpoint.folder_of(copy, 6), ranks=[in_folder(copy)])


def test_best_is_never_ignored(tmp_path):
    trained(tmp_path / "run", "data.validation=20")
    for command in (["export", "--out", tmp_path / "export"], ["eval"], ["predict", "x.png"]):
        words = [command[0], checkpoint.folder_of(tmp_path / "run", 4), *command[1:], "--best"]
        assert "--best has no choice" in refused(*words)
    assert not (tmp_path / "export").exists()


def test_a_run_is_read_beside_a_job_that_keeps_one_checkpoint(tmp_path):
    keys = "checkpoint.every=1", "checkpoint.keep=1", "data.validation=20", "eval.every=3"
    with endless(run := tmp_path / "run", *keys, ranks=1) as job:
        job.until_steps(6)
        pinned = checkpoint.find(run)
        for best in (False, True) * 4:
            export(run, tmp_path / "export", best)
            pmoe.load(run, best=best)
        succeeded("eval", run, ranks=2)
        pinned.verify()
        path, begun = pinned.path, job.steps_begun()
        del pinned
        job.until_steps(begun + 5)
        assert not path.exists()

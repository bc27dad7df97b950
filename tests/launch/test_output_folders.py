"""No command overwrites or extends what it did not make, on any file system."""

import errno
import fcntl
import os
import shutil
import signal
from pathlib import Path

import psutil
import pytest

from pmoe import folders
from pmoe.data.shards import converting
from pmoe.data.shards import prepare as preparing
from pmoe.data.shards.index import index
from pmoe.errors import UserError
from tests.data.samples import encoded, noise, photos, write_files, write_tar
from tests.jobs import Job, Rank, run_job, wait_for
from tests.launch.runs import QUICK, contents, refused, saved_steps, succeeded, the_message, train, trained

COMMANDS = {
    "train": ("run", f"train tiny-vit {' '.join(QUICK)} run.dir=OUT"),
    "check": ("run", f"check tiny-vit {' '.join(QUICK)} run.dir=OUT"),
    "prepare": ("shards", "data prepare digits --out OUT"),
    "index": ("shards", "data index --train HERE/0.tar --out OUT"),
    "export": ("export", "export HERE/run --out OUT"),
    "sweep": ("sweep", "sweep collage data.shards=digits --out OUT"),
    "scale": ("scaling-study", "scale tiny-vit --ranks 1 --out OUT"),
    "scale --measure": ("", "scale tiny-vit --ranks 1 --measure --out OUT"),
    "report": ("report", "report HERE/run --out OUT"),
    "hessian": ("hessian", "hessian HERE/run --out OUT"),
}
THEIRS = [
    *("results.csv", "runs/a/config.yaml", "points/1.json", "report.html", "hessian.json", "config.yaml"),
    *("train-000000.index", "model.safetensors", ".partial-notes/a", "checkpoints/step-1/model.pt"),
]


@pytest.fixture(scope="module")
def here(tmp_path_factory):
    folder = tmp_path_factory.mktemp("inputs")
    trained(folder / "run")
    write_tar(folder / "0.tar", {"0.png": encoded(noise(4, 4)), "0.cls": b"0"})
    return folder


def words(command, here, out):
    return [word.replace("HERE", str(here)).replace("OUT", str(out)) for word in COMMANDS[command][1].split()]


def everything(folder):
    return contents(folder), sorted(folder.rglob("*"))


@pytest.mark.parametrize("command", COMMANDS)
def test_someone_else_s_folder_is_left_as_it_is(here, tmp_path, command):
    before = everything(write_files(tmp_path, dict.fromkeys(THEIRS, "mine")))
    assert "already holds" in refused(*words(command, here, tmp_path))
    assert everything(tmp_path) == before


@pytest.mark.parametrize("command", [name for name, (kind, _) in COMMANDS.items() if kind])
def test_a_folder_that_is_in_use_is_left_as_it_is(here, tmp_path, command):
    kind = COMMANDS[command][0]
    with folders.claim(tmp_path, folders.Output(kind)):
        before = everything(write_files(tmp_path, {f"{folders.STAGING}/0.tar": "under way"}))
        assert "another job is running" in refused(*words(command, here, tmp_path))
        assert everything(tmp_path) == before


@pytest.mark.parametrize("command", ["prepare", "export", "sweep", "report"])
def test_another_run_s_folder_is_no_output_folder(here, tmp_path, command):
    before = everything(other := shutil.copytree(here / "run", tmp_path / "other"))
    assert "choose a new or empty folder" in refused(*words(command, here, other))
    assert everything(other) == before


def test_index_writes_beside_its_shards_but_replaces_nothing(here, tmp_path):
    shard = shutil.copy(here / "0.tar", tmp_path)
    before = everything(write_files(tmp_path, {"train-000000.index": "another tool's"}))
    with pytest.raises(UserError, match=r"already holds train-000000\.index"):
        index({"train": [shard]}, tmp_path)
    assert everything(tmp_path) == before


def test_a_user_s_file_among_ours_is_not_replaced(here, tmp_path):
    run = shutil.copytree(here / "run", tmp_path / "run")
    succeeded("export", run, "--out", tmp_path / "export")
    before = everything(write_files(tmp_path, {"run/report.html": "mine", "export/README.md": "mine"}))
    succeeded("export", run, "--out", tmp_path / "export")
    assert "report.html, which would be lost" in refused("report", run)
    assert everything(tmp_path) == before


def test_a_report_with_no_marker_is_written_again(here, tmp_path):
    for _ in range(2):
        succeeded("report", here / "run", "--out", tmp_path, "--images", 2)
        (tmp_path / ".pmoe-report").unlink(missing_ok=True)
    assert len(list(tmp_path.glob("tb/*"))) == 2


def test_a_refusal_leaves_no_new_folder(tmp_path):
    with pytest.raises(UserError, match="check --source"):
        preparing.prepare("folder", tmp_path / "a/b/c", tmp_path / "missing")
    assert "training images" in the_message(train(tmp_path / "a/run", "train.batch_size=8000"))
    assert not list(tmp_path.iterdir())


def hang_in_the_workers():
    converting.encode = lambda *_: signal.pause()


def test_a_killed_prepare_takes_its_workers_along_and_frees_its_folder(tmp_path):
    write_files(tmp_path / "in", photos("ab", 10))
    command = [
        "data",
        "prepare",
        "folder",
        "--source",
        tmp_path / "in",
        "--out",
        tmp_path / "out",
        "--workers",
        2,
    ]
    with Job(command, [Rank(before=hang_in_the_workers)]) as job:
        parent = psutil.Process(job.processes[0].pid)
        job.until(lambda: len(list(tmp_path.rglob("*.images"))) == 2)
        workers, before = parent.children(), everything(tmp_path)
        assert "another job is running" in refused(*command)
        assert everything(tmp_path) == before and len(workers) == 2
        job.signal(0, signal.SIGKILL)

        def ended(worker):
            try:
                return worker.status() == psutil.STATUS_ZOMBIE
            except psutil.NoSuchProcess:
                return True

        wait_for(lambda: all(map(ended, workers)), lambda: "SIGKILL")
    succeeded(*command)
    assert not list((tmp_path / "out").glob(".*"))


def fail(number):
    raise OSError(number, os.strerror(number))


def without_flock():
    fcntl.flock = lambda *_: fail(errno.ENOSYS)


def without_folder_renames():
    rename = Path.rename
    Path.rename = lambda path, target: fail(errno.ENOTSUP) if path.is_dir() else rename(path, target)


@pytest.mark.parametrize("command", ["train", "check"])
@pytest.mark.parametrize(
    ("lack", "told"),
    [(without_flock, "with no flock"), (without_folder_renames, "cannot sync or rename a folder")],
)
def test_what_a_file_system_lacks_is_named_before_the_first_step(here, tmp_path, command, lack, told):
    ended = run_job(words(command, here, tmp_path / "run"), [Rank(before=lack)])
    assert told in the_message(ended)
    assert not ended.batches and not list(tmp_path.iterdir())


def test_the_way_on_without_flock_works(tmp_path):
    assert f"set {folders.NO_LOCKS}=1" in the_message(train(tmp_path, ranks=[Rank(before=without_flock)]))
    rank = Rank({folders.NO_LOCKS: "1"}, without_flock)
    trained(tmp_path, "checkpoint.every=1", "checkpoint.keep=1", ranks=[rank])
    assert saved_steps(tmp_path) == [4]
    succeeded("eval", tmp_path, ranks=[Rank(before=without_flock)])

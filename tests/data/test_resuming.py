"""`prepare` after an interruption, and its memory."""

import os
import tracemalloc

import pytest

from pmoe import folders
from pmoe.data.shards import converting, prepare
from pmoe.data.sources.files import File
from pmoe.errors import UserError
from tests.data.samples import encoded, noise, photos, write_files


def run(source, out, **options):
    return prepare.prepare("folder", out, source, **{"size": 8, "shard_samples": 4, "say": len} | options)


def counting(monkeypatch, owner, name, interrupt_at=None):
    calls, real = [], getattr(owner, name)

    def counted(*args):
        if len(calls) == interrupt_at:
            raise KeyboardInterrupt
        calls.append(args)
        return real(*args)

    monkeypatch.setattr(owner, name, counted)
    return calls


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


@pytest.fixture
def source(tmp_path):
    return write_files(tmp_path / "in", photos(["train/a", "train/b", "test/a"], 8))


def interrupt(source, out, owner, name, at):
    with pytest.MonkeyPatch.context() as patch, pytest.raises(KeyboardInterrupt):
        counting(patch, owner, name, at)
        run(source, out)


@pytest.mark.parametrize(
    ("owner", "name", "at", "left"),
    [
        (converting.Storing, "stored", 10, (14, 6)),
        (prepare, "write_shard", 4, (0, 2)),
        (prepare, "write_manifest", 0, (0, 0)),
    ],
)
def test_it_does_only_what_is_left_and_writes_the_same_bytes(
    tmp_path, source, monkeypatch, owner, name, at, left
):
    run(source, tmp_path / "unbroken")
    interrupt(source, tmp_path / "out", owner, name, at)
    with pytest.raises(UserError, match="check --source"):
        run(tmp_path / "mistyped", tmp_path / "out")
    decoded, written = (
        counting(monkeypatch, converting.Storing, "stored"),
        counting(monkeypatch, prepare, "write_shard"),
    )
    run(source, tmp_path / "out")
    assert (len(decoded), len(written)) == left
    assert contents(tmp_path / "out") == contents(tmp_path / "unbroken")


@pytest.mark.parametrize("change", ["size", "shards", "edit", "move", "remove"])
def test_nothing_stale_is_kept(tmp_path, source, change):
    interrupt(source, tmp_path / "out", prepare, "write_manifest", 0)
    options = {"size": {"size": 6}, "shards": {"shard_samples": 9}}.get(change, {})
    file = source / "train/a/3.png"
    if change == "edit":
        file.write_bytes(encoded(noise(8, 8, 3, seed=99)))
    elif change == "move":
        file.rename(source / "train/b/9.png")
    elif change == "remove":
        file.unlink()
    run(source, tmp_path / "out", **options)
    run(source, tmp_path / "fresh", **options)
    assert contents(tmp_path / "out") == contents(tmp_path / "fresh")


def test_after_a_long_run_only_what_could_not_be_read_is_tried_again(tmp_path, source, monkeypatch):
    def failing(file, read=File.read):
        return b"" if str(file.name) == "train/a/3.png" else read(file)

    run(source, tmp_path / "unbroken")
    monkeypatch.setattr(folders, "WORTH_KEEPING_S", 0)
    with pytest.MonkeyPatch.context() as patch, pytest.raises(UserError, match="1 images cannot be read"):
        patch.setattr(File, "read", failing)
        run(source, tmp_path / "out")
    decoded = counting(monkeypatch, converting.Storing, "stored")
    run(source, tmp_path / "out")
    assert len(decoded) == 1 and contents(tmp_path / "out") == contents(tmp_path / "unbroken")


def test_the_list_of_images_takes_a_few_bytes_for_each(tmp_path):
    for number in range(10_000):
        (folder := tmp_path / f"in/n{number % 10:08d}").mkdir(parents=True, exist_ok=True)
        os.close(os.open(folder / f"n{number % 10:08d}_{number}.JPEG", os.O_CREAT))
    tracemalloc.start()
    try:
        found = prepare.inputs.read("folder", tmp_path / "in", tmp_path, None, (), prepare.TableOptions())
        held = tracemalloc.get_traced_memory()[0]
    finally:
        tracemalloc.stop()
    assert len(found.splits["train"]) == 10_000 and held < 64 * 10_000

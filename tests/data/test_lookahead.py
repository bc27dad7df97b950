"""Remote shards are fetched before they are needed."""

import time
from contextlib import closing
from pathlib import Path

import pytest
import torch

from pmoe.data.loading import order
from pmoe.data.shards.prepare import prepare
from tests.data.samples import dataset, joined, photos, steps, write_files, write_shards
from tests.data.test_remote import fetched


def soon(condition):
    deadline = time.monotonic() + 30
    while not condition() and time.monotonic() < deadline:
        time.sleep(0.005)
    return condition()


@pytest.mark.parametrize("keys", [{}, {"validation": 64}])
def test_a_shard_is_in_the_cache_well_before_the_step_that_needs_it(server, tmp_path, monkeypatch, keys):
    monkeypatch.setattr(order, "RUNS_IN_WINDOW", 32)
    write_shards(server.folder, [16] * 96)
    data = dataset(server.url, cache_dir=str(tmp_path / "cache"), workers=0, **keys)
    stored = getattr(split := data.splits["train"], "base", split)
    later = steps(dataset(server.folder, **keys), 32, 70, range(4), start=8)
    with closing(data.train_batches(32, range(4), 0)) as batches:
        # Over two epochs' edges, and so many shards'.
        for _, batch in zip(batches, later, strict=False):
            paths = [
                stored.storage.local_path(each.shard.tar) for each in split.remote_shards(batch.ids.numpy())
            ]
            assert soon(lambda paths=paths: all(map(Path.exists, paths)))
    assert len(set(fetched(server))) == len(fetched(server)) < 48


def test_photos_are_read_though_their_shards_have_left_the_cache(server, tmp_path):
    prepare(
        "folder",
        server.folder,
        write_files(tmp_path / "in", photos("ab", 16)),
        short_side=8,
        shard_samples=2,
        say=len,
    )
    small = dataset(server.url, cache_dir=str(tmp_path / "cache"), cache_gb=3e-5, workers=1)
    assert torch.equal(joined(steps(small, 8, 9)).images, joined(steps(dataset(server.folder), 8, 9)).images)

import threading
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from pmoe.data.loading.order import Order
from pmoe.errors import UserError
from tests.data.samples import dataset, joined, steps, whole, write_shards

quick = settings(derandomize=True, deadline=None, database=None)


def epoch_of(order, epoch, rows):
    windows, step = [], epoch * order.epoch_steps
    while step < (epoch + 1) * order.epoch_steps:
        windows.append(order.window(step, list(rows)))
        step += len(windows[-1])
    return np.concatenate(windows)


@settings(quick, max_examples=100)
@given(
    st.lists(st.integers(1, 4000), min_size=1, max_size=20), st.sampled_from([784, 12288, 150528]), st.data()
)
def test_no_sample_repeats_in_an_epoch_and_less_than_a_batch_is_left_out(sizes, sample_bytes, data):
    batch = data.draw(st.integers(1, min(sum(sizes), 700)))
    order = Order(sizes, batch, data.draw(st.integers(-5, 2**40)), sample_bytes)
    ids = epoch_of(order, data.draw(st.integers(0, 3)), range(batch)).ravel()
    assert len(np.unique(ids)) == len(ids) == sum(sizes) // batch * batch
    assert 0 <= ids.min() <= ids.max() < sum(sizes)


@settings(quick, max_examples=40)
@given(st.lists(st.integers(1, 120), min_size=1, max_size=5), st.integers(1, 6), st.integers(0, 3), st.data())
def test_any_ranks_and_workers_see_the_same_batches_and_evaluate_each_image_once(
    tmp_path_factory, sizes, world, workers, data
):
    accumulate, each = data.draw(st.integers(1, 2)), data.draw(st.integers(1, 5))
    batch = accumulate * world * each
    sizes[-1] += max(0, batch - sum(sizes))
    images = write_shards(folder := tmp_path_factory.mktemp("shards"), sizes)
    start = data.draw(st.integers(0, 2 * sum(sizes) // batch))
    alone = steps(dataset(folder, workers=0), batch, start + 6)[start:]

    evaluated = []
    for rank in range(world):
        mine = dataset(folder, workers=workers)
        rows = np.arange(batch).reshape(accumulate, world, each)[:, rank].ravel().tolist()
        for got, expected in zip(steps(mine, batch, 6, rows, start), alone, strict=True):
            assert torch.equal(got.ids, expected.ids[rows])
            assert np.array_equal(got.images, images[got.ids.numpy()])
            assert torch.equal(got.labels, got.ids % 10)
        evaluated.append(list(mine.eval_batches("test", each, rank, world)))

    assert len({len(batches) for batches in evaluated}) == 1
    assert {len(batch.images) for batches in evaluated for batch in batches} == {each}
    seen = joined(batch for batches in evaluated for batch in batches)
    assert seen.ids[seen.labels >= 0].tolist() == list(range(len(images)))
    assert np.array_equal(seen.images[seen.labels >= 0], images)


def test_a_rank_with_no_images_still_gets_a_batch(tmp_path):
    write_shards(tmp_path, [2])
    labels = [
        [batch.labels.tolist() for batch in dataset(tmp_path).eval_batches("test", 2, r, 4)] for r in range(4)
    ]
    assert labels == [[[-1, -1]], [[0, -1]], [[-1, -1]], [[1, -1]]]


def test_epochs_and_seeds_differ_and_so_does_what_is_left_out():
    epochs = [
        epoch_of(Order([250] * 4, 64, seed, 784), epoch, range(64)) for seed in (0, 1) for epoch in range(8)
    ]
    assert len({ids[0].tobytes() for ids in epochs}) == 16
    assert len(np.unique(epochs[:8])) == 1000


@pytest.mark.parametrize("batch", [1, 4, 20, 128, 1000])
@pytest.mark.parametrize("sizes", [[50_000], [5000] * 10, [500] * 100])
def test_shards_sorted_by_class_come_out_mixed(sizes, batch):
    labels = epoch_of(Order(sizes, batch, 0, 3072), 0, range(batch)).ravel() // 5000
    length = -(-100 // batch) * batch
    whole_batches = labels[: len(labels) // length * length].reshape(-1, length)
    assert (whole_batches[..., None] == np.arange(10)).any(1).sum(1).mean() > 9
    assert np.bincount(labels[:1000]).max() < 260


def test_batch_mates_change_between_epochs():
    order = Order([3125] * 16, 128, 0, 3072)
    first, second = (epoch_of(order, epoch, range(128)) for epoch in (0, 1))
    step_of = np.full(50_000, -1)
    step_of[second] = np.arange(len(second))[:, None]
    # A full shuffle would scatter a batch of 128 over 109 of the next epoch's 390.
    assert np.mean([len(np.unique(step_of[batch])) for batch in first]) > 100


def test_closing_ends_the_threads(tmp_path):
    write_shards(tmp_path, [50, 50])
    before = set(threading.enumerate())
    stream = dataset(tmp_path, workers=3).train_batches(10, range(10), 0)
    next(stream)
    assert set(threading.enumerate()) - before
    stream.close()
    assert not set(threading.enumerate()) - before


def test_the_fingerprint_follows_content_and_not_place(tmp_path):
    for name, sizes in {"a": [5, 5], "b": [5, 5], "c": [5, 6]}.items():
        write_shards(tmp_path / name, sizes)
    a, b, c = (dataset(tmp_path / name).fingerprint for name in "abc")
    assert a == b != c


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[: 2048 * 3 + 1560], r"1\.tar, sample 3 \('train_0000013\.ppm'\).*cut short"),
        (lambda data: data[: 2048 * 3], r"1\.tar, sample 2 \('train_0000012\.ppm'\).*cut short"),
        (lambda data: b"", r"1\.tar has 0 bytes"),
        (
            lambda data: data[:9750] + bytes([data[9750] ^ 1]) + data[9751:],
            r"1\.tar, sample 4 \('train_0000014\.ppm'\) is damaged",
        ),
    ],
)
@pytest.mark.parametrize("workers", [0, 2])
def test_a_damaged_shard_names_itself_and_the_sample(tmp_path, damage, message, workers):
    write_shards(tmp_path, [10, 10])
    (tmp_path / "1.tar").write_bytes(damage((tmp_path / "1.tar").read_bytes()))
    with pytest.raises(UserError, match=message):
        steps(dataset(tmp_path, workers=workers), 4, 5)


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("0.tar", None, r"cannot open .*0\.tar"),
        ("0.index", b"\0" * 400, r"0\.index does not match"),
        ("manifest.json", None, "pmoe data prepare"),
        ("manifest.json", b"<html>", "not a pmoe manifest of version 1 or 2"),
        ("manifest.json", b'{"version": 3}', r"not a pmoe manifest of version 1 or 2 \(version"),
    ],
)
def test_a_missing_or_foreign_file_is_named(tmp_path, name, content, message):
    write_shards(tmp_path, [10])
    (tmp_path / name).write_bytes(content) if content else (tmp_path / name).unlink()
    with pytest.raises(UserError, match=message):
        whole(dataset(tmp_path))


def test_impossible_requests_name_the_remedy():
    with pytest.raises(UserError, match=r"train\.batch_size=4001 is more than the 4000"):
        dataset().train_batches(4001, [0], 0)
    with pytest.raises(UserError, match="no validation split; it has train, test"):
        dataset().eval_batches("validation", 8, 0, 1)


def test_the_embedded_digits_are_balanced_and_padded_evenly():
    plain, padded = whole(dataset(), "test"), whole(dataset(pad_to=32), "test")
    assert plain.labels.bincount().tolist() == [100] * 10
    assert plain.labels[:5].tolist() == [7, 2, 1, 0, 4]
    assert torch.equal(padded.images[..., 2:30, 2:30], plain.images)
    assert padded.images.sum() == plain.images.sum()


@pytest.mark.parametrize(("split", "firsts"), [("train", [0, 10, 100, 110]), ("test", [50, 150])])
@pytest.mark.parametrize("version", [1, 2])
def test_shards_of_every_format_version_open_whole(version, split, firsts):
    stored = dataset(Path(__file__).with_name(f"version-{version}"))
    batch = whole(stored, split)
    order = batch.images[:, 0, 0, 0].argsort()
    ramp = torch.arange(48).view(4, 4, 3).permute(2, 0, 1)
    assert batch.images[order].tolist() == [(ramp + first).tolist() for first in firsts]
    names = [stored.info.classes[label] for label in batch.labels[order]]
    assert names == ["cat" if first < 100 else "dog" for first in firsts]

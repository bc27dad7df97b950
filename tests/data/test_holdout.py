"""The splits that pmoe makes itself."""

import io
import shutil
from pathlib import Path

import numpy as np
import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from PIL import Image

from pmoe.data.holdout import by_content
from pmoe.data.shards.index import index
from pmoe.data.shards.prepare import prepare
from pmoe.errors import UserError
from tests.data.samples import dataset, encoded, files_by_split, noise, photos, whole, write_files, write_tar

SEEDS, SPLITS = st.integers(0, 2**32), st.sampled_from(["test", "validation"])


def drawn(seed, count, distinct):
    random = np.random.default_rng(seed)
    hashes = random.integers(0, 2**64, distinct, np.uint64)[random.integers(0, distinct, count)]
    return hashes, (hashes % 5).astype(int)


@given(SEEDS, st.floats(0.1, 0.9), st.integers(1, 100), SPLITS)
def test_more_files_move_no_other(seed, share, added, split):
    hashes, labels = drawn(seed, 200 + added, 250)
    before = by_content(hashes[:200], labels[:200], share, split)
    assert np.array_equal(by_content(hashes, labels, share, split)[:200], before)
    assert abs(before.mean() - share) < 0.2


@given(SEEDS, st.floats(0.05, 0.9) | st.integers(1, 150), SPLITS)
def test_copies_stay_together_in_any_order_even_under_other_labels(seed, amount, split):
    hashes, _ = drawn(seed, 200, 80)
    labels, order = np.arange(200) % 3, np.random.default_rng(seed).permutation(200)
    taken = by_content(hashes, labels, amount, split)
    assert taken.any() and not set(hashes[taken]) & set(hashes[~taken])
    assert np.array_equal(by_content(hashes[order], labels[order], amount, split), taken[order])


@given(SEEDS, st.integers(1, 250))
def test_a_count_is_exact_and_in_proportion(seed, count):
    hashes, _ = drawn(seed, 300, 2**20)
    assume(len(set(hashes)) == 300)
    labels = np.repeat([0, 1, 2], [200, 90, 10])
    taken = np.bincount(labels[by_content(hashes, labels, count, "test")], minlength=3)
    assert taken.sum() == count
    assert np.abs(taken - np.array([200, 90, 10]) * count / 300).max() <= 1.5


def splits_of(folder, files, **options):
    prepare("folder", folder / "out", write_files(folder / "in", files), **{"size": 8} | options)
    return {file: split for split, own in files_by_split(folder / "out").items() for file in own}


def test_one_more_photo_or_another_size_moves_no_photo(tmp_path):
    files = photos("ab", 60) | {f"a/{n}.jpg": encoded(noise(300, 520, 3, seed=n), "JPEG") for n in range(20)}
    before = splits_of(tmp_path / "1", files, validation=0.2)
    after = splits_of(tmp_path / "2", files | {"a/00.png": encoded(noise(8, 8, 3))}, validation=0.2, size=96)
    assert before.items() < after.items()
    assert set(before.values()) == {"train", "validation", "test"}


def test_copies_of_a_photo_stay_on_one_side_whatever_their_format(tmp_path):
    (exif := Image.Exif())[0x010F] = "a camera"
    files = {}
    for n in range(40):
        grey, stem = noise(8, 8, seed=n), f"{'ab'[n % 2]}/{n}"
        files |= {f"{stem}.png": encoded(grey), f"{stem} (1).png": encoded(grey, exif=exif)}
        files[f"{stem} rgb.bmp"] = encoded(np.dstack([grey] * 3), "BMP")
    sides = {}
    for file, split in splits_of(tmp_path, files, test=0.3).items():
        sides.setdefault(Path(file).stem.split()[0], set()).add(split)
    assert len(sides) == 40 and all(len(splits) == 1 for splits in sides.values())

    index({"train": [f"{tmp_path}/out/train-*.tar"]}, tmp_path / "indexed")
    for shards in ("out", "indexed"):
        data = dataset(tmp_path / shards, validation=12)
        images = [{image.numpy().tobytes() for image in whole(data, split).images} for split in data.counts]
        assert data.counts["validation"] == 12 and sum(map(len, images)) == len(set.union(*images))


def test_a_large_jpeg_stays_with_its_png(tmp_path):
    files = {}
    for n in range(20):
        files[f"{'ab'[n % 2]}/{n}.jpg"] = jpeg = encoded(noise(260, 260, 3, seed=n), "JPEG")
        files[f"{'ab'[n % 2]}/{n}.png"] = encoded(Image.open(io.BytesIO(jpeg)), compress_level=0)
    splits = splits_of(tmp_path, files, test=0.5)
    assert all(split == splits[file.replace("jpg", "png")] for file, split in splits.items())


def test_images_that_the_user_s_own_splits_share_are_counted(tmp_path):
    files = photos(["train/a", "train/b", "test/a"])
    files |= {"test/b/0.png": files["train/b/1.png"], "test/b/1.png": files["train/b/2.png"]}
    prepare("folder", tmp_path / "out", write_files(tmp_path / "in", files), size=8, say=(notes := []).append)
    urls = {split: [f"{tmp_path}/out/{split}-*.tar"] for split in ("train", "test")}
    index(urls, tmp_path / "indexed", say=notes.append)
    assert sum("2 test images are identical to training images" in note for note in notes) == 2


@pytest.mark.parametrize("second", [shutil.copy, lambda first, other: other.symlink_to(first)])
def test_a_shard_in_two_splits_is_refused(tmp_path, second):
    shard = write_tar(tmp_path / "a.tar", {"0.png": encoded(noise(4, 4)), "0.cls": b"0"})
    second(shard, tmp_path / "b.tar")
    with pytest.raises(UserError, match="are the same shard"):
        index({"train": [str(shard)], "test": [str(tmp_path / "b.tar")]}, tmp_path / "out")
    assert not (tmp_path / "out").exists()


def test_version_1_keeps_its_fingerprint_and_its_split():
    """The values are those that 0.1.0 gives."""
    first, second = (Path(__file__).with_name(f"version-{version}") for version in (1, 2))
    stored = dataset(first, validation=2)
    assert stored.fingerprint == "111179d61b4746a0"
    assert sorted(whole(stored, "validation").images[:, 0, 0, 0].tolist()) == [0, 110]
    assert sorted(whole(dataset(validation=5), "validation").images.sum((1, 2, 3)).tolist()) == [
        16511,
        19712,
        21355,
        24514,
        34886,
    ]
    # The same source, prepared again, serves a stored run unless that set images aside.
    assert dataset(second).fingerprint == stored.fingerprint != dataset(second, validation=2).fingerprint

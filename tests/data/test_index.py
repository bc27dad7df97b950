import gzip
import json

import numpy as np
import pytest
import webdataset

from pmoe.data.shards.index import index
from pmoe.data.shards.verify import verify
from pmoe.errors import UserError
from tests.data.samples import dataset, encoded, noise, whole, write_shards, write_tar

IMAGES = noise(20, 8, 8, 3)
PNG = encoded(IMAGES[0])


def foreign(folder, ending="png"):
    folder.mkdir(exist_ok=True)
    with webdataset.ShardWriter(str(folder / "part-%02d.tar"), maxcount=8, verbose=0) as writer:
        for number, image in enumerate(IMAGES):
            label = {"cls": number % 3} if number % 2 else {"json": {"label": number % 3}}
            writer.write(
                {"__key__": f"deep/{'é' * 30}{number}", ending: image, "pyd": b"never opened", **label}
            )
    return folder


@pytest.mark.parametrize("ending", ["png", "ppm", "image.png"])
def test_shards_from_webdataset_are_read_in_place_and_can_move(tmp_path, ending):
    folder = foreign(tmp_path / "here", ending)
    urls = {"train": [f"{folder}/part-{{00..01}}.tar"], "test": [f"{folder}/*2.tar"]}
    manifest = index(urls, folder, workers=2)
    assert manifest.layout.raw == (ending == "ppm") and manifest.classes == ["0", "1", "2"]
    assert manifest.mean == pytest.approx(IMAGES[:16].mean((0, 1, 2)) / 255, abs=1e-6)
    moved = folder.rename(tmp_path / "there")
    batch = whole(dataset(moved))
    assert np.array_equal(batch.images.permute(0, 2, 3, 1), IMAGES[:16])
    assert batch.labels.tolist() == [number % 3 for number in range(16)]
    assert verify(str(moved)) == manifest


def test_remote_shards_with_no_test_split_lend_a_tenth(tmp_path, server):
    foreign(server.folder)
    index({"train": [f"{server.url}/part-{{00..02}}.tar"]}, tmp_path / "out")
    assert not list((tmp_path / "out").glob("*.download"))
    data = dataset(tmp_path / "out", cache_dir=str(tmp_path / "cache"))
    assert data.counts == {"train": 18, "test": 2}
    images = np.concatenate([whole(data, split).images.permute(0, 2, 3, 1) for split in data.counts])
    assert np.array_equal(np.unique(images, axis=0), np.unique(IMAGES, axis=0))


def test_mixed_sizes_stay_whole_or_take_a_size_and_labels_may_be_names(tmp_path):
    grey = encoded(np.full((30, 20), 99, np.uint8), "JPEG")
    files = {
        "./a.PNG": PNG,
        "./a.cls": b"1\n",
        "./._b.jpg": b"",
        "./b.jpg": grey,
        "./b.json": b'{"label": "cat"}',
    }
    (names := tmp_path / "names.txt").write_text("\ufeffcat\r\ndog\r\n\r\n")
    urls = {
        split: [str(write_tar(tmp_path / f"{split}.tar", files | {"./b.txt": split.encode()}))]
        for split in ("train", "test")
    }
    for size, shape in ((None, (3, 20, 20)), (8, (3, 8, 8))):
        layout = index(urls, tmp_path / str(size), size=size, names=names).layout
        assert (layout.shape, layout.whole) == (shape, size is None)
        batch = whole(dataset(tmp_path / str(size)))
        assert batch.labels.tolist() == [1, 0] and (batch.images[1] == 99).all()


@pytest.mark.parametrize(
    ("second", "change", "message"),
    [
        ({"b.png": PNG}, bytes, "sample b has no label"),
        ({"b.cls": b"0"}, bytes, "sample b has 0 images"),
        ({"b.png": PNG, "b.cls": b"-1"}, bytes, "sample b has the label '-1'"),
        ({"b.png": PNG, "b.json": b"{"}, bytes, "sample b has an unreadable label"),
        ({"b.png": PNG[:100], "b.cls": b"0"}, bytes, "sample b is not a readable image"),
        (
            {"b.png": PNG, "b.cls": b"0"},
            lambda data: data[:2600],
            "cut short or damaged at or after sample b",
        ),
        (
            {"b.png": PNG, "b.cls": b"0"},
            lambda data: data[:2048],
            "cut short or damaged at or after sample a",
        ),
        ({}, gzip.compress, "is compressed"),
        ({}, lambda data: b"<html>Sign in</html>", "is an HTML page"),
    ],
)
def test_a_fault_names_the_shard_and_key(tmp_path, second, change, message):
    shard = write_tar(tmp_path / "0.tar", {"a.png": PNG, "a.cls": b"0", **second})
    shard.write_bytes(change(shard.read_bytes()))
    with pytest.raises(UserError, match=rf"0\.tar.* {message}"):
        index({"train": [str(shard)]}, tmp_path)
    assert list(tmp_path.iterdir()) == [shard]


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("pipe:cat 0.tar", "run a command"),
        ("http://me:hush@127.0.0.1/0.tar", r"^http://127\.0\.0\.1/0\.tar has credentials"),
        ("nowhere/{0..3}.tar", r"no shard at nowhere/0\.tar"),
        ("http://127.0.0.1/{0,0}.tar", "given 2 times"),
    ],
)
def test_unusable_addresses_are_refused(tmp_path, url, message):
    with pytest.raises(UserError, match=message):
        index({"train": [url]}, tmp_path)


def test_verify_lists_every_faulty_shard(tmp_path):
    write_shards(tmp_path, [4, 4, 4, 4])
    manifest = json.loads((tmp_path / "manifest.json").read_text())
    del manifest["splits"]["test"]
    (tmp_path / "manifest.json").write_text(json.dumps(manifest))
    (tmp_path / "0.tar").unlink()
    for name, place in (("1.tar", 1560), ("2.tar", -1)):
        data = bytearray((tmp_path / name).read_bytes())
        data[place] ^= 1
        (tmp_path / name).write_bytes(data)
    with pytest.raises(UserError, match=r"(?s)3 of 4 .*0\.tar.*1\.tar, sample 0.*2\.tar does not match"):
        verify(str(tmp_path))

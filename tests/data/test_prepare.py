import gzip
import hashlib
import pickle
import shutil
import struct
import unicodedata
import zlib

import numpy as np
import pytest
import torch
from PIL import Image

from pmoe.data.augment import load_image
from pmoe.data.shards import prepare as preparing
from pmoe.data.shards.prepare import prepare
from pmoe.data.sources import cifar
from pmoe.errors import UserError
from tests.data.samples import by_webdataset, dataset, encoded, noise, whole, write_files, write_tar

PAGE = b"<!DOCTYPE html><html><title>Quota exceeded</title></html>"
IMAGES, LABELS = noise(12, 3, 32, 32), np.arange(12, dtype=np.uint8) % 10


def assert_holds(folder, split, images, labels):
    """By webdataset's reading and by ours."""
    samples = by_webdataset(folder, split)
    in_order = [samples[key] for key in sorted(samples)]
    assert [sample["cls"] for sample in in_order] == list(labels)
    pixels = np.stack([sample.get("ppm", sample.get("pgm")) for sample in in_order]).transpose(0, 3, 1, 2)
    assert np.array_equal(pixels[:, : images.shape[1]], images)
    ours, numbers = whole(dataset(folder), split), [int(key[-7:]) for key in samples]
    assert np.array_equal(ours.images, images[numbers])
    assert np.array_equal(ours.labels, labels[numbers])


def cifar10_binary():
    records = np.column_stack([LABELS, IMAGES.reshape(12, -1)]).reshape(6, -1)
    names = [*(f"data_batch_{n}" for n in range(1, 6)), "test_batch"]
    files = {f"{name}.bin": record.tobytes() for name, record in zip(names, records, strict=True)}
    files["batches.meta.txt"] = b"a\nb\nc\nd\ne\nf\ng\nh\ni\nj\n\n"
    return {f"cifar-10-batches-bin/{name}": content for name, content in files.items()}


def mnist_files(mark="-", pack=bytes, ending=""):
    files = {}
    for prefix in ("train", "t10k"):
        images = struct.pack(">4I", 0x803, 12, 32, 32) + IMAGES[:, 0].tobytes()
        files[f"{prefix}-images{mark}idx3-ubyte{ending}"] = pack(images)
        files[f"{prefix}-labels{mark}idx1-ubyte{ending}"] = pack(
            struct.pack(">2I", 0x801, 12) + LABELS.tobytes()
        )
    return files


@pytest.mark.parametrize("given", ["parent", "folder", "archive", "folder of the archive"])
def test_cifar10_binary(tmp_path, given):
    source = write_files(tmp_path / "in", {} if "archive" in given else cifar10_binary())
    if "archive" in given:
        source.mkdir()
        write_tar(source / "cifar-10-binary.tar.gz", cifar10_binary(), "w:gz")
    source /= {"folder": "cifar-10-batches-bin", "archive": "cifar-10-binary.tar.gz"}.get(given, "")
    manifest = prepare("cifar10", tmp_path / "out", source, shard_samples=4, say=(notes := []).append)
    assert manifest.classes == list("abcdefghij")
    assert manifest.mean == pytest.approx(IMAGES[:10].mean((0, 2, 3)) / 255, abs=1e-6)
    assert manifest.std == pytest.approx(IMAGES[:10].std((0, 2, 3)) / 255, abs=1e-6)
    assert_holds(tmp_path / "out", "train", IMAGES[:10], LABELS[:10])
    assert_holds(tmp_path / "out", "test", IMAGES[10:], LABELS[10:])
    assert "has 10 train images, where the release has 50,000" in notes[0]
    assert {path.suffix for path in (tmp_path / "out").iterdir()} == {".tar", ".index", ".json"}


def test_cifar100_binary_takes_the_fine_label(tmp_path):
    records = np.column_stack([LABELS, LABELS + 90, IMAGES.reshape(12, -1)]).tobytes()
    names = "\n".join(f"n{number}" for number in range(100))
    source = write_files(
        tmp_path / "in", {"train.bin": records, "test.bin": records, "fine_label_names.txt": names}
    )
    prepare("cifar100", tmp_path / "out", source)
    assert_holds(tmp_path / "out", "train", IMAGES, LABELS + 90)


@pytest.mark.parametrize(("classes", "field"), [(10, "labels"), (100, "fine_labels")])
def test_a_pickle_is_opened_only_with_the_official_checksum(tmp_path, monkeypatch, classes, field):
    release = cifar.RELEASES[classes]
    batch = pickle.dumps({"data": IMAGES.reshape(12, -1), field: LABELS.tolist()})
    meta = pickle.dumps({release.meta["key"]: list(map(str, range(classes)))})
    files = {name: batch for name, _ in release.train_list + release.test_list}
    source = write_files(tmp_path / "in", {**files, release.meta["filename"]: meta})
    with (
        monkeypatch.context() as patch,
        pytest.raises(UserError, match="meta does not have the official checksum"),
    ):
        patch.setattr(pickle, "loads", None)
        prepare(f"cifar{classes}", tmp_path / "out", source)

    for listing in ("train_list", "test_list"):
        sums = [(name, hashlib.md5(batch).hexdigest()) for name, _ in getattr(release, listing)]
        monkeypatch.setattr(release, listing, sums)
    monkeypatch.setitem(release.meta, "md5", hashlib.md5(meta).hexdigest())
    prepare(f"cifar{classes}", tmp_path / "out", source)
    assert_holds(tmp_path / "out", "test", IMAGES, LABELS)


@pytest.mark.parametrize("form", [("-",), (".",), ("-", gzip.compress, ".gz"), ("-", bytes, ".gz")])
def test_mnist(tmp_path, form):
    write_files(tmp_path / "in/MNIST/raw", mnist_files(*form))
    prepare("mnist", tmp_path / "out", tmp_path / "in")
    assert_holds(tmp_path / "out", "train", IMAGES[:, :1], LABELS)


def test_downloads_are_retried_and_checked(tmp_path, server, monkeypatch):
    write_files(server.folder, files := mnist_files("-", gzip.compress, ".gz"))
    urls = [(f"{server.url}/{name}", hashlib.md5(content).hexdigest()) for name, content in files.items()]
    monkeypatch.setattr(preparing.inputs, "DOWNLOADS", {"mnist": urls})
    server.faults = ["busy", "drop"]
    prepare("mnist", tmp_path / "out")
    assert_holds(tmp_path / "out", "test", IMAGES[:, :1], LABELS)
    write_files(server.folder, {"t10k-images-idx3-ubyte.gz": PAGE})
    with pytest.raises(UserError, match=r"t10k-images.*wrong checksum.*--source"):
        prepare("mnist", tmp_path / "again")
    assert not (tmp_path / "again").exists()


@pytest.mark.parametrize(
    ("kind", "files", "name", "content", "message"),
    [
        (
            "cifar10",
            cifar10_binary(),
            "cifar-10-batches-bin/test_batch.bin",
            bytes(3000),
            "not whole records",
        ),
        ("cifar10", cifar10_binary(), "cifar-10-batches-bin/test_batch.bin", b"\x0a" * 3073, "the label 10"),
        ("cifar10", {}, "cifar-10-python.tar.gz", PAGE, "HTML page"),
        (
            "cifar10",
            {},
            "cifar-10-python.tar.gz",
            gzip.compress(bytes(range(256)) * 9)[:99],
            "download it again",
        ),
        (
            "mnist",
            mnist_files(),
            "t10k-images-idx3-ubyte",
            struct.pack(">4I", 0x803, 12, 32, 32),
            "cut short",
        ),
        (
            "mnist",
            mnist_files(),
            "t10k-labels-idx1-ubyte",
            struct.pack(">2IB", 0x801, 1, 0),
            "1 labels for the 12",
        ),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_release_file_is_named(tmp_path, kind, files, name, content, message):
    with pytest.raises(UserError, match=f"{name}.*{message}"):
        prepare(kind, tmp_path / "out", write_files(tmp_path / "in", {**files, name: content}))


def test_workers_do_not_change_the_bytes_and_validation_is_in_proportion(tmp_path):
    one, two = (prepare("digits", tmp_path / str(n), validation=0.1, workers=n) for n in (1, 2))
    assert one == two
    data = dataset(tmp_path / "2")
    assert data.counts == {"train": 3600, "test": 1000, "validation": 400}
    assert whole(data, "validation").labels.bincount().tolist() == [40] * 10
    images = torch.cat([whole(data, split).images for split in ("train", "validation")])
    assert torch.equal(images.unique(dim=0), whole(dataset()).images.unique(dim=0))
    with pytest.raises(UserError, match="already holds files"):
        prepare("digits", tmp_path / "1")


def awkward_images():
    """Each looks the same: dark above, and white below."""
    grey = np.repeat(np.array([60, 255], np.uint8), 16 * 32).reshape(32, 32)
    rgb = np.dstack([grey] * 3)
    clear_below = np.dstack([np.full_like(rgb, 60), 255 * (grey == 60).astype(np.uint8)])
    (exif := Image.Exif())[0x0112] = 6
    return {
        "grey.png": encoded(grey),
        "deep.png": encoded(grey.astype(np.uint16) * 257),
        "alpha.png": encoded(clear_below),
        "palette.gif": encoded(Image.fromarray(rgb).quantize(2), "GIF"),
        "turned.JPG": encoded(np.rot90(rgb), "JPEG", exif=exif, quality=98),
        "print.jpeg": encoded(Image.fromarray(rgb).convert("CMYK"), "JPEG", quality=98),
        "wide v1.2 café.PNG": encoded(np.pad(rgb, ((0, 0), (9, 9), (0, 0)))),
        "more/deeper.webp": encoded(rgb, "WEBP", lossless=True),
    }, rgb.transpose(2, 0, 1).astype(int)


@pytest.mark.parametrize("archive", [None, "zip", "gztar"])
def test_awkward_images_and_names_come_out_right(tmp_path, archive):
    files, expected = awkward_images()
    spellings = {"Train": "crème v1.0", "val": unicodedata.normalize("NFD", "crème v1.0")}
    for split, name in spellings.items():
        write_files(tmp_path / "in/set" / split / name, {**files, ".DS_Store": "x", "._grey.png": "x"})
        write_files(tmp_path / "in/set" / split / "b", {"1.png": files["grey.png"], "notes.txt": "x"})
    write_files(source := tmp_path / "in", {"__MACOSX/set/a.png": "x", "set/Train/b/Thumbs.db": "x"})
    if archive:
        source = tmp_path / shutil.make_archive(tmp_path / "packed", archive, source)
    prepare("folder", tmp_path / "out", source, size=32, say=(notes := []).append)
    assert "left out 2 files" in notes[0] and "validation images are the test split" in notes[1]
    data = dataset(tmp_path / "out")
    assert data.info.classes == ["b", "crème v1.0"]
    for split in ("train", "test"):
        assert whole(data, split).labels.bincount().tolist() == [1, 8]
        assert np.abs(whole(data, split).images.numpy() - expected).max() <= 3


@pytest.mark.parametrize("keys", [{}, {"pad_to": 40}, {"resize": 48}])
def test_a_file_to_predict_gets_the_pixels_it_had_in_training(tmp_path, keys):
    files = {
        f"{name}/{n}.jpg": encoded(noise(150, 200, 3, seed=n), "JPEG") for name in "ab" for n in range(5)
    }
    prepare(
        "folder", tmp_path / "out", write_files(tmp_path / "in", files), size=16, say=(notes := []).append
    )
    data = dataset(tmp_path / "out", **keys)
    assert sum(data.counts.values()) == 10 and "10% of the images" in notes[0]
    for sample, image in zip(
        by_webdataset(tmp_path / "out", "train").values(), whole(data).images, strict=True
    ):
        assert torch.equal(load_image(tmp_path / "in" / sample["json"]["file"], data.info), image)


def test_large_images_are_stored_as_jpeg(tmp_path):
    files = {f"{name}/{n}.png": encoded(noise(170, 170, 3, seed=n)) for name in "ab" for n in range(3)}
    assert not prepare("folder", tmp_path / "out", write_files(tmp_path / "in", files), size=160).layout.raw
    theirs = np.stack([sample["jpg"] for sample in by_webdataset(tmp_path / "out", "train").values()])
    assert np.array_equal(whole(dataset(tmp_path / "out")).images.permute(0, 2, 3, 1), theirs)


def huge_png(side):
    header = b"IHDR" + struct.pack(">2I5B", side, side, 8, 0, 0, 0, 0)
    small = encoded(noise(2, 2))
    return small[:12] + header + struct.pack(">I", zlib.crc32(header)) + small[33:]


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a/cut.jpg", encoded(noise(64, 64, 3), "JPEG")[:1500], "not a readable image"),
        ("a/empty.png", b"", "not a readable image"),
        ("a/page.jpg", PAGE, "an HTML page"),
        ("a/huge.png", huge_png(10_000), "past the limit of 64,000,000 pixels"),
        ("a/vast.png", huge_png(90_000), "past the limit of 64,000,000 pixels"),
        ("loose.png", encoded(noise(4, 4)), "has no label"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_bad_image_is_named_and_nothing_is_left_behind(tmp_path, name, content, message):
    files = {f"{folder}/{n}.png": encoded(noise(4, 4)) for folder in "ab" for n in range(4)}
    with pytest.raises(UserError, match=f"{name}.* {message}"):
        prepare("folder", tmp_path / "out", write_files(tmp_path / "in", {**files, name: content}), workers=2)
    assert not (tmp_path / "out").exists()


def test_an_archive_cannot_write_outside_its_folder(tmp_path):
    archive = write_tar(tmp_path / "in.tar", {"../../../escaped.png": encoded(noise(4, 4))})
    with pytest.raises(UserError, match="safe zip or tar"):
        prepare("folder", tmp_path / "out", archive)
    assert list(tmp_path.iterdir()) == [archive]

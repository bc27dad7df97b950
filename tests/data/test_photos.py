"""Whole photos: how they are stored, cropped and decoded."""

import io
import os
import signal

import numpy as np
import psutil
import pytest
import timm.data
import torch
from PIL import Image, ImageOps
from scipy import stats
from torchvision.transforms import InterpolationMode, RandomResizedCrop
from torchvision.transforms import functional as T

from pmoe.data import images, jpeg
from pmoe.data.augment import Augment, crop_draws, load_image
from pmoe.data.config import DataConfig
from pmoe.data.shards.index import index
from pmoe.data.shards.prepare import prepare
from pmoe.errors import UserError
from pmoe.noise import image_seeds
from tests.data.samples import (
    by_webdataset,
    dataset,
    encoded,
    joined,
    noise,
    steps,
    whole,
    write_files,
    write_tar,
)

CROPPED = {"resize": 24, "resized_crop": 0.08, "flip": True}


def picture(height, width, seed=0):
    return Image.fromarray(noise(height // 3 + 1, width // 3 + 1, 3, seed=seed)).resize((width, height))


def turned(image):
    exif = Image.Exif()
    exif[0x0112] = 6
    return encoded(image, "JPEG", exif=exif)


FILES = [
    *(
        encoded(picture(*size, seed=sum(size)), "JPEG")
        for size in [(60, 80), (81, 59), (50, 50), (20, 90), (9, 14)]
    ),
    encoded(picture(45, 70).convert("L"), "JPEG"),
    encoded(picture(46, 70).convert("CMYK"), "JPEG"),
    encoded(picture(47, 70), "JPEG", progressive=True),
    encoded(picture(48, 70), "PNG"),
    turned(picture(49, 70)),
]


def upright(data):
    return ImageOps.exif_transpose(Image.open(io.BytesIO(data))).convert("RGB")


@pytest.fixture
def indexed(tmp_path):
    """As timm's shards are. A sample's label is its file's place in FILES."""
    for name in ("train-0", "train-1", "test"):
        members = {}
        for label, data in enumerate(FILES):
            members |= {f"{name}_{label}.cls": b"%d" % label, f"{name}_{label}.jpg": data}
        write_tar(tmp_path / f"{name}.tar", members)
    index({split: [f"{tmp_path}/{split}*.tar"] for split in ("train", "test")}, tmp_path, say=len)
    return tmp_path


def assert_same_pixels(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1)


@pytest.mark.parametrize("size", [(375, 500), (500, 333), (40, 400)])
def test_crop_boxes_have_torchvisions_distribution(size):
    draws = crop_draws(image_seeds(0, 0, torch.arange(2000)), DataConfig(**CROPPED))
    ours = np.array([draw.box(*size) for draw in draws])
    torch.manual_seed(0)
    theirs = np.array(
        [RandomResizedCrop.get_params(torch.empty(size), (0.08, 1), (3 / 4, 4 / 3)) for _ in draws]
    )
    for measure in (*(lambda box, at=at: box[:, at] for at in range(4)), lambda box: box[:, 2] / box[:, 3]):
        assert stats.ks_2samp(measure(ours), measure(theirs)).pvalue > 0.01
    assert (ours[:, :2] >= 0).all() and (ours[:, :2] + ours[:, 2:] <= size).all()
    assert stats.binomtest(sum(draw.flip for draw in draws), len(draws)).pvalue > 0.01


@pytest.mark.parametrize("interpolation", ["bilinear", "bicubic"])
def test_training_crops_are_torchvisions_resize_of_the_whole_photo(indexed, interpolation):
    data = dataset(indexed, seed=3, interpolation=interpolation, **CROPPED)
    for step, batch in enumerate(steps(data, 10, 4)):
        seeds = image_seeds(3, step, torch.arange(10))
        for image, label, draw in zip(
            batch.images, batch.labels, crop_draws(seeds, data.config), strict=True
        ):
            photo = upright(FILES[label])
            crop = T.resized_crop(
                photo, *draw.box(*photo.size[::-1]), [24, 24], InterpolationMode(interpolation)
            )
            torch.testing.assert_close(
                image,
                T.pil_to_tensor(T.hflip(crop) if draw.flip else crop),
                rtol=0,
                atol=1 + (interpolation == "bicubic"),
            )
        assert torch.equal(Augment(data.config, data.info).pixels(batch.images, seeds), batch.images)


@pytest.mark.parametrize(
    "keys", [{}, {"crop_pct": 0.9, "interpolation": "bicubic"}, {"crop_pct": 0.8, "crop_mode": "squash"}]
)
def test_evaluation_and_prediction_are_timms_transform(indexed, keys):
    data = dataset(indexed, **CROPPED, **keys)
    transform = timm.data.create_transform(24, use_prefetcher=True, **{"crop_pct": 0.875} | keys)
    for image, content in zip(whole(data, "test").images, FILES, strict=True):
        assert_same_pixels(image, torch.as_tensor(transform(upright(content))))
        (path := indexed / "one.jpg").write_bytes(content)
        assert torch.equal(load_image(path, data.info), image)


def test_no_layout_and_no_resume_changes_a_crop(indexed):
    expected = joined(steps(dataset(indexed, workers=0, **CROPPED), 8, 6))
    for workers, rows, start in ((None, range(8), 0), (1, range(4, 8), 3), (3, [7, 0, 0], 5)):
        batches = joined(steps(dataset(indexed, workers=workers, **CROPPED), 8, 6 - start, rows, start))
        assert torch.equal(
            batches.images, expected.images.unflatten(0, (6, 8))[start:, list(rows)].flatten(0, 1)
        )


def test_a_subset_is_cropped_anew_each_epoch(indexed):
    first, second = steps(dataset(indexed, samples=10, **CROPPED), 10, 2)
    assert not (first.images[first.ids.argsort()] == second.images[second.ids.argsort()]).all((1, 2, 3)).any()


def decoders(before):
    return [child for child in psutil.Process().children() if child not in before]


def test_workers_outlast_a_launchers_signals_and_end_with_the_stream(indexed):
    before = psutil.Process().children()
    stream = dataset(indexed, workers=1, **CROPPED).train_batches(10, range(10), 0)
    next(stream)
    (worker,) = decoders(before)
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
        worker.send_signal(number)
    assert len([next(stream) for _ in range(60)]) == 60
    stream.close()
    assert not decoders(before)


def test_a_killed_worker_is_reported(indexed):
    before = psutil.Process().children()
    stream = dataset(indexed, workers=2, **CROPPED).train_batches(10, range(10), 0)
    next(stream)
    os.kill(decoders(before)[0].pid, signal.SIGKILL)
    with pytest.raises(UserError, match=r"worker was killed.*lower data\.workers"):
        for _ in range(1000):
            next(stream)
    assert not decoders(before)


def test_a_damaged_photo_is_named(indexed):
    tar = (path := indexed / "train-1.tar").read_bytes()
    at = tar.index(FILES[1]) + 700
    path.write_bytes(tar[:at] + b"\0\1" + tar[at + 2 :])
    with pytest.raises(UserError, match=r"train-1\.tar, sample 1 \('train-1_1\.jpg'\) is damaged"):
        steps(dataset(indexed, workers=1, **CROPPED), 10, 2)


def test_the_quick_decoder_gives_pillows_pixels_or_declines():
    plain = [data for data in FILES if jpeg.plain_size(data)]
    assert plain == [*FILES[:6], FILES[7]]
    for data in plain:
        assert np.array_equal(jpeg.decode_plain(data, 3), upright(data))
    for data in (FILES[0][:cut] for cut in range(0, len(FILES[0]), 7)):
        pixels = jpeg.decode_plain(data, 3) if jpeg.plain_size(data) else None
        assert pixels is None or np.array_equal(pixels, images.decode(data, ""))


@pytest.mark.parametrize(
    "options",
    [
        {"subsampling": 0},
        {"subsampling": 1},
        {"subsampling": 2},
        {"restart_marker_blocks": 2},
        {"progressive": True},
    ],
)
def test_decoding_only_the_top_rows_changes_none_of_them(options):
    data = encoded(noise(70, 41, 3), "JPEG", **options)
    expected = np.asarray(upright(data))
    for rows in range(1, 71):
        top = jpeg.decode_top(data, 3, rows)
        assert np.array_equal(top[:rows], expected[:rows])
        assert len(top) <= rows + 4 or "progressive" in options


@pytest.mark.parametrize("options", [{"short_side": 150}, {"size": 150}, {"short_side": 150, "size": 130}])
def test_prepare_keeps_photos_whole_and_those_for_evaluation_untouched(tmp_path, options):
    sizes = {"wide": (200, 400), "tall": (300, 200), "small": (30, 50), "large": (900, 1200)}
    files = {
        f"{split}/{name}/0.jpg": encoded(picture(*size, seed=len(split)), "JPEG")
        for split in ("train", "test")
        for name, size in sizes.items()
    }
    files["test/wide/located.jpg"] = turned(picture(200, 260))
    manifest = prepare("folder", tmp_path / "out", write_files(tmp_path / "in", files), **options, say=len)
    assert (manifest.layout.whole, manifest.layout.height) == (True, options.get("size", 150))
    train, test = (
        {s["json"]["file"]: s["jpg"].shape[:2] for s in by_webdataset(tmp_path / "out", split).values()}
        for split in ("train", "test")
    )
    assert [train[f"train/{name}/0.jpg"] for name in sizes] == [(150, 300), (225, 150), (30, 50), (150, 200)]
    assert (test["test/large/0.jpg"], test["test/wide/located.jpg"]) == ((300, 400), (260, 200))
    stored = (tmp_path / "out/test-000000.tar").read_bytes()
    assert files["test/wide/0.jpg"] in stored and b"Exif" not in stored


def test_photos_that_are_set_aside_are_stored_for_evaluation(tmp_path):
    files = {f"{n % 2}/{n}.jpg": encoded(picture(40, 60, seed=n), "JPEG") for n in range(12)}
    source = write_files(tmp_path / "in", files)
    prepare("folder", tmp_path / "out", source, short_side=20, test=4, validation=2, say=len)
    found = {
        split: by_webdataset(tmp_path / "out", split).values() for split in ("train", "validation", "test")
    }
    assert [[s["jpg"].shape[0] for s in own] for own in found.values()] == [[20] * 6, [40] * 2, [40] * 4]
    assert sorted(
        (s["json"]["file"][0], s["cls"], s["json"]["file"]) for own in found.values() for s in own
    ) == sorted((name[0], int(name[0]), name) for name in files)

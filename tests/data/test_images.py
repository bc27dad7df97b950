"""An image that viewers show is read as they show it."""

import re
import struct
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, ImageOps

from pmoe.data import images
from pmoe.data.augment import load_image
from pmoe.data.shards.index import index
from pmoe.data.shards.prepare import prepare
from pmoe.data.shards.verify import verify
from pmoe.errors import UserError
from tests.data.samples import dataset, encoded, files_by_split, noise, photos, whole, write_files, write_tar

RAMP = np.arange(256).reshape(16, 16)
RGB = noise(8, 12, 3)


def chunk(kind, content, crc=None):
    return (
        struct.pack(">I", len(content))
        + kind
        + content
        + struct.pack(">I", crc or zlib.crc32(kind + content))
    )


def colour_ppm(values):
    return b"P6 16 16 65535\n" + np.repeat(values, 3).astype(">u2").tobytes()


def colour_png(values, alpha=False):
    """Of 16 bits, which Pillow cannot write: RGB, or grey with alpha."""
    header = struct.pack(">2I5B", *values.shape[::-1], 16, 4 if alpha else 2, 0, 0, 0)
    planes = np.dstack([values, np.full_like(values, 65535)] if alpha else [values] * 3)
    rows = b"".join(b"\0" + row.astype(">u2").tobytes() for row in planes)
    return (
        images.PNG_SIGNATURE
        + chunk(b"IHDR", header)
        + chunk(b"IDAT", zlib.compress(rows))
        + chunk(b"IEND", b"")
    )


def tiff(kind):
    return lambda values: encoded(values.astype(kind), "TIFF")


def deep_set(folder, write, scale, offset=0):
    """A bright and a dim image in each split. The dim one shows whether they share one scale."""
    files = {
        f"{split}/{name}/0.tif": write(own * scale + offset)
        for split, ramp in (("train", RAMP), ("test", RAMP.T))
        for name, own in (("bright", ramp), ("dim", ramp // 2))
    }
    return write_files(folder, files)


@pytest.mark.parametrize(
    ("write", "scale", "offset"),
    [
        (tiff(np.uint16), 16, 0),
        (tiff(">u2"), 4, 0),
        (tiff(np.uint16), 257, 0),
        (tiff(np.int32), 2**12, 0),
        (tiff(np.int32), 8, -1024),
        (tiff(np.float32), 1 / 255, 0),
        (tiff(np.float32), 1, 0),
        (colour_png, 16, 0),
        (lambda values: colour_png(values, alpha=True), 16, 0),
        (colour_ppm, 16, 0),
    ],
    ids=[
        *("12 bits", "10 bits", "16 bits", "20 bits", "signed", "floats to 1", "floats to 255"),
        *("12-bit colour", "12-bit grey and alpha", "12-bit PPM"),
    ],
)
def test_deep_images_keep_their_range_by_one_scale_that_predict_uses_too(tmp_path, write, scale, offset):
    source = deep_set(tmp_path / "in", write, scale, offset)
    prepare("folder", tmp_path / "out", source, size=16, grey=True)
    files = {}
    for label, name in enumerate(("bright", "dim")):
        files |= {f"{name}.tif": (source / f"train/{name}/0.tif").read_bytes(), f"{name}.cls": b"%d" % label}
    other = {"x.tif": (source / "test/dim/0.tif").read_bytes(), "x.cls": b"1"}
    urls = {
        split: [str(write_tar(tmp_path / split, own))] for split, own in (("train", files), ("test", other))
    }
    index(urls, tmp_path / "indexed", grey=True)
    for shards in ("out", "indexed"):
        batch = whole(data := dataset(tmp_path / shards))
        bright, dim = batch.images[batch.labels.argsort(), 0]
        assert (bright.tolist(), dim.tolist()) == (RAMP.tolist(), (RAMP // 2).tolist())
        assert torch.equal(load_image(source / "train/dim/0.tif", data.info)[0], dim)


@pytest.mark.parametrize(
    ("kind", "scale", "offset", "outlier"),
    [(np.uint16, 16, 0, 65535), (np.float32, 1 / 255, 0, -9999), (np.uint16, 8, 32768, 32768)],
    ids=["a hot pixel", "a mark for no data", "an offset"],
)
def test_a_range_that_would_flatten_most_images_is_refused(tmp_path, kind, scale, offset, outlier):
    source = deep_set(tmp_path / "in", tiff(kind), scale, offset)
    write_files(source, {"train/dim/odd.tif": tiff(kind)(np.where(RAMP, offset, outlier))})
    with pytest.raises(UserError, match="under 32 levels") as caught:
        prepare("folder", tmp_path / "out", source, size=16)
    given = tuple(map(float, re.search(r"--range (\S+) (\S+)", str(caught.value)).groups()))
    prepare("folder", tmp_path / "out", source, size=16, pixel_range=given)
    assert len(whole(dataset(tmp_path / "out"), "test").images.unique()) > 250


def exif(orientation, *entries):
    entries = [struct.pack("<2H2I", 0x0112, 3, 1, orientation), *entries]
    return b"Exif\0\0II*\0" + struct.pack("<IH", 8, len(entries)) + b"".join(entries) + bytes(4)


def shown(data):
    return np.asarray(images.decode(data, "it"))


@pytest.mark.parametrize("orientation", range(1, 9))
@pytest.mark.parametrize("format", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_every_orientation_is_turned_as_pillow_does(tmp_path, format, orientation):
    (tmp_path / "it").write_bytes(data := encoded(RGB, format, exif=exif(orientation)))
    with Image.open(tmp_path / "it") as image:
        assert np.array_equal(shown(data), ImageOps.exif_transpose(image))


@pytest.mark.parametrize(
    "entry",
    [
        struct.pack("<2HI4s", 0x011A, 2, 3, b"72\0"),
        struct.pack("<2H2I", 0x8769, 4, 1, 10**6),
        struct.pack("<2HI4s", 0x8825, 2, 4, b"GPS\0"),
    ],
    ids=["resolution as text", "a pointer past the end", "a pointer as text"],
)
def test_a_malformed_tag_costs_neither_the_image_nor_its_orientation(entry):
    upright = np.rot90(shown(encoded(RGB, "JPEG")), -1)
    assert np.array_equal(shown(encoded(RGB, "JPEG", exif=exif(6, entry))), upright)


@pytest.mark.parametrize(
    "extra",
    [
        chunk(b"eXIf", b"\0\1no header"),
        chunk(b"tEXt", b"Title\0x", crc=1),
        chunk(b"iCCP", b"x\0\7junk"),
        chunk(b"zTXt", b"x\0\0" + zlib.compress(bytes(2**23))),
        chunk(b"tEXt", b"Comment\0<html>"),
    ],
    ids=lambda extra: extra[4:8].decode(),
)
def test_a_png_s_metadata_never_costs_it(tmp_path, extra):
    png = encoded(RGB)
    files = photos("ab") | {"a/odd.png": png[:33] + extra + png[33:]}
    assert np.array_equal(shown(files["a/odd.png"]), RGB)
    prepare("folder", tmp_path / "out", write_files(tmp_path / "in", files), size=8)
    assert sum(map(len, files_by_split(tmp_path / "out").values())) == 7


def test_a_jpeg_may_lack_its_end_mark_but_no_pixel():
    data = encoded(noise(64, 64, 3), "JPEG")
    assert np.array_equal(shown(data[:-2]), shown(data))
    with pytest.raises(UserError, match="truncated"):
        shown(data[:-200])


def test_white_may_be_zero_in_a_deep_tiff():
    data = encoded(RAMP.astype(np.uint16) * 257, "TIFF", tiffinfo={262: 0})
    assert np.array_equal(images.pixels(data, "it", (1, 16, 16), None)[0], 255 - RAMP)


DAMAGED = {"a/x.png": b"", "a/y.jpg": encoded(noise(64, 64, 3), "JPEG")[:900], "b/z.png": b"<html>"}


def test_all_damaged_files_are_listed_and_an_option_leaves_them_out(tmp_path):
    source = write_files(tmp_path / "in", photos("ab", 20) | DAMAGED)
    with pytest.raises(UserError, match=r"(?s)x\.png.*y\.jpg.*z\.png.*3 images .* --skip-damaged"):
        prepare("folder", tmp_path / "out", source, workers=2)
    prepare("folder", tmp_path / "out", source, skip_damaged=True)
    stored = {file: name for own in files_by_split(tmp_path / "out").values() for file, name in own.items()}
    assert stored == {file: file[0] for file in photos("ab", 20)}


def test_likewise_in_shards_that_stay_as_they_are(tmp_path):
    urls = {}
    for split in ("train", "test"):
        files = {}
        for n, content in enumerate([b"", encoded(RGB), split.encode(), encoded(RGB[::-1]), b"x"]):
            files |= {f"{n}.png": content, f"{n}.cls": b"%d" % (n // 2)}
        urls[split] = [str(write_tar(tmp_path / f"{split}.tar", files))]
    with pytest.raises(UserError, match=r"(?s)train\.tar, sample 0.*test\.tar, sample 4.*6 images"):
        index(urls, tmp_path / "out")
    assert index(urls, tmp_path / "out", skip_damaged=True) == verify(str(tmp_path / "out"))
    batch = whole(dataset(tmp_path / "out"))
    assert np.array_equal(batch.images.permute(0, 2, 3, 1), [RGB, RGB[::-1]]) and batch.labels.tolist() == [
        0,
        1,
    ]

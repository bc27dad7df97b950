"""Small synthetic data sets in the layouts of the real ones, and plain readers to compare with."""

import io
import itertools
import json
import tarfile
import zlib

import numpy as np
import torch
import webdataset
from PIL import Image

from pmoe.data.config import DataConfig
from pmoe.data.loading.dataset import Batch, open_dataset
from pmoe.data.shards.manifest import ImageFormat
from pmoe.data.shards.writer import write_manifest, write_shard
from pmoe.data.sources.source import numbered

ATTRIBUTES = ["5_o_Clock_Shadow", "Black_Hair", "Blond_Hair", "Eyeglasses", "Smiling", "Young"]


def noise(*shape, seed=0):
    return np.random.default_rng(seed).integers(0, 256, shape, np.uint8)


def encoded(image, format="PNG", **options):
    image = Image.fromarray(image) if isinstance(image, np.ndarray) else image
    image.save(file := io.BytesIO(), format, **options)
    return file.getvalue()


def write_files(folder, files):
    for name, content in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_bytes(content.encode() if isinstance(content, str) else content)
    return folder


def write_tar(path, files, mode="w"):
    with tarfile.open(path, mode) as tar:
        for name, content in files.items():
            member = tarfile.TarInfo(name)
            member.size = len(content)
            tar.addfile(member, io.BytesIO(content))
    return path


def write_shards(folder, sizes, shape=(3, 4, 4), classes=10, attributes=None):
    """Shards of the given sizes, as both splits. Returns the images; a sample's label is its id % classes."""
    folder.mkdir(exist_ok=True)
    images = noise(sum(sizes), *shape)
    samples = numbered("train", images, np.arange(len(images)) % classes)
    if attributes is not None:
        bits = attributes @ 2 ** np.arange(len(ATTRIBUTES))
        samples = [sample._replace(attributes=int(own)) for sample, own in zip(samples, bits, strict=True)]
    layout = ImageFormat(channels=shape[0], height=shape[1], width=shape[2], raw=True)
    edges = itertools.pairwise(np.cumsum([0, *sizes]))
    shards = [write_shard(folder / f"{n}.tar", samples[a:b], layout, []) for n, (a, b) in enumerate(edges)]
    names = [] if attributes is None else ATTRIBUTES
    write_manifest(folder, {"train": shards, "test": shards}, layout, list(map(str, range(classes))), names)
    return images


def dataset(shards="digits", seed=0, **keys):
    return open_dataset(DataConfig(shards=str(shards), **keys), seed)


def joined(batches):
    return Batch(*map(torch.cat, zip(*batches, strict=True)))


def whole(data, split="train"):
    return joined(data.eval_batches(split, data.counts[split], 0, 1))


def steps(data, batch_size, count, rows=None, start=0):
    stream = data.train_batches(batch_size, rows or range(batch_size), start)
    batches = list(itertools.islice(stream, count))
    stream.close()
    return batches


def by_webdataset(folder, split):
    """Every sample, by key, as webdataset itself decodes it."""
    shards = sorted(map(str, folder.glob(f"{split}-*.tar")))
    return {
        sample["__key__"]: sample
        for sample in webdataset.WebDataset(shards, shardshuffle=False).decode("rgb8")
    }


def photos(folders, count=3, side=8):
    """Files by name: `count` images, all different, in each folder."""
    names = [f"{folder}/{number}.png" for folder in folders for number in range(count)]
    return {name: encoded(noise(side, side, 3, seed=zlib.crc32(name.encode()))) for name in names}


def files_by_split(out):
    """For each split of prepared shards, the class of each source file."""
    manifest = json.loads((out / "manifest.json").read_text())
    return {
        split: {s["json"]["file"]: manifest["classes"][s["cls"]] for s in by_webdataset(out, split).values()}
        for split in manifest["splits"]
    }

"""`pmoe data index`: a manifest and indexes for WebDataset shards that another tool wrote."""

import math
import re
from collections import Counter
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import NamedTuple

import numpy as np
from braceexpand import braceexpand

from pmoe import folders
from pmoe.address import Address
from pmoe.data import images
from pmoe.data.config import DataConfig
from pmoe.data.images import LARGEST_RAW_SIDE, PixelRange
from pmoe.data.shards import foreign, labels, manifest
from pmoe.data.shards.download import allowed, download
from pmoe.data.shards.manifest import (
    HASH,
    MAX_SIDE,
    PHOTO_SIDE,
    RECORD,
    ImageFormat,
    Manifest,
    Shard,
    StoredFile,
)
from pmoe.data.shards.survey import Findings, Say, check_options, survey
from pmoe.data.shards.writer import Indexed, add_checksums, moments, write_manifest, write_table
from pmoe.errors import UserError
from pmoe.processes import in_parallel

MAX_SHARDS = 1_000_000


class Reading(NamedTuple):
    size: int | None
    grey: bool
    image_field: str | None
    label_field: str | None


@dataclass
class Forms:
    """How some images are stored."""

    sizes: set[tuple[int, int]] = field(default_factory=set)
    """Heights and widths; of mixed ones, two."""
    kinds: set[tuple[int, bool]] = field(default_factory=set)
    """Channels, and whether it is raw."""
    longest_short_side: int = 0

    def add(self, other: "Forms") -> None:
        self.sizes = set(sorted(self.sizes | other.sizes)[:2])
        self.kinds |= other.kinds
        self.longest_short_side = max(self.longest_short_side, other.longest_short_side)

    def layout(self, size: int | None, grey: bool, pixel_range: PixelRange | None) -> ImageFormat:
        channels = 1 if grey or all(own == 1 for own, _ in self.kinds) else 3
        mixed = len(self.sizes) > 1 or max(min(self.sizes)) > MAX_SIDE
        side = size or (min(self.longest_short_side, PHOTO_SIDE) if mixed else None)
        height, width = (side, side) if side else min(self.sizes)
        raw = self.kinds == {(channels, True)} and self.sizes == {(height, width)}
        whole = not raw and (max(height, width) > LARGEST_RAW_SIDE or (mixed and not size))
        return ImageFormat(
            channels=channels, height=height, width=width, raw=raw, whole=whole, pixel_range=pixel_range
        )


class Scanned(NamedTuple):
    tar: StoredFile
    records: np.ndarray
    """Their labels are places in `seen`."""
    seen: dict[str, str]
    """Each label as it is written, with a sample to name."""
    forms: Forms
    moments: np.ndarray
    hashes: np.ndarray
    findings: Findings


def index(
    urls: dict[str, list[str]],
    out: Path,
    *,
    size: int | None = None,
    grey: bool = False,
    pixel_range: PixelRange | None = None,
    skip_damaged: bool = False,
    names: Path | None = None,
    labels_are: str | None = None,
    image_field: str | None = None,
    label_field: str | None = None,
    workers: int = 1,
    say: Say = print,
) -> Manifest:
    """The shards stay where they are. Every image is decoded once, for the mean and to find faults now."""
    check_options(size, pixel_range)
    listed = labels.read_names(names) if names else None
    shards = [(split, each) for split, patterns in urls.items() for p in patterns for each in _expand(p)]
    address, times = Counter(address for _, address in shards).most_common(1)[0]
    if times > 1:
        raise UserError(f"{address} is given {times} times; give each shard once, in one split")
    indexes = [f"{split}-{number:06d}.index" for number, (split, _) in enumerate(shards)]
    # The folder of the shards is the usual place for their manifest.
    inside = any(not address.scheme and Path(address).is_relative_to(out.absolute()) for _, address in shards)
    with folders.staged(
        out, folders.Output("shards", lambda _: inside, in_one_go=True), manifest.NAME
    ) as stage:
        folders.refuse_to_replace(out, [manifest.NAME, *indexes, *map(manifest.hashes_name, urls)])
        reading = Reading(size, grey, image_field, label_field)

        def scan_all(pixel_range: PixelRange | None) -> list[Scanned]:
            jobs = [
                partial(_scan, address, out, stage / f"{number}.download", reading, pixel_range)
                for number, (_, address) in enumerate(shards)
            ]
            return list(in_parallel(jobs, workers, "Indexing"))

        scans, pixel_range = survey(scan_all, pixel_range, skip_damaged, say)
        _refuse_copies([address for _, address in shards], scans)
        forms = Forms()
        for scan in scans:
            forms.add(scan.forms)
        layout = forms.layout(size, grey, pixel_range)
        seen = {label: sample for scan in reversed(scans) for label, sample in scan.seen.items()}
        classes, places = labels.resolve(seen, listed, labels_are)

        splits: dict[str, list[Indexed]] = {split: [] for split in urls}
        for (split, _), name, scan in zip(shards, indexes, scans, strict=True):
            scan.records["label"] = np.array([places[label] for label in scan.seen])[scan.records["label"]]
            shard = Shard(
                count=len(scan.records), tar=scan.tar, index=write_table(stage / name, scan.records)
            )
            total = scan.moments[:, : layout.channels]
            splits[split].append(Indexed(shard, total, scan.hashes, scan.records["label"]))
        return write_manifest(stage, splits, layout, classes, [], say)


def _expand(pattern: str) -> Iterator[Address]:
    if (url := allowed(pattern)).has_credentials:
        raise UserError(
            f"{url} has credentials, which a manifest must not hold; index a local copy "
            "with --out set to its folder, upload that, and put the credentials in data.shards"
        )
    if _count(url) > MAX_SHARDS:
        raise UserError(f"{url} names over {MAX_SHARDS:,} shards, which is the limit; check its range")
    try:
        addresses = list(map(Address, braceexpand(url)))
    except ValueError:
        raise UserError(f"{url} has unbalanced braces; write a range as {{000..009}}") from None
    for address in addresses:
        if address.scheme:
            yield address
            continue
        path = Path(address).expanduser().absolute()
        wildcard = (path / "*.tar" if path.is_dir() else path).relative_to(path.anchor)
        matches = [path] if path.is_file() else sorted(Path(path.anchor).glob(str(wildcard)), key=str)
        if not matches:
            raise UserError(f"there is no shard at {address}; check the path")
        yield from (Address(str(match)) for match in matches)


def _count(pattern: str) -> int:
    """Of the numbered ranges alone, which braceexpand would spell out before giving the first name."""
    return math.prod(abs(int(b) - int(a)) + 1 for a, b in re.findall(r"\{(\d+)\.\.(\d+)", pattern))


def _scan(
    address: Address, out: Path, copy: Path, reading: Reading, pixel_range: PixelRange | None
) -> Scanned:
    path, name = Path(address), str(address)
    if address.scheme:
        with (path := copy).open("wb") as sink:
            download(address, sink, DataConfig().retries)
    elif path.is_relative_to(out.absolute()):
        # Relative, so that the folder can be moved or served.
        name = str(path.relative_to(out.absolute()))
    size = (reading.size, reading.size) if reading.size else None
    records, hashes, findings, forms = [], [], Findings(), Forms()
    seen: dict[str, tuple[int, str]] = {}
    total = np.zeros((3, 1 if reading.grey else 3), np.int64)
    with path.open("rb") as file:
        for key, members in foreign.samples(file, address):
            sample = f"{address}, sample {key}"
            member = foreign.image_member(members, reading.image_field, sample)
            label = foreign.label(file, members, reading.label_field, sample)
            try:
                data = foreign.content(file, member, sample)
                image, content = findings.examine(data, sample, size, pixel_range)
            except UserError as error:
                findings.faults.append(str(error))
                continue
            raw = image.size == (size or image.size) and data.endswith(image.tobytes())
            forms.add(Forms({image.size[::-1]}, {(1 if image.mode == "L" else 3, raw)}, min(image.size)))
            total += moments(images.fit(image, (total.shape[1], *(size or image.size[::-1]))))
            end = max(part.offset_data + part.size for part in members.values())
            place, _ = seen.setdefault(label, (len(seen), sample))
            records.append((end, member.offset_data, member.size, 0, place, 0))
            hashes.append(content)
    if not records and not findings.faults:
        raise UserError(f"{address} holds no samples; leave it out")
    tar = add_checksums(path, name, table := np.array(records, RECORD))
    copy.unlink(missing_ok=True)
    samples = {label: sample for label, (_, sample) in seen.items()}
    return Scanned(tar, table, samples, forms, total, np.array(hashes, HASH), findings)


def _refuse_copies(addresses: list[Address], scans: list[Scanned]) -> None:
    firsts: dict[str, Address] = {}
    for address, scan in zip(addresses, scans, strict=True):
        if not len(scan.records):
            raise UserError(f"no image in {address} can be read; leave it out")
        if (first := firsts.setdefault(scan.tar.sha256, address)) != address:
            raise UserError(f"{first} and {address} are the same shard; give each shard once, in one split")

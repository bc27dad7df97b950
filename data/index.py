"""`pmoe data index`: a manifest and indexes for WebDataset shards that another tool wrote."""

import itertools
import json
import tarfile
from collections import Counter
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import BinaryIO, NamedTuple

import numpy as np
from braceexpand import braceexpand

from pmoe.data import images
from pmoe.data.addresses import allowed, is_remote, public
from pmoe.data.config import DataConfig
from pmoe.data.manifest import MAX_SIDE, RECORD, Layout, Manifest
from pmoe.data.reader import TAR_BLOCK
from pmoe.data.storage import download
from pmoe.data.writer import Indexed, count_values, in_parallel, seal, staging, write_manifest
from pmoe.errors import UserError

MAX_CLASSES = 100_000
LABEL_NAMES = ("cls", "cls2", "class", "label", "cls.txt", "label.txt")


class Scanned(NamedTuple):
    indexed: Indexed
    forms: dict[Layout, str]
    """Each way that an image is stored, with a sample to name."""
    classes: int


def index(
    urls: dict[str, list[str]],
    out: Path,
    *,
    size: int | None = None,
    grey: bool = False,
    names: Path | None = None,
    workers: int = 1,
) -> Manifest:
    """The shards stay where they are. Every image is decoded once, for the mean and to find faults now."""
    if size and size > MAX_SIDE:
        raise UserError(f"--size {size} is past the limit of {MAX_SIDE}; lower it")
    classes = _class_names(names) if names else []
    shards = [
        (split, address) for split, patterns in urls.items() for p in patterns for address in _expand(p)
    ]
    address, times = Counter(address for _, address in shards).most_common(1)[0]
    if times > 1:
        raise UserError(f"{address} is given {times} times; give each shard once, in one split")
    with staging(out, may_hold_files=True) as stage:
        jobs = [
            partial(_scan, address, out, stage / f"{split}-{number:06d}.index", size, grey, classes)
            for number, (split, address) in enumerate(shards)
        ]
        scans = in_parallel(jobs, workers, "Indexing")
        layout = _common({form: sample for scan in scans for form, sample in scan.forms.items()}, grey)
        splits: dict[str, list[Indexed]] = {split: [] for split in urls}
        for (split, _), scan in zip(shards, scans, strict=True):
            splits[split].append(scan.indexed._replace(histogram=scan.indexed.histogram[: layout.channels]))
        classes = classes or list(map(str, range(max(scan.classes for scan in scans))))
        return write_manifest(stage, splits, layout, classes, [])


def _class_names(file: Path) -> list[str]:
    try:
        return [line.strip() for line in file.read_text("utf-8-sig").splitlines() if line.strip()]
    except (OSError, UnicodeDecodeError) as error:
        raise UserError(
            f"cannot read --classes {file} ({error}); give UTF-8 text with a name a line"
        ) from None


def _expand(pattern: str) -> Iterator[str]:
    if public(allowed(pattern)) != pattern:
        raise UserError(
            f"{public(pattern)} has credentials, which a manifest must not hold; index a local copy "
            "with --out set to its folder, upload that, and put the credentials in data.shards"
        )
    try:
        addresses = list(braceexpand(pattern))
    except ValueError:
        raise UserError(f"{pattern} has unbalanced braces; write a range as {{000..009}}") from None
    for address in addresses:
        if is_remote(address):
            yield address
            continue
        path = Path(address).expanduser().absolute()
        wildcard = (path / "*.tar" if path.is_dir() else path).relative_to(path.anchor)
        matches = [str(path)] if path.is_file() else sorted(map(str, Path(path.anchor).glob(str(wildcard))))
        if not matches:
            raise UserError(f"there is no shard at {address}; check the path")
        yield from matches


def _scan(
    address: str, out: Path, index_file: Path, size: int | None, grey: bool, classes: list[str]
) -> Scanned:
    path, name = Path(address), address
    if is_remote(address):
        with (path := index_file.with_suffix(".download")).open("wb") as sink:
            download(address, sink, DataConfig().retries)
    elif path.is_relative_to(out.absolute()):
        # Relative, so that the folder can be moved or served.
        name = str(path.relative_to(out.absolute()))
    records, forms = [], {}
    histogram = np.zeros((1 if grey else 3, 256), np.int64)
    with path.open("rb") as file:
        for key, members in _samples(file, address):
            sample = f"{address}, sample {key}"
            member = _image_member(members, sample)
            data = _content(file, member, sample)
            image = images.decode(data, sample, (size, size) if size else None)
            width, height = (size, size) if size else image.size
            if max(width, height) > MAX_SIDE:
                raise UserError(f"{sample} is {width}x{height}, past the limit of {MAX_SIDE}; give --size")
            raw = image.size == (width, height) and data.endswith(image.tobytes())
            form = Layout(channels=1 if image.mode == "L" else 3, height=height, width=width, raw=raw)
            if form not in forms:
                forms[form] = sample
                _common(forms, grey)
            histogram += count_values(images.fit(image, (len(histogram), height, width)))
            end = max(part.offset_data + part.size for part in members.values())
            records.append(
                (end, member.offset_data, member.size, 0, _label(file, members, classes, sample), 0)
            )
    if not records:
        raise UserError(f"{address} holds no samples; leave it out")
    table = np.array(records, RECORD)
    shard = seal(path, name, table, index_file)
    if is_remote(address):
        path.unlink()
    return Scanned(Indexed(shard, histogram), forms, int(table["label"].max()) + 1)


def _samples(file: BinaryIO, address: str) -> Iterator[tuple[str, dict[str, tarfile.TarInfo]]]:
    """WebDataset's grouping: neighbours whose names agree up to the first dot."""
    images.refuse_html(start := file.read(TAR_BLOCK), address)
    if start.startswith((b"\x1f\x8b", b"BZh9", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")):
        raise UserError(
            f"{address} is compressed, so its samples cannot be read one by one; decompress it to a .tar"
        )
    file.seek(0)
    parts: list[tuple[str, str, tarfile.TarInfo]] = []
    try:
        with tarfile.open(fileobj=file, mode="r:") as tar:
            for member in tar:
                folder, slash, base = member.name.rpartition("/")
                stem, _, ending = base.partition(".")
                if stem and ending and not member.isdir():
                    parts.append((folder + slash + stem, ending.lower(), member))
            # tarfile takes a cut between members, or a damaged header, for the end.
            file.seek(tar.offset)
            if file.read(2 * TAR_BLOCK) != bytes(2 * TAR_BLOCK):
                raise tarfile.ReadError("it has no end mark")
    except tarfile.TarError as error:
        place = f" at or after sample {parts[-1][0]}" if parts else ", or is no tar file"
        raise UserError(f"{address} is cut short or damaged{place} ({error}); copy it again") from None
    for key, group in itertools.groupby(parts, lambda part: part[0]):
        members: dict[str, tarfile.TarInfo] = {}
        for _, ending, member in group:
            if members.setdefault(ending, member) is not member:
                raise UserError(f"{address} holds {member.name} twice; give each sample its own name")
        yield key, members


def _content(file: BinaryIO, member: tarfile.TarInfo, sample: str) -> bytes:
    if not member.isfile():
        raise UserError(
            f"{sample}: {member.name} is a link; write the shard with `tar -h --hard-dereference`"
        )
    images.refuse_large(member.size, sample)
    file.seek(member.offset_data)
    return file.read(member.size)


def _image_member(members: dict[str, tarfile.TarInfo], sample: str) -> tarfile.TarInfo:
    # A plain .jpg is the image, even beside a .mask.png.
    found = [ending for ending in members if ending in images.ENDINGS]
    found = found or [ending for ending in members if ending.rpartition(".")[2] in images.ENDINGS]
    if len(found) != 1:
        raise UserError(
            f"{sample} has {len(found)} images among its files ({', '.join(members)}); it needs one, "
            "next to its label in the tar (`tar --sort=name`)"
        )
    return members[found[0]]


def _label(file: BinaryIO, members: dict[str, tarfile.TarInfo], classes: list[str], sample: str) -> int:
    label = None
    try:
        if ending := next((name for name in LABEL_NAMES if name in members), None):
            label = _content(file, members[ending], sample).decode("utf-8-sig").strip()
        elif "json" in members and isinstance(
            about := json.loads(_content(file, members["json"], sample)), dict
        ):
            label = next((str(about[name]) for name in LABEL_NAMES if name in about), None)
    except ValueError as error:
        raise UserError(f"{sample} has an unreadable label ({error}); write it as UTF-8 text") from None
    if label is None:
        raise UserError(
            f'{sample} has no label; put a .cls file, or a .json file with "label", next to the image '
            "in the tar (`tar --sort=name`)"
        )
    limit = len(classes) or MAX_CLASSES
    if label.isdecimal() and len(label) < 20 and int(label) < limit:
        return int(label)
    if label in classes:
        return classes.index(label)
    raise UserError(
        f"{sample} has the label {label[:40]!r}; use a number from 0 to {limit - 1}, or a name from --classes"
    )


def _common(forms: dict[Layout, str], grey: bool) -> Layout:
    first = next(iter(forms))
    for form, sample in forms.items():
        if form.shape[1:] != first.shape[1:]:
            raise UserError(
                f"{forms[first]} is {first.width}x{first.height} but {sample} is {form.width}x{form.height}; "
                "give --size to scale them all to one"
            )
    channels = 1 if grey else max(form.channels for form in forms)
    return first.model_copy(
        update={"channels": channels, "raw": all(f.raw and f.channels == channels for f in forms)}
    )

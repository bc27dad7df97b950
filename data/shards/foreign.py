"""Finds each sample's image and label in a WebDataset shard that another tool wrote."""

import itertools
import json
import re
import tarfile
from collections.abc import Iterator
from typing import BinaryIO

from pmoe.data import images
from pmoe.data.shards.reader import TAR_BLOCK
from pmoe.data.sources.files import refuse_other_format
from pmoe.errors import UserError

LABEL_NAMES = ("cls", "cls2", "class", "label", "cls.txt", "label.txt")
JSON_NAMES = ("json", "jsn")

Members = dict[str, tarfile.TarInfo]
"""A sample's files by field: what follows the first dot of their names, in lower case."""


def samples(file: BinaryIO, address: str) -> Iterator[tuple[str, Members]]:
    """WebDataset's grouping: neighbours whose names agree up to the first dot."""
    start = file.read(TAR_BLOCK)
    if b"ustar" not in start:
        refuse_other_format(start, address)
        if start.startswith((b"\x1f\x8b", b"BZh", b"\xfd7zXZ", b"\x28\xb5\x2f\xfd")):
            raise UserError(
                f"{address} is compressed, so its samples cannot be read one by one; decompress it to a .tar"
            )
        if start.startswith(b"PK\x03\x04"):
            raise UserError(f"{address} is a zip archive; give it to `pmoe data prepare folder` as --source")
    file.seek(0)
    parts: list[tuple[str, str, tarfile.TarInfo]] = []
    try:
        with tarfile.open(fileobj=file, mode="r:") as tar:
            for member in tar:
                folder, slash, base = member.name.rpartition("/")
                stem, _, field = base.partition(".")
                # As in webdataset, names like __meta__ are the shard's own.
                if stem and field and not member.isdir() and not re.match("__[^/]*__($|/)", member.name):
                    parts.append((folder + slash + stem, field.lower(), member))
            # tarfile takes a cut between members, or a damaged header, for the end.
            file.seek(tar.offset)
            if file.read(2 * TAR_BLOCK) != bytes(2 * TAR_BLOCK):
                raise tarfile.ReadError("it has no end mark")
    except tarfile.TarError as error:
        if not parts and b"ustar" not in start:
            raise UserError(f"{address} is not a tar file; give WebDataset shards") from None
        place = f" at or after sample {parts[-1][0]}" if parts else ""
        raise UserError(f"{address} is cut short or damaged{place} ({error}); copy it again") from None
    for key, group in itertools.groupby(parts, lambda part: part[0]):
        members: Members = {}
        for _, field, member in group:
            if members.setdefault(field, member) is not member:
                raise UserError(f"{address} holds {member.name} twice; give each sample its own name")
        yield key, members


def content(file: BinaryIO, member: tarfile.TarInfo, sample: str) -> bytes:
    if not member.isfile():
        raise UserError(
            f"{sample}: {member.name} is a link; write the shard with `tar -h --hard-dereference`"
        )
    images.refuse_large(member.size, sample)
    file.seek(member.offset_data)
    return file.read(member.size)


def _fields(members: Members, endings: frozenset[str] | tuple[str, ...]) -> list[str]:
    """A plain `.jpg` is the image even beside a `.mask.png`, and otherwise a named field will do."""
    plain = [field for field in members if field in endings]
    return plain or [field for field in members if field.endswith(tuple(f".{end}" for end in endings))]


def image_member(members: Members, chosen: str | None, sample: str) -> tarfile.TarInfo:
    found = (
        [field for field in members if field == chosen.lower()]
        if chosen
        else _fields(members, images.ENDINGS)
    )
    if len(found) > 1 and all(f"{field.rpartition('.')[0]}.cls" in members for field in found):
        raise UserError(
            f"{sample} looks like {len(found)} samples, as a key ends at its first dot; rename them"
        )
    if len(found) > 1:
        raise UserError(
            f"{sample} has the images {', '.join(found)}; choose one, as in --image-field {found[0]}"
        )
    if not found:
        raise UserError(
            f"{sample} has 0 images among its files ({', '.join(members)}); it needs one, "
            "next to its label in the tar (`tar --sort=name`), and named as any --image-field"
        )
    return members[found[0]]


def label(file: BinaryIO, members: Members, chosen: str | None, sample: str) -> str:
    """From a file of its own, or else from a key of a JSON file. `chosen` names either."""
    names = (chosen.lower(),) if chosen else LABEL_NAMES
    try:
        found = {field: content(file, members[field], sample) for field in _fields(members, names)}
        labels: dict[str, object] = {field: data.decode("utf-8-sig") for field, data in found.items()}
        for field in [] if labels else _fields(members, JSON_NAMES):
            if isinstance(about := json.loads(content(file, members[field], sample)), dict):
                labels |= {key: value for key, value in about.items() if key.lower() in names}
    except (ValueError, RecursionError) as error:
        raise UserError(f"{sample} has an unreadable label ({error}); write it as UTF-8 text") from None
    texts = {str(value).strip() for value in labels.values()}
    if len(texts) > 1:
        raise UserError(
            f"{sample} has the labels {', '.join(labels)}; choose one, as in --label-field {min(labels)}"
        )
    if (
        not all(texts)
        or not labels
        or not all(isinstance(value, str | int | float) for value in labels.values())
    ):
        raise UserError(
            f'{sample} has no label; put a .cls file, or a .json file with "label", next to the image in the '
            f"tar (`tar --sort=name`), or name its file ({', '.join(members)}) or JSON key in --label-field"
        )
    return texts.pop()

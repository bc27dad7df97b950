"""Which image file a table's cell names: by path, name or id, and with or without its ending."""

import re
import unicodedata
from collections import defaultdict
from typing import NamedTuple
from urllib.parse import unquote, urlsplit

from pmoe.data.sources.files import File
from pmoe.data.sources.source import split_named
from pmoe.data.sources.tables import is_image


class Match(NamedTuple):
    closeness: tuple[int, ...]
    files: list[File]
    """Several if the cell fits them equally well."""


def _parts(path: str) -> list[str]:
    if re.match("[a-z0-9]+://", path):
        path = unquote(urlsplit(path).path)
    # macOS stores accents apart from their letters.
    return [part for part in re.split(r"[/\\]", unicodedata.normalize("NFC", path)) if part not in ("", ".")]


def _stem(name: str) -> str:
    return name.rpartition(".")[0] if is_image(name) else name


def _key(parts: list[str]) -> tuple[str, ...]:
    """A spreadsheet writes the id 000123 as 123, and pandas as 123.0."""
    stem = _stem(parts[-1])
    number = re.fullmatch(r"0*([0-9]+)([.,]0+)?", stem)
    return *map(str.casefold, parts[:-1]), number[1] if number else stem.casefold()


def split_of(file: File) -> str | None:
    """The one that its outermost folder of such a name stands for."""
    return next(filter(None, map(split_named, file.name.parts[:-1])), None)


class FileIndex:
    def __init__(self, files: list[File]) -> None:
        self.by_tail: dict[tuple[str, ...], list[File]] = defaultdict(list)
        for file in files:
            key = _key(_parts(str(file.name)))
            for start in range(len(key)):
                self.by_tail[key[start:]].append(file)
        self.folders = {name for key in self.by_tail for name in key[:-1]}
        self.splits_sharing_names = {
            split
            for key, own in self.by_tail.items()
            if len(key) == 1 < len(own) and len(splits := set(map(split_of, own))) > 1
            for split in splits
        }

    def find(self, cell: str, split: str | None = None) -> Match | None:
        """The files that share the most folders with it, and then the most of its spelling.

        `split` is that of the cell's row, where a folder for it tells files of one name apart.
        """
        if not (parts := _parts(cell)):
            return None
        key, name = _key(parts), parts[-1]
        tail = next((key[start:] for start in range(len(key)) if key[start:] in self.by_tail), None)
        if tail is None:
            return None
        folder = key[-len(tail) - 1] if len(tail) < len(key) else ""
        # With `cat/1.jpg` missing, `dog/1.jpg` is another image. So is `test/1.jpg` for the training rows.
        if folder in self.folders and len(tail) == 1:
            return None
        shares_names = len(key) == 1 and split in self.splits_sharing_names
        named = split if shares_names else split_named(folder)

        def closeness(file: File) -> tuple[int, ...]:
            own = _parts(file.name.name)[-1]
            spelling = own == name, own.casefold() == name.casefold(), _stem(own) == _stem(name)
            return len(tail), split is not None and split_of(file) == split, *spelling

        files = [file for file in self.by_tail[tail] if not named or split_of(file) in (named, None)]
        if not files:
            return None
        best = max(map(closeness, files))
        return Match(best, files if len(files) == 1 else [file for file in files if closeness(file) == best])

    def knows(self, cell: str) -> bool:
        """Quickly, whether some file has its name."""
        return bool(parts := _parts(cell)) and _key(parts[-1:]) in self.by_tail

"""A folder or an archive as one list of files, so that no source cares which it was given."""

import bisect
import itertools
import os
import re
import shutil
import tarfile
import tempfile
import zipfile
import zlib
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from functools import lru_cache
from pathlib import Path, PurePosixPath
from typing import NamedTuple

import numpy as np

from pmoe.data.images import refuse_html, refuse_large
from pmoe.data.sources.lazy import Lazy
from pmoe.errors import UserError

ARCHIVE_FAULTS = (OSError, EOFError, zipfile.BadZipFile, tarfile.TarError, zlib.error, RuntimeError)
ARCHIVE_ENDINGS = (".zip", ".tar", ".tar.gz", ".tgz")
LITTER = ("__macosx", "thumbs.db", "desktop.ini")
ZIP_UTF8_FLAG = 0x800
TOP = PurePosixPath()
OTHER_FORMATS = {
    b"ARROW1": "an Arrow file",
    b"\xff\xff\xff\xff": "an Arrow file",
    b"\x89HDF": "an HDF5 file",
    b"\x93NUMPY": "a NumPy array",
    b"Rar!": "a RAR archive",
    b"7z\xbc\xaf": "a 7-Zip archive",
    b"\x89PNG": "one image",
    b"\xff\xd8\xff": "one image",
}


@lru_cache(4)
def _open_zip(path: Path, pid: int, modified: int) -> zipfile.ZipFile:
    """One for each process, because forked ones would share a file position."""
    return zipfile.ZipFile(path)


class File(NamedTuple):
    name: PurePosixPath
    """Inside the folder or archive."""
    source: Path
    unpacked: Path | None
    """The folder that holds it; None for a zip, which is read in place."""
    member: str = ""
    """Its name as the zip spells it."""

    def __str__(self) -> str:
        return f"{self.source}/{self.name}"

    def read(self) -> bytes:
        try:
            if self.unpacked:
                refuse_large((self.unpacked / self.name).stat().st_size, str(self))
                if not (self.unpacked / self.name).is_file():
                    raise OSError("it is a pipe or a device")
                data = (self.unpacked / self.name).read_bytes()
            else:
                archive = _open_zip(self.source, os.getpid(), self.source.stat().st_mtime_ns)
                refuse_large(archive.getinfo(self.member).file_size, str(self))
                data = archive.read(self.member)
        except ARCHIVE_FAULTS as error:
            raise UserError(f"cannot read {self} ({error}); copy or download it again") from None
        refuse_html(data, str(self))
        return data

    def stamp(self) -> object:
        """Changes when its content may have."""
        with suppress(OSError):
            return str(self.name), stamp_of(
                self.source / self.name if self.unpacked == self.source else self.source
            )
        return None


def stamp_of(path: Path) -> tuple[str, int, int]:
    status = path.stat()
    return str(path.absolute()), status.st_size, status.st_mtime_ns


class Siblings(NamedTuple):
    """Some files of one folder."""

    folder: PurePosixPath
    packed_names: np.ndarray
    """As bytes, in a small part of the memory that strings would take."""

    @classmethod
    def of(cls, folder: PurePosixPath, names: Iterable[str]) -> "Siblings":
        return cls(folder, np.array(list(map(os.fsencode, names)), "S"))

    @property
    def size(self) -> int:
        return len(self.packed_names)

    def names(self) -> Iterator[str]:
        return map(os.fsdecode, self.packed_names)


class Files(Lazy[File]):
    """Those of one source. `members` has the zip's spelling of each name that it spells otherwise."""

    def __init__(
        self, source: Path, unpacked: Path | None, groups: Iterable[Siblings], members: Mapping[str, str]
    ) -> None:
        self.source, self.unpacked, self.members = source, unpacked, members
        self.groups = [group for group in groups if group.size]
        self.starts = [0, *itertools.accumulate(group.size for group in self.groups)]
        super().__init__(self.starts[-1], self._file)

    def _file(self, number: int) -> File:
        at = bisect.bisect(self.starts, number) - 1
        name = self.groups[at].folder / os.fsdecode(self.groups[at].packed_names[number - self.starts[at]])
        return File(
            name, self.source, self.unpacked, "" if self.unpacked else self.members.get(str(name), str(name))
        )

    def only(self, groups: Iterable[Siblings]) -> "Files":
        return Files(self.source, self.unpacked, groups, self.members)

    def where(self, keep: Callable[[PurePosixPath, str], bool]) -> "Files":
        """`keep` is given a file's folder and name."""
        return self.only(
            Siblings.of(group.folder, (name for name in group.names() if keep(group.folder, name)))
            for group in self.groups
        )


def list_files(source: Path, scratch: Path) -> Files:
    """Sorted, and without what operating systems leave behind. A tar is unpacked under `scratch`."""
    try:
        if source.is_dir():
            return Files(source, source, _walk(source), {})
        if source.suffix.lower() == ".zip":
            return _zip_files(source)
        unpacked = Path(tempfile.mkdtemp(dir=scratch))
        with tarfile.open(source) as tar:
            tar.extractall(unpacked, filter="data")
        return Files(source, unpacked, _walk(unpacked), {})
    except (FileNotFoundError, PermissionError) as error:
        raise UserError(f"cannot read {error.filename} ({error.strerror}); check --source") from None
    except ARCHIVE_FAULTS as error:
        if source.is_file():
            with source.open("rb") as file:
                refuse_other_format(file.read(256), str(source))
        raise UserError(
            f"{source} is not a folder, or a whole and safe zip or tar archive "
            f"({str(error).splitlines()[0].rstrip(':')}); download it again, or give the unpacked folder"
        ) from None


def _zip_files(source: Path) -> Files:
    with zipfile.ZipFile(source) as archive:
        named = ((_zip_name(member), member.filename) for member in archive.infolist())
        members = {
            str(PurePosixPath(name)): spelt for name, spelt in named if name and not name.endswith("/")
        }
    paths = sorted(parts for name in members if not any(map(_is_litter, parts := name.split("/"))))
    groups = [
        Siblings.of(PurePosixPath(*folder), (parts[-1] for parts in inside))
        for folder, inside in itertools.groupby(paths, lambda parts: parts[:-1])
    ]
    return Files(source, None, groups, {name: spelt for name, spelt in members.items() if name != spelt})


def _zip_name(member: zipfile.ZipInfo) -> str:
    """Windows tools write backslashes, and macOS writes UTF-8 without the flag that says so."""
    name = member.filename
    if not member.flag_bits & ZIP_UTF8_FLAG:
        with suppress(UnicodeError):
            name = name.encode("cp437").decode()
    return re.sub(r"^(\.{0,2}/)+", "", name.replace("\\", "/"))


def refuse_other_format(start: bytes, name: str) -> None:
    """For a file that is not the archive that was expected, by its first bytes."""
    refuse_html(start, name)
    if start.startswith(b"PAR1"):
        raise UserError(f"{name} is a Parquet file; give it to `pmoe data prepare parquet` as --source")
    if kind := next((kind for mark, kind in OTHER_FORMATS.items() if start.startswith(mark)), None):
        raise UserError(
            f"{name} is {kind}, which pmoe does not read as a data set; put the images in a folder for each "
            "class, and use `pmoe data prepare folder`"
        )


def nested_files(archive: File, scratch: Path) -> Files:
    """Of an archive that is itself in a folder or an archive."""
    if archive.unpacked:
        return list_files(archive.unpacked / archive.name, scratch)
    copy = Path(tempfile.mkdtemp(dir=scratch), archive.name.name)
    try:
        with (
            zipfile.ZipFile(archive.source) as outer,
            outer.open(archive.member) as inner,
            copy.open("wb") as sink,
        ):
            shutil.copyfileobj(inner, sink)
    except ARCHIVE_FAULTS as error:
        raise UserError(f"cannot unpack {archive} ({error}); download it again") from None
    return list_files(copy, scratch)


def find(files: Iterable[File], *names: str) -> File | None:
    """The file with the first of these lower-case names that any has, at any depth."""
    for name in names:
        if found := [file for file in files if file.name.name.lower() == name]:
            if len(found) > 1 and len({file.read() for file in found}) > 1:
                raise UserError(f"{found[0]} and {found[1]} differ; give the folder of one as --source")
            return found[0]
    return None


def require(files: Iterable[File], source: Path, *names: str) -> File:
    if file := find(files, *names):
        return file
    raise UserError(
        f"{source} has no {' or '.join(names)}; give the folder or archive that holds it as --source"
    )


def _is_litter(name: str) -> bool:
    return name.startswith(".") or name.lower() in LITTER


def _walk(root: Path, folder: PurePosixPath = TOP, above: tuple[Path, ...] = ()) -> Iterator[Siblings]:
    if (real := (root / folder).resolve()) in above:
        raise UserError(f"{root / folder} is a link to a folder that holds it; remove the link")
    with os.scandir(root / folder) as entries:
        found = sorted((entry.name, entry.is_dir()) for entry in entries if not _is_litter(entry.name))
    for is_folder, alike in itertools.groupby(found, lambda entry: entry[1]):
        if is_folder:
            for name, _ in alike:
                yield from _walk(root, folder / name, (*above, real))
        else:
            yield Siblings.of(folder, (name for name, _ in alike))

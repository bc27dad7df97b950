"""Opens a manifest's files, on disk or through a checked download into a cache that ranks share."""

import contextlib
import io
import os
import stat
import tempfile
from collections.abc import Callable
from functools import cached_property
from pathlib import Path
from typing import BinaryIO

from filelock import FileLock

from pmoe.address import Address
from pmoe.data.config import DataConfig
from pmoe.data.shards import manifest
from pmoe.data.shards.download import allowed, download
from pmoe.data.shards.manifest import Manifest, StoredFile
from pmoe.errors import UserError

MAX_MANIFEST_BYTES = 256 * 2**20


class Storage:
    """The folder or URL of `data.shards`."""

    def __init__(self, config: DataConfig) -> None:
        self.folder = allowed(config.shards).parent_of(manifest.NAME)
        self.retries, self.cache_bytes = config.retries, int(config.cache_gb * 1e9)
        self.cache_dir = config.cache_dir

    def manifest(self) -> Manifest:
        address = self.address(manifest.NAME)
        if address.scheme:
            download(address, text := io.BytesIO(), self.retries, limit=MAX_MANIFEST_BYTES)
            return Manifest.parse(text.getvalue(), address)
        try:
            return Manifest.parse(Path(address).read_bytes(), address)
        except OSError as error:
            raise UserError(
                f"data.shards={self.folder} has no readable {manifest.NAME} ({error.strerror}); write shards "
                f"with `pmoe data prepare KIND --out {self.folder}`, or describe yours with `pmoe data index`"
            ) from None

    def address(self, name: str) -> Address:
        """Where a file named by a manifest is. The folder's credentials never go to another URL."""
        if (address := allowed(name)).scheme:
            return address
        if not self.folder.scheme:
            return Address(str(Path(self.folder).expanduser() / name))
        if name.startswith("/") or ".." in name.split("/"):
            raise UserError(
                f"the manifest in {self.folder} names {name}, which is outside its folder; "
                "index the shards by their URLs"
            )
        return self.folder.child(name)

    def local_path(self, file: StoredFile) -> Path:
        """For a remote file that is its place in the cache, which it may not be in."""
        address = self.address(file.name)
        return self.cache / f"{file.sha256}.shard" if address.scheme else Path(address)

    def open(self, file: StoredFile, progress: Callable[[int], object] = int) -> BinaryIO:
        address = self.address(file.name)
        try:
            if not address.scheme:
                return Path(address).open("rb", buffering=0)
            # At first with no lock, which another file's download may be holding.
            return self._from_cache(file) or self._downloaded(address, file, progress)
        except OSError as error:
            remedy = "check data.cache_dir" if address.scheme else "copy or prepare it again"
            raise UserError(f"cannot open {address} ({error}); {remedy}") from None

    def forget(self, file: StoredFile) -> None:
        """Drops a damaged copy from the cache, so that the next run fetches it anew."""
        if self.address(file.name).scheme:
            # Or another thread could list it as it makes room, and then miss it.
            with FileLock(self.cache / "evict.lock"):
                self.local_path(file).unlink(missing_ok=True)

    @cached_property
    def cache(self) -> Path:
        """This user's own. In a folder that others can write to, they could read or replace its files."""
        folder = Path(self.cache_dir or tempfile.gettempdir()).expanduser()
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        if not self.cache_dir or not _is_private(folder.stat()):
            folder /= f"pmoe-cache-{os.getuid()}"
            folder.mkdir(mode=0o700, exist_ok=True)
            if folder.lstat().st_uid != os.getuid():
                raise UserError(f"the cache {folder} belongs to another user; set another data.cache_dir")
        return folder

    def _from_cache(self, file: StoredFile) -> BinaryIO | None:
        path = self.local_path(file)
        with contextlib.suppress(FileNotFoundError):
            # A node that lost power may have left it short.
            if path.stat().st_size == file.bytes:
                os.utime(path)
                return path.open("rb", buffering=0)
        return None

    def _downloaded(self, url: Address, file: StoredFile, progress: Callable[[int], object]) -> BinaryIO:
        if file.bytes > self.cache_bytes:
            raise UserError(
                f"{url} has {file.bytes:,} bytes, more than "
                f"data.cache_gb={self.cache_bytes / 1e9:g} holds; raise that"
            )
        # Locks are shared by prefix, so that their number is bounded and none is ever deleted.
        with FileLock(self.cache / f"{file.sha256[:2]}.lock"):
            if cached := self._from_cache(file):
                return cached
            # What a killed download leaves is overwritten by the next one under this lock.
            partial = self.cache / f"{file.sha256[:2]}.partial"
            try:
                with partial.open("wb") as sink:
                    download(url, sink, self.retries, ("sha256", file.sha256), file.bytes, progress)
                # Opened first: another rank may evict it as soon as it has its name.
                opened = partial.open("rb", buffering=0)
                with FileLock(self.cache / "evict.lock"):
                    self._make_room(file.bytes)
                    partial.replace(self.local_path(file))
            finally:
                partial.unlink(missing_ok=True)
            return opened

    def _make_room(self, wanted: int) -> None:
        held = [(path.stat(), path) for path in self.cache.glob("[0-9a-f]" * 64 + ".shard")]
        for status, path in sorted(held, key=lambda entry: entry[0].st_mtime_ns, reverse=True):
            wanted += status.st_size
            if wanted > self.cache_bytes:
                path.unlink()


def _is_private(status: os.stat_result) -> bool:
    return status.st_uid == os.getuid() and not status.st_mode & (stat.S_IWGRP | stat.S_IWOTH)

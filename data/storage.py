"""Opens a manifest's files, on disk or through a checked download into a cache that ranks share."""

import base64
import contextlib
import hashlib
import http.client
import io
import os
import string
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Callable
from pathlib import Path
from typing import BinaryIO
from urllib.parse import quote, unquote

from filelock import FileLock

from pmoe.data import manifest
from pmoe.data.addresses import allowed, is_remote, join, public, split
from pmoe.data.config import DataConfig
from pmoe.data.manifest import Manifest, StoredFile
from pmoe.errors import UserError

TIMEOUT_S = 30
FIRST_WAIT_S = 0.1
LONGEST_WAIT_S = 10
MAX_MANIFEST_BYTES = 256 * 2**20


def open_url(url: str) -> BinaryIO:
    bare, login, query = split(url)
    if not url.startswith("http"):
        import fsspec

        keys = dict(zip(("key", "secret"), map(unquote, login.split(":", 1)), strict=True)) if login else {}
        filesystem, path = fsspec.url_to_fs(bare, **keys)
        return filesystem.open(path, "rb")
    request = urllib.request.Request(quote(f"{bare}?{query}" if query else bare, safe=string.punctuation))
    if login:
        token = base64.b64encode(unquote(login if ":" in login else f"{login}:").encode()).decode()
        request.add_unredirected_header("Authorization", f"Basic {token}")
    return urllib.request.urlopen(request, timeout=TIMEOUT_S)


def download(
    url: str,
    sink: BinaryIO,
    retries: int,
    checksum: tuple[str, str] | None = None,
    limit: float = float("inf"),
    progress: Callable[[int], object] | None = None,
    remedy: str = "check the server, the file, and any credentials, which a saved config does not keep",
) -> None:
    """Copies a URL into `sink`. `checksum` is an algorithm and its expected hex digest."""
    for attempt in range(retries + 1):
        time.sleep(min(FIRST_WAIT_S * (2**attempt - 1), LONGEST_WAIT_S))
        sink.seek(0)
        sink.truncate()
        try:
            _copy(url, sink, checksum, limit, progress)
            return
        except ImportError as error:
            raise UserError(f"{public(url)} needs another package: {error}") from None
        except Exception as error:  # Each object store's client has exceptions of its own.
            cause = _cause(error, url)
            if _is_final(error):
                raise UserError(f"cannot fetch {public(url)} ({cause}); {remedy}") from None
    raise UserError(f"cannot fetch {public(url)} in {retries + 1} tries ({cause}); {remedy}")


def _copy(
    url: str,
    sink: BinaryIO,
    checksum: tuple[str, str] | None,
    limit: float,
    progress: Callable[[int], object] | None,
) -> None:
    digest = hashlib.new(checksum[0] if checksum else "sha256", usedforsecurity=False)
    with open_url(url) as source:
        while block := source.read(2**20):
            if sink.tell() + len(block) > limit:
                raise OSError(f"it is longer than {limit:,} bytes")
            digest.update(block)
            sink.write(block)
            if progress:
                progress(len(block))
        # Reading by blocks takes a dropped connection for the end.
        if isinstance(source, http.client.HTTPResponse) and source.length:
            raise OSError(f"the connection dropped after {sink.tell():,} bytes")
    if checksum and digest.hexdigest() != checksum[1]:
        raise OSError(
            f"the {sink.tell():,} bytes received have the wrong checksum: it is cut short or damaged"
        )


def _is_final(error: Exception) -> bool:
    if isinstance(error, urllib.error.HTTPError):
        return error.code < 500 and error.code not in (408, 429)
    return isinstance(error, FileNotFoundError | PermissionError | http.client.InvalidURL | ValueError)


def _cause(error: Exception, url: str) -> str:
    # An HTTP status or an OS error never quotes the URL. Other errors may, with its credentials.
    if isinstance(error, FileNotFoundError):
        return "no such file"
    return str(error) if isinstance(error, OSError) or url == public(url) else type(error).__name__


class Storage:
    """The folder or URL of `data.shards`."""

    def __init__(self, config: DataConfig) -> None:
        self.folder = allowed(config.shards).removesuffix(f"/{manifest.NAME}")
        self.retries, self.cache_bytes = config.retries, int(config.cache_gb * 1e9)
        default = Path(tempfile.gettempdir(), f"pmoe-cache-{os.getuid()}")
        self.cache = Path(config.cache_dir or default).expanduser()

    def manifest(self) -> Manifest:
        address = join(self.folder, manifest.NAME)
        if is_remote(address):
            download(address, text := io.BytesIO(), self.retries, limit=MAX_MANIFEST_BYTES)
            return Manifest.parse(text.getvalue(), public(address))
        try:
            return Manifest.parse(Path(address).read_bytes(), address)
        except OSError as error:
            raise UserError(
                f"data.shards={self.folder} has no readable {manifest.NAME} ({error.strerror}); write shards "
                f"with `pmoe data prepare KIND --out {self.folder}`, or describe yours with `pmoe data index`"
            ) from None

    def address(self, file: StoredFile) -> str:
        """Fit to be shown."""
        return public(join(self.folder, file.name))

    def open(self, file: StoredFile) -> BinaryIO:
        address = join(self.folder, file.name)
        try:
            if is_remote(address):
                return self._cached(address, file)
            return Path(address).open("rb", buffering=0)
        except OSError as error:
            remedy = "check data.cache_dir" if is_remote(address) else "copy or prepare it again"
            raise UserError(f"cannot open {public(address)} ({error}); {remedy}") from None

    def forget(self, file: StoredFile) -> None:
        """Drops a damaged copy from the cache, so that the next run fetches it anew."""
        (self.cache / f"{file.sha256}.shard").unlink(missing_ok=True)

    def _cached(self, url: str, file: StoredFile) -> BinaryIO:
        if file.bytes > self.cache_bytes:
            raise UserError(
                f"{public(url)} has {file.bytes:,} bytes, more than "
                f"data.cache_gb={self.cache_bytes / 1e9:g} holds; raise that"
            )
        self.cache.mkdir(mode=0o700, parents=True, exist_ok=True)
        path = self.cache / f"{file.sha256}.shard"
        # Locks are shared by prefix, so that their number is bounded and none is ever deleted.
        with FileLock(self.cache / f"{file.sha256[:2]}.lock"):
            with contextlib.suppress(FileNotFoundError):
                # A node that lost power may have left it short.
                if path.stat().st_size == file.bytes:
                    os.utime(path)
                    return path.open("rb", buffering=0)
            # What a killed download leaves is overwritten by the next one under this lock.
            partial = self.cache / f"{file.sha256[:2]}.partial"
            try:
                with partial.open("wb") as sink:
                    download(url, sink, self.retries, ("sha256", file.sha256), file.bytes)
                # Opened first: another rank may evict it as soon as it has its name.
                opened = partial.open("rb", buffering=0)
                with FileLock(self.cache / "evict.lock"):
                    self._make_room(file.bytes)
                    partial.replace(path)
            finally:
                partial.unlink(missing_ok=True)
            return opened

    def _make_room(self, wanted: int) -> None:
        held = [(path.stat(), path) for path in self.cache.glob("[0-9a-f]" * 64 + ".shard")]
        for status, path in sorted(held, key=lambda entry: entry[0].st_mtime_ns, reverse=True):
            wanted += status.st_size
            if wanted > self.cache_bytes:
                path.unlink()

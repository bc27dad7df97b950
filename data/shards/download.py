"""Copies a URL into a file, with retries. HTTP is left to requests, and object stores to fsspec."""

import hashlib
import queue
import re
import sys
import threading
import time
from collections.abc import Callable, Generator
from contextlib import closing, suppress
from typing import Any, BinaryIO
from urllib.parse import unquote

from pmoe.address import Address, without_credentials
from pmoe.errors import Stopped, UserError

# A list of what is allowed, as other fsspec protocols and webdataset's `pipe:` run code or write files.
SCHEMES = ("http", "https", "s3", "gs", "gcs", "az", "abfs", "abfss", "hf")
BLOCK_BYTES = 2**17
TIMEOUT_S = 30
"""For each block, so that a server that sends a trickle counts as stalled."""
FIRST_WAIT_S = 0.1
LONGEST_WAIT_S = 10
LONGEST_RETRY_AFTER_S = 600
POLL_S = 0.2

stop_signal: Callable[[], int] = int
"""Gives a signal's number once downloads are to be given up. A job that handles signals sets it."""


def allowed(text: str) -> Address:
    """The address, if it is a path or a URL that can be read just as it is given."""
    address = Address(text)
    if address.startswith("pipe:"):
        raise UserError("pipe: addresses run a command, which pmoe never does; give the shards' path or URL")
    if (address.scheme or "://" in address) and not (
        address.startswith(tuple(f"{scheme}://" for scheme in SCHEMES)) and "::" not in address.split("[")[0]
    ):
        raise UserError(f"{address} cannot be read; use a path, or one of {'://, '.join(SCHEMES)}://")
    if re.search(r"@.*/|^[^:]*:\d+/", address.login):
        raise UserError(
            f"it is unclear where the password before {address} ends; in it write / as %2F, and there or "
            "in the path @ as %40"
        )
    is_s3_key = address.scheme == "s3" and ":" in address.login and not address.query
    if address.has_credentials and not address.scheme.startswith("http") and not is_s3_key:
        raise UserError(
            f"{address} has credentials that {address.scheme}:// cannot take in a URL; put them in the "
            "store's environment variables, such as HF_TOKEN, or AWS_ACCESS_KEY_ID and AWS_SECRET_ACCESS_KEY"
        )
    return address


def download(
    url: Address,
    sink: BinaryIO,
    retries: int,
    checksum: tuple[str, str] | None = None,
    limit: float = float("inf"),
    progress: Callable[[int], object] = int,
    remedy: str = "check the server, the file, and any credentials, which a saved config does not keep",
) -> None:
    """`checksum` is an algorithm and its expected hex digest."""
    for attempt in range(retries + 1):
        sink.seek(0)
        sink.truncate()
        try:
            _copy(url, sink, checksum, limit, progress)
            return
        except Stopped:
            raise
        except ImportError as error:
            raise UserError(f"{url} needs another package: {error}") from None
        except Exception as error:  # Each object store's client has exceptions of its own.
            cause, asked = _cause(error, url), _retry_after(error)
            if asked is None:
                raise UserError(f"cannot fetch {url} ({cause}); {remedy}") from None
            if attempt < retries:
                if asked or isinstance(error, TimeoutError):
                    print(f"{url}: {cause}; trying again in {asked:g} s", file=sys.stderr)
                _wait(asked or min(FIRST_WAIT_S * 2 ** min(attempt, 20), LONGEST_WAIT_S))
    raise UserError(f"cannot fetch {url} in {retries + 1} tries ({cause}); {remedy}")


def _blocks(url: Address) -> Generator[bytes, None, None]:
    user, _, password = map(unquote, url.login.partition(":"))
    if url.scheme.startswith("http"):
        import requests

        # As bytes, or requests would send them in Latin-1.
        auth: Any = (user.encode(), password.encode()) if url.login else None
        with requests.get(url, url.query, auth=auth, stream=True, timeout=2 * TIMEOUT_S) as response:
            response.raise_for_status()
            # Some servers call a .gz file's own compression its encoding, but its checksum is of the file.
            yield from response.raw.stream(BLOCK_BYTES, decode_content=not url.endswith(".gz"))
    else:
        import fsspec

        filesystem, path = fsspec.url_to_fs(url, **({"key": user, "secret": password} if url.login else {}))
        with filesystem.open(path, "rb", block_size=32 * BLOCK_BYTES) as file:
            yield from iter(lambda: file.read(BLOCK_BYTES), b"")


def _copy(
    url: Address,
    sink: BinaryIO,
    checksum: tuple[str, str] | None,
    limit: float,
    progress: Callable[[int], object],
) -> None:
    """A thread of its own reads, as no client's call can be interrupted, or bounded in its whole time."""
    digest = hashlib.new(checksum[0] if checksum else "sha256", usedforsecurity=False)
    arrived: queue.Queue[bytes | Exception] = queue.Queue(16)
    over = threading.Event()

    def read() -> None:
        try:
            with closing(_blocks(url)) as blocks:
                for block in blocks:
                    if over.is_set():
                        return
                    arrived.put(block)
            arrived.put(b"")
        except Exception as error:
            arrived.put(error)

    threading.Thread(target=read, name="pmoe-download", daemon=True).start()
    try:
        while block := _next(arrived):
            if sink.tell() + len(block) > limit:
                raise OSError(f"it is longer than {limit:,} bytes")
            digest.update(block)
            progress(sink.write(block))
    finally:
        over.set()
        # Makes room, so that the thread gets as far as seeing that.
        while not arrived.empty():
            arrived.get()
    if checksum and digest.hexdigest() != checksum[1]:
        raise OSError(
            f"the {sink.tell():,} bytes received have the wrong checksum: it is cut short or damaged"
        )


def _next(arrived: "queue.Queue[bytes | Exception]") -> bytes:
    deadline = time.monotonic() + TIMEOUT_S
    while time.monotonic() < deadline:
        _stop_if_signalled()
        with suppress(queue.Empty):
            if isinstance(item := arrived.get(timeout=POLL_S), Exception):
                raise item
            return item
    raise TimeoutError(f"timed out: the server sent under {BLOCK_BYTES // 1024} KiB in {TIMEOUT_S} s")


def _wait(seconds: float) -> None:
    deadline = time.monotonic() + seconds
    while (left := deadline - time.monotonic()) > 0:
        _stop_if_signalled()
        time.sleep(min(left, POLL_S))


def _stop_if_signalled() -> None:
    if number := stop_signal():
        raise Stopped(number)


def _retry_after(error: Exception) -> float | None:
    """The seconds that the server asks for, or 0. None if another try would be of no use."""
    from requests import HTTPError
    from urllib3.exceptions import InvalidHeader
    from urllib3.util import Retry

    if not isinstance(error, HTTPError):
        return None if isinstance(error, FileNotFoundError | PermissionError | ValueError) else 0
    if error.response.status_code < 500 and error.response.status_code not in (408, 429):
        return None
    try:
        seconds = Retry().get_retry_after(error.response.raw) or 0
    except InvalidHeader:
        return 0
    return seconds if seconds <= LONGEST_RETRY_AFTER_S else None


def _cause(error: Exception, url: Address) -> str:
    from requests import HTTPError

    if isinstance(error, HTTPError):
        asked = error.response.headers.get("Retry-After")
        return f"HTTP Error {error.response.status_code}" + (f", Retry-After: {asked}" if asked else "")
    if isinstance(error, FileNotFoundError):
        return "no such file"
    # A client's own text may quote the request in any form. The error at the root of it is the system's.
    root: BaseException = error
    while root.__cause__ or root.__context__:
        root = root.__cause__ or root.__context__ or root
    if type(root).__module__ in ("builtins", "socket", "ssl") and isinstance(root, OSError):
        return without_credentials(str(root))
    return type(error).__name__ if url.has_credentials else without_credentials(str(error))

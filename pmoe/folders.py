"""The one way in which commands claim, lock and write an output folder.

A folder is a command's to write if it is new, empty, or holds what that command made. A hidden marker
says whose it is. The lock is an `flock` on the marker, and so dies with its process.
"""

import errno
import fcntl
import os
import shutil
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import NamedTuple

from pmoe.errors import UserError, WorkerKilled

NO_LOCKS = "PMOE_NO_LOCKS"
STAGING = ".pmoe-partial"
KEPT = "kept"
WORTH_KEEPING_S = 60
# A new volume comes with the first, and file browsers leave the others.
LITTER = {"lost+found", ".DS_Store", "Thumbs.db", "desktop.ini", ".gitkeep"}
UNSUPPORTED = (errno.ENOSYS, errno.ENOLCK, errno.EOPNOTSUPP, errno.EINVAL)


class Output(NamedTuple):
    """A kind of output folder."""

    name: str
    recognise: Callable[[Path], bool] = lambda _: False
    """Whether a folder is of this kind by its contents, as a copy made with `cp folder/*` has no marker."""
    in_one_go: bool = False
    """The marker then stays only while the folder is written, and proves nothing."""
    option: str = "--out "

    @property
    def marker(self) -> str:
        return f".pmoe-{self.name}"

    def holds(self, folder: Path) -> bool:
        return (not self.in_one_go and (folder / self.marker).exists()) or self.recognise(folder)

    def contents(self, folder: Path) -> list[str]:
        own = {self.marker, STAGING} if self.in_one_go else {self.marker}
        return sorted({path.name for path in folder.iterdir()} - LITTER - own)


def try_lock(descriptor: int, shared: bool = False) -> bool:
    """False if another process holds it."""
    try:
        if not os.environ.get(NO_LOCKS):
            fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


@contextmanager
def claim(folder: Path, kind: Output, lock: bool = True) -> Iterator[None]:
    """Holds the folder. If nothing is written in it, it is left as it was, or not there at all."""
    with ExitStack() as stack:
        try:
            _claim(folder, kind, lock, stack)
        except OSError as error:
            raise UserError(
                f"cannot use {kind.option}{folder}: {error.strerror}; choose another folder"
            ) from None
        yield


def _claim(folder: Path, kind: Output, lock: bool, stack: ExitStack) -> None:
    where, marker = f"{kind.option}{folder}", folder / kind.marker
    for missing in reversed([path for path in (folder, *folder.parents) if not path.exists()]):
        missing.mkdir(exist_ok=True)
        stack.callback(_remove_if_empty, missing)
    others = kind.contents(folder)
    if others and not kind.holds(folder):
        raise UserError(
            f"{where} already holds files, such as {others[0]}, and is not a pmoe {kind.name} to go on with; "
            "choose a new or empty folder"
        )
    recognised = bool(others) and not marker.exists()
    # In the sweeps of version 0.1.0 the marker is a folder.
    marker = marker / "lock" if marker.is_dir() else marker
    file = stack.enter_context(marker.open("a"))

    def release() -> None:
        with suppress(OSError):
            if kind.in_one_go or recognised or not kind.contents(folder):
                marker.unlink()

    try:
        # The last holder may have removed the file between our opening and locking it.
        held = not lock or (try_lock(file.fileno()) and os.fstat(file.fileno()).st_nlink > 0)
    except OSError as error:
        release()
        if error.errno not in UNSUPPORTED:
            raise
        raise UserError(
            f"{where} is on a file system with no flock, so nothing would stop two jobs from writing there; "
            f"choose another, mount it with flock, or set {NO_LOCKS}=1 and run one job at a time"
        ) from None
    if not held:
        raise UserError(f"another job is running in {where}; end it, or choose another folder")
    if lock:
        stack.callback(release)


def _remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        folder.rmdir()


@contextmanager
def staged(
    folder: Path, kind: Output, last: str, replace: bool = False, resumable: bool = False
) -> Iterator[Path]:
    """Claims the folder, and gives a hidden one whose files move into it on success, `last` last.

    That is inside the folder, which may be a mount point that nothing can be renamed to. If the work is
    `resumable`, its sub-folder `KEPT` outlasts a failure, unless the input is refused early on.
    """
    with claim(folder, kind):
        stage = folder / STAGING
        keep, inherited, start = resumable, any((stage / KEPT).glob("*")), time.monotonic()
        try:
            # What a killed command left.
            _clear(stage, keep)
            (stage / KEPT if resumable else stage).mkdir(parents=True, exist_ok=True)
            yield stage
            files = sorted(filter(Path.is_file, stage.iterdir()), key=lambda file: file.name == last)
            if not replace:
                refuse_to_replace(folder, [file.name for file in files])
            for file in files:
                file.replace(folder / file.name)
            keep = False
        except UserError as error:
            # Neither a mistyped command nor one damaged image may cost hours of work.
            took_long = time.monotonic() - start > WORTH_KEEPING_S
            keep = keep and (inherited or took_long or isinstance(error, WorkerKilled))
            raise
        except OSError as error:
            raise UserError(
                f"cannot write to --out {folder} ({error}); free some space, or choose another folder"
            ) from None
        finally:
            _clear(stage, keep)


def _clear(stage: Path, keep: bool) -> None:
    if not (keep and any((stage / KEPT).glob("*"))):
        shutil.rmtree(stage, ignore_errors=True)
        return
    for path in (path for path in stage.iterdir() if path.name != KEPT):
        if path.is_dir():
            shutil.rmtree(path, ignore_errors=True)
        else:
            path.unlink()


def refuse_to_replace(folder: Path, names: list[str]) -> None:
    if taken := next((name for name in names if os.path.lexists(folder / name)), None):
        raise UserError(
            f"--out {folder} already holds {taken}, which would be lost; move it, or choose another folder"
        )


@contextmanager
def writing(path: Path) -> Iterator[Path]:
    """Gives a file that replaces this one on success, so that no reader or kill ever finds half of it."""
    partial = path.with_name(f"{STAGING}-{path.name}")
    try:
        yield partial
        partial.replace(path)
    except OSError as error:
        raise cannot_write(path, error) from error
    finally:
        with suppress(OSError):
            partial.unlink()


def write(path: Path, content: str | bytes) -> None:
    with writing(path) as file:
        file.write_bytes(content.encode() if isinstance(content, str) else content)


def cannot_write(path: Path, error: OSError) -> UserError:
    return UserError(f"cannot write {path}: {error.strerror}; mend that, and run the same command to go on")

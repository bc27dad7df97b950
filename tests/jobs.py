"""Jobs to inject faults into: the real command line, on ranks forked from a server that has imported it."""

import itertools
import json
import multiprocessing
import os
import shutil
import socket
import tempfile
import time
import zlib
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple, Self

FORKS = multiprocessing.get_context("forkserver")
HANG_SECONDS = 180


def free_port() -> int:
    """The port is left in TIME_WAIT: a server can take it, and for a minute the kernel gives it to no one."""
    with socket.create_server(("127.0.0.1", 0)) as server, socket.create_connection(server.getsockname()):
        server.accept()[0].close()
        return server.getsockname()[1]


def wait_for(happened: Callable[[], object], what: Callable[[], str]) -> None:
    deadline = time.monotonic() + HANG_SECONDS
    while not happened():
        if time.monotonic() > deadline:
            raise TimeoutError(f"a hang, after:\n{what()}")
        time.sleep(0.002)


class Rank(NamedTuple):
    """What sets one rank apart."""

    env: Mapping[str, str | None] = {}
    """None unsets a variable."""
    before: Callable[[], object] | None = None
    """Runs in the rank's process, before the command."""


def run_rank(argv: Sequence[str], rank: Rank, folder: Path, hold: int) -> None:
    from pmoe.engine.training.trainer import Trainer
    from pmoe.launch.cli import main

    os.environ.update({name: value for name, value in rank.env.items() if value is not None})
    for name in (name for name, value in rank.env.items() if value is None):
        os.environ.pop(name, None)
    for descriptor, name in ((1, "out"), (2, "err")):
        os.dup2(os.open(folder / name, os.O_WRONLY | os.O_APPEND), descriptor)
    record, step = os.open(folder / "batches", os.O_WRONLY | os.O_APPEND), Trainer.step
    begun = itertools.count(1)

    def recorded(trainer: Trainer, batch: Any, report: bool = False) -> Any:
        sums = [zlib.crc32(image.numpy().tobytes()) for image in batch.images]
        rows = list(zip(trainer.rows, batch.ids.tolist(), sums, strict=True))
        os.write(record, json.dumps([trainer.steps_done + 1, rows]).encode() + b"\n")
        if next(begun) == hold:
            wait_for((folder / "released").exists, lambda: "a hold")
        return step(trainer, batch, report)

    Trainer.step = recorded  # type: ignore[method-assign, assignment]
    if rank.before:
        rank.before()
    main(argv)


def job_folder() -> Path:
    """For what the ranks print, and the batches that they see."""
    folder = Path(tempfile.mkdtemp(prefix="pmoe-job-"))
    for name in ("out", "err", "batches"):
        (folder / name).touch()
    return folder


def batches_in(folder: Path) -> list[tuple[int, list[list[int]]]]:
    """For each step that a rank began: its row, sample id and image checksum for every image."""
    return [json.loads(line) for line in (folder / "batches").read_text().split("\n")[:-1]]


class Job:
    """`pmoe ARGV` on ranks with no launcher, so that nothing but the ranks themselves ends them."""

    def __init__(self, argv: Sequence[object], ranks: int | Sequence[Rank] = 1, hold: int = 0) -> None:
        """The ranks wait for `release` at this job's step `hold`, so they cannot outrun a fault."""
        ranks = [Rank()] * ranks if isinstance(ranks, int) else ranks
        self.folder = job_folder()
        shared = {
            "WORLD_SIZE": str(len(ranks)),
            "MASTER_ADDR": "127.0.0.1",
            "MASTER_PORT": str(free_port()),
            "OMP_NUM_THREADS": "1",
            "DS_ACCELERATOR": "cpu",
            "TMPDIR": str(self.folder),
        }
        self.processes = []
        for number, rank in enumerate(ranks):
            env = {**shared, "RANK": str(number), "LOCAL_RANK": str(number), **rank.env}
            args = [str(word) for word in argv], rank._replace(env=env), self.folder, hold
            self.processes.append(FORKS.Process(target=run_rank, args=args))
            self.processes[-1].start()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for process in self.processes:
            process.kill()
            process.join()
        shutil.rmtree(self.folder)

    def read(self, name: str) -> str:
        return (self.folder / name).read_text()

    def until(self, happened: Callable[[], object]) -> None:
        wait_for(lambda: happened() or self._ended(), lambda: self.read("err"))
        if self._ended() and not happened():
            raise RuntimeError(f"the job ended too soon:\n{self.read('err')}")

    def steps_begun(self) -> int:
        return self.read("batches").count("\n") // len(self.processes)

    def until_steps(self, count: int) -> None:
        self.until(lambda: self.steps_begun() >= count)

    def release(self) -> None:
        (self.folder / "released").touch()

    def signal(self, rank: int, number: int) -> None:
        if (process := self.processes[rank]).pid and process.exitcode is None:
            os.kill(process.pid, number)

    def _ended(self) -> bool:
        return all(process.exitcode is not None for process in self.processes)

    def end(self) -> "Ended":
        wait_for(self._ended, lambda: self.read("err"))
        codes = [process.exitcode or 0 for process in self.processes]
        return Ended(codes, self.read("out"), self.read("err"), batches_in(self.folder))


class Ended(NamedTuple):
    codes: list[int]
    out: str
    err: str
    batches: list[tuple[int, list[list[int]]]]

    @property
    def messages(self) -> list[str]:
        return [line for line in self.err.splitlines() if line.startswith("pmoe: ")]


def run_job(argv: Sequence[object], ranks: int | Sequence[Rank] = 1) -> Ended:
    with Job(argv, ranks) as job:
        return job.end()

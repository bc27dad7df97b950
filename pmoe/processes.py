"""Worker processes that do not outlive the command that started them."""

import multiprocessing
import os
import signal
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager

from tqdm import tqdm

from pmoe.errors import UserError


def end_with_parent() -> None:
    """The worker of a killed command would live on, and hold its memory and its folder's lock."""

    def wait() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=wait, daemon=True).start()


def _start() -> None:
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_DFL)
    end_with_parent()


@contextmanager
def process_pool(workers: int) -> Iterator[Executor]:
    """Processes, because tar headers and image files are Python's work and hold the GIL."""
    # Forked, as a fresh interpreter takes longer to import torch than most data sets take to write.
    pool = ProcessPoolExecutor(workers, multiprocessing.get_context("fork"), _start)
    try:
        yield pool
    except BrokenProcessPool:
        raise UserError("a worker was killed, most likely for lack of memory; lower --workers") from None
    finally:
        # After a fault or a signal, a worker may be in the middle of a long download.
        for process in pool._processes.values():
            process.terminate()
        pool.shutdown(cancel_futures=True)


def in_parallel[T](jobs: Sequence[Callable[[], T]], workers: int, verb: str) -> list[T]:
    with tqdm(desc=verb, total=len(jobs), unit="part", disable=None, leave=False) as bar:
        if workers == 1 or len(jobs) <= 1:
            return [(job(), bar.update())[0] for job in jobs]
        with process_pool(min(workers, len(jobs))) as pool:
            return [(future.result(), bar.update())[0] for future in [pool.submit(job) for job in jobs]]

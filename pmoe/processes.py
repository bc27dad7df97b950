"""Worker processes that do not outlive the command that started them."""

import gc
import multiprocessing
import os
import signal
import sys
import threading
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Executor, Future, ProcessPoolExecutor
from concurrent.futures.process import BrokenProcessPool
from contextlib import contextmanager
from multiprocessing.context import ForkContext, ForkProcess

from tqdm import tqdm

from pmoe.errors import WorkerKilled

_rank_cores: int | None = None


def set_rank_cores(cores: int) -> None:
    global _rank_cores
    _rank_cores = cores


def cores() -> int:
    """In a job, this rank's share of them."""
    return _rank_cores or (len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1)


def end_with_parent() -> None:
    """The worker of a killed command would live on, and hold its memory and its folder's lock."""

    def wait() -> None:
        if parent := multiprocessing.parent_process():
            parent.join()
            os._exit(1)

    threading.Thread(target=wait, daemon=True).start()


def ignore_signals() -> None:
    """A launcher signals the workers too, and the job needs them until it has saved."""
    for number in (signal.SIGTERM, signal.SIGINT, signal.SIGUSR1):
        signal.signal(number, signal.SIG_IGN)


class _Worker(ForkProcess):
    def terminate(self) -> None:
        """A pool that has lost a worker ends the others with this, and they ignore SIGTERM."""
        self.kill()


class _Forking(ForkContext):
    Process = _Worker


def _start(initialise: Callable[[], object]) -> None:
    ignore_signals()
    # Collecting what was inherited would copy its pages, and could free a GPU's tensors, which a fork cannot.
    gc.freeze()
    end_with_parent()
    initialise()


@contextmanager
def process_pool(
    workers: int, initialise: Callable[[], object] = int, option: str = "--workers"
) -> Iterator[Executor]:
    """Processes, because tar headers and image files are Python's work and hold the GIL."""
    # Forked, as a fresh interpreter takes longer to import torch than most data sets take to write.
    pool = ProcessPoolExecutor(workers, _Forking(), _start, (initialise,))
    try:
        # They are forked at the first call, which is thus made here and not from some other thread.
        pool.submit(int)
        yield pool
    except BrokenProcessPool:
        raise WorkerKilled(f"a worker was killed, most likely for lack of memory; lower {option}") from None
    finally:
        # After a fault or a signal, a worker may be in the middle of a long download.
        for process in pool._processes.values():
            process.terminate()
        # Or the pool would wait for ever for the rest of a result that a worker was writing.
        pool._result_queue._writer.close()  # type: ignore[attr-defined]
        pool.shutdown(cancel_futures=True)


def in_parallel[T](jobs: Sequence[Callable[[], T]], workers: int, verb: str) -> Iterator[T]:
    """In order. Only a few jobs at a time are taken from the sequence, which may make them on demand."""
    with tqdm(jobs, verb, unit="part", disable=None, leave=False) as counted:
        if workers == 1 or len(jobs) <= 1:
            yield from (job() for job in counted)
            return
        with process_pool(min(workers, len(jobs))) as pool:
            started: deque[Future[T]] = deque()
            for job in counted:
                started.append(pool.submit(job))
                if len(started) > 2 * workers:
                    yield started.popleft().result()
            yield from (future.result() for future in started)

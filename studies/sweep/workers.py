"""Processes that each take many runs, one after another, and so start only once."""

import multiprocessing
import os
import signal
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import FIRST_COMPLETED, Future, ProcessPoolExecutor, wait
from concurrent.futures.process import BrokenProcessPool
from multiprocessing.queues import SimpleQueue
from typing import Any

from pmoe.engine.runtime import signals
from pmoe.errors import NotFinite, Stopped, UserError
from pmoe.processes import end_with_parent

SAVED = "the runs are saved"
BYTES_A_JOB = 4 * 2**30
"""About what the papers' WRN takes on a CPU."""
SPINS = "3000"
"""How long an OpenMP thread spins before it sleeps. The default is 100 times this, and beside other work a
thread then spins on the core that the one it waits for needs."""


def _start(slots: "SimpleQueue[int]") -> None:
    signals.listen()
    signal.pthread_sigmask(signal.SIG_UNBLOCK, signals.SIGNALS)
    # Each worker is a job of one rank, whatever started the sweep. The local rank picks its GPU.
    os.environ.update(WORLD_SIZE="1", RANK="0", LOCAL_RANK=str(slots.get()))
    end_with_parent()


def _call[T](function: Callable[..., T], *args: Any) -> T | UserError | None:
    from pmoe.engine.runtime.backend_flags import release_memory

    try:
        return None if signals.received() else function(*args)
    except Stopped:
        return None
    except NotFinite as error:
        return UserError(f"{error}; leave that run out, or sweep with a lower optim.lr in another --out")
    except UserError as error:
        return UserError(str(error))
    finally:
        release_memory()


class Workers:
    """By default one for each GPU, or else one for each core that has memory enough."""

    def __init__(self, jobs: int | None, tasks: int, device: str) -> None:
        import torch

        from pmoe.engine.runtime import devices

        os.environ["DS_ACCELERATOR"] = kind = devices.pick_device(device).type
        gpus = torch.cuda.device_count() if kind == "cuda" else 0
        self.cores = devices.threads(*devices.core_shares([devices.here(0, torch.device("cpu"))])[0])
        room = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE") // BYTES_A_JOB
        self.jobs = max(1, min(tasks, jobs or gpus or min(self.cores, room)))
        os.environ.setdefault("GOMP_SPINCOUNT", SPINS)
        # One server does the slow imports for all. With a GPU they may start CUDA, which no fork survives.
        context = multiprocessing.get_context("spawn" if gpus else "forkserver")
        context.set_forkserver_preload(["pmoe.studies.sweep.measure"])
        self.slots = context.SimpleQueue()
        for slot in range(self.jobs):
            self.slots.put(slot)
        self.pool = ProcessPoolExecutor(self.jobs, context, _start, (self.slots,))

    def each[T](
        self, function: Callable[..., T], tasks: Sequence[tuple[Any, ...]]
    ) -> Iterator[tuple[int, T | UserError]]:
        """Each task's number and result, as they finish. A user's mistake is a result."""
        # Workers inherit the mask, so that Ctrl-C cannot end them before their handlers are in place.
        before = signal.pthread_sigmask(signal.SIG_BLOCK, signals.SIGNALS)
        try:
            numbers: dict[Future[T | UserError | None], int] = {
                self.pool.submit(_call, function, *task): number for number, task in enumerate(tasks)
            }
        finally:
            signal.pthread_sigmask(signal.SIG_SETMASK, before)
        while numbers:
            for future in wait(numbers, 0.2, FIRST_COMPLETED).done:
                try:
                    result = future.result()
                except BrokenProcessPool as error:
                    raise UserError(
                        "a worker was killed, most likely for lack of memory; go on with fewer --jobs"
                    ) from error
                if result is None:
                    raise Stopped(signals.received() or signal.SIGTERM, SAVED)
                yield numbers.pop(future), result
            if signals.received():
                raise Stopped(signals.received(), SAVED)

    def close(self) -> None:
        """Waits while the runs that are under way save."""
        for process in self.pool._processes.values():
            process.terminate()
        self.pool.shutdown(cancel_futures=True)

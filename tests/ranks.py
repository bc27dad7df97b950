"""Runs a function on real gloo ranks. They fork from a server that has done the slow imports once."""

import functools
import multiprocessing
import os
import pickle
import time
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import Any
from unittest.mock import patch

import torch

from pmoe.engine.config.sections import ParallelConfig
from tests.jobs import FORKS, free_port

FORKS.set_forkserver_preload(["tests.warm"])


def _rank(env: dict[str, str], pipe: Connection, function: Callable[..., Any], args: tuple[Any, ...]) -> None:
    from pmoe.engine.runtime.world import join

    os.environ.update(env)
    try:
        world = join(ParallelConfig(timeout=120, threads=1))
        result = function(world, *args)
        # No rank may leave while another still needs it.
        world.control.gather(None)
        pipe.send_bytes(pickle.dumps((True, result)))
    except BaseException:
        pipe.send_bytes(pickle.dumps((False, traceback.format_exc())))


def run_ranks(
    size: int, function: Callable[..., Any], *args: Any, timeout: float = 400, device: str = "cpu"
) -> list[Any]:
    """Each rank's result of `function(world, *args)`. Fails as soon as one rank does."""
    context = FORKS if device == "cpu" else multiprocessing.get_context("spawn")
    shared = {"WORLD_SIZE": str(size), "MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free_port())}
    pipes: dict[Any, int] = {}
    processes, results = [], [None] * size
    try:
        for rank in range(size):
            ours, theirs = context.Pipe(duplex=False)
            env = shared | {"RANK": str(rank), "LOCAL_RANK": str(rank), "DS_ACCELERATOR": device}
            processes.append(context.Process(target=_rank, args=(env, theirs, function, args)))
            # A spawned rank imports DeepSpeed, which picks its device, as it unpickles `function`.
            with patch.dict(os.environ, DS_ACCELERATOR=device):
                processes[-1].start()
            theirs.close()
            pipes[ours] = rank
        deadline = time.monotonic() + timeout
        while pipes:
            ready: list[Any] = wait(list(pipes), deadline - time.monotonic())
            assert ready, f"ranks {sorted(pipes.values())} did not finish in {timeout} s"
            for pipe in ready:
                rank = pipes.pop(pipe)
                passed, results[rank] = pickle.loads(pipe.recv_bytes())
                assert passed, f"rank {rank}:\n{results[rank]}"
        return results
    finally:
        for process in processes:
            process.kill()
            process.join()


def without_code_generation(backend: Any = "aot_eager") -> None:
    """For the rest of a rank's life, `torch.compile` traces as usual, and spares the time of Inductor."""
    torch.compile = functools.partial(torch.compile, backend=backend)

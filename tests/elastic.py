"""A job under elastic torchrun, with one rank on each of three nodes that can be killed and brought back."""

import os
import re
import shutil
import subprocess
import sys
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import psutil

from pmoe.engine.runtime.rendezvous import OWN_STORE
from tests.jobs import Ended, Rank, batches_in, job_folder, run_rank, wait_for
from tests.namespaces import ADDRESSES

STEP_SECONDS = 0.5
"""Until the job is released, so that it cannot end before a node is back."""


class ElasticJob:
    def __init__(self, argv: Sequence[str], nodes: list[str]) -> None:
        self.argv, self.nodes, self.folder = argv, nodes, job_folder()
        self.agents = [self._agent(number) for number in range(len(nodes))]

    def _agent(self, number: int) -> psutil.Popen:
        options = [
            f"--nnodes=2:{len(self.nodes)}",
            "--max-restarts=9",
            "--rdzv-backend=c10d",
            f"--rdzv-endpoint={ADDRESSES[0]}:29400",
            f"--rdzv-conf=is_host={number == 0},last_call_timeout=5",
            f"--local-addr={ADDRESSES[number]}",
        ]
        torchrun = ["ip", "netns", "exec", self.nodes[number], sys.executable, "-m", "torch.distributed.run"]
        with (self.folder / "agents").open("a") as log:
            return psutil.Popen(
                [*torchrun, *options, "-m", __name__, self.folder, *self.argv],
                env=os.environ | {"TMPDIR": str(self.folder), "DS_ACCELERATOR": "cpu", OWN_STORE: "1"},
                cwd=Path(__file__).parents[1],
                stdout=log,
                stderr=subprocess.STDOUT,
            )

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        for number in range(len(self.agents)):
            self.kill(number)
        shutil.rmtree(self.folder)

    def kill(self, number: int) -> None:
        with suppress(psutil.NoSuchProcess):
            for process in (self.agents[number], *self.agents[number].children(recursive=True)):
                process.kill()
        self.agents[number].wait()

    def bring_back(self, number: int) -> None:
        self.agents[number] = self._agent(number)

    def _log(self) -> str:
        return (self.folder / "agents").read_text() + (self.folder / "err").read_text()

    def until_it_trains_on(self, ranks: int, steps: int = 5) -> None:
        def has_started() -> bool:
            return re.findall(r": (\d+) x cpu", self._log())[-1:] == [str(ranks)]

        wait_for(has_started, self._log)
        before = len(batches_in(self.folder))
        wait_for(lambda: len(batches_in(self.folder)) >= before + steps * ranks, self._log)

    def end(self) -> Ended:
        (self.folder / "released").touch()
        wait_for(lambda: all(agent.poll() is not None for agent in self.agents), self._log)
        codes = [agent.returncode for agent in self.agents]
        return Ended(codes, "", (self.folder / "err").read_text(), batches_in(self.folder))


def _rank(folder: Path, argv: list[str]) -> None:
    from pmoe.engine.training.trainer import Trainer

    step = Trainer.step

    def paced(*args: Any) -> Any:
        time.sleep(0 if (folder / "released").exists() else STEP_SECONDS)
        return step(*args)

    Trainer.step = paced  # type: ignore[method-assign, assignment]
    run_rank(argv, Rank(), folder, 0)


if __name__ == "__main__":
    _rank(Path(sys.argv[1]), sys.argv[2:])
